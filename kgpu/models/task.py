"""From an SVM's checked input to its model: alone, under any transformation, or many on one Gram matrix."""

import abc
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kgpu.core.arrays import Array, constant, is_traced, namespace, scatter_rows, size_class
from kgpu.core.derivatives import is_differentiated
from kgpu.core.precision import Double, default_float
from kgpu.core.pytree import fingerprint, replace
from kgpu.core.seal import in_float64
from kgpu.core.threads import count_sharers
from kgpu.gram.precision import SMALL, Precision, if_known
from kgpu.kernels.base import Kernel
from kgpu.kernels.custom import Precomputed
from kgpu.models.expansion import Expansion
from kgpu.models.learner import Fitted
from kgpu.models.twins import Twins
from kgpu.solvers.chain import Chain
from kgpu.solvers.derivative import differentiable
from kgpu.solvers.driver import Report, Solutions, solve
from kgpu.solvers.method import Solver
from kgpu.solvers.problem import Problems
from kgpu.solvers.status import Info, Status

# The most fits in one chain, and the share of the memory budget that their coefficients may take.
CHAIN_LINKS = 64
CHAIN_SHARE = 1 / 8


class Task(abc.ABC):
    """An SVM's checked input, as a pytree. Its methods run inside `in_float64`, where `X` is an array."""

    kernel: Kernel
    solver: Solver
    X: Any
    target: Array  # class indices, or values
    weight: Array
    valid: Array

    @property
    def origin(self) -> Array:
        """What to subtract from the rows before the solver sees them, or None."""
        return None

    @property
    def training(self) -> Array:
        return self.X if (origin := self.origin) is None else self.X - origin

    @property
    def table_columns(self) -> int:
        return 1

    @property
    @abc.abstractmethod
    def cost(self) -> Array:
        """The most that each row's coefficients may be in size. It is in proportion to the weight."""

    @abc.abstractmethod
    def problems(self, initial: Array, included: Array) -> Problems:
        """The dual problems on the `included` rows. `initial` is the table of a warm start, or None."""

    @abc.abstractmethod
    def model(self, outcome: "Outcome") -> Any:
        """The model, which has an `expansion` and an `info`."""

    def decisions(self, model: Any, products: Array, reports: Report) -> Array:
        """The model's decision values on the training rows, if K b gives them; else None."""
        return None


class Outcome:
    """The parts of a model that every SVM makes from its solutions in the same way.

    Attributes:
        failure: 1, or NaN if there is no model. As a factor, it spoils derivatives too.
    """

    def __init__(
        self, task: Task, solutions: Solutions, traced_as: np.dtype | None, dormant: Array = None
    ) -> None:
        """`traced_as` is the caller's float type under a transformation, where a model keeps every row."""
        self._task, self._dormant = task, dormant
        self._is_compact, self.reports = traced_as is None, solutions.reports
        table, status = solutions.table[: len(task.X)], self.reports.status.max()
        xp, steps = namespace(table), self.reports.steps.sum()
        self.support = np.flatnonzero(table.any(axis=1)) if self._is_compact else xp.arange(len(table))
        self.coef = table[self.support] if self._is_compact else table
        if traced_as is not None:  # The model must survive in that type.
            largest, limits = xp.abs(table).max(), np.finfo(traced_as)
            is_lost = (largest > limits.max) | ((largest > 0) & (largest < limits.tiny / limits.eps**2))
            status = xp.where(task.valid, xp.where(is_lost, Status.OVERFLOW, status), Status.INVALID_INPUT)
            steps = xp.minimum(steps, 2**31 - 1)
        self.failure = xp.where(status >= Status.OVERFLOW, np.nan, 1.0)
        gap, objective = self.reports.gap.max() * self.failure, self.reports.objective.sum() * self.failure
        self.info = Info(status.astype(np.int32), gap, objective, steps.astype(np.int64))

    def expansion(self, group: Array, groups: int) -> Expansion:
        """Under a transformation it lacks the kernel and points, which need not cross the border again."""
        task, careful = self._task, self.reports.careful.max().astype(np.int32)
        is_narrow = np.finfo(np.float32).eps * self.reports.rounding.max() <= task.solver.tol / 2
        precision = namespace(careful).where(
            is_narrow & (careful == Precision.WIDE), Precision.NARROW, careful
        )
        return Expansion(
            kernel=task.kernel if self._is_compact else None,  # type: ignore[arg-type]
            points=Double(_points(task.kernel, task.X)[self.support]) if self._is_compact else None,  # type: ignore[arg-type]
            coef=Double(self.coef),
            group=group.astype(np.int32),
            dormant=self._dormant,
            precision=precision.astype(np.int32),
            careful=careful,
            groups=groups,
            is_small=len(task.X) < SMALL,
        )


def _points(kernel: Kernel, X: Any) -> Any:
    return np.zeros((X.shape[0], 0), np.float32) if isinstance(kernel, Precomputed) else X


def fit_task(task: Task, warm: tuple[Array, Double] | None, progress: bool | None) -> Any:
    """The model for `task`. `warm` is the support and coefficients of one to start from."""
    if not is_traced(task, warm):
        return in_float64(_fit_known, task, warm, progress)
    solutions = in_float64(_solve, *constant((task, warm)), is_differentiated(task), progress)
    careful = None if is_traced(solutions) else if_known(Report(*solutions.reports.value).careful)
    model = in_float64(_finish, task, solutions, is_differentiated(task.weight), careful, default_float())
    points = _points(task.kernel, task.X)
    points = points if isinstance(points, Double) else Double(points)
    return replace(model, expansion=replace(model.expansion, kernel=task.kernel, points=points))


def _fit_known(task: Task, warm: tuple[Array, Array] | None, progress: bool | None) -> Any:
    return _model(task, _solutions(task, warm, np.False_, progress))


def _model(task: Task, solutions: Solutions) -> Any:
    return task.model(Outcome(task, solutions, None))


def _solutions(
    task: Task, warm: tuple[Array, Array] | None, tight: Array, progress: bool | None
) -> Solutions:
    initial = None if warm is None else scatter_rows(len(task.X), warm[0], warm[1].astype(np.float64))
    whole, twins = task, None
    if not is_traced(task) and task.valid and not isinstance(task.kernel, Precomputed):
        twins = Twins.find(task.X, task.target, task.weight)
    if twins:
        task, initial = (
            replace(task, weight=twins.merge(task.weight)),
            None if initial is None else twins.merge(initial),
        )
    problems = task.problems(initial, task.weight > 0)
    solutions = solve(task.solver, task.kernel, task.training, problems, task.valid, tight, progress)
    return solutions._replace(table=twins.deal(solutions.table, whole.cost)) if twins else solutions


def _solve(*args: Any) -> Solutions:
    table, reports, _ = _solutions(*args)
    return Solutions(Double(table), Double(namespace(table).stack(reports)))  # type: ignore[arg-type]


def _finish(
    task: Task, solutions: Solutions, weight_moves: Array, careful: Precision | None, dtype: np.dtype
) -> Any:
    solutions, dormant = (
        solutions._replace(reports=Report(*solutions.reports)),
        weight_moves & (task.weight == 0),
    )
    if is_traced(task):
        problems = task.problems(None, (task.weight > 0) | dormant)
        solutions = differentiable(task.solver, task.kernel, task.training, problems, solutions, careful)
    return task.model(Outcome(task, solutions, dtype, dormant))


def fit_runs(runs: Sequence[Sequence[Task]], many: bool) -> Iterator[Fitted]:
    """The models for known tasks on one X, with one solver. Each task of a run starts from the one before.

    Runs with the same Gram matrix share its values. `many` is as in `Learner.fit_each`.
    """
    for _, alike in itertools.groupby(runs, lambda run: in_float64(_gram_key, run[0])):
        links = [(task, at > 0) for run in alike for at, task in enumerate(run)]
        first = links[0][0]
        if len(links) == 1 and not many:
            # A warm start from nothing, so that warm starts which follow find their program compiled.
            nothing = np.zeros(0, int), Double(np.zeros((0, first.table_columns)))
            yield Fitted(fit_task(first, nothing, False))
            continue
        budget = CHAIN_SHARE * first.solver.memory_mb * 2**20 / count_sharers()
        room = int(
            np.clip(budget / (8 * size_class(len(first.weight)) * (first.table_columns + 2)), 1, CHAIN_LINKS)
        )
        for start in range(0, len(links), room):
            tasks, is_warm = zip(*links[start : start + room], strict=True)
            solutions = in_float64(_solve_chain, tasks, is_warm, room)
            yield from (in_float64(_fitted, *pair) for pair in zip(tasks, solutions, strict=True))


def _fitted(task: Task, solutions: Solutions) -> Fitted:
    model, products = _model(task, solutions), solutions.products
    return Fitted(
        model, None if products is None else task.decisions(model, products[: len(task.X)], solutions.reports)
    )


def _gram_key(task: Task) -> Any:
    return fingerprint((task.kernel, task.origin))


def _solve_chain(tasks: Sequence[Task], is_warm: Sequence[bool], room: int) -> list[Solutions]:
    included, first = np.any([task.weight > 0 for task in tasks], axis=0), tasks[0]
    chain = Chain.of([task.problems(None, included) for task in tasks], is_warm, room)
    table, reports, products = solve(
        first.solver, first.kernel, first.training, chain, True, np.False_, False
    )
    tables = table.reshape(room, *chain.shape)
    products = products.reshape(tables.shape) if products is not None and included.all() else [None] * room
    return [
        Solutions(tables[at], Report(*(part[at :: len(tasks)] for part in reports)), products[at])
        for at in range(len(tasks))
    ]
