"""SMO on a Gram matrix that is stored in float64, for a chain of problems that share it.

With every row at hand there is nothing to shrink, cache or doubt, so the program is small.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.loops import cut, paste, put, steps_to_cover, take, to_front
from kgpu.gram.cache import READ_COST
from kgpu.gram.operator import Gram
from kgpu.gram.tiles import Columns, subtract_rows
from kgpu.solvers.choice import ROUND_REDUCTION, ROUND_STEPS, choose, idle_slots
from kgpu.solvers.method import Method, along_ray
from kgpu.solvers.pairs import Scattered, pair_steps, row_of, step_cost
from kgpu.solvers.problem import DualProblem, Limits, Verdict, judge, squared_radius

# Variables in the working set. Gathering their block costs the square of it, and a round a fixed sum more.
BLOCK = 128
# From this `Gram.cost`, their block is sooner read from the store than computed again.
READING_COST = 1.75
# Columns in a tile of the matrix, and rows computed at a time.
HEIGHT = 256
WIDTH = 128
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


@dataclasses.dataclass(frozen=True)
class Stored(Method):
    size: int

    def workspace(self, gram: Gram, problem: DualProblem, old: Array) -> Array:
        """Row i of the matrix has its piece for tile t at `store[t * size + i]`."""
        chunks = steps_to_cover(problem.count, WIDTH)

        def add(index: Array, store: Array) -> Array:
            tile, first = lax.div(index, chunks), lax.rem(index, chunks) * WIDTH
            rows, columns = cut(problem.rows, first, WIDTH), cut(problem.rows, tile * HEIGHT, HEIGHT)
            return paste(store, gram.block(rows, gram.careful, columns), tile * self.size + first)

        store = jnp.zeros((self.size**2 // HEIGHT, HEIGHT)) if old is None else old
        return lax.fori_loop(np.int32(0), chunks * steps_to_cover(problem.count, HEIGHT), add, store)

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
        )

    def step(self, gram: Gram, problem: DualProblem, workspace: Array, limits: Limits, state: State) -> State:
        tiles = steps_to_cover(problem.count, HEIGHT)

        def settle(gradient: Array, change: Columns) -> Array:
            return subtract_rows(gradient, workspace, np.int32(self.size), tiles, *change)

        def take_round(carry: tuple[State, Array]) -> tuple[State, Array]:
            state, left = carry
            gap, chosen = choose(problem, state.coef, state.gradient, tiles, HEIGHT, state.kept)
            before, gradient = take((state.coef, state.gradient), chosen)
            part = problem.subset(chosen).frozen(idle_slots(chosen, spare=problem.sums == 0), before)
            if gram.cost < READING_COST:
                block = gram.block(part.rows, gram.careful)
            else:
                tile, place = lax.div(chosen, np.int32(HEIGHT)), lax.rem(chosen, np.int32(HEIGHT))
                block = Scattered(workspace.ravel(), chosen * HEIGHT, tile * (self.size * HEIGHT) + place)
            limit = jnp.where(
                gap > verdict.aim, jnp.minimum(ROUND_STEPS * BLOCK, limits.max_steps - state.steps), 0
            )
            after, steps = pair_steps(
                block,
                part,
                before,
                gradient,
                jnp.maximum(verdict.aim, ROUND_REDUCTION * gap),
                limit,
            )
            moved = after != before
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
                work=state.work + step_cost(BLOCK) * steps + (READ_COST * HEIGHT) * count * tiles,
                kept=take(chosen, free_first[: BLOCK // 2]),
                squared_radius=jnp.maximum(
                    state.squared_radius, squared_radius(block.diagonal(), row_of(block, np.int32(0)))
                ),
            )
            return state, jnp.where(steps > 0, left - 1, 0)

        is_stale = HEADROOM * np.finfo(np.float64).eps * state.verdict.rounding > state.verdict.target
        change = Columns.of(
            jnp.arange(self.size, dtype=jnp.int32), state.coef - jnp.where(is_stale, 0, state.settled)
        )
        gradient = settle(jnp.where(is_stale, problem.linear, state.gradient), change)
        errors = gram.errors(problem.rows)
        verdict = judge(problem, state.coef, gradient, errors, state.squared_radius, state.steps, limits)
        start = state._replace(gradient=gradient, verdict=verdict), jnp.where(verdict.running, BURST, 0)
        state = lax.while_loop(lambda carry: carry[1] > 0, take_round, start)[0]
        return state._replace(settled=state.coef)
