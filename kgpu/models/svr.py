"""Support vector regression."""

from typing import Any

from kgpu.core.arrays import Array, constant, namespace
from kgpu.core.checks import Checks
from kgpu.core.pytree import pytree, replace
from kgpu.kernels.base import Kernel
from kgpu.kernels.radial import RBF
from kgpu.models.inputs import Weighed
from kgpu.models.model import PLAIN, DualModel
from kgpu.models.regressor import Regressor
from kgpu.models.row_problems import RowProblems
from kgpu.models.svm import DualLearner, checked_solver
from kgpu.models.task import Outcome, Task
from kgpu.solvers.auto import Auto
from kgpu.solvers.driver import Solutions
from kgpu.solvers.method import Solver


@pytree
class SVR(DualLearner):
    """Support vector regression: minimise |w|^2 / 2 + C sum_i weight_i max(0, |y_i - f(x_i)| - epsilon)."""

    kernel: Kernel = RBF()
    C: Any = 1.0
    epsilon: Any = 0.1
    solver: Solver = Auto()

    target = "values"
    cheap_fields = ("C", "epsilon")

    def task(self, data: Weighed, checks: Checks) -> Task:
        C, epsilon = (
            checks.number("C", self.C, sign="positive"),
            checks.number("epsilon", self.epsilon, sign="non-negative"),
        )
        data = single_target(data)
        return _Task(data, solver_for_target(self.solver, data, checks), checks.passed, PLAIN, C, epsilon)


def solver_for_target(solver: Any, data: Weighed, checks: Checks) -> Solver:
    """A gap is in the units of y. Where all of y spans less than one, `tol` is a share of that span."""
    solver, (least, most) = checked_solver(solver, checks), _target_range(data)
    span = most - least
    return replace(solver, tol=solver.tol * namespace(span).where((span > 0) & (span < 1), span, 1))


def _target_range(data: Weighed) -> tuple[Array, Array]:
    target, weight = constant((data.target, data.weight))
    xp = namespace(target, weight)
    return xp.where(weight > 0, target, xp.inf).min(), xp.where(weight > 0, target, -xp.inf).max()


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


@pytree
class RegressionTask(Task):
    C: Array

    @property
    def cost(self) -> Array:
        return self.C * self.data.weight

    @property
    def centre(self) -> Array:
        """The solver sees targets about their middle, so that an offset costs no digits."""
        return sum(_target_range(self.data)) / 2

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
