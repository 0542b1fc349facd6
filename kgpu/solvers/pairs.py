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
# The longest step, in the same units. Without bounds, an indefinite kernel would otherwise overflow
# before the problem is seen to be unbounded.
LONGEST_STEP = 1e20
# Steps between two looks at the gap, each of which costs about a third of a step.
BURST = 8
# The time of a step per variable of the block, in units of `Gram.cost`.
STEP_COST = 4.0


class _Walk(NamedTuple):
    coef: Array
    gradient: Array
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
    block: Array,
    diagonal: Array,
    problem: DualProblem,
    coef: Array,
    gradient: Array,
    target: Array,
    limit: Array,
) -> _Walk:
    longest = LONGEST_STEP / (jnp.abs(diagonal).max() + 1e-200)

    def look(walk: _Walk) -> tuple[_Walk, Array, Array]:
        """Whether to go on, and which group is further from its optimum."""
        top, bottom = extremes = problem.extremes(walk.coef, walk.gradient)
        return walk, (extremes.gap > target) & (walk.steps < limit), (top - bottom)[-1] > (top - bottom)[0]

    def burst(carry: tuple[_Walk, Array, Array]) -> tuple[_Walk, Array, Array]:
        is_open = problem.group == carry[2] if problem.sums == 2 else None
        step = functools.partial(_step, block, diagonal, problem, is_open, longest, limit)
        return look(lax.fori_loop(0, BURST, lambda _, walk: step(walk), carry[0]))

    start = _Walk(coef, gradient, jnp.zeros_like(limit))
    group = look(start)[2] if problem.sums == 2 else False
    return lax.while_loop(lambda carry: carry[1], burst, (start, limit > 0, group))[0]


def _step(
    block: Array,
    diagonal: Array,
    problem: DualProblem,
    is_open: Array,
    longest: Array,
    limit: Array,
    walk: _Walk,
) -> _Walk:
    """Raise the variable with the highest gradient, and lower the one that gains most with it.

    With two sums, both are in the group that `is_open` marks.
    """
    coef, gradient = walk.coef, walk.gradient
    can_rise, can_fall = coef < problem.upper, coef > problem.lower
    if problem.sums == 2:
        can_rise, can_fall = can_rise & is_open, can_fall & is_open

    def curvature(own: Array, between: Array) -> Array:
        both = pick(diagonal, i) + own
        return jnp.maximum(both - 2 * between, LEAST_CURVATURE * jnp.abs(both) + 1e-200)

    rise, fall = problem.slopes(coef, gradient)
    i = argmax(jnp.where(can_rise, rise, -jnp.inf))
    highest = problem.slopes(pick(coef, i), pick(gradient, i))[0]
    row, slope = pick(block, i), highest - fall
    j = argmax(jnp.where(can_fall & (slope > 0), slope * slope / curvature(diagonal, row), -1.0))

    # Scalars are picked first and combined after, so that no vector is computed twice.
    top, floor, old_i, old_j = pick(problem.upper, i), pick(problem.lower, j), pick(coef, i), pick(coef, j)
    if problem.tube is not None:
        top, floor = (
            jnp.where(old_i < 0, jnp.minimum(top, 0), top),
            jnp.where(old_j > 0, jnp.maximum(floor, 0), floor),
        )
    length = (highest - problem.slopes(old_j, pick(gradient, j))[1]) / curvature(
        pick(diagonal, j), pick(row, j)
    )
    length = jnp.minimum(length, longest)
    is_step = (length > 0) & (walk.steps < limit)
    if problem.sums == 2:
        is_step &= pick(can_rise, i) & pick(can_fall, j)
    length = jnp.where(is_step, jnp.minimum(length, jnp.minimum(top - old_i, old_j - floor)), 0)
    # A variable that reaches its bound lands on it exactly.
    raised = jnp.where(length >= top - old_i, top, old_i + length)
    lowered = jnp.where(length >= old_j - floor, floor, old_j - length)
    position = lax.iota(i.dtype, len(coef))
    coef = jnp.where(position == i, raised, jnp.where(position == j, lowered, coef))
    return _Walk(coef, gradient - length * (row - pick(block, j)), jnp.minimum(walk.steps + 1, limit))
