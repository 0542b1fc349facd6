"""Class labels of any type, and their indices."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array, is_traced, namespace
from kgpu.core.checks import Checks
from kgpu.core.placement import to_host, unsharded
from kgpu.core.precision import default_float, is_float


@dataclasses.dataclass(frozen=True)
class Labels:
    """The sorted classes, in a hashable form that can be a static field."""

    values: tuple[Any, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return len(self.values)

    @property
    def array(self) -> np.ndarray:
        return np.fromiter(self.values, self.dtype, len(self))

    def for_jax(self) -> jax.Array:
        """The classes as a JAX array, if it can hold them exactly."""
        array = self.array
        if array.dtype.kind in "biuf":
            held = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
            if np.array_equal(held, array):
                return jnp.asarray(held)
        raise TypeError(
            f"JAX cannot hold the labels {list(self.values)} under a transformation: "
            "pass class indices as y, and use predict_index"
        )

    def find(self, y: Array) -> Array:
        """The index of each label of `y`, or -1 where it is not a class."""
        if is_traced(y):
            match = y[:, None] == self.for_jax()
            return jnp.where(match.any(axis=1), match.argmax(axis=1), -1).astype(jnp.int32)
        distinct, inverse = _classes("y", y)
        if isinstance(distinct[0], str) != isinstance(self.values[0], str):
            raise ValueError(
                f"y has labels such as {distinct.tolist()[0]!r}, but the classes are {list(self.values)}: "
                "text and numbers never match"
            )
        index = {label: at for at, label in enumerate(self.values)}
        return np.array([index.get(label, -1) for label in distinct.tolist()], np.int32)[inverse]

    def name(self, index: Array) -> Array:
        """The label at each index. A traced -1 gives a value that is no class: a spare integer, or NaN.

        Labels whose type has no value to spare, as booleans have not, are then floats.
        """
        if not is_traced(index):
            return self.array[index]
        labels = self.for_jax()
        spare: Any = next(
            (value for value in _from_the_extreme(labels.dtype) if value not in self.values), None
        )
        if spare is None:
            labels, spare = labels.astype(labels.dtype if is_float(labels) else default_float()), np.nan
        return labels.at[index].get(mode="fill", fill_value=spare, wrap_negative_indices=False)


def _from_the_extreme(dtype: np.dtype) -> range:
    """The values of an integer type, from the one that is furthest from zero."""
    if dtype.kind not in "iu":
        return range(0)
    limits = np.iinfo(dtype)
    return range(limits.min, limits.max + 1)[:: 1 if limits.min else -1]


def as_vector(name: str, values: Any, rows: int) -> Array:
    """Labels as a vector with an entry per row."""
    if values is None:
        raise ValueError(f"{name} is missing: a classifier needs a label for each row")
    values = unsharded(values) if isinstance(values, jax.core.Tracer) else label_array(values)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise ValueError(f"{name} must be 1-D, with one label per row, but has shape {values.shape}")
    if len(values) != rows:
        raise ValueError(f"X and {name} differ in length: X has {rows} rows and {name} has {len(values)}")
    return values


def index_of_decisions(decisions: Array) -> Array:
    """The class that each row of decision values picks, or -1 where they are NaN."""
    xp = namespace(decisions)
    decisions = xp.asarray(decisions)
    if decisions.ndim == 1:
        return xp.where(xp.isnan(decisions), -1, decisions > 0).astype(np.int32)
    return xp.where(xp.isnan(decisions).any(axis=1), -1, decisions.argmax(axis=1)).astype(np.int32)


def encode(y: Any, classes: Any, rows: int, checks: Checks) -> tuple[Labels, Array]:
    """The classes, and the class index of each row."""
    y = as_vector("y", y, rows)
    if is_traced(classes) or (classes is None and is_traced(y)):
        raise ValueError("y is traced, so its classes are unknown: pass them as a list, as in classes=[0, 1]")
    name, source = ("y", y) if classes is None else ("classes", label_array(classes))
    distinct, _ = _classes(name, source)
    if len(distinct) < 2:
        raise ValueError(f"{name} must hold at least two classes, but has one class: {distinct.tolist()}")
    labels = Labels(tuple(distinct.tolist()), distinct.dtype)
    index = labels.find(y)
    checks.require(index >= 0, f"y has labels that are not in classes={list(labels.values)}")
    return labels, namespace(index).maximum(index, 0)


def label_array(labels: Any) -> np.ndarray:
    """The labels as an array, of objects if NumPy's own type would change them."""
    array = to_host(labels)
    # It makes text of numbers that are among text, drops a final NUL, and rounds integers among floats.
    if array.dtype.kind in "USf" and not hasattr(labels, "dtype"):
        objects = np.asarray(labels, object)
        if ((array.astype(object) != objects) & (array == array)).any():
            return objects
    return array


def distinct_values(name: str, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted labels, and each row's index among them."""
    try:
        distinct, inverse = np.unique(labels, return_inverse=True)
    except TypeError:
        kinds = sorted({type(label).__name__ for label in labels.flat})
        raise ValueError(f"{name} has missing labels or mixes types ({', '.join(kinds)})") from None
    if np.any(distinct != distinct):
        raise ValueError(f"{name} contains NaN: drop the rows whose label is missing")
    return distinct, inverse


def _classes(name: str, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, inverse = distinct_values(name, labels)
    for label in distinct.tolist():
        if isinstance(label, complex) or (isinstance(label, float) and not label.is_integer()):
            raise ValueError(
                f"{name} has continuous values such as {label}: class labels must be whole numbers, "
                "strings or booleans"
            )
    return distinct, inverse
