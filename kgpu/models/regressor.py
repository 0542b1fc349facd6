"""What all regressors share."""

from typing import Any

import numpy as np

from kgpu.core.arrays import Array, constant, is_traced, is_transforming, namespace
from kgpu.core.checks import Checks, as_floats, is_resolved
from kgpu.core.placement import to_host
from kgpu.core.precision import FLOAT32_WHOLE, default_float
from kgpu.core.results import Result, is_from_jax, on_host
from kgpu.core.scope import float64_scope
from kgpu.core.seal import in_float64
from kgpu.kernels.base import anchor_index


class Regressor:
    """A `DualModel` of real values."""

    def predict(self: Any, X: Any) -> Result:
        """Each row's value."""
        if default_float() == np.float32 and (is_from_jax(X) or is_transforming()) and self._is_far_out:
            if not is_transforming():
                X = self._resolved(X)
                with float64_scope():
                    return to_host(on_host(self.predict, X))
            if is_traced(X) and not is_traced(self):
                self._require_resolved()
        return self._evaluate(X, _about, self._is_single_function, 0.0)

    @property
    def _is_far_out(self: Any) -> bool:
        return not is_traced(self.offsets) and np.abs(self.offsets.value).max() >= FLOAT32_WHOLE

    def _require_resolved(self: Any) -> None:
        """Refuse to give results in float32 if it would flatten those of the model's own points."""
        points = self.expansion.points
        if 0 not in points.shape:
            sample = self.support_vectors[anchor_index(points.shape[0])]
            if not is_resolved(np.asarray(on_host(self._evaluate, sample, _about, False, 0.0))):
                raise ValueError(
                    "these predictions are too far from zero for float32 to tell them apart: predict outside "
                    "jit, vmap and grad, subtract the offset from y, or turn on jax_enable_x64"
                )

    def score(self: Any, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """The coefficient of determination R^2 on (X, y), weighted by `sample_weight`."""
        # About one of the targets, predictions keep their differences in float32 too.
        checks, outputs = Checks(), self.offsets.shape[-1]
        first = constant(as_floats("y", 0 if y is None else y)).ravel()[:outputs]
        origin = first if len(first) == outputs else 0.0
        predicted = on_host(self._evaluate, X, _about, self._is_single_function, origin)
        weight, truth = checks.weights(sample_weight, len(predicted)), checks.targets(y, len(predicted))
        if truth.size != predicted.size:
            raise ValueError(f"y has shape {truth.shape}, but the model predicts shape {predicted.shape}")
        score = checks.or_nan(in_float64(r2, truth - origin, predicted, weight))
        return score if is_traced(score) else float(score)


def _about(values: Array, is_vector: bool, origin: Array) -> Array:
    return (values[:, 0] if is_vector else values) - origin


def r2(truth: Array, predicted: Array, weight: Array) -> Array:
    """The mean over the targets. As in scikit-learn, a constant target scores 1 if it is met and 0 if not."""
    xp, share = namespace(truth), weight / weight.sum()
    truth, predicted = truth.reshape(len(truth), -1), predicted.reshape(len(truth), -1)
    centred = truth - truth[xp.argmax(weight > 0)]
    error, spread = share @ (truth - predicted) ** 2, share @ (centred - share @ centred) ** 2
    return (
        xp.where(spread == 0, error == 0, 1 - error / xp.where(spread == 0, 1, spread))
        .astype(np.float64)
        .mean()
    )
