"""The exact Euclidean projection onto a box cut by a hyperplane."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.solvers.problem import DualProblem

# Newton needs a handful of steps. This many would let bisection alone exhaust float64.
MOST_STEPS = 200


class _Search(NamedTuple):
    shift: Array
    below: Array  # a shift known to be too small
    above: Array  # one known to be too large
    steps: Array
    is_found: Array


def project(
    problem: DualProblem, coef: Array, gradient: Array, length: Array, total: Array, level: Array
) -> tuple[Array, Array]:
    """The feasible point nearest a step of `length` along `gradient`, and each sum's multiplier there.

    `total` has the sums to keep, and `level` is a guess at the multipliers.
    """
    point, lower, upper = _by_sign(problem, coef + length * gradient, length)
    shift = level * length
    if problem.sums:
        bounds = zip(problem.by_group(lower, 0), problem.by_group(upper, 0), strict=True)
        shift = jnp.stack([find_shift(point, *box, total[at], shift[at]) for at, box in enumerate(bounds)])
    return jnp.clip(point - problem.of_group(shift), lower, upper).sum(axis=0), shift / length


def clipped(problem: DualProblem, point: Array, length: Array) -> Array:
    """`project` for the end of a step, with no sum kept."""
    return jnp.clip(*_by_sign(problem, point, length)).sum(axis=0)


def _by_sign(problem: DualProblem, point: Array, length: Array) -> tuple[Array, Array, Array]:
    """Points and their bounds. A tube shrinks a point towards zero, which is to clip each sign's part."""
    if problem.tube is None:
        return point[None], problem.lower[None], problem.upper[None]
    lower, upper = (
        jnp.stack([jnp.maximum(end, 0), jnp.minimum(end, 0)]) for end in (problem.lower, problem.upper)
    )
    return point + np.array([[-1], [1]]) * length * problem.tube, lower, upper


def find_shift(point: Array, lower: Array, upper: Array, total: Array, guess: Array) -> Array:
    """The s for which clip(point - s, lower, upper), the projection of `point`, sums to `total`.

    The sum is piecewise linear and falling in s, so a Newton step from the right piece lands on the root.
    """

    def step(search: _Search) -> _Search:
        moved = point - search.shift
        inside = jnp.clip(moved, lower, upper)
        excess = inside.sum() - total
        is_low = excess > 0
        below, above = (
            jnp.where(is_low, search.shift, search.below),
            jnp.where(is_low, search.above, search.shift),
        )
        # Mirrored where the shift must fall, so that one set of formulas serves both ways.
        way = jnp.where(is_low, 1.0, -1.0)
        to_enter, to_leave = (
            way * (moved - jnp.where(is_low, upper, lower)),
            way * (moved - jnp.where(is_low, lower, upper)),
        )
        slope = ((to_enter <= 0) & (to_leave > 0)).sum()
        # On a flat piece, go to the next break.
        flat = jnp.where((to_enter > 0) & (lower < upper), to_enter, jnp.inf).min()
        newton = search.shift + excess / jnp.maximum(slope, 1) + jnp.where(slope > 0, 0, way * flat)
        shift = jnp.where((newton > below) & (newton < above), newton, (below + above) / 2)
        noise = 4 * np.finfo(np.float64).eps * jnp.abs(inside).sum()
        is_found = ~((jnp.abs(excess) > noise) & (shift > below) & (shift < above) & (newton != search.shift))
        return _Search(jnp.where(is_found, search.shift, shift), below, above, search.steps + 1, is_found)

    start = _Search(guess, np.float64(-np.inf), np.float64(np.inf), np.int32(0), np.False_)
    return lax.while_loop(lambda search: ~search.is_found & (search.steps < MOST_STEPS), step, start).shift
