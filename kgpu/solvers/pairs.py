"""Solving one block by pair steps, in the way that suits the device."""

__lazy_modules__ = ["kgpu.solvers.pallas"]

import dataclasses
import functools

import jax.numpy as jnp
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.devices import choices
from kgpu.core.loops import pick
from kgpu.core.pytree import replace
from kgpu.gram.store import Scattered, row_of
from kgpu.solvers.pallas import walk_in_one_kernel
from kgpu.solvers.stepper import Block, Stepped, Stepper
from kgpu.solvers.walk import Access, Walk, walk

# The time of a step per variable of the block, in units of `Gram.cost`.
STEP_COST = 4.0
# The most steps in a round, per variable of the working set.
ROUND_STEPS = 8


@dataclasses.dataclass(frozen=True)
class PairSteps(Stepper):
    pallas: bool

    def cost(self, size: int) -> float:
        return STEP_COST * size + choices().step_latency

    def round_steps(self, size: int) -> int:
        return ROUND_STEPS * size

    def __call__(self, block: Block, target: Array, limit: Array, memory: None = None) -> Stepped:
        values, problem, coef, gradient, _ = block
        last, diagonal = jnp.arange(len(coef)) == len(coef) - 1, values.diagonal()
        if problem.sums == 0:  # The spare variable is unbounded, and sits at the origin of feature space.
            diagonal, gradient = jnp.where(last, 0, diagonal), jnp.where(last, 0, gradient)
            lower, upper = jnp.where(last, -jnp.inf, problem.lower), jnp.where(last, jnp.inf, problem.upper)
            problem = replace(problem, lower=lower, upper=upper)
        operands = values, diagonal, problem.constraints, coef, gradient, target, limit
        if self.pallas and not isinstance(values, Scattered):
            end = lax.platform_dependent(*operands, cuda=walk_in_one_kernel, default=walk_in_lax)
        else:
            end = walk_in_lax(*operands)
        return Stepped(jnp.where(last, coef, end.coef) if problem.sums == 0 else end.coef, end.steps)


def walk_in_lax(block: Array | Scattered, *operands: Array) -> Walk:
    row = functools.partial(row_of, block)
    return walk(
        Access(row, lambda vector: functools.partial(pick, vector), choices().burst, choices().unroll),
        *operands,
    )
