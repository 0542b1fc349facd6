"""Working-set SMO with shrinking, for problems too large to be one block.

A *round* takes pair steps on a working set, and updates the gradient of the *active* variables: those near
the margin, which are kept at the front of the arrays. An *epoch* is a run of rounds. At its end the other
variables catch up, and a *review* judges the whole problem and picks the next active set.

Every change to the gradient is written down as a *debt* and paid in one place, a few tiles at a time. That
keeps the program small, and lets the driver stop between any two steps.

Kernel values are float32 for as long as that makes progress. Each variable carries its *doubt*, a bound on
the error that rounding has left in its gradient. A review that cannot decide within the doubt has the
gradients in question recomputed in float64.
"""

import dataclasses
import enum
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.loops import cut, fused, paste, put, steps_to_cover, take, to_front
from kgpu.core.pytree import replace
from kgpu.gram.operator import Columns, Gram, Tile
from kgpu.gram.precision import epsilon
from kgpu.solvers.method import Method
from kgpu.solvers.pairs import pair_steps
from kgpu.solvers.problem import SAFETY, DualProblem, Limits, Verdict, judge, squared_radius
from kgpu.solvers.status import Status

import os
T = lambda k, v: float(os.environ.get(k, v))
# A round ends when its block's gap has fallen to this fraction: further steps would chase a stale gradient.
ROUND_REDUCTION = T("RR", 0.1)
# ... or after this many pair steps per variable of the working set.
ROUND_STEPS = int(T("RS", 8))
# An epoch may end when the active gap has fallen to this fraction.
EPOCH_REDUCTION = T("ER", 0.125)
# ... provided that its rounds have cost this many times the work that ending early will repeat.
EPOCH_PATIENCE = T("EP", 1.0)
# The most rounds in an epoch, per working set's worth of active variables.
EPOCH_ROUNDS = int(T("EM", 32))
# The first epoch solves a random sample of this share of the variables, which finds the margin cheaply.
SAMPLE_SHARE = int(T("SS", 8))
# Variables stay active within this distance of violating, relative to the spread of the linear term.
BAND = T("BAND", 0.1)
BAND_GAP = T("BG", 0.5)
# Kernel values (as `Gram.cost` weighs them) in one payment: some hundredths of a second on a CPU.
PAYMENT = 3e8


class Stage(enum.IntEnum):
    """What to do once the debt is paid."""

    ROUND = 0
    CATCH_UP = 1
    REVIEW = 2


class Debt(NamedTuple):
    """`K @ change` has yet to be subtracted from the gradient, on tiles `first` up to `last`."""

    change: Columns
    first: Array
    last: Array
    precision: Array


class Epoch(NamedTuple):
    """What a review decides."""

    problem: DualProblem  # in the state's order
    order: Array  # the problem's variable at each position
    errors: tuple[Array, Array]  # `Gram.errors`, in the state's order
    doubt: Array
    settled: Array  # the coefficients that the gradient reflects on the tiles that will catch up
    tiles: Array  # how many are active
    is_recheck: Array  # no rounds: the active gradients are recomputed in float64 instead
    precision: Array
    gap: Array  # at the start
    price: Array  # the work that ending this epoch early would repeat


class Tally(NamedTuple):
    """What an epoch's rounds have done so far."""

    rounds: Array
    work: Array
    squared_travel: Array  # the sum of (change x noise)^2


class State(NamedTuple):
    coef: Array
    gradient: Array
    verdict: Verdict
    steps: Array
    work: Array
    stage: Array
    epoch: Epoch
    tally: Tally
    debt: Debt
    kept: Array  # the positions that stay in the working set
    squared_radius: Array


_NO_ROUNDS = Tally(np.int32(0), np.float64(0), np.float64(0))


@dataclasses.dataclass(frozen=True)
class WorkingSet(Method):
    size: int
    block: int  # variables in the working set
    tile: Tile

    @property
    def uses_float32(self) -> bool:
        return True

    def init(self, gram: Gram, problem: DualProblem, workspace: None, start: Array) -> State:
        """With no tile active, catching up from zero computes the first gradient."""
        zeros, none = jnp.zeros(self.size), np.int32(0)
        order = jnp.arange(self.size, dtype=jnp.int32)
        errors, far = gram.errors(problem.rows), np.float64(np.inf)
        epoch = Epoch(problem, order, errors, zeros, zeros, none, np.False_, gram.fastest, far, np.float64(0))
        debt = Debt(Columns(problem.rows, zeros, none), none, none, gram.fastest)
        return State(
            coef=start,
            gradient=problem.linear,
            verdict=Verdict.pending(),
            steps=np.int64(0),
            work=np.float64(0),
            stage=np.int32(Stage.CATCH_UP),
            epoch=epoch,
            tally=_NO_ROUNDS,
            debt=debt,
            kept=order[: self.block // 2],
            squared_radius=np.float64(0),
        )

    def step(self, gram: Gram, problem: DualProblem, workspace: None, limits: Limits, state: State) -> State:
        stages = {Stage.REVIEW: self._review, Stage.ROUND: self._round, Stage.CATCH_UP: self._catch_up}
        for stage, action in stages.items():
            # Each loop runs once or not at all. Unlike `lax.cond`, it copies none of the state.
            due = functools.partial(_is_due, stage)
            state = lax.while_loop(due, functools.partial(action, gram, limits), state)
        return self._pay(gram, state)

    def solution(self, state: State) -> tuple[Array, Array]:
        position = put(state.epoch.order, state.epoch.order, jnp.arange(self.size, dtype=jnp.int32))
        return take((state.coef, state.gradient), position)

    def _pay(self, gram: Gram, state: State) -> State:
        debt = state.debt
        per_tile = jnp.maximum(debt.change.count, self.tile.width) * (gram.cost * self.tile.height)
        end = jnp.minimum(debt.last, debt.first + 1 + (PAYMENT / per_tile).astype(jnp.int32))
        rows, span = state.epoch.problem.rows, (debt.first, end)
        gradient = gram.subtract_product(state.gradient, rows, span, debt.change, self.tile, debt.precision)
        work = state.work + per_tile * (end - debt.first)
        return state._replace(gradient=gradient, debt=debt._replace(first=end), work=work)

    def _round(self, gram: Gram, limits: Limits, state: State) -> State:
        epoch, tally = state.epoch, state.tally
        gap, chosen = self._select(state)
        # A variable that was chosen twice counts only where it first appears.
        slot = jnp.arange(self.block, dtype=jnp.int32)
        repeated = ((chosen[:, None] == chosen) & (slot[:, None] > slot)).any(axis=1)
        unused = repeated | (slot == self.block - 1) if epoch.problem.sums == 0 else repeated
        part = epoch.problem.subset(chosen)
        before, gradient, noise = take((state.coef, state.gradient, epoch.errors[0]), chosen)
        part = replace(part, lower=jnp.where(unused, before, part.lower), upper=jnp.where(unused, before, part.upper))

        block, aim = gram.block(part.rows, epoch.precision), state.verdict.aim
        limit = jnp.minimum(ROUND_STEPS * self.block, limits.max_steps - state.steps)
        after, steps = pair_steps(block, part, before, gradient, jnp.maximum(aim, ROUND_REDUCTION * gap), limit)

        change = after - before
        moved, free = change != 0, part.is_free(after)
        ranks = jnp.stack([moved, free]) * np.float32(self.block) - slot.astype(jnp.float32)
        moved_first, free_first = lax.top_k(ranks, self.block)[1]
        rows, weights = take((part.rows, change), moved_first)
        owed, count = state.debt.change, moved.sum(dtype=jnp.int32)
        columns = Columns(paste(owed.rows, rows, 0), paste(owed.weights, weights, 0), count)

        overhead = self.block * (gram.cost * self.block + 8.0 * steps)
        work = tally.work + overhead + count * epoch.tiles * (gram.cost * self.tile.height)
        tally = Tally(tally.rounds + 1, work, tally.squared_travel + ((change * noise) ** 2).sum())
        over = (
            ~(gap > aim)
            | ((gap <= EPOCH_REDUCTION * epoch.gap) & (tally.work >= epoch.price))
            | (tally.rounds * self.block >= epoch.tiles * (EPOCH_ROUNDS * self.tile.height))
            | (state.steps + steps >= limits.max_steps)
        )
        return state._replace(
            coef=put(state.coef, jnp.where(moved, chosen, self.size), after),
            steps=state.steps + steps,
            work=state.work + overhead,
            stage=jnp.where(over, np.int32(Stage.CATCH_UP), np.int32(Stage.ROUND)),
            tally=tally,
            debt=Debt(columns, np.int32(0), epoch.tiles, epoch.precision),
            kept=take(chosen, free_first[: self.block // 2]),
            squared_radius=jnp.maximum(state.squared_radius, squared_radius(block)),
        )

    def _select(self, state: State) -> tuple[Array, Array]:
        """The active gap, and the positions of the next working set: the worst violators, then those kept.

        Each row of a tile is a lane that offers only its best over all tiles. With the variables in random
        order that is nearly the true top k, at a cost that follows the active set.
        """
        problem, height = state.epoch.problem, self.tile.height
        scan = functools.partial(_best_by_lane, height)
        best, tile = fused(scan, problem.constraints, state.coef, state.gradient, state.epoch.tiles)
        strongest = best.max(axis=1)
        # Relative to the strongest, float32 (in which top_k is fast) keeps the order where it matters.
        ranks = jnp.where(best > -jnp.inf, best - strongest[:, None], -jnp.inf).astype(jnp.float32)
        lanes = lax.top_k(ranks, self.block // 2 // len(best))[1]
        fresh = jnp.take_along_axis(tile, lanes, axis=1, mode="promise_in_bounds") * height + lanes
        return problem.extremes_of(strongest).gap, jnp.concatenate([fresh.T.ravel(), state.kept])

    def _catch_up(self, gram: Gram, limits: Limits, state: State) -> State:
        epoch = state.epoch
        change = state.coef - epoch.settled
        moved_first, count = to_front(change != 0)
        columns = Columns(*take((epoch.problem.rows, change), moved_first), count)
        first = jnp.where(epoch.is_recheck, 0, epoch.tiles)
        last = jnp.where(epoch.is_recheck, epoch.tiles, self._tiles_in_use(epoch.problem))
        precision = jnp.where(epoch.is_recheck, gram.careful, epoch.precision)
        return state._replace(stage=np.int32(Stage.REVIEW), debt=Debt(columns, first, last, precision))

    def _review(self, gram: Gram, limits: Limits, state: State) -> State:
        epoch, coef, gradient = state.epoch, state.coef, state.gradient
        problem, (noise, reach) = epoch.problem, epoch.errors
        verdict = judge(problem, coef, gradient, epoch.errors, state.squared_radius, state.steps, limits)

        travel = jnp.sqrt(state.tally.squared_travel + (((coef - epoch.settled) * noise) ** 2).sum())
        fresh_doubt = jnp.where(epoch.is_recheck, 0, SAFETY * epsilon(epoch.precision) * travel) * reach
        doubt = epoch.doubt + fresh_doubt
        # Float32 has stopped helping once an epoch adds as much doubt as there was gap to close.
        precision = jnp.where(fresh_doubt.max() > epoch.gap, gram.careful, epoch.precision)

        # How far each variable is on the wrong side of its group's level; negative if on the right side.
        def violation(level: Array) -> Array:
            offset = gradient - problem.of_group(level)
            rise, fall = coef < problem.upper, coef > problem.lower
            return jnp.maximum(jnp.where(rise, offset, -jnp.inf), jnp.where(fall, -offset, -jnp.inf))

        # Convergence promises a true gap within twice tol: no violation above tol, whatever the doubt.
        allowed = jnp.maximum(verdict.gap, verdict.target)
        at_worst = violation(problem.extremes(coef, gradient).middle) + doubt
        is_recheck = ((at_worst > allowed) & (doubt > allowed / 2)).any() & (verdict.status != Status.OVERFLOW)
        verdict = verdict._replace(status=jnp.where(is_recheck, np.int32(Status.RUNNING), verdict.status))

        position = jnp.arange(self.size, dtype=jnp.int32)
        spread = 2 * jnp.abs(problem.linear).max()
        tiles_in_use = self._tiles_in_use(problem)
        sample = position < jnp.maximum(tiles_in_use // SAMPLE_SHARE, 1) * self.tile.height
        is_cold = (state.steps == 0) & ~coef.any()
        near = violation(problem.levels(coef, gradient)) > -jnp.minimum(BAND * spread, BAND_GAP * verdict.gap)
        near |= at_worst - doubt >= verdict.gap * 0.49
        active = jnp.where(is_recheck, at_worst + doubt > -allowed, jnp.where(is_cold, sample, near))
        order, count = to_front(active)
        tiles = steps_to_cover(count, self.tile.height)
        free = problem.is_free(coef).sum()
        price = EPOCH_PATIENCE * gram.cost * self.tile.height * (tiles_in_use - tiles) * free

        problem, errors = problem.subset(order), take(epoch.errors, order)
        variables, coef, gradient, doubt = take((epoch.order, coef, gradient, doubt), order)
        redo = is_recheck & (position < tiles * self.tile.height)
        if T("DBG", 0):
            import jax
            jax.debug.print("steps {} rounds {} gap {:.4f} work {:.3g} sv {} free {} -> active {} recheck {} prec {}", state.steps, state.tally.rounds, verdict.gap, state.work/gram.cost, (coef != 0).sum(), free, count, is_recheck, precision)
        epoch = Epoch(
            problem=problem,
            order=variables,
            errors=errors,
            doubt=jnp.where(redo, 0, doubt),
            settled=jnp.where(is_recheck, 0, coef),
            tiles=tiles,
            is_recheck=is_recheck,
            precision=precision,
            gap=jnp.minimum(verdict.gap, spread),
            price=price,
        )
        return state._replace(
            coef=coef,
            gradient=jnp.where(redo, problem.linear, gradient),
            verdict=verdict,
            stage=jnp.where(is_recheck, np.int32(Stage.CATCH_UP), np.int32(Stage.ROUND)),
            epoch=epoch,
            tally=_NO_ROUNDS,
            kept=position[: self.block // 2],
        )

    def _tiles_in_use(self, problem: DualProblem) -> Array:
        """The tiles up to the last variable that is present."""
        return steps_to_cover(problem.extent, self.tile.height)


def _is_due(stage: Stage, state: State) -> Array:
    return (state.stage == stage) & (state.debt.first >= state.debt.last) & state.verdict.running


def _best_by_lane(height: int, problem: DualProblem, coef: Array, gradient: Array, tiles: Array) -> tuple[Array, Array]:
    """For each row of `problem.pulls` and each lane: the greatest value, and the tile that has it."""
    import jax

    def visit(tile: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        part, *point = jax.tree.map(lambda leaf: cut(leaf, tile * height, height), (problem, coef, gradient))
        pulls, (best, where) = part.pulls(*point), found
        return jnp.maximum(pulls, best), jnp.where(pulls > best, tile, where)

    shape = (2 * max(problem.sums, 1), height)
    return lax.fori_loop(np.int32(0), tiles, visit, (jnp.full(shape, -jnp.inf), jnp.zeros(shape, jnp.int32)))
