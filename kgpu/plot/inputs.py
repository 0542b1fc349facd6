"""Models, rows and labels, checked and made ready to draw."""

from typing import Any, NamedTuple, Self

import numpy as np

from kgpu.core.arrays import is_traced
from kgpu.core.checks import Checks, check_columns, column_names
from kgpu.core.labels import as_vector, distinct_values
from kgpu.models.calibrated import CalibratedModel
from kgpu.models.model import Model
from kgpu.models.scaled import ScaledModel, Scaling
from kgpu.plot.style import GREY, colours

# The room around the data, as a share of their range.
PADDING = 0.08


class Unwrapped(NamedTuple):
    """The model inside any `Scaled` and `Calibrated`, and the way between its units and the user's."""

    whole: Any  # with those layers, but out of any scikit-learn estimator
    core: Any
    scalings: list[Scaling]
    columns: tuple[Any, ...] | None
    is_calibrated: bool

    @classmethod
    def of(cls, model: Any) -> Self:
        model = getattr(model, "model_", model)
        layers = [model]
        while isinstance(layers[-1], ScaledModel | CalibratedModel):
            layers.append(layers[-1].model)
        if not isinstance(layers[-1], Model):
            raise TypeError(
                "model must be a fitted kgpu.sklearn estimator or what a kgpu learner's fit returns, "
                f"but is a {type(model).__name__}{_advice(model)}"
            )
        _require_known(model)
        layers[-1].require_single()
        return cls(
            model,
            layers[-1],
            [layer.scaling for layer in layers if isinstance(layer, ScaledModel)],
            next(layer.columns for layer in layers if not isinstance(layer, CalibratedModel)),
            any(isinstance(layer, CalibratedModel) for layer in layers),
        )

    def rows(self, name: str, X: Any) -> np.ndarray:
        """X as a matrix with the model's columns."""
        rows = as_rows(name, X)
        try:
            check_columns(X, rows.shape[1], self.columns, self.core.features)
        except ValueError as error:
            raise ValueError(name + str(error).removeprefix("X")) from None
        return rows

    def feature_names(self, X: Any = None) -> list[str]:
        return feature_names(column_names(X) or self.columns, self.core.features)

    def inward(self, rows: np.ndarray) -> np.ndarray:
        for origin, unit, start in map(_terms, self.scalings):
            rows = (rows - origin) / unit + start
        return rows

    def outward(self, rows: np.ndarray) -> np.ndarray:
        for origin, unit, start in map(_terms, reversed(self.scalings)):
            rows = (rows - start) * unit + origin
        return rows


class Groups(NamedTuple):
    """Rows by class. A model's classes come first, so that each has the same colour in every picture."""

    names: list[str]
    colours: list[Any]
    members: list[np.ndarray]  # for each set of rows, their indices into the names

    @classmethod
    def of(cls, classes: Any, *sets: tuple[str, Any, int]) -> Self:
        """Each set is an argument's name, its labels, and its length. Rows without labels are grey."""
        index = {label: at for at, label in enumerate(classes)}
        members = []
        for name, y, rows in sets:
            if y is None:
                members.append(np.full(rows, -1))
                continue
            _require_known(y)
            distinct, inverse = distinct_values(name, as_vector(name, y, rows))
            if len(classes) and index.keys().isdisjoint(distinct.tolist()) and len(distinct) > 1:
                raise ValueError(
                    f"{name} has labels such as {distinct.tolist()[0]!r}, but the classes are {list(classes)}"
                )
            places = [index.setdefault(label, len(index)) for label in distinct.tolist()]
            members.append(np.array(places)[inverse])
        return cls(list(map(str, index)), [*colours(len(index)), GREY], members)

    def colours_of(self, at: int) -> list[Any]:
        """The colour of each row of a set."""
        return [self.colours[member] for member in self.members[at]]


def as_rows(name: str, X: Any) -> np.ndarray:
    _require_known(X)
    return np.asarray(Checks().matrix(name, X).value, np.float64)


def feature_names(columns: tuple[Any, ...] | None, count: int) -> list[str]:
    return list(map(str, columns)) if columns else [f"feature {at}" for at in range(count)]


def target_name(y: Any) -> str:
    """The name of a Series, or of a DataFrame's only column."""
    columns = column_names(y) or ()
    name = columns[0] if len(columns) == 1 else None if columns else getattr(y, "name", None)
    return "y" if name is None else str(name)


def padded_limits(rows: np.ndarray) -> np.ndarray:
    """A (low, high) for each column, with room around the rows."""
    low, high = rows.min(axis=0), rows.max(axis=0)
    room = np.where(high > low, PADDING * (high - low), np.maximum(1, PADDING * np.abs(high)))
    return np.stack([low - room, high + room], axis=1)


def _advice(model: Any) -> str:
    if hasattr(model, "best_estimator_"):
        return ": draw its best_estimator_"
    if hasattr(model, "named_steps"):
        return ": draw its last step, model[-1], with the rows model[:-1].transform(X)"
    return ""


def _terms(scaling: Scaling) -> list[np.ndarray]:
    return [np.asarray(part.joined()) for part in (scaling.origin, scaling.unit, scaling.start)]


def _require_known(value: Any) -> None:
    if is_traced(value):
        raise TypeError("kgpu.plot draws known values, so call it outside jit, vmap and grad")
