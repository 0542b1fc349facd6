"""The exact Euclidean projection onto a box cut by a hyperplane."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.devices import choices
from kgpu.solvers.problem import DualProblem, Extremes

# Newton needs a handful of steps. This many would let bisection alone exhaust float64.
MOST_STEPS = 200


class _Search(NamedTuple):
    shift: Array
    below: Array  # a shift known to be too small
    above: Array  # one known to be too large
    steps: Array
    is_found: Array


def project(
    problem: DualProblem, point: Array, length: Array, total: Array, level: Array
) -> tuple[Array, Array]:
    """The feasible point nearest the end of a gradient step, and each sum's multiplier there.

    The step has one `length`, or one for each variable, by which its squared distance is then divided.
    `total` has the sums to keep, and `level` is a guess at the multipliers.
    """
    point, lower, upper = _by_sign(problem, point, length)
    if problem.sums:
        find = _level_by_newton if choices().lanes == 1 else _level_by_breaks
        bounds = zip(problem.by_group(lower, 0), problem.by_group(upper, 0), strict=True)
        level = jnp.stack([find(point, length, *box, total[at], level[at]) for at, box in enumerate(bounds)])
    return jnp.clip(point - length * problem.of_group(level), lower, upper).sum(axis=0), level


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


def _level_by_newton(
    point: Array, length: Array, lower: Array, upper: Array, total: Array, guess: Array
) -> Array:
    """The s for which clip(point - length s, lower, upper), the projection of `point`, sums to `total`.

    The sum is piecewise linear and falling in s, so a Newton step from the right piece lands on the root.
    """

    def step(search: _Search) -> _Search:
        moved = point - length * search.shift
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
        slope = jnp.where((to_enter <= 0) & (to_leave > 0), length, 0).sum()
        # On a flat piece, go to the next break.
        flat = jnp.where((to_enter > 0) & (lower < upper), to_enter / length, jnp.inf).min()
        newton = search.shift + jnp.where(slope > 0, excess / slope, way * flat + excess / jnp.max(length))
        shift = jnp.where((newton > below) & (newton < above), newton, (below + above) / 2)
        noise = 4 * np.finfo(np.float64).eps * jnp.abs(inside).sum()
        is_found = ~((jnp.abs(excess) > noise) & (shift > below) & (shift < above) & (newton != search.shift))
        return _Search(jnp.where(is_found, search.shift, shift), below, above, search.steps + 1, is_found)

    start = _Search(guess, np.float64(-np.inf), np.float64(np.inf), np.int32(0), np.False_)
    return lax.while_loop(lambda search: ~search.is_found & (search.steps < MOST_STEPS), step, start).shift


def _level_by_breaks(
    point: Array, length: Array, lower: Array, upper: Array, total: Array, guess: Array
) -> Array:
    """The same with no loop, for a GPU: the sum is tried at all its breaks at once."""
    enters, leaves = (point - upper) / length, (point - lower) / length

    def excess(level: Array) -> Array:
        return jnp.clip(point - length * level, lower, upper).sum() - total

    breaks = jnp.stack([enters, leaves]).ravel()
    breaks = jnp.where(jnp.isfinite(breaks), breaks, guess)
    at_breaks = jax.vmap(excess)(breaks)
    below = jnp.where(at_breaks >= 0, breaks, -jnp.inf).max()
    above = jnp.where(at_breaks <= 0, breaks, jnp.inf).min()
    level = Extremes(below, above).middle
    slope = jnp.where((enters <= below) & (leaves >= above) & (below < above), length, 0).sum()
    for _ in range(2):  # The second step mends the rounding of a long first one.
        level += jnp.where(slope > 0, excess(level) / slope, 0)
    return level
