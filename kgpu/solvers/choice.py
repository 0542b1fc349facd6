"""Choosing a working set."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.loops import cut, put
from kgpu.solvers.problem import DualProblem

# A round ends when its block's gap has fallen to this fraction: more steps would chase a stale gradient.
ROUND_REDUCTION = 0.1
# A taller tile is folded down to this many lanes: on a GPU, `top_k` sorts them all.
MOST_LANES = 4096


def choose(
    problem: DualProblem, coef: Array, gradient: Array, tiles: Array, height: int, kept: Array
) -> tuple[Array, Array]:
    """The gap on the first `tiles` tiles, and a working set: as many of the worst violators as are `kept`.

    Each row of a tile is a lane that offers only its best over all tiles. With the variables in random
    order that is nearly the true top k, at a cost that follows the tiles in use.
    """
    best, tile = _best_by_lane(height, problem.constraints, coef, gradient, tiles)
    position = tile * height + jnp.arange(height, dtype=jnp.int32)
    if height > MOST_LANES:
        folded, position = (
            part.reshape(len(part), -1, math.gcd(height, MOST_LANES)) for part in (best, position)
        )
        best = folded.max(axis=1)
        position = jnp.where(folded == best[:, None], position, 0).max(axis=1)
    strongest = best.max(axis=1)
    fresh = jnp.take_along_axis(position, _top(best, strongest, len(kept)), axis=1, mode="promise_in_bounds")
    return problem.extremes_of(strongest).gap, jnp.concatenate([fresh.T.ravel(), kept])


def choose_exactly(
    problem: DualProblem, coef: Array, gradient: Array, tiles: Array, height: int, kept: Array
) -> tuple[Array, Array]:
    """`choose` for a wide working set, whose round repays a look at every variable, and no wasted slot."""
    pulls = jnp.where(jnp.arange(len(coef)) < tiles * height, problem.pulls(coef, gradient), -jnp.inf)
    strongest, is_kept = pulls.max(axis=1), put(jnp.zeros(len(coef), bool), kept, True)
    fresh = _top(jnp.where(is_kept, -jnp.inf, pulls), strongest, len(kept))
    return problem.extremes_of(strongest).gap, jnp.concatenate([fresh.T.ravel(), kept])


def _top(pulls: Array, strongest: Array, count: int) -> Array:
    """The places of the greatest in each row, `count` in all."""
    # Relative to the strongest, float32 (in which top_k is fast) keeps the order where it matters.
    ranks = jnp.where(pulls > -jnp.inf, pulls - strongest[:, None], -jnp.inf).astype(jnp.float32)
    return lax.top_k(ranks, count // len(pulls))[1]


def _best_by_lane(
    height: int, problem: DualProblem, coef: Array, gradient: Array, tiles: Array
) -> tuple[Array, Array]:
    """For each row of `problem.pulls` and each lane: the greatest value, and the tile that has it."""

    def visit(tile: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        piece = functools.partial(cut, start=tile * height, size=height)
        pulls, (best, where) = problem.each(piece).pulls(piece(coef), piece(gradient)), found
        return jnp.maximum(pulls, best), jnp.where(pulls > best, tile, where)

    shape = (2 * max(problem.sums, 1), height)
    return lax.fori_loop(np.int32(0), tiles, visit, (jnp.full(shape, -jnp.inf), jnp.zeros(shape, jnp.int32)))


def idle_slots(chosen: Array, spare: bool) -> Array:
    """A variable chosen twice counts only where it first appears. `spare` frees the last slot."""
    slot = jnp.arange(len(chosen), dtype=jnp.int32)
    first = jnp.where(chosen[:, None] == chosen, slot, len(chosen)).min(axis=1)
    return (first < slot) | (slot == len(chosen) - 1) if spare else first < slot
