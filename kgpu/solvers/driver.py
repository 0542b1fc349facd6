"""Running a solver over families of problems: how many at once, and for how long at a time.

Under a transformation the loop runs to its end. Otherwise Python calls it for a fraction of a second at a
time, which is what lets a fit show progress, stop on Ctrl-C, and use a thread per core.
"""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array, is_traced
from kgpu.core.compile import program
from kgpu.core.devices import choices
from kgpu.core.lockstep import even_width, highest
from kgpu.core.placement import mesh_of, placed
from kgpu.core.progress import Progress
from kgpu.core.scope import float64_scope
from kgpu.core.threads import count_sharers, count_threads, heed_stop, spread
from kgpu.gram.lattice import Lattice
from kgpu.gram.operator import Gram
from kgpu.gram.precision import SMALL
from kgpu.kernels.base import Kernel
from kgpu.solvers.loop import Job, Plan, Report, advance, blank_run, retire
from kgpu.solvers.method import Solver
from kgpu.solvers.problem import Problems

# The time between two returns to Python, and the work that the first stretch is allowed to find its pace.
STRETCH_SECONDS = 0.25
FIRST_STRETCH = 5e8
# Each thread takes about this many batches of problems: balance against calls.
BATCHES = 16
# Below this many variables in all, starting threads costs more than it saves.
THREADED_VARIABLES = 4096
# The share of the memory budget for a stored Gram matrix. The problems in lockstep have the rest.
STORED_SHARE = 0.6
# A lane holds about this many tiles and copies of their rows, and this many vectors.
LANE_TILES, LANE_VECTORS = 2, 64


class Family(NamedTuple):
    """Problems, with the kernel and rows of their Gram matrix."""

    kernel: Kernel
    X: Array
    problems: Problems


class Solutions(NamedTuple):
    table: Array
    reports: Report  # an entry per problem in each field
    products: Array = None  # K b in the table's layout, if the problems want it


def solve(solver: Solver, family: Family, valid: Array, tight: Array, progress: bool | None) -> Solutions:
    """Solve every problem of a family; none unless `valid`. Call this inside `in_float64`.

    `tight` says that the solutions will be differentiated.
    """
    count = family.problems.count
    if not is_traced(solver, family, valid):
        return _solve_known(solver, [family], count if valid else 0, tight, progress)[0]
    plan, job, is_stored = _prepare(solver, family, tight, count_sharers())
    # In lockstep an invalid member runs along with the others, so it must end at once.
    limits = job.limits._replace(max_steps=jnp.where(valid, job.limits.max_steps, 0))
    job = Job(_ready(job.gram, is_stored), job.problems, limits)
    run = advance(
        plan, job, blank_run(plan, job), highest(jnp.where(valid, count, 0).astype(np.int32)), np.inf
    ).run
    return _solutions(family.problems, run.table, run.reports)


def solve_together(solver: Solver, families: Sequence[Family]) -> list[Solutions]:
    """`solve` for known families of one shape. Several advance in lockstep."""
    return _solve_known(solver, families, families[0].problems.count, np.False_, False)


def _solve_known(
    solver: Solver, families: Sequence[Family], count: int, tight: Array, progress: bool | None
) -> list[Solutions]:
    problems, workers = families[0].problems, _count_workers(families[0])
    sharers = workers * count_sharers() * len(families)
    (plan, *_), jobs, (is_stored, *_) = zip(
        *(_prepare(solver, family, tight, sharers) for family in families), strict=True
    )
    if len(families) > 1:
        plan, job = plan._replace(stack=len(families)), _stack(is_stored, jobs)
    elif max(plan.method.size, jobs[0].gram.size) <= SMALL and not jobs[0].gram.mesh:
        job = jobs[0]._replace(gram=jobs[0].gram.tabulated())
    else:
        job = placed(jobs[0], jobs[0].gram.mesh)
        # Small problems survey their rows inside the one program, to save compiling a second.
        if is_stored or job.gram.mesh or solver.uses_float32(problems, sharers):
            job = job._replace(gram=_ready(job.gram, is_stored))
    table, reports = _supervise(plan, job, problems, count, workers, Progress(progress, "fit"))
    parts = zip(table, reports, strict=True) if plan.stack else [(table, reports)]
    return [_solutions(problems, *part) for part in parts]


def _prepare(solver: Solver, family: Family, tight: Array, sharers: int) -> tuple[Plan, Job, bool]:
    """The plan and the job, and whether to store the Gram matrix."""
    kernel, X, problems = family
    lattice = Lattice.find(kernel, X) if len(X) >= SMALL else None
    gram = Gram.of(kernel, X, problems.largest, solver.uses_float32(problems, sharers), lattice)
    method, budget = solver.method(problems, gram, sharers), solver.budget / sharers
    height, width = method.tile
    lane = 8 * (LANE_TILES * height * (width + gram.features) + LANE_VECTORS * method.size)
    is_stored = width < method.size and gram.is_worth_storing(problems.largest, STORED_SHARE * budget)
    room = (1 - is_stored * STORED_SHARE) * budget / lane
    lanes = even_width(problems.count, min(choices().lanes / sharers, room))
    return Plan(method, lanes), Job(gram, problems, solver.limits(problems.largest, tight)), is_stored


def _ready(gram: Gram, is_stored: bool) -> Gram:
    return gram.surveyed().stored() if is_stored else gram.surveyed()


@program(static_argnums=0)
def _stack(is_stored: bool, jobs: Sequence[Job]) -> Job:
    job = jax.tree.map(lambda *leaves: jnp.stack(leaves), *jobs)
    return job._replace(gram=jax.lax.map(lambda gram: _ready(gram, is_stored), job.gram))


def _solutions(problems: Problems, table: Array, reports: Array) -> Solutions:
    coef, *products = (column.reshape(problems.table_shape) for column in table.T)
    return Solutions(coef, Report(*reports[: problems.count].T), *products)


def _count_workers(family: Family) -> int:
    separate = family.problems.count // family.problems.run
    if mesh_of(family.X) or separate * family.problems.largest < THREADED_VARIABLES:
        return 1
    return min(count_threads(), separate)


def _supervise(
    plan: Plan, job: Job, problems: Problems, count: int, workers: int, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """Run `advance` over `count` problems in `workers` threads. Return the table and reports."""
    tol, together, mesh = float(np.asarray(job.limits.goal).min()), problems.run, job.gram.mesh
    batch = max(count, 1) if workers == 1 else max(1, count // together // (BATCHES * workers)) * together
    starts, done, first = iter(range(0, count, batch)), [0.0] * workers, FIRST_STRETCH * choices().pace

    def work(worker: int) -> tuple[np.ndarray, np.ndarray]:
        with float64_scope():
            run, allowance, solved = blank_run(plan, job), first, 0
            run = placed(run, mesh) if mesh else run
            index = stop = 0
            while True:
                heed_stop()
                if index == stop:
                    if (index := next(starts, count)) == count:
                        retire(run)
                        return np.asarray(run.table), np.asarray(run.reports)
                    stop, current = min(index + batch, count), plan
                began = time.monotonic()
                run, left, is_outgrown = advance(
                    current, job, run._replace(index=np.int32(index)), np.int32(stop), np.float64(allowance)
                )
                reached = int(np.asarray(run.index))
                if np.asarray(is_outgrown):
                    current = plan._replace(method=current.method.grown(run.state))
                solved, index = solved + reached - index, reached
                # Hosts that share a program must pause at the same places, so they cannot go by their clocks.
                if not (mesh and mesh.is_multi_process):
                    pace = (allowance - float(np.asarray(left))) / max(time.monotonic() - began, 1e-6)
                    allowance = max(min(pace * STRETCH_SECONDS, 4 * allowance), FIRST_STRETCH / 16)
                under_way = min(plan.lanes, stop - index)
                done[worker] = solved + (under_way and under_way * _closeness(run.state.verdict.gap, tol))
                progress.update(sum(done) / count)

    with progress:
        tables, reports = zip(*spread(work, workers, workers), strict=True)
    # Each cell and each report is written by one thread, and is zero in the others.
    return sum(tables[1:], tables[0]), sum(reports[1:], reports[0])


def _closeness(gap: Array, tol: float) -> float:
    """A guess at the share of a problem that is done: the gap falls about geometrically, from 2."""
    gap = min(max(float(np.asarray(gap).max()), tol), 2.0)
    return math.log(2 / gap) / math.log(2 / tol) if gap > tol else 1.0
