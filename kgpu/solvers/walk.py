"""SMO proper: steps on two variables at a time, within a block of the Gram matrix that is stored."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.loops import argmax
from kgpu.solvers.problem import DualProblem
from kgpu.solvers.stepper import LEAST_CURVATURE, LONGEST_STEP, TINY


class Access(NamedTuple):
    """How steps read the block and their vectors. A Pallas kernel has its own ways."""

    row: Callable[[Array], Array]
    entries: Callable[[Array], Callable[[Array], Array]]  # from a vector, to a function that indexes it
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
    fixed = access.entries(diagonal), problem.each(access.entries)

    def look(at: Walk) -> _Look:
        strongest = [pull.max() for pull in problem.each_pull(at.coef, at.gradient)]
        half = len(strongest) // 2
        first, last = strongest[0] + strongest[half], strongest[half - 1] + strongest[-1]
        return _Look(at, (jnp.maximum(first, last) > target) & (at.steps < limit), last > first)

    def burst(last: _Look) -> _Look:
        step = functools.partial(_step, access, diagonal, problem, *fixed, last.group, longest, limit)
        return look(lax.fori_loop(0, access.burst, lambda _, at: step(at), last.at, unroll=access.unroll))

    start = Walk(coef, gradient, jnp.zeros_like(limit))
    group = look(start).group if problem.sums == 2 else False
    return lax.while_loop(lambda last: last.goes_on, burst, _Look(start, limit > 0, group)).at


def _step(
    access: Access,
    diagonal: Array,
    problem: DualProblem,
    diagonal_at: Callable[[Array], Array],
    problem_at: DualProblem,
    group: Array,
    longest: Array,
    limit: Array,
    at: Walk,
) -> Walk:
    """Raise the variable with the highest gradient, and lower the one that gains most with it.

    With two sums, both are in `group`. Each name that ends in `_at` gives single entries.
    """
    coef, gradient = at.coef, at.gradient
    coef_at, gradient_at = access.entries(coef), access.entries(gradient)
    can_rise, can_fall = coef < problem.upper, coef > problem.lower
    if problem.sums == 2:
        can_rise, can_fall = can_rise & (problem.group == group), can_fall & (problem.group == group)

    def curvature(own: Array, between: Array) -> Array:
        both = diagonal_at(i) + own
        return jnp.maximum(both - 2 * between, LEAST_CURVATURE * jnp.abs(both) + TINY)

    def row_of(index: Array) -> Array:
        if problem.sums:
            return access.row(index)
        spare = len(coef) - 1  # A step with it moves the other variable alone.
        return jnp.where((lax.iota(index.dtype, len(coef)) == spare) | (index == spare), 0, access.row(index))

    rise, fall = problem.slopes(coef, gradient)
    i = argmax(jnp.where(can_rise, rise, -jnp.inf))
    highest = problem.slopes(coef_at(i), gradient_at(i))[0]
    row, slope = row_of(i), highest - fall
    j = argmax(jnp.where(can_fall & (slope > 0), slope * slope / curvature(diagonal, row), -1.0))

    # Scalars are picked first and combined after, so that no vector is computed twice.
    top, floor, old_i, old_j = problem_at.upper(i), problem_at.lower(j), coef_at(i), coef_at(j)
    if problem.tube is not None:
        top, floor = (
            jnp.where(old_i < 0, jnp.minimum(top, 0), top),
            jnp.where(old_j > 0, jnp.maximum(floor, 0), floor),
        )
    length = (highest - problem.slopes(old_j, gradient_at(j))[1]) / curvature(
        diagonal_at(j), access.entries(row)(j)
    )
    length = jnp.minimum(length, longest)
    is_step = (length > 0) & (at.steps < limit)
    if problem.sums == 2:
        is_step &= (problem_at.group(i) == group) & (problem_at.group(j) == group)
    length = jnp.where(is_step, jnp.minimum(length, jnp.minimum(top - old_i, old_j - floor)), 0)
    # A variable that reaches its bound lands on it exactly.
    raised = jnp.where(length >= top - old_i, top, old_i + length)
    lowered = jnp.where(length >= old_j - floor, floor, old_j - length)
    position = lax.iota(i.dtype, len(coef))
    coef = jnp.where(position == i, raised, jnp.where(position == j, lowered, coef))
    return Walk(coef, gradient - length * (row - row_of(j)), jnp.minimum(at.steps + 1, limit))
