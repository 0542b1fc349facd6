"""SMO proper: steps on two variables at a time, within a block of the Gram matrix that is stored."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from kgpu.core.arrays import Array
from kgpu.solvers.problem import DualProblem
from kgpu.solvers.stepper import LEAST_CURVATURE, LONGEST_STEP, TINY


class Access(NamedTuple):
    """How steps read the block and their vectors. A Pallas kernel has its own ways."""

    row: Callable[[Array], Array]
    pick: Callable[[Array, Array], Array]
    argmax: Callable[[Array], Array]
    burst: int
    unroll: int = 1


class Walk(NamedTuple):
    coef: Array
    gradient: Array
    steps: Array


class _Look(NamedTuple):
    at: Walk
    goes_on: Array
    group: Array  # the one that is further from its optimum


def walk(
    access: Access,
    diagonal: Array,
    problem: DualProblem,
    coef: Array,
    gradient: Array,
    target: Array,
    limit: Array,
) -> Walk:
    """Bursts of steps. It holds only vectors and scalars, so that a Pallas kernel can run it too."""
    longest = LONGEST_STEP / (jnp.abs(diagonal).max() + TINY)

    def look(at: Walk) -> _Look:
        strongest = [pull.max() for pull in problem.each_pull(at.coef, at.gradient)]
        half = len(strongest) // 2
        first, last = strongest[0] + strongest[half], strongest[half - 1] + strongest[-1]
        return _Look(at, (jnp.maximum(first, last) > target) & (at.steps < limit), last > first)

    def burst(last: _Look) -> _Look:
        is_open = problem.group == last.group if problem.sums == 2 else None
        step = functools.partial(_step, access, diagonal, problem, is_open, longest, limit)
        return look(lax.fori_loop(0, access.burst, lambda _, at: step(at), last.at, unroll=access.unroll))

    start = Walk(coef, gradient, jnp.zeros_like(limit))
    group = look(start).group if problem.sums == 2 else False
    return lax.while_loop(lambda last: last.goes_on, burst, _Look(start, limit > 0, group)).at


def _step(
    access: Access,
    diagonal: Array,
    problem: DualProblem,
    is_open: Array,
    longest: Array,
    limit: Array,
    at: Walk,
) -> Walk:
    """Raise the variable with the highest gradient, and lower the one that gains most with it.

    With two sums, both are in the group that `is_open` marks.
    """
    coef, gradient, pick = at.coef, at.gradient, access.pick
    can_rise, can_fall = coef < problem.upper, coef > problem.lower
    if problem.sums == 2:
        can_rise, can_fall = can_rise & is_open, can_fall & is_open

    def curvature(own: Array, between: Array) -> Array:
        both = pick(diagonal, i) + own
        return jnp.maximum(both - 2 * between, LEAST_CURVATURE * jnp.abs(both) + TINY)

    def row_of(index: Array) -> Array:
        if problem.sums:
            return access.row(index)
        spare = len(coef) - 1  # A step with it moves the other variable alone.
        return jnp.where((lax.iota(index.dtype, len(coef)) == spare) | (index == spare), 0, access.row(index))

    rise, fall = problem.slopes(coef, gradient)
    i = access.argmax(jnp.where(can_rise, rise, -jnp.inf))
    highest = problem.slopes(pick(coef, i), pick(gradient, i))[0]
    row, slope = row_of(i), highest - fall
    j = access.argmax(jnp.where(can_fall & (slope > 0), slope * slope / curvature(diagonal, row), -1.0))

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
    is_step = (length > 0) & (at.steps < limit)
    if problem.sums == 2:
        is_step &= pick(can_rise, i) & pick(can_fall, j)
    length = jnp.where(is_step, jnp.minimum(length, jnp.minimum(top - old_i, old_j - floor)), 0)
    # A variable that reaches its bound lands on it exactly.
    raised = jnp.where(length >= top - old_i, top, old_i + length)
    lowered = jnp.where(length >= old_j - floor, floor, old_j - length)
    position = lax.iota(i.dtype, len(coef))
    coef = jnp.where(position == i, raised, jnp.where(position == j, lowered, coef))
    return Walk(coef, gradient - length * (row - row_of(j)), jnp.minimum(at.steps + 1, limit))
