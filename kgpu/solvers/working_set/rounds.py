"""A round: choose a working set, take pair steps on it, and pass the change on to the gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.loops import cut, fused, paste, put, take, to_front
from kgpu.gram.cache import READ_COST
from kgpu.gram.operator import Columns, Gram
from kgpu.gram.precision import Precision
from kgpu.solvers.pairs import STEP_COST, pair_steps
from kgpu.solvers.problem import DualProblem, Limits, squared_radius
from kgpu.solvers.working_set.state import Debt, Shapes, Stage, State, Tally

# A round ends when its block's gap has fallen to this fraction: more steps would chase a stale gradient.
ROUND_REDUCTION = 0.1
# ... or after this many pair steps per variable of the working set.
ROUND_STEPS = 8
# An epoch that has done its price in work ends when the active gap has fallen to this fraction.
EPOCH_REDUCTION = 0.125
# Any epoch ends after this many rounds per working set's worth of active variables, to shrink again.
EPOCH_ROUNDS = 32
# Rows that the cache lacks may wait while the others still have this fraction of the gap. It must exceed
# ROUND_REDUCTION, or a round without them would have nothing to do.
WAITING_GAP = 0.125


def take_round(shapes: Shapes, gram: Gram, limits: Limits, state: State) -> State:
    epoch, tally, cache, aim = state.epoch, state.tally, state.cache, state.verdict.aim
    gap, chosen = _select(shapes, state)
    before, gradient, noise = take((state.coef, state.gradient, epoch.errors[0]), chosen)
    idle = _idle_slots(chosen, spare=epoch.problem.sums == 0)
    part = epoch.problem.subset(chosen).frozen(idle, before)
    is_cached = missing = np.False_
    if cache is not None:
        is_cached = (epoch.precision == Precision.NARROW) & (cache.capacity >= 2 * shapes.block)
        missing = is_cached & ~cache.holds(chosen) & ~idle
        enough = jnp.maximum(aim, WAITING_GAP * gap)
        part = part.frozen(missing & _can_wait(shapes, part, before, gradient, missing, enough), before)

    block = gram.block(part.rows, epoch.precision)
    limit = jnp.minimum(ROUND_STEPS * shapes.block, limits.max_steps - state.steps)
    after, steps = pair_steps(block, part, before, gradient, jnp.maximum(aim, ROUND_REDUCTION * gap), limit)

    change, owed = after - before, state.debt.change
    moved = change != 0
    (moved_first, free_first), (count, _) = jax.vmap(to_front)(jnp.stack([moved, part.is_free(after)]))
    rows, weights, positions = take((part.rows, change, chosen), moved_first)
    columns = Columns(paste(owed.rows, rows, 0), paste(owed.weights, weights, 0), count)
    cached_tiles, per_row = jnp.where(is_cached, epoch.tiles, 0), gram.cost * count
    if cache is not None:
        # Rows that are missing but did not move fill up the last tile: they may well move later.
        missing_first = to_front(missing)[0]
        needed_first, needed = to_front(take(missing & moved, missing_first))
        wanted = take(chosen, take(missing_first, needed_first))
        cache = cache.added(gram, epoch.problem.rows, cached_tiles, wanted, needed, shapes.tile)
        updated = cache.subtract_product(state.gradient, cached_tiles, positions, weights, count)
        state = state._replace(gradient=updated, cache=cache)
        per_row = jnp.where(is_cached, READ_COST * count + gram.cost * needed, per_row)

    stepping = shapes.block * (gram.cost * shapes.block + STEP_COST * steps)
    updating = per_row * epoch.tiles * shapes.tile.height
    travel = tally.squared_travel + ((change * noise) ** 2).sum()
    tally = Tally(tally.rounds + 1, tally.work + stepping + updating, travel)
    is_over = (
        ~(gap > aim)
        | ((gap <= EPOCH_REDUCTION * epoch.gap) & (tally.work >= epoch.price))
        | (tally.rounds >= epoch.tiles * (EPOCH_ROUNDS * shapes.tile.height // shapes.block))
        | (state.steps + steps >= limits.max_steps)
    )
    return state._replace(
        coef=put(state.coef, jnp.where(moved, chosen, shapes.size), after),
        steps=state.steps + steps,
        work=state.work + stepping + is_cached * updating,
        stage=jnp.where(is_over, np.int32(Stage.CATCH_UP), np.int32(Stage.ROUND)),
        tally=tally,
        debt=Debt(columns, cached_tiles, epoch.tiles, epoch.precision),
        kept=take(chosen, free_first[: shapes.block // 2]),
        squared_radius=jnp.maximum(state.squared_radius, squared_radius(block)),
    )


def _select(shapes: Shapes, state: State) -> tuple[Array, Array]:
    """The active gap, and the positions of the next working set: the worst violators, then those kept.

    Each row of a tile is a lane that offers only its best over all tiles. With the variables in random
    order that is nearly the true top k, at a cost that follows the active set.
    """
    problem, height = state.epoch.problem, shapes.tile.height
    scan = functools.partial(_best_by_lane, height)
    best, tile = fused(scan, problem.constraints, state.coef, state.gradient, state.epoch.tiles)
    strongest = best.max(axis=1)
    # Relative to the strongest, float32 (in which top_k is fast) keeps the order where it matters.
    ranks = jnp.where(best > -jnp.inf, best - strongest[:, None], -jnp.inf).astype(jnp.float32)
    lanes = lax.top_k(ranks, shapes.block // 2 // len(best))[1]
    fresh = jnp.take_along_axis(tile, lanes, axis=1, mode="promise_in_bounds") * height + lanes
    return problem.extremes_of(strongest).gap, jnp.concatenate([fresh.T.ravel(), state.kept])


def _best_by_lane(
    height: int, problem: DualProblem, coef: Array, gradient: Array, tiles: Array
) -> tuple[Array, Array]:
    """For each row of `problem.pulls` and each lane: the greatest value, and the tile that has it."""

    def visit(tile: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        part, *point = jax.tree.map(lambda leaf: cut(leaf, tile * height, height), (problem, coef, gradient))
        pulls, (best, where) = part.pulls(*point), found
        return jnp.maximum(pulls, best), jnp.where(pulls > best, tile, where)

    shape = (2 * max(problem.sums, 1), height)
    return lax.fori_loop(np.int32(0), tiles, visit, (jnp.full(shape, -jnp.inf), jnp.zeros(shape, jnp.int32)))


def _idle_slots(chosen: Array, spare: bool) -> Array:
    """A variable chosen twice counts only where it first appears. `spare` frees the last slot."""
    slot = jnp.arange(len(chosen), dtype=jnp.int32)
    first = jnp.where(chosen[:, None] == chosen, slot, len(chosen)).min(axis=1)
    return (first < slot) | (slot == len(chosen) - 1) if spare else first < slot


def _can_wait(
    shapes: Shapes, part: DualProblem, coef: Array, gradient: Array, missing: Array, enough: Array
) -> Array:
    """Whether to leave out the rows that the cache lacks: a few cost as much as a tile's width of them."""
    cached = part.frozen(missing, coef).extremes(coef, gradient)
    wanted = missing & (part.violation(coef, gradient, cached.middle) > 0)
    return (wanted.sum() < shapes.tile.width // 2) & (cached.gap > enough)
