"""The one loop that runs a solver over a family of problems.

Under a transformation it is a single `lax.while_loop`. Otherwise Python calls the same loop for a fraction
of a second at a time, which is what lets a fit show progress, stop on Ctrl-C, and use a thread per core.
"""

import functools
import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, is_traced
from kgpu.core.compile import program
from kgpu.core.loops import paste, put, when
from kgpu.core.precision import float64_scope
from kgpu.core.progress import Progress
from kgpu.core.threads import count_sharers, count_threads, heed_stop, spares, spread
from kgpu.gram.operator import Gram
from kgpu.kernels.base import Kernel
from kgpu.solvers.method import Method, Solver
from kgpu.solvers.problem import Limits, Problems
from kgpu.solvers.status import Status

# The time between two returns to Python, and the work that the first stretch is allowed to find its pace.
STRETCH_SECONDS = 0.25
FIRST_STRETCH = 5e8
# Each thread takes about this many batches of problems: balance against calls.
BATCHES = 16
# Below this many variables in all, starting threads costs more than it saves.
THREADED_VARIABLES = 4096
# Larger arrays of zeros are made on the device, which costs a compilation but no copy.
HOST_ZEROS = 1 << 20


class Report(NamedTuple):
    """The numbers that a problem ends with. The loop keeps them as one row of floats."""

    status: Array
    gap: Array
    objective: Array
    steps: Array
    squared_norm: Array  # b'Kb
    rounding: Array  # the estimated error of a decision value, in units of eps
    careful: Array  # the `Precision` that float64 answers need
    level: Array  # the multiplier of the first fixed sum
    last_level: Array  # that of the second, if there is one


class Solutions(NamedTuple):
    table: Array
    reports: Report  # an entry per problem in each field
    products: Array = None  # K b in the table's layout, if a chain had it in float64


class _Job(NamedTuple):
    gram: Gram
    problems: Problems
    limits: Limits


class _Run(NamedTuple):
    index: Array  # the problem under way
    is_begun: Array
    state: Any
    workspace: Any  # kept only where problems follow one another
    table: Array  # flattened; a chain has a second column, for K b
    reports: Array  # a row per problem


def solve(
    solver: Solver,
    kernel: Kernel,
    X: Array,
    problems: Problems,
    valid: Array,
    tight: Array,
    progress: bool | None,
) -> Solutions:
    """Solve every problem on the Gram matrix of `X`; none unless `valid`. Call this inside `in_float64`.

    `tight` says that the solutions will be differentiated.
    """
    traced = is_traced(solver, kernel, X, problems, valid)
    workers = 1 if traced else _count_workers(problems)
    uses_float32 = solver.uses_float32(problems, workers * count_sharers())
    job = _Job(
        Gram.of(kernel, X, problems.largest, uses_float32), problems, solver.limits(problems.largest, tight)
    )
    method = solver.method(problems, job.gram, workers * count_sharers())
    if traced:
        job = job._replace(gram=job.gram.surveyed())
        run = _advance(method, job, _blank_run(method, job), jnp.where(valid, problems.count, 0), np.inf)[0]
        table, reports = run.table, run.reports
    else:
        job = jax.device_put(job)
        # A small problem surveys its rows inside the one program, to save compiling a second.
        job = job._replace(gram=job.gram.surveyed()) if uses_float32 else job
        table, reports = _supervise(
            method, job, problems.count if valid else 0, workers, Progress(progress, "fit")
        )
    coef, *products = (column.reshape(problems.table_shape) for column in table.T)
    return Solutions(
        coef, Report(*reports[: problems.count].T), *([] if not traced and uses_float32 else products)
    )


@program(static_argnums=0, donate_argnums=2)
def _advance(method: Method, job: _Job, run: _Run, stop: Array, allowance: Array) -> tuple[_Run, Array]:
    """Work on the problems before `stop` until `allowance` is spent. Also return what is left of it."""
    gram = job.gram.surveyed()

    def visit(carry: tuple[_Run, Array]) -> tuple[_Run, Array]:
        run, allowance = carry
        problem, cells = job.problems.build(run.index, method.size)
        follows = job.problems.follows(run.index)
        if not job.problems.is_chain:
            workspace = method.workspace(gram, problem, None)
        else:
            workspace = when(
                ~run.is_begun & ~follows, functools.partial(method.workspace, gram, problem), run.workspace
            )

        def begin(old: Any) -> Any:
            last = None
            if job.problems.is_chain:  # A problem that failed must not spoil the next.
                last = jnp.where(
                    follows & (old.verdict.status <= Status.IMPRECISE), method.solution(old)[0], 0
                )
            return method.init(
                gram, problem, workspace, job.problems.start(run.index, problem, cells, last), old, follows
            )

        state = when(~run.is_begun, begin, run.state)
        until = allowance + jnp.where(run.is_begun, state.work, 0)
        state = lax.while_loop(
            lambda state: state.verdict.running & (state.work <= until),
            functools.partial(method.step, gram, problem, workspace, job.limits),
            state,
        )
        coef, gradient = method.solution(state)
        verdict, levels = state.verdict, problem.levels(coef, gradient)
        gain, squared_norm = jnp.stack([problem.gain(coef), coef * (problem.linear - gradient)]).sum(axis=1)
        report = Report(
            status=verdict.status,
            gap=verdict.gap,
            objective=gain - squared_norm / 2,
            steps=state.steps,
            squared_norm=squared_norm,
            rounding=verdict.rounding * gram.hidden_noise,
            careful=gram.careful,
            level=levels[0],
            last_level=levels[-1],
        )
        run = _Run(
            index=run.index + ~verdict.running,
            is_begun=verdict.running,
            state=state,
            workspace=workspace if job.problems.is_chain else None,
            table=put(
                run.table, cells, jnp.stack([coef, problem.linear - gradient][: run.table.shape[1]], axis=1)
            ),
            reports=paste(run.reports, jnp.stack(report)[None], run.index),
        )
        return run, until - state.work

    end = lax.while_loop(lambda carry: (carry[0].index < stop) & (carry[1] >= 0), visit, (run, allowance))
    # A weakly typed result would compile the program again when it is passed back in.
    return jax.tree.map(lambda leaf: lax.convert_element_type(leaf, leaf.dtype), end)


@jax.jit(static_argnums=0)
def _state_like(method: Method, job: _Job) -> Any:
    gram = job.gram.surveyed()
    problem, _ = job.problems.build(np.int32(0), method.size)
    workspace = method.workspace(gram, problem, None)
    state = method.init(gram, problem, workspace, problem.linear, None, None)
    return state, workspace if job.problems.is_chain else None


def _blank_run(method: Method, job: _Job) -> _Run:
    def zeros(shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
        return (jnp if is_traced(job) or math.prod(shape) > HOST_ZEROS else np).zeros(shape, dtype)

    # Clearing a large buffer can take as long as filling it, so take over this thread's last if it fits.
    like = _state_like.eval_shape(method, job)
    spare = None if is_traced(job) else spares().pop("run", None)
    state, workspace = (
        spare[1]
        if spare and spare[0] == _outline(like)
        else jax.tree.map(lambda leaf: zeros(leaf.shape, leaf.dtype), like)
    )
    return _Run(
        index=np.int32(0),
        is_begun=np.False_,
        state=state,
        workspace=workspace,
        table=zeros((math.prod(job.problems.table_shape), 1 + job.problems.is_chain)),
        reports=zeros((job.problems.room, len(Report._fields))),
    )


def _outline(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _count_workers(problems: Problems) -> int:
    separate = problems.count // problems.run
    return 1 if separate * problems.largest < THREADED_VARIABLES else min(count_threads(), separate)


def _supervise(
    method: Method, job: _Job, count: int, workers: int, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """Run `_advance` over `count` problems in `workers` threads. Return the table and reports."""
    tol, together = float(np.asarray(job.limits.goal)), job.problems.run
    batch = max(count, 1) if workers == 1 else max(1, count // together // (BATCHES * workers)) * together
    starts, done = iter(range(0, count, batch)), [0.0] * workers

    def work(worker: int) -> tuple[np.ndarray, np.ndarray]:
        with float64_scope():
            run, allowance, solved = _blank_run(method, job), FIRST_STRETCH, 0
            index = stop = 0
            while True:
                heed_stop()
                if index == stop:
                    if (index := next(starts, count)) == count:
                        spares()["run"] = _outline((run.state, run.workspace)), (run.state, run.workspace)
                        return np.asarray(run.table), np.asarray(run.reports)
                    stop = min(index + batch, count)
                began = time.monotonic()
                run, left = _advance(
                    method, job, run._replace(index=np.int32(index)), np.int32(stop), np.float64(allowance)
                )
                reached = int(np.asarray(run.index))
                solved, index = solved + reached - index, reached
                pace = (allowance - float(np.asarray(left))) / max(time.monotonic() - began, 1e-6)
                allowance = max(min(pace * STRETCH_SECONDS, 4 * allowance), FIRST_STRETCH / 16)
                done[worker] = solved + (_closeness(run.state.verdict.gap, tol) if index < stop else 0)
                progress.update(sum(done) / count)

    with progress:
        tables, reports = zip(*spread(work, workers, workers), strict=True)
    # Each cell and each report is written by one thread, and is zero in the others.
    return sum(tables[1:], tables[0]), sum(reports[1:], reports[0])


def _closeness(gap: Array, tol: float) -> float:
    """A guess at the share of a problem that is done: the gap falls about geometrically, from 2."""
    gap = min(max(float(np.asarray(gap)), tol), 2.0)
    return math.log(2 / gap) / math.log(2 / tol) if gap > tol else 1.0
