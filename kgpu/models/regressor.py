"""What all regressors share."""

import abc
from typing import Any

import jax
import numpy as np

from kgpu.core.arrays import Array, is_traced, namespace
from kgpu.core.checks import Checks
from kgpu.core.seal import in_float64


class Regressor(abc.ABC):
    """A fitted model of real values."""

    @abc.abstractmethod
    def predict(self, X: Any) -> jax.Array:
        """Each row's value."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """The coefficient of determination R^2 on (X, y), weighted by `sample_weight`."""
        predicted, checks = self.predict(X), Checks()
        truth, weight = checks.targets(y, len(predicted)), checks.weights(sample_weight, len(predicted))
        if truth.size != predicted.size:
            raise ValueError(f"y has shape {truth.shape}, but the model predicts shape {predicted.shape}")
        score = checks.or_nan(in_float64(r2, truth, predicted, weight))
        return score if is_traced(score) else float(score)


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
