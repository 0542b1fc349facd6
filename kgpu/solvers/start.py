"""Feasible coefficients to start from, close to any that are given."""

import jax.numpy as jnp

from kgpu.core.arrays import Array
from kgpu.core.loops import take
from kgpu.solvers.problem import SNAP, DualProblem

# A warm start is scaled up to a larger C if this share of its support vectors was at the old one.
BOUND_SHARE = 0.25


def at_cells(table: Array, cells: Array) -> Array:
    """A table's coefficients in a problem's order. Padding gets the last."""
    return take(table.ravel(), jnp.minimum(cells, table.size - 1))


def _within_bounds(problem: DualProblem, last: Array) -> tuple[Array, Array, Array]:
    """Each coefficient's sign, its size scaled to the new bounds, and the bound on that."""
    sign = jnp.where((last > 0) | ((last == 0) & (problem.upper > 0)), 1.0, -1.0)
    cost = jnp.where(sign > 0, problem.upper, -problem.lower)
    alpha = jnp.where((jnp.abs(last) < jnp.inf) & (cost > 0), jnp.abs(last), 0)
    room = jnp.where(alpha > 0, cost / alpha, jnp.inf)
    least = room.min()
    was_bound = (room <= least * (1 + SNAP)).sum() >= jnp.maximum(BOUND_SHARE * (alpha > 0).sum(), 3)
    alpha = alpha * jnp.where(was_bound & (least < jnp.inf), least, jnp.minimum(least, 1))
    return sign, jnp.where(alpha >= cost * (1 - SNAP), cost, alpha), cost


def scaled(problem: DualProblem, last: Array) -> Array:
    """For a sum of zero, or none. `last` is only scaled, so that its zeros stay zeros."""
    if last is None:
        return jnp.zeros(len(problem.rows))
    sign, alpha, _ = _within_bounds(problem, last)
    if problem.sums:
        plus, minus = jnp.where(sign > 0, alpha, 0).sum(), jnp.where(sign < 0, alpha, 0).sum()
        own, other = jnp.where(sign > 0, plus, minus), jnp.where(sign > 0, minus, plus)
        alpha = jnp.where(own * (1 - SNAP) > other, alpha * (other / own), alpha)
    return sign * alpha


def filled(problem: DualProblem, last: Array) -> Array:
    """For groups of one sign each that sum to `problem.total`. The first with room make up `last`."""
    sign, cost = jnp.where(problem.upper > 0, 1.0, -1.0), problem.upper - problem.lower
    total, alpha = jnp.abs(problem.total), jnp.zeros_like(cost)
    if last is not None:
        alpha = _within_bounds(problem, jnp.where(sign * last > 0, last, 0))[1]
        have = problem.by_group(alpha, 0).sum(axis=1)
        alpha *= problem.of_group(jnp.where(have > total * (1 + SNAP), total / have, 1))
    lack = total - problem.by_group(alpha, 0).sum(axis=1)
    room = problem.by_group(cost - alpha, 0)
    more = (
        (jnp.where(lack > SNAP * total, lack, 0)[:, None] - (jnp.cumsum(room, axis=1) - room))
        .clip(0, room)
        .sum(axis=0)
    )
    return sign * jnp.where(more >= (cost - alpha) * (1 - SNAP), cost, alpha + more)
