"""Sequential minimal optimisation: steps on two coefficients at a time, within a block of the Gram matrix.

A step raises one coefficient and lowers another by as much, which keeps their sum. The pair is chosen by
the second-order rule of Fan, Chen and Lin (2005), as in LIBSVM.
"""

__lazy_modules__ = ["kgpu.solvers.pallas"]

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.devices import choices, is_before_hopper
from kgpu.core.loops import argmax, pick
from kgpu.core.pytree import pytree, replace, static
from kgpu.gram.store import Scattered, row_of
from kgpu.solvers.decomposition import Decomposition
from kgpu.solvers.pallas import in_one_kernel
from kgpu.solvers.problem import DualProblem
from kgpu.solvers.stepper import LEAST_CURVATURE, LONGEST_STEP, TINY, Block, Stepped, Stepper

# The time of a step per variable of the block, in units of `Gram.cost`.
STEP_COST = 4.0
# The most steps in a round, per variable of the working set.
ROUND_STEPS = 8

type Indexer = Callable[[Array], Array]


@pytree
class SMO(Decomposition):
    """Sequential minimal optimisation on working sets, with shrinking.

    Attributes:
        tol: the gap at which to stop, as in LIBSVM.
        max_steps: the most pair steps for each two-class problem. None allows 100,000 per row, but at
            least 20 million and at most 2 billion.
        memory_mb: the most memory, in MiB, to spend on kernel values. None is 512 on a CPU (or a quarter
            of its memory, if that is less), and half of what JAX has on a GPU.
        pallas: on an H100 or later, take each round's pair steps in one Pallas kernel. See the devices page.
    """

    tol: Any = 1e-3
    max_steps: Any = None
    memory_mb: float | None = static(default=None)
    pallas: bool = static(default=False)

    def default_steps(self, variables: int) -> int:
        return min(max(100_000 * variables, 20_000_000), 2_000_000_000)

    @property
    def stepper(self) -> "PairSteps":
        return PairSteps(self.pallas and not is_before_hopper())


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
            on_card = functools.partial(in_one_kernel, inner_loop)
            after, steps = lax.platform_dependent(*operands, cuda=on_card, default=in_lax)
        else:
            after, steps = in_lax(*operands)
        return Stepped(jnp.where(last, coef, after) if problem.sums == 0 else after, steps)


def in_lax(values: Array | Scattered, *operands: Array) -> tuple[Array, Array]:
    """`inner_loop` as plain JAX."""
    row, indexer = functools.partial(row_of, values), lambda vector: functools.partial(pick, vector)
    return inner_loop(row, indexer, choices().burst, choices().unroll, *operands)


class _Iterate(NamedTuple):
    coef: Array
    gradient: Array
    steps: Array


class _Checked(NamedTuple):
    at: _Iterate
    goes_on: Array
    group: Array  # with two sums, the one that is further from its optimum


def inner_loop(
    row: Indexer,
    indexer: Callable[[Array], Indexer],
    burst: int,
    unroll: int,
    diagonal: Array,
    problem: DualProblem,
    coef: Array,
    gradient: Array,
    target: Array,
    limit: Array,
) -> tuple[Array, Array]:
    """Step until the gap, checked after each `burst`, is at most `target`. Give `coef` and the steps.

    It reads the block by `row(i)`, and entry i of a vector by `indexer(vector)(i)`, so Pallas can run it too.
    """
    longest = LONGEST_STEP / (jnp.abs(diagonal).max() + TINY)
    diagonal_at, problem_at = indexer(diagonal), problem.each(indexer)

    def kernel_row(i: Array) -> Array:
        if problem.sums:
            return row(i)
        spare = len(diagonal) - 1  # A step with it moves the other variable alone.
        return jnp.where((lax.iota(i.dtype, len(diagonal)) == spare) | (i == spare), 0, row(i))

    def curvature(both: Array, between: Array) -> Array:
        """K_ii + K_jj - 2 K_ij, kept above zero."""
        return jnp.maximum(both - 2 * between, LEAST_CURVATURE * jnp.abs(both) + TINY)

    def pair_step(group: Array, at: _Iterate) -> _Iterate:
        coef, gradient, steps = at
        coef_at, gradient_at = indexer(coef), indexer(gradient)
        can_rise, can_fall = coef < problem.upper, coef > problem.lower
        if problem.sums == 2:
            can_rise, can_fall = can_rise & (problem.group == group), can_fall & (problem.group == group)

        # i has the highest gradient of those that can rise. j gains most by falling as i rises.
        rise, fall = problem.slopes(coef, gradient)
        i = argmax(jnp.where(can_rise, rise, -jnp.inf))
        highest = problem.slopes(coef_at(i), gradient_at(i))[0]
        row_i, slope = kernel_row(i), highest - fall
        gain = slope * slope / curvature(diagonal_at(i) + diagonal, row_i)
        j = argmax(jnp.where(can_fall & (slope > 0), gain, -1.0))

        # The best length is slope over curvature, cut short at a bound. A tube makes zero one too.
        top, floor, old_i, old_j = problem_at.upper(i), problem_at.lower(j), coef_at(i), coef_at(j)
        if problem.tube is not None:
            top = jnp.where(old_i < 0, jnp.minimum(top, 0), top)
            floor = jnp.where(old_j > 0, jnp.maximum(floor, 0), floor)
        lowest = problem.slopes(old_j, gradient_at(j))[1]
        length = (highest - lowest) / curvature(diagonal_at(i) + diagonal_at(j), indexer(row_i)(j))
        length = jnp.minimum(length, longest)
        is_step = (length > 0) & (steps < limit)
        if problem.sums == 2:
            is_step &= (problem_at.group(i) == group) & (problem_at.group(j) == group)
        length = jnp.where(is_step, jnp.minimum(length, jnp.minimum(top - old_i, old_j - floor)), 0)

        # A variable that reaches its bound lands on it exactly.
        raised = jnp.where(length >= top - old_i, top, old_i + length)
        lowered = jnp.where(length >= old_j - floor, floor, old_j - length)
        position = lax.iota(i.dtype, len(coef))
        coef = jnp.where(position == i, raised, jnp.where(position == j, lowered, coef))
        return _Iterate(coef, gradient - length * (row_i - kernel_row(j)), jnp.minimum(steps + 1, limit))

    def check(at: _Iterate) -> _Checked:
        strongest = [pull.max() for pull in problem.each_pull(at.coef, at.gradient)]
        half = len(strongest) // 2
        first, last = strongest[0] + strongest[half], strongest[half - 1] + strongest[-1]
        return _Checked(at, (jnp.maximum(first, last) > target) & (at.steps < limit), last > first)

    def take_burst(last: _Checked) -> _Checked:
        return check(lax.fori_loop(0, burst, lambda _, at: pair_step(last.group, at), last.at, unroll=unroll))

    start = _Iterate(coef, gradient, jnp.zeros_like(limit))
    group = check(start).group if problem.sums == 2 else False
    end = lax.while_loop(lambda last: last.goes_on, take_burst, _Checked(start, limit > 0, group)).at
    return end.coef, end.steps
