"""Working sets on a Gram matrix in memory: the user's own, or one stored for a chain of problems.

With its rows at hand there is nothing to shrink, cache or doubt, so the program is small.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.loops import put, steps_to_cover, take, to_front
from kgpu.gram.operator import Gram
from kgpu.gram.shelf import COLUMNS, Shelf
from kgpu.gram.store import READ_COST, row_of
from kgpu.gram.tiles import Columns
from kgpu.solvers.choice import ROUND_REDUCTION, choose, idle_slots
from kgpu.solvers.method import Method, along_ray
from kgpu.solvers.problem import DualProblem, Limits, Verdict, judge, squared_radius
from kgpu.solvers.stepper import Block, Stepper

# Variables in the working set. Gathering their block costs the square of it, and a round a fixed sum more.
BLOCK = 128
# From this `Gram.cost`, their block is sooner read from the store than computed again.
READING_COST = 1.75
# The most rounds between two judgements.
BURST = 256
# Updates leave a little rounding in the gradient. It is recomputed before each judgement unless the
# rounding of one product is this many times below the target.
HEADROOM = 1e4


class State(NamedTuple):
    coef: Array
    gradient: Array  # at `settled`
    verdict: Verdict
    steps: Array
    work: Array
    settled: Array
    linear: Array
    kept: Array  # the positions that stay in the working set
    squared_radius: Array
    wanted: Array  # the last working set, whose rows the shelf may lack
    shelf: Shelf | None


class _Burst(NamedTuple):
    state: State
    left: Array  # rounds


@dataclasses.dataclass(frozen=True)
class Stored(Method):
    size: int
    stepper: Stepper
    is_given: bool = False

    def init(
        self,
        gram: Gram,
        problem: DualProblem,
        workspace: Array,
        start: Array,
        old: State | None,
        follows: Array,
    ) -> State:
        settled = product = jnp.zeros(self.size)
        if old is not None:
            settled, product = along_ray(start, old.settled, old.linear - old.gradient)
        if self.is_given:
            shelf = None
        elif old is None or old.shelf is None:
            shelf = Shelf.on(jnp.zeros((self.size, self.size)))
        else:
            shelf = old.shelf.emptied(~follows)
        kept, none = jnp.arange(BLOCK // 2, dtype=jnp.int32), np.float64(0)
        return State(
            start,
            problem.linear - product,
            Verdict.pending(),
            np.int64(0),
            none,
            settled,
            problem.linear,
            kept,
            none,
            jnp.zeros(BLOCK, jnp.int32),
            shelf,
        )

    def step(self, gram: Gram, problem: DualProblem, workspace: Array, limits: Limits, state: State) -> State:
        tiles, shelf = steps_to_cover(problem.count, COLUMNS), state.shelf
        if shelf is not None:
            pulls = problem.pulls(state.coef, state.gradient)
            promise = (pulls - pulls.max(axis=1, keepdims=True)).max(axis=0)
            needed = put((state.coef != 0) | (state.settled != 0), state.wanted, True)
            shelf, before = shelf.stocked(gram, problem.rows, problem.count, needed, promise), shelf.used
            state = state._replace(
                work=state.work + gram.cost * self.size * (shelf.used - before), shelf=None
            )
        store = gram.given(problem.rows) if shelf is None else shelf.store

        def settle(gradient: Array, change: Columns) -> Array:
            # Past the problem's end, the store has what an earlier problem left.
            return gradient - jnp.where(jnp.arange(self.size) < problem.count, store.product(change), 0)

        def take_round(burst: _Burst) -> _Burst:
            state, left = burst
            gap, chosen = choose(problem, state.coef, state.gradient, tiles, COLUMNS, state.kept)
            is_ready = shelf is None or ~shelf.lacks(chosen)
            before, gradient = take((state.coef, state.gradient), chosen)
            part = problem.subset(chosen).frozen(idle_slots(chosen, spare=problem.sums == 0), before)
            is_read = self.is_given or gram.cost >= READING_COST
            block = store.block(chosen) if is_read else gram.block(part.rows, gram.careful)
            limit = jnp.where(
                is_ready & (gap > verdict.aim),
                jnp.minimum(self.stepper.round_steps(BLOCK), limits.max_steps - state.steps),
                0,
            )
            after, steps, _ = self.stepper(
                Block(block, part, before, gradient),
                jnp.maximum(verdict.aim, ROUND_REDUCTION * gap),
                limit,
            )
            moved, radius = after != before, squared_radius(block.diagonal(), row_of(block, np.int32(0)))
            (moved_first, free_first), (count, _) = jax.vmap(to_front)(
                jnp.stack([moved, part.is_free(after)])
            )
            state = state._replace(
                coef=put(state.coef, jnp.where(moved, chosen, self.size), after),
                gradient=settle(
                    state.gradient,
                    Columns(take(chosen, moved_first), take(after - before, moved_first), count),
                ),
                steps=state.steps + steps,
                work=state.work + self.stepper.cost(BLOCK) * steps + READ_COST * store.side * count,
                kept=jnp.where(is_ready, take(chosen, free_first[: BLOCK // 2]), state.kept),
                squared_radius=jnp.maximum(state.squared_radius, jnp.where(is_ready, radius, 0)),
                wanted=chosen,
            )
            return _Burst(state, jnp.where(steps > 0, left - 1, 0))

        is_stale = HEADROOM * np.finfo(np.float64).eps * state.verdict.rounding > state.verdict.target
        change = Columns.of(
            jnp.arange(self.size, dtype=jnp.int32), state.coef - jnp.where(is_stale, 0, state.settled)
        )
        gradient = settle(jnp.where(is_stale, problem.linear, state.gradient), change)
        errors = gram.errors(problem.rows)
        verdict = judge(problem, state.coef, gradient, errors, state.squared_radius, state.steps, limits)
        start = _Burst(
            state._replace(gradient=gradient, verdict=verdict), jnp.where(verdict.running, BURST, 0)
        )
        state = lax.while_loop(lambda burst: burst.left > 0, take_round, start).state
        return state._replace(settled=state.coef, shelf=shelf)
