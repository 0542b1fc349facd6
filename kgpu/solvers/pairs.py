"""Solving one block by pair steps, in the way that suits the device."""

import functools

import jax.numpy as jnp
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.devices import choices
from kgpu.core.loops import argmax, fused, pick
from kgpu.core.pytree import replace
from kgpu.solvers.problem import DualProblem
from kgpu.solvers.walk import Access, Walk, walk

# The time of a step per variable of the block, in units of `Gram.cost`.
STEP_COST = 4.0


def step_cost(size: int) -> float:
    """The time of a step on a block of `size` variables, in units of `Gram.cost`."""
    return STEP_COST * size + choices().step_latency


def pair_steps(
    block: Array,
    problem: DualProblem,
    coef: Array,
    gradient: Array,
    target: Array,
    limit: Array,
    pallas: bool,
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
    operands = block, jnp.diagonal(block), problem.constraints, coef, gradient, target, limit
    if pallas:
        from kgpu.solvers.pallas import walk_in_one_kernel  # Pallas takes long to import.

        end = lax.platform_dependent(*operands, cuda=walk_in_one_kernel, default=walk_in_lax)
    else:
        end = fused(walk_in_lax, *operands)
    return jnp.where(last, coef, end.coef) if problem.sums == 0 else end.coef, end.steps


def walk_in_lax(block: Array, *operands: Array) -> Walk:
    return walk(
        Access(functools.partial(pick, block), pick, argmax, choices().burst, choices().unroll), *operands
    )
