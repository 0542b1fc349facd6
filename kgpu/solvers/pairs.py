"""SMO proper: steps on two variables at a time, within a block of the Gram matrix that is stored."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.loops import argmax, fused, pick
from kgpu.core.pytree import replace
from kgpu.solvers.problem import DualProblem

# The least curvature of a step, relative to the diagonal entries. It is what duplicate rows and
# indefinite kernels get, so their steps are long but finite.
LEAST_CURVATURE = 1e-15


class _Walk(NamedTuple):
    coef: Array
    gradient: Array
    gap: Array
    steps: Array


def pair_steps(
    block: Array, problem: DualProblem, coef: Array, gradient: Array, target: Array, limit: Array
) -> tuple[Array, Array]:
    """Step until the block's gap is at most `target`, or `limit` times. Return the coefficients and steps.

    If the problem fixes no sum, its last variable must be absent.
    """
    last = jnp.arange(len(coef)) == len(coef) - 1
    if problem.sums == 0:
        # The spare variable sits at the origin of feature space: a step with it moves the other alone.
        block, gradient = jnp.where(last | last[:, None], 0, block), jnp.where(last, 0, gradient)
        lower, upper = jnp.where(last, -jnp.inf, problem.lower), jnp.where(last, jnp.inf, problem.upper)
        problem = replace(problem, lower=lower, upper=upper)
    end = fused(_walk, block, jnp.diagonal(block), problem.constraints, coef, gradient, target, limit)
    return jnp.where(last, coef, end.coef) if problem.sums == 0 else end.coef, end.steps


def _walk(
    block: Array, diagonal: Array, problem: DualProblem, coef: Array, gradient: Array, target: Array, limit: Array
) -> _Walk:
    step = functools.partial(_step, block, diagonal, problem, target)
    start = _Walk(coef, gradient, jnp.asarray(jnp.inf, coef.dtype), jnp.zeros_like(limit))
    return lax.while_loop(lambda walk: (walk.gap > target) & (walk.steps < limit), step, start)


def _step(block: Array, diagonal: Array, problem: DualProblem, target: Array, walk: _Walk) -> _Walk:
    """Raise the variable with the highest gradient, and lower the one that gains most with it."""
    coef, gradient = walk.coef, walk.gradient
    can_rise, can_fall = coef < problem.upper, coef > problem.lower
    if problem.sums == 2:
        top, bottom = problem.extremes(coef, gradient)
        in_worse_group = problem.group == argmax(top - bottom)
        can_rise, can_fall = can_rise & in_worse_group, can_fall & in_worse_group

    def curvature(own: Array, between: Array) -> Array:
        both = pick(diagonal, i) + own
        return jnp.maximum(both - 2 * between, LEAST_CURVATURE * jnp.abs(both) + 1e-200)

    rising = jnp.where(can_rise, gradient, -jnp.inf)
    i = argmax(rising)
    row = pick(block, i)
    slope = jnp.where(can_fall, pick(rising, i) - gradient, 0)
    j = argmax(slope * jnp.abs(slope) / curvature(diagonal, row))
    gap = slope.max()

    room_up, room_down = pick(problem.upper - coef, i), pick(coef - problem.lower, j)
    length = pick(slope, j) / curvature(pick(diagonal, j), pick(row, j))
    length = jnp.where(gap > target, jnp.minimum(length, jnp.minimum(room_up, room_down)), 0)
    # A variable that reaches its bound lands on it exactly.
    raised = jnp.where(length >= room_up, pick(problem.upper, i), pick(coef, i) + length)
    lowered = jnp.where(length >= room_down, pick(problem.lower, j), pick(coef, j) - length)
    position = lax.iota(i.dtype, len(coef))
    coef = jnp.where(position == i, raised, jnp.where(position == j, lowered, coef))
    return _Walk(coef, gradient - length * (row - pick(block, j)), gap, walk.steps + 1)
