"""Fitted classifiers that are made of two-class decision functions."""

from typing import Any

import numpy as np

from kgpu.core.arrays import Array, namespace
from kgpu.core.labels import Labels
from kgpu.core.precision import Double
from kgpu.core.pytree import pytree, static
from kgpu.core.results import Result
from kgpu.core.seal import in_float64
from kgpu.models.class_problems import Scheme
from kgpu.models.classifier import Classifier, without_absent
from kgpu.models.model import DualModel, unchanged


@pytree
class DualClassifier(DualModel, Classifier):
    """It holds one decision function for two classes; otherwise one per class ("ovr"), or one per pair of
    classes in the order (0, 1), (0, 2), ..., (1, 2), ..., positive for the first of the pair ("ovo").
    """

    present: Array  # which classes had any weight
    labels: Labels = static()

    def decision_function(self, X: Any) -> Result:
        """Shape (rows,) for two classes, positive for `classes[1]`; otherwise (rows, classes).

        One against one gives each class its votes, plus a tie-breaker of less than a third.
        """
        return self._evaluate(X, class_scores, self.scheme, self.present)

    def _describe(self) -> str:
        kind = "" if self.scheme.classes == 2 else ' "ovo"' if self.scheme.pairwise else ' "ovr"'
        return f"{self.scheme.classes} classes{kind}, {super()._describe()}"


@pytree
class SVCModel(DualClassifier):
    """What `SVC.fit` and `NuSVC.fit` return."""

    squared_norms: Array  # |w|^2, as the solver had it

    @property
    def margin(self) -> Array:
        """2 / |w| for each decision function."""
        self.require_single()
        expansion, scheme, squared = self.expansion, self.scheme, self.squared_norms
        if self.normals is not None:
            squared = (self.normals.value**2).sum(axis=1)
        elif self.kernel.tolerates_float32 and len(self.support):
            # b'Kb is a small difference of large terms, which the solver's float32 gradient cannot give.
            values = Double(expansion.at_points(_by_problem, scheme))
            squared = in_float64(Scheme.inner_products, scheme, values, expansion.coef, expansion.group)
        xp = namespace(squared)
        with np.errstate(divide="ignore"):
            return self._by_function(2 / xp.sqrt(xp.maximum(squared, 0)) * self._failure)

    def pairwise_decisions(self, X: Any) -> Result:
        """Shape (rows, pairs): the decision values behind the votes of a one-vs-one model."""
        if self.scheme.classes > 2 and not self.scheme.pairwise:
            raise ValueError('pairwise_decisions needs multiclass="ovo"')
        return self._evaluate(X, unchanged)


def _by_problem(sums: Array, scheme: Scheme) -> Array:
    return scheme.by_problem(sums)


def class_scores(decisions: Array, scheme: Scheme, present: Array) -> Array:
    """From each problem's decision values to what `decision_function` gives."""
    if scheme.classes == 2:
        return decisions[:, 0]
    return without_absent(scheme.votes(decisions, present) if scheme.pairwise else decisions, present)
