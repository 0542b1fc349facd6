"""From an SVM's checked input to its model: alone, or under any transformation."""

import abc
from typing import Any, ClassVar

import numpy as np

from kgpu.core.arrays import Array, constant, is_traced, namespace, scatter_rows
from kgpu.core.derivatives import is_differentiated, is_only_batched, with_scaled_tangents
from kgpu.core.placement import fetch
from kgpu.core.precision import Double, default_float
from kgpu.core.pytree import pytree, replace, static
from kgpu.core.seal import in_float64
from kgpu.gram.precision import SMALL, Precision, if_known
from kgpu.kernels.precomputed import Precomputed
from kgpu.models.class_problems import Scheme
from kgpu.models.expansion import Expansion
from kgpu.models.inputs import Weighed
from kgpu.models.learner import Fitted
from kgpu.models.model import model_fields, origin_for, points_of
from kgpu.models.twins import Twins
from kgpu.solvers.derivative import differentiable
from kgpu.solvers.driver import Family, Solutions, solve
from kgpu.solvers.loop import Report
from kgpu.solvers.method import Solver
from kgpu.solvers.problem import Problems
from kgpu.solvers.status import Info, Status


@pytree
class Task(abc.ABC):
    """An SVM's checked input. Its methods run inside `in_float64`."""

    data: Weighed
    solver: Solver
    valid: Array
    scheme: Scheme = static()

    # Whether the answer is an optimum, and so has derivatives and does not depend on the way there.
    is_optimum: ClassVar[bool] = True

    @property
    def is_shift_invariant(self) -> bool:
        """Whether moving every row alike only moves a linear model."""
        return True

    @property
    def table_columns(self) -> int:
        return self.scheme.columns

    @property
    def weights(self) -> Any:
        """Whatever may make a row's cost zero."""
        return self.data.weight

    @property
    def cost(self) -> Array:
        """The most that each row's coefficients may be in size. It is in proportion to the weight."""
        return self.data.weight

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The same for a coefficient that is negative, and for one that is positive."""
        return self.cost, self.cost

    @abc.abstractmethod
    def problems(self, initial: Array, included: Array) -> Problems:
        """The dual problems on the `included` rows. `initial` is a warm start's coefficients, or None."""

    def finish(self, solutions: Solutions) -> Solutions:
        """From the solver's table and levels to the model's coefficients and intercepts."""
        return solutions

    def decisions(self, values: Array) -> Array:
        """From a column of values for each problem to what the model's `decision_function` would give."""
        return values[:, 0]

    @abc.abstractmethod
    def model(self, outcome: "Outcome") -> Any: ...

    @property
    def origin(self) -> Array:
        return origin_for(self.data.kernel, self.data.X, self.data.weight, self.is_shift_invariant)

    @property
    def training(self) -> Array:
        """The rows that the solver sees."""
        return self.data.X if (origin := self.origin) is None else self.data.X - origin


class Outcome:
    """The parts of a model that every SVM makes from its solutions in the same way.

    Attributes:
        fields: those of `Model`. Under a transformation the expansion lacks its kernel and points, which
            need not cross the border again.
        decisions: the decision values of the training rows, if the solver had them.
    """

    def __init__(
        self, task: Task, solutions: Solutions, traced_as: np.dtype | None, dormant: Array = None
    ) -> None:
        """`traced_as` is the caller's float type under a transformation, where a model keeps every row."""
        data, scheme, is_compact = task.data, task.scheme, traced_as is None
        rows = len(data.weight)
        table, reports, products = task.finish(solutions._replace(table=solutions.table[:rows]))
        xp, status, steps = namespace(table), reports.status.max(), reports.steps.sum()
        support = np.flatnonzero(table.any(axis=1)) if is_compact else xp.arange(rows)
        kept = support if is_compact else slice(None)
        if traced_as is not None:  # The model must survive in that type.
            largest, limits = xp.abs(table).max(), np.finfo(traced_as)
            is_lost = (largest > limits.max) | ((largest > 0) & (largest < limits.tiny / limits.eps**2))
            status, steps = xp.where(is_lost, Status.OVERFLOW, status), xp.minimum(steps, 2**31 - 1)
        status = xp.where(task.valid, status, Status.INVALID_INPUT).astype(np.int32)
        failure = xp.where(status >= Status.OVERFLOW, np.nan, 1.0)  # As a factor, it spoils derivatives too.

        careful = reports.careful.max().astype(np.int32)
        is_narrow = np.finfo(np.float32).eps * reports.rounding.max() <= task.solver.tol / 2
        coef, points = table[kept], fetch(points_of(data.kernel, data.X), kept)
        group = (data.target[kept] if scheme.pairwise else 0 * support).astype(np.int32)
        expansion = Expansion(
            kernel=data.kernel,
            points=points,
            coef=coef,
            group=group,
            dormant=dormant,
            precision=xp.where(is_narrow & (careful == Precision.WIDE), Precision.NARROW, careful).astype(
                np.int32
            ),
            careful=careful,
            groups=scheme.groups,
            is_small=rows < SMALL,
        )
        self.reports, self.squared_norms = reports, reports.squared_norm * failure
        gap, objective = reports.gap.max() * failure, reports.objective.sum() * failure
        info = Info(status, gap, objective, steps.astype(np.int64))
        self.fields = model_fields(
            data, scheme, task.origin, support, expansion, reports.level * failure, info
        )
        if not is_compact:
            self.fields["expansion"] = replace(self.fields["expansion"], kernel=None, points=None)
        self.decisions = None
        if products is not None and not scheme.pairwise:
            self.decisions = task.decisions(products[:rows] + reports.level)


def fit_task(task: Task, warm: tuple[Array, Double] | None, progress: bool | None) -> Any:
    """The model for `task`. `warm` is the support and coefficients of one to start from."""
    if not is_traced(task, warm):
        return in_float64(fit_known, task, warm, progress).model
    budget = task.solver.budget
    if is_only_batched((task, warm)):  # One crossing of the border, which costs as much as a small fit.
        model = in_float64(_solve_and_finish, task, warm, progress, default_float(), lockstep=budget)
    else:
        solutions = in_float64(
            _solve, *constant((task, warm)), is_differentiated(task), progress, lockstep=budget
        )
        careful = None if is_traced(solutions) else if_known(Report(*solutions.reports.value).careful)
        model = in_float64(
            _finish, task, solutions, is_differentiated(task.weights), careful, default_float()
        )
    points = points_of(task.data.kernel, task.data.X)
    points = Double(points) if isinstance(points, np.ndarray) else points
    return replace(model, expansion=replace(model.expansion, kernel=task.data.kernel, points=points))


def fit_known(task: Task, warm: tuple[Array, Array] | None, progress: bool | None) -> Fitted:
    """`fit_task` for known values. Call this inside `in_float64`."""
    return fitted(task, _solutions(task, warm, np.False_, progress))


def fitted(task: Task, solutions: Solutions) -> Fitted:
    """The model for a known task and its solutions. Call this inside `in_float64`."""
    outcome = Outcome(task, solutions, None)
    return Fitted(task.model(outcome), outcome.decisions, outcome.reports.steps)


def _solutions(
    task: Task, warm: tuple[Array, Array] | None, tight: Array, progress: bool | None
) -> Solutions:
    data, merged, twins = task.data, task, None
    initial = None if warm is None else scatter_rows(len(data.weight), warm[0], warm[1].astype(np.float64))
    if (
        task.is_optimum
        and isinstance(data.X, np.ndarray)
        and task.valid
        and not isinstance(data.kernel, Precomputed)
    ):
        twins = Twins.find(data.X, data.target, data.weight)
    if twins:
        merged = replace(task, data=replace(data, weight=twins.merge(data.weight)))
        initial = None if initial is None else twins.merge(initial)
    problems = merged.problems(initial, merged.data.weight > 0)
    solutions = solve(task.solver, Family(data.kernel, task.training, problems), task.valid, tight, progress)
    return solutions._replace(table=twins.deal(solutions.table, *task.bounds)) if twins else solutions


def _solve_and_finish(
    task: Task, warm: tuple[Array, Array] | None, progress: bool | None, dtype: np.dtype
) -> Any:
    solutions = _solutions(task, warm, np.False_, progress)._replace(products=None)
    return task.model(Outcome(task, solutions, dtype, np.zeros(len(task.data.weight), bool)))


def _solve(*args: Any) -> Solutions:
    table, reports, _ = _solutions(*args)
    return Solutions(Double(table), Double(namespace(table).stack(reports)))  # type: ignore[arg-type]


def _finish(
    task: Task, solutions: Solutions, weight_moves: Array, careful: Precision | None, dtype: np.dtype
) -> Any:
    solutions, weight = solutions._replace(reports=Report(*solutions.reports)), task.data.weight
    dormant = weight_moves & (task.cost == 0)
    if is_traced(task):  # A fit that failed has no support vectors, through which a NaN could pass.
        has_model = task.valid & (solutions.reports.status.max() < Status.OVERFLOW)
        task = with_scaled_tangents(task, namespace(task).where(has_model, 1.0, np.nan))
    if is_traced(task) and task.is_optimum:
        problems = task.problems(None, (weight > 0) | dormant)
        solutions = differentiable(task.solver, task.data.kernel, task.training, problems, solutions, careful)
    return task.model(Outcome(task, solutions, dtype, dormant))
