"""Many known tasks on one X, with as much shared between them as the device can use."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kgpu.core.arrays import size_class
from kgpu.core.devices import choices
from kgpu.core.lockstep import even_width, room_for_fits
from kgpu.core.placement import mesh_of
from kgpu.core.precision import Double
from kgpu.core.pytree import fingerprint
from kgpu.core.seal import in_float64
from kgpu.core.threads import count_sharers
from kgpu.models.learner import Fitted
from kgpu.models.task import Task, fit_task, fitted
from kgpu.solvers.chain import Bundle, Chain
from kgpu.solvers.driver import Family, Solutions, solve_together
from kgpu.solvers.loop import Report

# The most fits in one chain, and the share of the memory budget that their coefficients may take.
CHAIN_LINKS = 64
CHAIN_SHARE = 1 / 8


def fit_runs(runs: Sequence[Sequence[Task]], many: bool) -> Iterator[Fitted]:
    """The models for tasks with one solver, and kernels of one shape. `many` is as in `Learner.fit_each`.

    Each task of a run is a good start for the next.
    """
    if choices().lanes > 1:
        return _in_bundles([task for run in runs for task in run])
    links = [
        (task, at > 0 and not task.data.kernel.is_indefinite) for run in runs for at, task in enumerate(run)
    ]
    return _in_chains(links, many)


def _in_chains(links: Sequence[tuple[Task, bool]], many: bool) -> Iterator[Fitted]:
    """One after another. Neighbours with the same Gram matrix share its values."""
    for _, group in itertools.groupby(links, lambda link: in_float64(_matrix_key, link[0])):
        alike = list(group)
        first = alike[0][0]
        if not _can_share(first) or (len(alike) == 1 and not many):
            yield from (_alone(task) for task, _ in alike)
            continue
        room = _room(first, CHAIN_LINKS)
        for start in range(0, len(alike), room):
            tasks, is_warm = zip(*alike[start : start + room], strict=True)
            solutions = in_float64(_solve, Chain, [tasks], is_warm, room)[0]
            yield from (in_float64(fitted, *pair) for pair in zip(tasks, solutions, strict=True))


def _in_bundles(tasks: Sequence[Task]) -> Iterator[Fitted]:
    """In lockstep and each from zero: a bundle for each Gram matrix, and a stack of those."""
    X, solver = tasks[0].data.X.value, tasks[0].solver
    most = 1 if mesh_of(X) else room_for_fits(solver.budget, X.nbytes + 2 * tasks[0].data.weight.nbytes)
    room = even_width(len(tasks), _room(tasks[0], choices().lanes))
    for start in range(0, len(tasks), room):
        part = tasks[start : start + room]
        bundles: dict[Any, list[Task]] = {}
        found: dict[Task, Solutions] = {}
        for task in filter(_can_share, part):
            bundles.setdefault(in_float64(_matrix_key, task), []).append(task)
        waiting = list(bundles.values())
        while waiting:
            stack, waiting = waiting[: (width := even_width(len(waiting), most))], waiting[width:]
            length = max(map(len, stack))
            stack = [bundle + bundle[-1:] * (length - len(bundle)) for bundle in stack]
            solved = in_float64(_solve, Bundle, stack, [False] * length, length)
            found |= dict(zip(itertools.chain(*stack), itertools.chain(*solved), strict=True))
        yield from (in_float64(fitted, task, found[task]) if task in found else _alone(task) for task in part)


def _can_share(task: Task) -> bool:
    return bool(task.valid and task.is_optimum)


def _alone(task: Task) -> Fitted:
    # A warm start from nothing, so that warm starts which follow find their program compiled.
    return Fitted(fit_task(task, (np.zeros(0, int), Double(np.zeros((0, task.scheme.columns)))), False))


def _room(task: Task, most: int) -> int:
    """How many fits' tables to hold at once."""
    each = 8 * size_class(len(task.data.weight)) * (2 * task.table_columns + 2)
    return int(np.clip(CHAIN_SHARE * task.solver.budget / count_sharers() / each, 1, most))


def _matrix_key(task: Task) -> Any:
    return fingerprint((task.data.kernel, task.origin, task.solver, task.valid))


def _solve(
    kind: type[Chain], stack: Sequence[Sequence[Task]], is_warm: Sequence[bool], room: int
) -> list[list[Solutions]]:
    """Each list of tasks has one Gram matrix."""
    first, count = stack[0][0], len(is_warm)
    included = np.any([task.data.weight > 0 for tasks in stack for task in tasks], axis=0)
    families = [
        Family(
            tasks[0].data.kernel,
            tasks[0].training,
            kind.of([task.problems(None, included) for task in tasks], is_warm, room),
        )
        for tasks in stack
    ]

    def link(solutions: Solutions, at: int) -> Solutions:
        reports = Report(*(part[at::count] for part in solutions.reports))
        table, products = (
            part.reshape(room, -1, part.shape[1])[at] for part in (solutions.table, solutions.products)
        )
        # They stand in for predictions, so they must cover every row and be as exact.
        is_usable = included.all() and reports.blur.max() <= first.solver.tol / 2
        return Solutions(table, reports, products if is_usable else None)

    return [[link(each, at) for at in range(count)] for each in solve_together(first.solver, families)]
