"""The SVMs whose sums are fixed by nu: the classifier, the regressor, and the one-class model."""

from typing import Any

import numpy as np

from kgpu.core.arrays import Array, constant, is_traced, namespace
from kgpu.core.checks import Checks, check_choice
from kgpu.core.labels import Labels
from kgpu.core.pytree import pytree, replace, static
from kgpu.kernels.base import Kernel
from kgpu.kernels.radial import RBF
from kgpu.models.class_problems import ClassProblems, Scheme
from kgpu.models.inputs import Weighed, check_classes
from kgpu.models.model import PLAIN, Model
from kgpu.models.row_problems import RowProblems
from kgpu.models.svc_model import DualClassifier, SVCModel
from kgpu.models.svm import DualLearner, checked_solver
from kgpu.models.svr import RegressionTask, SVRModel, single_target, solver_for_target
from kgpu.models.task import Outcome, Task
from kgpu.solvers.auto import Auto
from kgpu.solvers.driver import Solutions
from kgpu.solvers.method import Solver
from kgpu.solvers.problem import SAFETY
from kgpu.solvers.status import Status

# With nu below one row, tol is relative to the coefficients' sum, and this much less, as the intercept is.
SMALL_NU_TOL = 0.01


def _checked_nu(nu: Any, checks: Checks) -> Array:
    nu = checks.number("nu", nu, sign="positive")
    checks.require(constant(nu) <= 1, f"nu must be at most 1, but is {constant(nu)}")
    return nu


def _solver_for(solver: Any, nu: Array, data: Weighed, checks: Checks) -> Solver:
    """The coefficients sum to nu times the weight. Where that is small, so is every gradient, and tol too."""
    solver, total = checked_solver(solver, checks), constant(nu) * constant(data.weight).sum()
    return replace(solver, tol=solver.tol * namespace(total).where(total < 1, total * SMALL_NU_TOL, 1))


@pytree
class NuSVC(DualLearner):
    """Support vector classification, with at most a share `nu` of the rows inside the margin or wrong, and at
    least that share support vectors.

    Attributes:
        nu: at most twice the smaller class's share of each two-class problem.
        multiclass: "ovo" (one against one, as LIBSVM) or "ovr" (one against the rest).
    """

    kernel: Kernel = RBF()
    nu: Any = 0.5
    multiclass: str = static(default="ovo")
    solver: Solver = Auto()

    target = "classes"
    cheap_fields = ("nu",)

    def task(self, data: Weighed, checks: Checks) -> Task:
        check_choice("multiclass", self.multiclass, ("ovo", "ovr"))
        nu, totals = _checked_nu(self.nu, checks), constant(data.class_totals)
        scheme, present, xp = (
            Scheme.of(len(totals), self.multiclass),
            check_classes(totals, checks),
            namespace(totals),
        )
        least = xp.where(present, totals, np.inf).min()
        most = 2 * least / (least + totals.max() if scheme.pairwise else totals.sum())
        digits = "" if is_traced(most) else ".6g"
        checks.suit(
            constant(nu) <= most * (1 + 1e-7 * is_traced(nu, most) + 1e-12),
            f"nu is infeasible for these class sizes: the largest feasible nu is {most:{digits}}",
        )
        variables = ClassProblems.most_variables(scheme, data.target)
        return _ClassTask(
            data, _solver_for(self.solver, nu, data, checks), checks.passed, scheme, nu, present, variables
        )


@pytree
class _ClassTask(Task):
    nu: Array
    present: Array
    variables: int = static()

    def problems(self, initial: Array, included: Array) -> ClassProblems:
        problems = ClassProblems.of(
            self.scheme, self.data.target, self.cost, included, initial, 2, self.variables
        )
        return replace(problems, nu=self.nu)

    def finish(self, solutions: Solutions) -> Solutions:
        """Scale each problem's solution so that its free vectors are at +-1."""
        reports, xp = solutions.reports, namespace(solutions.table)
        is_posed = self.scheme.is_posed(self.present)
        half_width = xp.where(is_posed, (reports.level - reports.last_level) / 2, 1)
        is_lost = half_width <= self.solver.tol / 2
        half_width = xp.where(is_lost, self.solver.tol / 2, half_width)
        reports = reports._replace(
            status=xp.where(
                is_lost & (reports.status == Status.CONVERGED), Status.NOT_SEPARABLE, reports.status
            ),
            level=(reports.level + reports.last_level) / 2 / half_width,
            squared_norm=reports.squared_norm / half_width**2,
            rounding=reports.rounding / half_width,
        )
        scale = self.scheme.by_cell(half_width, self.data.target)
        return Solutions(solutions.table / scale, reports)

    def model(self, outcome: Outcome) -> SVCModel:
        return SVCModel(
            **outcome.fields,
            present=self.present,
            labels=self.data.labels,
            squared_norms=outcome.squared_norms,
        )


@pytree
class NuSVR(DualLearner):
    """Support vector regression that finds its own tube, with at most a share `nu` of the rows outside it."""

    kernel: Kernel = RBF()
    nu: Any = 0.5
    C: Any = 1.0
    solver: Solver = Auto()

    target = "values"
    cheap_fields = ("C", "nu")

    def task(self, data: Weighed, checks: Checks) -> Task:
        nu, C = _checked_nu(self.nu, checks), checks.number("C", self.C, sign="positive")
        data = single_target(data)
        return _RegressionTask(
            data, solver_for_target(self.solver, data, checks), checks.passed, PLAIN, C, nu
        )


@pytree
class _RegressionTask(RegressionTask):
    """A row has two variables, one for each sign, in the two columns of the table."""

    nu: Array

    table_columns = 2

    def problems(self, initial: Array, included: Array) -> RowProblems:
        xp, cost = namespace(self.cost), self.cost
        if initial is not None:
            initial = xp.concatenate([xp.maximum(initial[:, :1], 0), xp.minimum(initial[:, :1], 0)], axis=1)
        bounds = xp.stack([0 * cost, -cost], axis=1), xp.stack([cost, 0 * cost], axis=1)
        return RowProblems.of(
            self.centred, *bounds, included, initial, self.nu * cost.sum() / 2 * np.array([1, -1])
        )

    def finish(self, solutions: Solutions) -> Solutions:
        reports = solutions.reports
        level, tube = (reports.level + reports.last_level) / 2, (reports.level - reports.last_level) / 2
        products = None if solutions.products is None else solutions.products[:, :1]
        return Solutions(
            solutions.table.sum(axis=1, keepdims=True),
            reports._replace(level=level + self.centre, last_level=tube),
            products,
        )

    def model(self, outcome: Outcome) -> SVRModel:
        return SVRModel(**outcome.fields, epsilon=outcome.reports.last_level[0])


@pytree
class OneClassSVM(DualLearner):
    """A region that holds most of the rows: at most a share `nu` of them lie outside it. It needs no y."""

    kernel: Kernel = RBF()
    nu: Any = 0.5
    solver: Solver = Auto()

    target = None
    cheap_fields = ("nu",)

    def task(self, data: Weighed, checks: Checks) -> Task:
        nu = _checked_nu(self.nu, checks)
        return _OneClassTask(data, _solver_for(self.solver, nu, data, checks), checks.passed, PLAIN, nu)


@pytree
class _OneClassTask(Task):
    nu: Array

    is_shift_invariant = False

    def problems(self, initial: Array, included: Array) -> RowProblems:
        cost = self.cost[:, None]
        return RowProblems.of(0 * cost[:, 0], 0 * cost, cost, included, initial, self.nu * cost.sum(axis=0))

    def finish(self, solutions: Solutions) -> Solutions:
        """Raise the decisions by what they may be off, so that every row on the boundary is inside."""
        reports, xp = solutions.reports, namespace(solutions.reports, self.solver)
        error = reports.gap + SAFETY * (reports.blur + np.finfo(np.float32).eps * reports.rounding)
        slack = constant(xp.minimum(error + np.finfo(np.float32).tiny, 2 * self.solver.tol))
        return solutions._replace(reports=reports._replace(level=reports.level + slack))

    def model(self, outcome: Outcome) -> "OneClassModel":
        return OneClassModel(**outcome.fields, **one_class_fields())


def one_class_fields() -> dict[str, Any]:
    return {"present": np.ones(2, bool), "labels": Labels((-1, 1), np.dtype(int))}


@pytree
class OneClassModel(DualClassifier):
    """What `OneClassSVM.fit` returns. It predicts 1 where decisions are positive, and -1 outside."""

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """The accuracy against labels of 1 and -1. Without y, the share of the rows that are inside."""
        return super().score(X, np.ones(np.shape(X)[0], int) if y is None else y, sample_weight)

    def _describe(self) -> str:
        return Model._describe(self)
