"""Solving one block by pair steps, in the way that suits the device."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.devices import choices
from kgpu.core.loops import argmax, fused, pick, take
from kgpu.core.pytree import replace
from kgpu.solvers.problem import DualProblem
from kgpu.solvers.walk import Access, Walk, walk

# The time of a step per variable of the block, in units of `Gram.cost`.
STEP_COST = 4.0


def step_cost(size: int) -> float:
    """The time of a step on a block of `size` variables, in units of `Gram.cost`."""
    return STEP_COST * size + choices().step_latency


class Scattered(NamedTuple):
    """A block that is left in a larger store, and read a row at a time: steps use only some of its rows."""

    store: Array
    rows: Array  # entry (i, j) is at `rows[i] + columns[j]`
    columns: Array

    def diagonal(self) -> Array:
        return take(self.store, self.rows + self.columns)


def row_of(block: Array | Scattered, i: Array) -> Array:
    return (
        take(block.store, pick(block.rows, i) + block.columns)
        if isinstance(block, Scattered)
        else pick(block, i)
    )


def pair_steps(
    block: Array | Scattered,
    problem: DualProblem,
    coef: Array,
    gradient: Array,
    target: Array,
    limit: Array,
    pallas: bool = False,
) -> tuple[Array, Array]:
    """Step until the block's gap is at most `target`, or `limit` times. Return the coefficients and steps.

    If the problem fixes no sum, its last variable must be absent.
    """
    last, diagonal = jnp.arange(len(coef)) == len(coef) - 1, block.diagonal()
    if problem.sums == 0:  # The spare variable is unbounded, and sits at the origin of feature space.
        diagonal, gradient = jnp.where(last, 0, diagonal), jnp.where(last, 0, gradient)
        lower, upper = jnp.where(last, -jnp.inf, problem.lower), jnp.where(last, jnp.inf, problem.upper)
        problem = replace(problem, lower=lower, upper=upper)
    operands = block, diagonal, problem.constraints, coef, gradient, target, limit
    if pallas:
        from kgpu.solvers.pallas import walk_in_one_kernel  # Pallas takes long to import.

        end = lax.platform_dependent(*operands, cuda=walk_in_one_kernel, default=walk_in_lax)
    else:
        end = fused(walk_in_lax, *operands)
    return jnp.where(last, coef, end.coef) if problem.sums == 0 else end.coef, end.steps


def walk_in_lax(block: Array | Scattered, *operands: Array) -> Walk:
    row = functools.partial(row_of, block)
    return walk(Access(row, pick, argmax, choices().burst, choices().unroll), *operands)
