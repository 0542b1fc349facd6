"""The one compiled loop that runs a method over a family of problems, singly or in lockstep."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree, is_traced
from kgpu.core.compile import program
from kgpu.core.devices import Choices, choices
from kgpu.core.lockstep import highest
from kgpu.core.loops import put, select, when
from kgpu.core.memory import uncleared
from kgpu.core.placement import replicated
from kgpu.core.threads import spares
from kgpu.gram.operator import Gram
from kgpu.solvers.method import Method
from kgpu.solvers.problem import Limits, Problems
from kgpu.solvers.status import Status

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
    blur: Array  # the estimated error of the solver's own K b
    careful: Array  # the `Precision` that float64 answers need
    level: Array  # the multiplier of the first fixed sum
    last_level: Array  # that of the second, if there is one


class Plan(NamedTuple):
    """What is static about a run."""

    method: Method
    lanes: int = 1  # problems of a family that advance together
    stack: int = 0  # if not 0, so many jobs do, and each array of the job and the run has an axis for them


class Job(NamedTuple):
    gram: Gram
    problems: Problems
    limits: Limits


class Run(NamedTuple):
    index: Array  # the problem under way; in lockstep, the first
    is_begun: Array
    state: Any
    workspace: Any  # or None, where it is not kept
    table: Array  # flattened, with a second column for K b if the problems want it
    reports: Array  # a row per problem


class Stretch(NamedTuple):
    run: Run
    allowance: Array  # what is left of it
    is_outgrown: Array = np.False_


_STACKED = Run(None, None, 0, 0, 0, 0)


@program(static_argnums=0, donate_argnums=2)
def advance(plan: Plan, job: Job, run: Run, stop: Array, allowance: Array) -> Stretch:
    """Work on the problems before `stop` until `allowance` is spent."""

    def alone(job: Job, run: Run) -> Stretch:
        visit = functools.partial(_visit, plan, job._replace(gram=job.gram.surveyed()), stop)
        return lax.while_loop(
            lambda at: (at.run.index < stop) & (at.allowance >= 0) & ~at.is_outgrown,
            visit,
            Stretch(run, allowance),
        )

    end = (jax.vmap(alone, (0, _STACKED), Stretch(_STACKED, None, None)) if plan.stack else alone)(job, run)
    # A weakly typed result would compile the program again when it is passed back in.
    return replicated(
        jax.tree.map(lambda leaf: lax.convert_element_type(leaf, leaf.dtype), end), job.gram.mesh
    )


class _Turn(NamedTuple):
    """What attending to one problem gives."""

    state: Any
    workspace: Any
    cells: Array
    values: Array
    report: Array
    is_running: Array
    is_outgrown: Array
    allowance: Array


def _visit(plan: Plan, job: Job, stop: Array, stretch: Stretch) -> Stretch:
    run, allowance, _ = stretch
    attend, index = functools.partial(_attend, plan.method, job, run.is_begun, allowance), run.index
    if plan.lanes > 1:  # Spare lanes repeat the last problem.
        index = jnp.minimum(index + jnp.arange(plan.lanes, dtype=jnp.int32), stop - 1)
        attend = jax.vmap(attend, out_axes=_Turn(0, 0, 0, 0, 0, None, None, None))
    turn = attend(index, run.state, run.workspace)
    run = Run(
        index=jnp.where(turn.is_running, run.index, jnp.minimum(run.index + plan.lanes, stop)),
        is_begun=turn.is_running,
        state=turn.state,
        workspace=turn.workspace,
        table=put(run.table, turn.cells, turn.values),
        reports=put(run.reports, index, turn.report),
    )
    return Stretch(run, turn.allowance, turn.is_outgrown)


def _attend(
    method: Method, job: Job, is_begun: Array, allowance: Array, index: Array, state: Any, workspace: Any
) -> _Turn:
    gram, problems = job.gram, job.problems
    (problem, cells), follows = problems.build(index, method.size), problems.follows(index)
    if problems.is_chain:
        workspace = when(~is_begun & ~follows, lambda _: method.workspace(gram, problem), workspace)
    else:  # It is sooner made again than passed in and out.
        workspace = method.workspace(gram, problem)

    def begin(old: Any) -> Any:
        last = None
        if problems.is_chain:  # A problem that failed must not spoil the next.
            last = jnp.where(follows & (old.verdict.status <= Status.IMPRECISE), method.solution(old)[0], 0)
        return method.init(
            gram, problem, workspace, problems.start(index, problem, cells, last), old, follows
        )

    state = when(~is_begun, begin, state)

    def step(state: Any) -> Any:
        new = method.step(gram, problem, workspace, job.limits, state)
        if method.rests or choices().lanes == 1:
            return new
        return select(state.verdict.running, new, state)

    until = allowance + jnp.where(is_begun, state.work, 0)

    def is_outgrown(state: Any) -> Array:
        return highest(method.is_outgrown(state) & state.verdict.running & (allowance < np.inf))

    state = lax.while_loop(
        lambda state: highest(state.verdict.running) & ~highest(state.work > until) & ~is_outgrown(state),
        step,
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
        blur=method.blur(state),
        careful=gram.careful,
        level=levels[0],
        last_level=levels[-1],
    )
    return _Turn(
        state=state,
        workspace=workspace if problems.is_chain else None,
        cells=cells,
        values=jnp.stack([coef, problem.linear - gradient][: 1 + problems.wants_products], axis=1),
        report=jnp.stack(report),
        is_running=highest(verdict.running),
        is_outgrown=is_outgrown(state),
        allowance=-highest(state.work - until),
    )


@functools.lru_cache(maxsize=256)
def _run_like(plan: Plan, chosen: Choices, structure: Any, *leaves: Any) -> Run:
    """The shapes of a run, given those of a job."""
    job = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*leaf) for leaf in leaves])
    return jax.eval_shape(functools.partial(_first_run, plan), job)


def _first_run(plan: Plan, job: Job) -> Run:
    method, problems = plan.method, job.problems
    job = jax.tree.map(lambda leaf: leaf[0], job) if plan.stack else job
    gram = job.gram.surveyed()
    problem, _ = job.problems.build(np.int32(0), method.size)
    workspace = method.workspace(gram, problem)
    state = method.init(gram, problem, workspace, problem.linear, None, None)
    workspace = workspace if problems.is_chain else None
    state, workspace = _stacked((state, workspace), plan.lanes if plan.lanes > 1 else 0)
    table = jnp.zeros((math.prod(job.problems.table_shape), 1 + problems.wants_products))
    parts = state, workspace, table, jnp.zeros((job.problems.room, len(Report._fields)))
    return Run(np.int32(0), np.False_, *_stacked(parts, plan.stack))


def _stacked(tree: Tree, count: int) -> Tree:
    return jax.tree.map(lambda leaf: lax.broadcast(leaf, (count,)), tree) if count else tree


def blank_run(plan: Plan, job: Job) -> Run:
    """A run that has not begun."""
    leaves, structure = jax.tree.flatten(job)
    traced = is_traced(leaves)
    like = _run_like(
        plan,
        choices(),
        structure,
        *(
            (np.shape(leaf), jnp.result_type(leaf) if isinstance(leaf, int | float) else leaf.dtype)
            for leaf in leaves
        ),
    )

    def zeros(leaf: Any) -> Array:
        return (jnp if traced or leaf.size > HOST_ZEROS else np).zeros(leaf.shape, leaf.dtype)

    # With these options JAX would inspect what a buffer happens to hold.
    is_inspected = jax.debug_nans.value or jax.debug_infs.value
    may_skip_clearing = plan == Plan(plan.method) and not (traced or is_inspected)

    def fresh(leaf: Any) -> Array:
        is_buffer = may_skip_clearing and leaf.ndim == 2 and leaf.size > HOST_ZEROS
        return uncleared(leaf.shape, leaf.dtype) if is_buffer else zeros(leaf)

    # New pages can take as long to get as to fill, so take over this thread's last buffers if they fit.
    spare = None if traced else spares().pop("run", None)
    if spare is None or _outline(spare) != _outline((like.state, like.workspace)):
        spare = jax.tree.map(fresh, (like.state, like.workspace))
    return jax.tree.map(zeros, like._replace(state=None, workspace=None))._replace(
        state=spare[0], workspace=spare[1]
    )


def retire(run: Run) -> None:
    """Leave a finished run's buffers for this thread's next."""
    spares()["run"] = run.state, run.workspace


def _outline(tree: Tree) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
