"""What all classifiers share: from decision values to labels and accuracy."""

import abc
from typing import Any

import numpy as np

from kgpu.core.arrays import Array, constant, is_traced, namespace
from kgpu.core.checks import Checks
from kgpu.core.labels import Labels, as_vector, index_of_decisions
from kgpu.core.results import Result, on_host


class Classifier(abc.ABC):
    """A fitted model with classes."""

    labels: Labels

    @abc.abstractmethod
    def decision_function(self, X: Any) -> Result:
        """Shape (rows,) for two classes, positive for `classes[1]`; otherwise (rows, classes)."""

    @property
    def classes(self) -> np.ndarray:
        """The sorted labels."""
        return self.labels.array

    def predict_index(self, X: Any) -> Array:
        """Each row's index into `classes`. Under a transformation it is -1 where the input was invalid."""
        return index_of_decisions(on_host(self.decision_function, X))

    def predict(self, X: Any) -> Array:
        """Each row's label, as it was given to `fit`."""
        return self.labels.name(self.predict_index(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """The accuracy on (X, y), weighted by `sample_weight`."""
        predicted, checks = self.predict_index(X), Checks()
        weight = checks.weights(sample_weight, len(predicted))
        truth = self.labels.find(as_vector("y", y, len(predicted)))
        checks.require(predicted >= 0, "the model gives NaN for X")
        accuracy = checks.or_nan(((predicted == truth) * weight).sum() / weight.sum())
        return accuracy if is_traced(accuracy) else float(accuracy)


def without_absent(scores: Array, present: Array) -> Array:
    """Class scores, lowered so that a class without weight never wins."""
    xp = namespace(scores)
    # The derivative of an extreme divides by how many entries equal it: none, if XLA rounds them anew.
    least = constant(scores).min(axis=1, keepdims=True)
    return xp.where(present, scores, least - 1 - 1e-6 * xp.abs(least))
