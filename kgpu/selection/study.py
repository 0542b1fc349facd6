"""The data, folds and metrics that candidates are judged on."""

import dataclasses
from typing import Any

import numpy as np

from kgpu.core.arrays import Array, is_traced
from kgpu.core.checks import Checks
from kgpu.core.devices import budget_of
from kgpu.core.folds import Fold, make_folds
from kgpu.core.labels import Labels, as_vector
from kgpu.core.placement import fetch
from kgpu.core.precision import Double
from kgpu.core.sparse import carried
from kgpu.core.threads import count_threads
from kgpu.models.inputs import Data
from kgpu.models.learner import Learner
from kgpu.selection.metrics import HeldOut, Metric, choose_metrics
from kgpu.selection.names import get, matches


@dataclasses.dataclass(frozen=True)
class Study:
    X: Double
    y: Any
    weight: np.ndarray
    labels: Labels | None
    folds: list[Fold]
    held_out: list[HeldOut]
    metrics: dict[str, Metric]
    threads: int

    @classmethod
    def of(
        cls, learner: Any, X: Any, y: Any, cv: Any, groups: Any, sample_weight: Any, seed: int, metric: Any
    ) -> "Study":
        if not isinstance(learner, Learner) or not isinstance(learner.core, Learner):
            raise TypeError(
                f"learner must be a learner such as kgpu.SVC(), not yet fitted, but is {learner!r}"
            )
        if is_traced(learner, *(part for part in (X, y, sample_weight) if not isinstance(part, list))):
            raise TypeError(
                "cross_validate, sweep and tune cannot run under jit, vmap or grad: transform fit itself"
            )
        checks = Checks()
        matrix, _, truth, labels = Data.of(X, y, learner, None, checks)
        rows = matrix.shape[0]
        weight, strata = checks.weights(sample_weight, rows), np.zeros(rows, int)
        if labels:
            y, strata = labels.array[truth], truth
        elif learner.target == "values":
            y = truth
        else:
            y = truth = np.zeros(rows) if y is None else as_vector("y", y, rows)
        # Rows without weight are spread too, or they could be all that a fold holds out.
        folds = make_folds(cv, X, y, np.where(weight > 0, strata, strata.max() + 1), groups, seed)
        for number, (train, test) in enumerate(folds):
            if not weight[train].any() or not weight[test].any():
                raise ValueError(f"sample_weight is zero on all that fold {number} trains on or holds out")
            if labels and len(np.unique(strata[train[weight[train] > 0]])) < 2:
                raise ValueError(
                    f"fold {number} trains on only one class: a class has too few rows or groups "
                    "to hold any out, or cv follows rows that are sorted by class"
                )
        held_out = [HeldOut(y[test], truth[test], weight[test], labels) for _, test in folds]
        # Each thread has a copy of X.
        given = [get(learner, path) for path in matches(learner, "memory_mb")]
        limits = [Checks().number("memory_mb", each, sign="positive") for each in given if each is not None]
        budget = budget_of(min(limits, default=None))
        threads = int(
            np.clip(
                budget / matrix.value.nbytes,
                1,
                count_threads(),
            )
        )
        return cls(
            matrix,
            y,
            weight,
            labels,
            folds,
            held_out,
            choose_metrics(metric, learner.target, held_out),
            threads,
        )

    def rows(self, index: np.ndarray) -> Double:
        return carried(fetch(self.X.value, index))

    def score(self, fold: int, decisions: Array) -> list[float]:
        """Each metric on a fold's held-out rows."""
        decisions = np.asarray(decisions, np.float64)
        return [metric(self.held_out[fold], decisions) for metric in self.metrics.values()]


def decisions_of(model: Any, X: Any) -> Array:
    """What metrics and losses see: the decision values, or a regressor's predictions."""
    method = next(name for name in ("decision_function", "predict", "transform") if hasattr(model, name))
    return getattr(model, method)(X)
