"""The kernel perceptron."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array
from kgpu.core.checks import Checks
from kgpu.core.derivatives import without_derivative
from kgpu.core.pytree import pytree
from kgpu.kernels.base import Kernel
from kgpu.kernels.radial import RBF
from kgpu.models.class_problems import ClassProblems, Scheme
from kgpu.models.inputs import Weighed, check_classes
from kgpu.models.svc_model import DualClassifier
from kgpu.models.svm import DualLearner
from kgpu.models.task import Outcome, Task
from kgpu.solvers.driver import Solutions
from kgpu.solvers.perceptron import Cycling
from kgpu.solvers.problem import DualProblem
from kgpu.solvers.start import at_cells


@pytree
class KernelPerceptron(DualLearner):
    """Cycle through the rows in order. On a mistake, add 2 rate weight y to the row's coefficient and to the
    intercept. Stop when there is none. With many classes, each is set against the rest.

    `init` carries on from an earlier model. The fit has no derivative.
    """

    kernel: Kernel = RBF()
    rate: Any = 0.5
    max_epochs: Any = 1000

    target = "classes"

    def task(self, data: Weighed, checks: Checks) -> Task:
        rate, epochs = (
            checks.number(name, getattr(self, name), sign="positive") for name in ("rate", "max_epochs")
        )
        valid = without_derivative("the fit of KernelPerceptron has no derivative", checks.passed, data, rate)
        present = check_classes(data.class_totals, checks)
        return _Task(data, Cycling(epochs), valid, Scheme.of(len(data.labels), "ovr"), rate, present)


@pytree
class PerceptronModel(DualClassifier):
    """What `KernelPerceptron.fit` returns. `info.steps` counts updates, and `info.gap` wrong rows."""


@pytree
class _Task(Task):
    rate: Array
    present: Array

    is_optimum = False
    is_shift_invariant = False

    @property
    def cost(self) -> Array:
        return 2 * self.rate * self.data.weight

    def problems(self, initial: Array, included: Array) -> ClassProblems:
        return _InOrder.of(self.scheme, self.data.target, self.cost, included, initial, 0, len(included))

    def finish(self, solutions: Solutions) -> Solutions:
        reports = solutions.reports
        return Solutions(
            solutions.table, reports._replace(level=solutions.table.sum(axis=0), objective=-reports.gap)
        )

    def model(self, outcome: Outcome) -> PerceptronModel:
        return PerceptronModel(**outcome.fields, present=self.present, labels=self.data.labels)


@pytree
class _InOrder(ClassProblems):
    @staticmethod
    def row_order(rows: int) -> np.ndarray:
        return np.arange(rows, dtype=np.int32)

    def start(self, index: Array, problem: DualProblem, cells: Array, last: Array) -> Array:
        if self.initial is None:
            return jnp.zeros(len(cells))
        return jnp.where(problem.present, at_cells(self.initial, cells), 0)
