"""Support vector regression."""

from typing import Any

import jax

from kgpu.core.arrays import Array, constant, namespace
from kgpu.core.checks import Checks
from kgpu.core.pytree import pytree, replace
from kgpu.kernels.base import Kernel
from kgpu.kernels.radial import RBF
from kgpu.models.inputs import Weighed
from kgpu.models.model import PLAIN, DualModel, first_column
from kgpu.models.regressor import Regressor
from kgpu.models.row_problems import RowProblems
from kgpu.models.svm import DualLearner, checked_solver
from kgpu.models.task import Outcome, Task
from kgpu.solvers.driver import Solutions
from kgpu.solvers.method import Solver
from kgpu.solvers.smo import SMO


@pytree
class SVR(DualLearner):
    """Support vector regression: minimise |w|^2 / 2 + C sum_i weight_i max(0, |y_i - f(x_i)| - epsilon)."""

    kernel: Kernel = RBF()
    C: Any = 1.0
    epsilon: Any = 0.1
    solver: Solver = SMO()

    target = "values"
    cheap_fields = ("C", "epsilon")

    def task(self, data: Weighed, checks: Checks) -> Task:
        C, epsilon = (
            checks.number("C", self.C, sign="positive"),
            checks.number("epsilon", self.epsilon, sign="non-negative"),
        )
        return _Task(
            single_target(data), checked_solver(self.solver, checks), checks.passed, PLAIN, C, epsilon
        )


def single_target(data: Weighed) -> Weighed:
    if data.target.size != len(data.target):
        raise ValueError(
            f"y must have one target per row, but has shape {data.target.shape}: use jax.vmap for many"
        )
    return replace(data, target=data.target.ravel())


@pytree
class SVRModel(DualModel, Regressor):
    """What `SVR.fit` and `NuSVR.fit` return.

    Attributes:
        epsilon: the half-width of the tube, inside which errors cost nothing.
    """

    epsilon: Array

    def predict(self, X: Any) -> jax.Array:
        return self._evaluate(X, first_column)


@pytree
class RegressionTask(Task):
    C: Array

    @property
    def cost(self) -> Array:
        return self.C * self.data.weight

    @property
    def centre(self) -> Array:
        """The solver sees targets about their middle, so that an offset costs no digits."""
        xp, target, counts = namespace(self.data), constant(self.data.target), self.data.weight > 0
        return (xp.where(counts, target, -xp.inf).max() + xp.where(counts, target, xp.inf).min()) / 2

    @property
    def centred(self) -> Array:
        return self.data.target - self.centre


@pytree
class _Task(RegressionTask):
    """A row has one variable, of either sign, and the tube is a cost on its size."""

    epsilon: Array

    def problems(self, initial: Array, included: Array) -> RowProblems:
        cost = self.cost[:, None]
        return replace(RowProblems.of(self.centred, -cost, cost, included, initial, None), tube=self.epsilon)

    def finish(self, solutions: Solutions) -> Solutions:
        return solutions._replace(
            reports=solutions.reports._replace(level=solutions.reports.level + self.centre)
        )

    def model(self, outcome: Outcome) -> SVRModel:
        return SVRModel(**outcome.fields, epsilon=self.epsilon)
