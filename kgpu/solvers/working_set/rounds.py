"""A round: choose a working set, take steps on it, and pass the change on to the gradient."""

import jax
import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array
from kgpu.core.loops import paste, put, take, to_front
from kgpu.gram.operator import Gram
from kgpu.gram.precision import epsilon
from kgpu.gram.store import READ_COST
from kgpu.gram.tiles import Columns
from kgpu.solvers.choice import ROUND_REDUCTION, choose, choose_exactly, idle_slots
from kgpu.solvers.problem import SAFETY, DualProblem, Limits, squared_radius
from kgpu.solvers.stepper import Block
from kgpu.solvers.working_set.state import Debt, Shapes, Stage, State, Tally

# An epoch that has done its price in work ends when the active gap has fallen to this fraction.
EPOCH_REDUCTION = 0.125
# Any epoch ends after this many rounds per working set's worth of active variables, to shrink again.
EPOCH_ROUNDS = 32
# Rows that the cache lacks may wait while the others still have this fraction of the gap. It must exceed
# ROUND_REDUCTION, or a round without them would have nothing to do.
WAITING_GAP = 0.125


def take_round(shapes: Shapes, gram: Gram, limits: Limits, state: State) -> State:
    epoch, tally, cache, aim = state.epoch, state.tally, state.cache, state.verdict.aim
    gap, chosen = (choose_exactly if shapes.stepper.is_wide else choose)(
        epoch.problem,
        state.coef,
        state.gradient,
        epoch.tiles,
        shapes.tile.height,
        state.kept[: shapes.block // 2],
    )
    before, gradient, (noise, reach) = take((state.coef, state.gradient, epoch.errors), chosen)
    # A wide block may have room for more than the active variables.
    idle = idle_slots(chosen, spare=epoch.problem.sums == 0) | (chosen >= epoch.tiles * shapes.tile.height)
    part = epoch.problem.subset(chosen).frozen(idle, before)
    is_cached = missing = np.False_
    if cache is not None:
        is_cached = (epoch.precision == gram.ladder[0]) & (cache.capacity >= 2 * shapes.block)
        missing = is_cached & ~cache.holds(chosen) & ~idle
        enough = jnp.maximum(aim, WAITING_GAP * gap)
        part = part.frozen(missing & _can_wait(shapes, part, before, gradient, missing, enough), before)

    # In a batch, members that wait or have finished come here too, and their result is dropped.
    is_due = (state.stage == Stage.ROUND) & state.verdict.running
    block = gram.block(part.rows, jnp.where(is_due, epoch.precision, gram.ladder[0]))
    limit = is_due * jnp.minimum(shapes.stepper.round_steps(shapes.block), limits.max_steps - state.steps)
    after, steps, _ = shapes.stepper(
        Block(block, part, before, gradient, epsilon(epoch.precision) * noise * reach),
        jnp.maximum(aim, ROUND_REDUCTION * gap),
        limit,
    )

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

    stepping = gram.cost * shapes.block**2 + shapes.stepper.cost(shapes.block) * steps
    updating = per_row * epoch.tiles * shapes.tile.height
    travel = tally.squared_travel + ((change * noise) ** 2).sum()
    tally = Tally(tally.rounds + 1, tally.work + stepping + updating, travel)
    doubt = SAFETY * epsilon(epoch.precision) * jnp.sqrt(travel) * reach.max()
    is_over = (
        ~(gap > aim)
        | ((gap <= EPOCH_REDUCTION * epoch.gap) & (tally.work >= epoch.price))
        | (tally.rounds >= epoch.tiles * (EPOCH_ROUNDS * shapes.tile.height // shapes.block))
        | ((epoch.precision < gram.careful) & (doubt > shapes.most_doubt * epoch.gap))
        | (state.steps + steps >= limits.max_steps)
        | (shapes.is_slow(state.steps + steps) & ~shapes.is_slow(state.steps))
    )
    return state._replace(
        coef=put(state.coef, jnp.where(moved, chosen, shapes.size), after),
        steps=state.steps + steps,
        work=state.work + stepping + is_cached * updating,
        stage=jnp.where(is_over, np.int32(Stage.CATCH_UP), np.int32(Stage.ROUND)),
        tally=tally,
        debt=Debt(columns, cached_tiles, epoch.tiles, epoch.precision),
        kept=paste(state.kept, take(chosen, free_first[: shapes.block // 2]), 0),
        squared_radius=jnp.maximum(state.squared_radius, squared_radius(block.diagonal(), block[0])),
    )


def _can_wait(
    shapes: Shapes, part: DualProblem, coef: Array, gradient: Array, missing: Array, enough: Array
) -> Array:
    """Whether to leave out the rows that the cache lacks: a few cost as much as a tile's width of them."""
    cached = part.frozen(missing, coef).extremes(coef, gradient)
    wanted = missing & (part.violation(coef, gradient, cached.middle) > 0)
    return (wanted.sum() < shapes.tile.width // 2) & (cached.gap > enough)
