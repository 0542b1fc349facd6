"""A learner's training data, converted and checked."""

from typing import Any, NamedTuple

import jax
import numpy as np

from kgpu.core.arrays import Array, count_values
from kgpu.core.checks import Checks, column_names
from kgpu.core.fork import refuse_if_forked
from kgpu.core.labels import Labels, encode
from kgpu.core.precision import Double
from kgpu.core.pytree import pytree, snapshot, static
from kgpu.kernels.base import Kernel, Sample
from kgpu.kernels.precomputed import resolve_for_fit


class Data(NamedTuple):
    X: Double
    columns: tuple[Any, ...] | None
    target: Array  # class indices, values, or zeros
    labels: Labels | None

    @classmethod
    def of(cls, X: Any, y: Any, learner: Any, classes: Any, checks: Checks) -> "Data":
        refuse_if_forked()
        matrix = checks.matrix("X", X, None if getattr(learner.kernel, "takes_sparse", False) else False)
        checks.resolved("X", X, matrix.value)
        kind, rows, labels = learner.target, matrix.shape[0], None
        if kind == "classes":
            labels, target = encode(y, classes, rows, checks)
        elif kind:
            checks.resolved("y", y, target := checks.targets(y, rows))
        else:
            target = np.zeros(rows, np.int32)
        return cls(matrix, column_names(X), target, labels)

    def weigh(self, kernel: Any, sample_weight: Any, checks: Checks) -> "Weighed":
        weight = checks.weights(sample_weight, self.X.shape[0])
        kernel = resolve_for_fit(kernel, Sample(self.X.value, weight, checks, is_training=True))
        return Weighed(
            self.X,
            self.target,
            weight,
            jax.tree.map(snapshot, kernel),
            self.labels,
            self.columns,
        )


@pytree
class Weighed:
    """The data with their weights, and the kernel with its defaults fixed from them."""

    X: Any  # a `Double`, and inside `in_float64` an array
    target: Array
    weight: Array
    kernel: Kernel
    labels: Any = static()
    columns: tuple[Any, ...] | None = static()

    @property
    def class_totals(self) -> Array:
        return count_values(self.target, len(self.labels), self.weight)


def check_classes(totals: Array, checks: Checks) -> Array:
    """Which classes have any weight. At least two must."""
    present = totals > 0
    checks.require(
        present.sum() >= 2,
        "y has fewer than two classes whose rows have positive sample_weight and class_weight",
    )
    return present
