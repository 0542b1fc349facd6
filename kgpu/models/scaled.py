"""Feature scaling that is learnt with a model and travels with it."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from kgpu.core.arrays import Array, constant, is_traced
from kgpu.core.checks import Checks, check_choice, check_columns, column_names, is_rounded
from kgpu.core.placement import home
from kgpu.core.precision import Double
from kgpu.core.pytree import pytree, replace, static
from kgpu.core.results import Result, as_result, is_from_jax
from kgpu.core.seal import in_float64
from kgpu.core.sparse import carried
from kgpu.kernels.base import Kernel
from kgpu.kernels.precomputed import Precomputed
from kgpu.kernels.resolution import if_resolved, scaling_bears_rounding
from kgpu.models.learner import Fitted, Request, Wrapping, by_weight

# The methods of a model whose first argument is X.
_TAKE_ROWS = frozenset(
    {
        "decision_function",
        "pairwise_decisions",
        "predict",
        "predict_index",
        "predict_proba",
        "score",
        "transform",
    }
)


@pytree
class Scaling:
    """x -> (x - origin) / unit + start, for each feature."""

    origin: Double
    unit: Double
    start: Double

    def apply(self, X: Double) -> Double:
        return in_float64(_apply, X, self, rowwise=True)

    def of(self: Any, X: Array) -> Array:
        """`apply` inside `in_float64`."""
        return (X - self.origin) / self.unit + self.start

    def undo(self: Any, scaled: Array) -> Array:
        return (scaled - self.start) * self.unit + self.origin


def _apply(X: Array, by: Scaling) -> Double:
    return carried(by.of(X))


@pytree
class Scaled(Wrapping):
    """A learner that scales each feature before it fits.

    Attributes:
        method: "standard" for mean 0 and deviation 1, or "range" to map the training range onto
            `kernel.interval`, unclipped. Both heed `sample_weight`. A constant feature is only shifted.
    """

    learner: Any
    method: str = static(default="standard")

    def fit(
        self, X: Any, y: Any = None, *, sample_weight: Any = None, init: Any = None, **options: Any
    ) -> "ScaledModel":
        """Learn the scaling from X, and fit the learner on the scaled rows, with any other options."""
        scaling, scaled = self._learn(X, sample_weight)
        init = init.model if isinstance(init, ScaledModel) else init
        model = self.learner.fit(scaled, y, sample_weight=sample_weight, init=init, **options)
        return ScaledModel(model, scaling, column_names(X))

    @classmethod
    def fit_each(cls, requests: Sequence[Request], X: Any, y: Any, *, many: bool = False) -> Iterator[Fitted]:
        for run in by_weight(requests):
            scaling, scaled = run[0].learner._learn(X, run[0].weight)
            inner = [Request(learner.learner, weight) for learner, weight in run]
            for fitted in inner[0].learner.fit_each(inner, scaled, y, many=many):
                yield fitted._replace(model=ScaledModel(fitted.model, scaling, column_names(X)))

    def _learn(self, X: Any, sample_weight: Any) -> tuple[Scaling, Double]:
        check_choice("method", self.method, ("standard", "range"))
        kernel = self.kernel
        if not isinstance(kernel, Kernel):
            raise TypeError(
                f"learner must be a learner with a kernel, such as kgpu.SVC(), but is {self.learner!r}"
            )
        if isinstance(kernel, Precomputed):
            raise ValueError("Scaled cannot take a Precomputed kernel: X is a Gram matrix, not features")
        checks = Checks()  # What is traced and invalid reaches the learner as NaN, and fails there.
        matrix = checks.matrix("X", X)
        checks.resolved("X", X, matrix.value)
        weight = checks.weights(sample_weight, matrix.shape[0])
        interval = kernel.interval if self.method == "range" else None
        scaling = in_float64(_learn, interval, matrix, weight)
        return scaling, scaling.apply(
            Double(checks.or_nan(matrix.value)) if is_traced(X) and is_rounded(X) else matrix
        )

    @property
    def target(self) -> str | None:
        return self.learner.target


def _learn(interval: tuple[float, float] | None, X: Array, weight: Array) -> Scaling:
    xp, counts = home(X), weight[:, None] > 0
    least, most = xp.where(counts, X, np.inf).min(axis=0), xp.where(counts, X, -np.inf).max(axis=0)
    least, span = least.astype(np.float64), most.astype(np.float64) - least
    varies = span > 0
    span = xp.where(varies, span, 1)
    if interval is None:
        # Moments of the data mapped onto [0, 1] neither overflow nor lose digits to an offset.
        share, unit_range = weight / weight.sum(), (X - least) / span
        mean = share @ unit_range
        deviation = xp.sqrt(xp.where(varies, share @ (unit_range - mean) ** 2, 1))
        origin, unit, start = least + mean * span, deviation * span, 0 * span
    else:
        low, high = interval
        origin, unit, start = least, span / (high - low), xp.where(varies, low, (low + high) / 2)
    return Scaling(*(Double(part) for part in (origin, xp.where(varies, unit, 1), start)))


@pytree
class ScaledModel:
    """What `Scaled.fit` returns. It has the methods and attributes of `model`, and scales X on the way in.

    Attributes such as `coef` and `support_vectors` are in the scaled units.
    """

    model: Any
    scaling: Scaling
    columns: tuple[Any, ...] | None = static(default=None)

    def scale(self, X: Any) -> Result:
        """The rows as the model sees them."""
        return as_result(self._scale(X).value, X)

    def compact(self) -> Self:
        """The same model without the rows whose coefficients are all zero."""
        return replace(self, model=self.model.compact())

    def _scale(self, X: Any) -> Double:
        self.model.require_single()
        rows = if_resolved(X, self._bears_rounding()) if is_rounded(X) else X
        matrix = Checks().matrix("X", rows, empty=True)
        check_columns(X, matrix.shape[1], self.columns, self.scaling.origin.shape[0])
        scaled = self.scaling.apply(matrix)
        scaled.is_from_jax = is_from_jax(X)
        return scaled

    def _bears_rounding(self) -> Array:
        core = self.model
        while hasattr(core, "model"):
            core = core.model
        points = core.expansion.points
        return not points.shape[0] or in_float64(scaling_bears_rounding, *constant((points, self.scaling)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "model":
            raise AttributeError(name)
        found = getattr(self.model, name)
        if name not in _TAKE_ROWS:
            return found

        def method(X: Any, *args: Any, **options: Any) -> Any:
            return found(self._scale(X), *args, **options)

        method.__name__, method.__doc__ = name, found.__doc__
        return method

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(name for name in dir(self.model) if not name.startswith("_"))})

    def __repr__(self) -> str:
        return f"ScaledModel({self.model!r})"
