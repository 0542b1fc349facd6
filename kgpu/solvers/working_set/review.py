"""Between epochs: bring every gradient up to date, judge the problem, and choose what to do next."""

import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array
from kgpu.core.loops import select, take, to_front
from kgpu.gram.operator import Gram
from kgpu.gram.precision import epsilon
from kgpu.gram.tiles import Columns
from kgpu.solvers.problem import SAFETY, Limits, Verdict, judge
from kgpu.solvers.status import Status
from kgpu.solvers.working_set.state import Debt, Epoch, Shapes, Stage, State, Tally

# Ending an epoch early means catching up with the free variables once more. It may end only after this
# many times that work.
EPOCH_PATIENCE = 4.0
# The first epoch solves a random sample of one in this many variables, which finds the margin cheaply.
SAMPLE_SHARE = 8
# Variables stay active within this distance of violating, relative to the spread of the linear term, or
# within half the gap if that is less. A wider band means dearer rounds but fewer epochs.
BAND = 0.05
# The mean doubt of the support vectors that a finished fit may keep, in units of tol. Their errors mostly
# cancel in the objective, and recomputing them all can cost a third of the fit.
OBJECTIVE_DOUBT = 20.0
# The rows that will move, as a multiple of the free variables; and of a sample's free variables.
ROWS_IN_PLAY = 1.5
ROWS_IN_PLAY_AFTER_SAMPLE = 4.5
# A cache with room for one row in this many skips the sample, whose rows it could not keep.
AMPLE_CACHE = 5


def catch_up(shapes: Shapes, gram: Gram, limits: Limits, state: State) -> State:
    """Charge the epoch's change to the inactive tiles; in a recheck, all coefficients to the active ones."""
    epoch = state.epoch
    debt = Debt(
        change=Columns.of(epoch.problem.rows, state.coef - epoch.settled),
        first=jnp.where(epoch.is_recheck, 0, epoch.tiles),
        last=jnp.where(epoch.is_recheck, epoch.tiles, shapes.tiles_for(epoch.problem.count)),
        precision=jnp.where(epoch.is_recheck, gram.careful, epoch.precision),
    )
    return state._replace(stage=np.int32(Stage.REVIEW), debt=debt)


def review(shapes: Shapes, gram: Gram, limits: Limits, state: State) -> State:
    """Stop, or begin an epoch or a recheck with its variables at the front."""
    epoch, coef, gradient = state.epoch, state.coef, state.gradient
    problem, (noise, reach) = epoch.problem, epoch.errors
    verdict = judge(problem, coef, gradient, epoch.errors, state.squared_radius, state.steps, limits)

    travel = jnp.sqrt(state.tally.squared_travel + (((coef - epoch.settled) * noise) ** 2).sum())
    new_doubt = jnp.where(epoch.is_recheck, 0, SAFETY * epsilon(epoch.precision) * travel) * reach
    doubt = epoch.doubt + new_doubt
    precision = jnp.where(new_doubt.max() > shapes.most_doubt * epoch.gap, gram.careful, epoch.precision)
    is_recheck, doubtful = _doubtful(state, verdict, doubt)
    verdict = verdict._replace(status=jnp.where(is_recheck, np.int32(Status.RUNNING), verdict.status))

    spread = 2 * jnp.abs(problem.linear).max()
    scale = jnp.where(spread > 0, spread, verdict.gap)
    in_use, free = shapes.tiles_for(problem.count), problem.is_free(coef).sum()
    band = jnp.minimum(BAND * scale, verdict.gap / 2)
    near = problem.violation(coef, gradient, problem.levels(coef, gradient)) >= -band
    is_sample, keep_all = _strategy(shapes, state, in_use, free, precision == gram.ladder[0])
    position = jnp.arange(shapes.size, dtype=jnp.int32)
    leading = (
        position < jnp.where(is_sample, jnp.maximum(in_use // SAMPLE_SHARE, 1), in_use) * shapes.tile.height
    )
    order, count = to_front(jnp.where(is_recheck, doubtful, jnp.where(is_sample | keep_all, leading, near)))
    tiles, is_whole = shapes.tiles_for(count), keep_all & ~is_sample & ~is_recheck
    cache = state.cache
    if cache is not None:
        # Rows cached for the problem's own order outlast rechecks, and serve the problems that follow.
        order = jnp.where(is_whole, epoch.positions, order)
        is_same = (tiles == epoch.tiles) & (order == position).all() & ~epoch.is_recheck
        fresh = cache.reshaped(tiles, shapes.tile, is_whole, is_same)._replace(store=None)
        cache = select(is_recheck, cache._replace(store=None), fresh)._replace(store=cache.store)

    problem, errors = problem.subset(order), take(epoch.errors, order)
    variables, coef, gradient, doubt = take((epoch.order, coef, gradient, doubt), order)
    redo = is_recheck & (position < tiles * shapes.tile.height)
    return state._replace(
        coef=coef,
        gradient=jnp.where(redo, problem.linear, gradient),
        verdict=verdict,
        stage=jnp.where(is_recheck, np.int32(Stage.CATCH_UP), np.int32(Stage.ROUND)),
        epoch=Epoch(
            problem=problem,
            order=variables,
            errors=errors,
            doubt=jnp.where(redo, 0, doubt),
            settled=jnp.where(is_recheck, 0, coef),
            tiles=tiles,
            is_recheck=is_recheck,
            is_sample=is_sample,
            precision=precision,
            gap=jnp.minimum(verdict.gap, scale),
            price=EPOCH_PATIENCE * gram.cost * shapes.tile.height * (in_use - tiles) * free,
        ),
        tally=Tally(),
        kept=position[: len(state.kept)],
        cache=cache,
    )


def _doubtful(state: State, verdict: Verdict, doubt: Array) -> tuple[Array, Array]:
    """Whether rounding could have misled the verdict, and which gradients to recompute if so.

    A gap of g puts every violation within g/2 of the middle. The true gap is then within 2g if each
    variable's doubt is below g/2, or too small to lift its violation above g.
    """
    problem, coef, gradient = state.epoch.problem, state.coef, state.gradient
    allowed = jnp.maximum(verdict.gap, verdict.target)
    at_worst = problem.violation(coef, gradient, problem.extremes(coef, gradient).middle) + doubt
    # The objective and the test of separability rest on the gradient of every support vector.
    blur, size = (jnp.abs(coef) * jnp.stack([doubt, jnp.ones_like(doubt)])).sum(axis=1)
    is_blurred = (blur > OBJECTIVE_DOUBT * verdict.target * size) | (verdict.status == Status.NOT_SEPARABLE)
    in_norm = is_blurred & ~verdict.running & (coef != 0) & (doubt > 0)
    is_needed = (((at_worst > allowed) & (doubt > allowed / 2)) | in_norm).any()
    # The middle will move a little, so take those that are close as well.
    return is_needed & (verdict.status != Status.OVERFLOW), (at_worst + doubt > -allowed) | in_norm


def _strategy(
    shapes: Shapes, state: State, in_use: Array, free: Array, can_cache: Array
) -> tuple[Array, Array]:
    """Whether the next epoch is on a sample, and whether it keeps every variable active."""
    is_cold, cache, epoch = (state.steps == 0) & ~state.coef.any(), state.cache, state.epoch
    if cache is None:
        return is_cold, np.False_
    # Shrinking gains nothing, and would empty the cache, while that can hold every row in play.
    room = jnp.where(can_cache, cache.room(in_use, shapes.tile), 0)
    in_play = free * jnp.where(epoch.is_sample, ROWS_IN_PLAY_AFTER_SAMPLE, ROWS_IN_PLAY) + 2 * shapes.block
    has_coped = cache.is_whole & (cache.head > 0) & (cache.head + shapes.block <= room)
    return is_cold & (AMPLE_CACHE * room < in_use * shapes.tile.height), (room >= in_play) | has_coped
