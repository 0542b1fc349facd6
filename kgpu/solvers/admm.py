"""The alternating direction method of multipliers: few, wide steps.

A block's problem is split into its quadratic with the fixed sums, in x, and its bounds and tube, in z. One
factorisation serves every solve for x, and z is a clip, so an iteration is two matrix-vector products.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, power_of_two
from kgpu.core.devices import choices
from kgpu.core.lockstep import highest, if_due
from kgpu.core.loops import select, when
from kgpu.core.pytree import pytree, static
from kgpu.gram.operator import Gram
from kgpu.solvers.decomposition import Decomposition
from kgpu.solvers.method import Method
from kgpu.solvers.problem import Problems
from kgpu.solvers.projection import clipped, project
from kgpu.solvers.smo import SMO
from kgpu.solvers.stepper import TINY, Block, Stepped, Stepper

# Iterations on one factorisation, which then take about as long as it does; and their over-relaxation.
ITERATIONS, RELAXATION = 40, 1.7
# A variable's penalty is (STIFF x how hard its bound holds it + SLACK x root of the gap) over
# (its distance from that bound + NEAR x a typical coefficient), in the problem's own units.
STIFF, SLACK, NEAR = 20.0, 0.15, 0.07
# A penalty is at least this many times the norm of the block's rounding, so that the factor exists.
MARGIN = 4.0
# While the block's gap is no better, a round chooses its penalties anew, and factors up to this often.
FACTORISATIONS = 6
# A round has stalled if it leaves this share of the block's gap, and gains less than so many pair steps.
STALLED_GAP, STALLED_GAIN = 0.5, 4.0
# The time of an iteration, for each entry of the block, and the share of the factorisation for each of
# its operations, in units of `Gram.cost`.
ENTRY_COST, FACTOR_COST = 0.3, 0.02
# The bytes that a round holds for each entry of its block.
ENTRY_BYTES = 32
# The sizes that a block stays between, whatever the memory.
LEAST_BLOCK, MOST_BLOCK = 256, 16384


@pytree
class ADMM(Decomposition):
    """ADMM on the whole of a small problem, and on wide working sets of a large one. It suits a GPU.

    Attributes:
        tol: the gap at which to stop, as in LIBSVM.
        max_steps: the most iterations for each two-class problem. The pair steps that take over from a
            stalled round count too. None is as for `SMO`.
        memory_mb: as for `SMO`. It also bounds the working sets.
    """

    tol: Any = 1e-3
    max_steps: Any = None
    memory_mb: float | None = static(default=None)

    def default_steps(self, variables: int) -> int:
        return SMO().default_steps(variables)

    @property
    def stepper(self) -> Stepper:
        return SplittingSteps(SMO().stepper)

    def wide_blocks(self, problems: Problems, workers: int) -> tuple[int, int]:
        members = workers * min(problems.count, choices().lanes)
        most = power_of_two(np.clip((self.budget / members / ENTRY_BYTES) ** 0.5, LEAST_BLOCK, MOST_BLOCK))
        return min(choices().factored[0 if members == 1 else 1], most), most

    def method(self, problems: Problems, gram: Gram, workers: int) -> Method:
        if gram.kernel.is_indefinite:  # It has many optima, and pair steps find the one that LIBSVM does.
            return SMO(memory_mb=self.memory_mb).method(problems, gram, workers)
        return super().method(problems, gram, workers)


@dataclasses.dataclass(frozen=True)
class SplittingSteps(Stepper):
    pairs: Stepper  # for a round that stalls

    is_wide = True

    def cost(self, size: int) -> float:
        return size**2 * (ENTRY_COST + FACTOR_COST * size / ITERATIONS) + choices().step_latency

    def round_steps(self, size: int) -> int:
        return self.pairs.round_steps(size)

    def __call__(self, block: Block, target: Array, limit: Array, memory: None = None) -> Stepped:
        values, problem, coef, gradient, _ = block
        gap = problem.extremes(coef, gradient).gap
        pull = jnp.where(problem.present, gradient - problem.of_group(problem.levels(coef, gradient)), 0)
        is_due = (gap > target) & (limit > 0)

        def goes_on(at: _Progress) -> Array:
            has_room = at.steps < jnp.minimum(limit, FACTORISATIONS * ITERATIONS)
            return is_due & (at.best.gap >= gap) & has_room & jnp.isfinite(at.multiplier.sum())

        needs = ENTRY_BYTES * len(coef) ** 2

        def split(at: _Progress) -> _Progress:
            return if_due(goes_on(at), _split, at, block, pull, gap, limit, needs=needs)

        start = _Progress(coef, pull, _Point(coef, gradient, gap, np.float64(0)), jnp.zeros_like(limit))
        *_, best, steps = lax.while_loop(goes_on, split, start)

        pair_gain = gap * jnp.minimum(gap / (jnp.abs(values.diagonal()).max() + TINY), _typical(block, gap))
        is_stalled = is_due & (best.gap > jnp.maximum(STALLED_GAP * gap, target))
        is_stalled &= best.gain <= STALLED_GAIN * pair_gain

        def take_pair_steps(_: Stepped) -> Stepped:
            rest = block._replace(coef=best.coef, gradient=best.gradient)
            more = self.pairs(rest, target, jnp.where(is_stalled, limit - steps, 0))
            return Stepped(more.coef, steps + more.steps)

        return when(is_stalled, take_pair_steps, Stepped(best.coef, steps))


class _Point(NamedTuple):
    """Feasible coefficients, and how much they raise the dual."""

    coef: Array
    gradient: Array
    gap: Array
    gain: Array


class _Progress(NamedTuple):
    z: Array
    multiplier: Array  # of x = z. At the optimum it is the gradient less the levels.
    best: _Point
    steps: Array


def _split(at: _Progress, block: Block, pull: Array, gap: Array, limit: Array) -> _Progress:
    """Choose penalties, factor, and iterate on v, which is z plus the multiplier over the penalty."""
    problem, coef, steps = block.problem, block.coef, jnp.minimum(limit - at.steps, ITERATIONS)
    rho = _penalties(block._replace(coef=at.z), at.multiplier, gap)
    # In these units the system is the identity plus a scaled block, and suits float32 whatever C is.
    scale, unit = jnp.where(problem.present, lax.rsqrt(rho), 0), jnp.sqrt(gap * _typical(block, gap))
    W = _inverse_root(block, scale)

    def iterate(index: Array, v: Array) -> Array:
        z = clipped(problem, v, 1 / rho)
        right = (scale / unit * (pull + rho * (2 * z - v - coef))).astype(W.dtype)
        x = coef + unit * scale * (W * (W * right).sum(axis=1, keepdims=True)).sum(axis=0)
        return jnp.where(index < steps, v + RELAXATION * (x - z), v)

    # A multiplier is only that part of a pull which a bound or the tube takes up.
    rise, fall = problem.slopes(at.z, at.multiplier)
    loose = jnp.maximum(rise, 0) * (at.z < problem.upper) + jnp.minimum(fall, 0) * (at.z > problem.lower)
    v = lax.fori_loop(0, ITERATIONS, iterate, at.z + (at.multiplier - loose) / rho, unroll=choices().unroll)
    total = problem.by_group(coef, 0).sum(axis=1)
    found = _point(block, project(problem, v, 1 / rho, total, jnp.zeros(len(total)))[0])
    z = clipped(problem, v, 1 / rho)
    # Where the block is indefinite and has no factor, the gain is NaN.
    return _Progress(z, rho * (v - z), select(found.gain > at.best.gain, found, at.best), at.steps + steps)


def _point(block: Block, coef: Array) -> _Point:
    problem, change = block.problem, coef - block.coef
    gradient = block.gradient - (block.values * change).sum(axis=1)
    gain = (change * (block.gradient + gradient)).sum() / 2
    if problem.tube is not None:
        gain -= problem.tube * (jnp.abs(coef) - jnp.abs(block.coef)).sum()
    return _Point(coef, gradient, problem.extremes(coef, gradient).gap, gain)


def _typical(block: Block, gap: Array) -> Array:
    """The size of a coefficient that is not zero. Before there is one, that of a pair step."""
    problem, is_used = block.problem, block.problem.present & (block.coef != 0)
    step = gap / (2 * jnp.abs(block.values.diagonal()).mean() + TINY)
    first = jnp.minimum((problem.upper - problem.lower).max(), step)
    return jnp.where(is_used.any(), jnp.abs(block.coef * is_used).sum() / is_used.sum(), first)


def _penalties(block: Block, pull: Array, gap: Array) -> Array:
    """As in an interior-point method: stiff where a bound holds hard, and slack far from any bound."""
    _, problem, coef, _, rounding = block
    held = jnp.where(problem.present, jnp.maximum(-problem.violation(coef, pull, jnp.zeros(2)), 0), 0)
    distance = jnp.minimum(coef - problem.lower, problem.upper - coef)
    distance = distance if problem.tube is None else jnp.minimum(distance, jnp.abs(coef))
    unit = jnp.maximum(jnp.abs(problem.linear * problem.present).max(), gap / 2)
    slack = SLACK * jnp.sqrt(unit * jnp.minimum(gap, unit))
    rho = (STIFF * held + slack) / (distance + NEAR * _typical(block, gap))
    return jnp.maximum(rho, MARGIN * len(coef) ** 0.5 * rounding)


def _inverse_root(block: Block, scale: Array) -> Array:
    """W in float32, such that W'W inverts I + SKS among the changes that keep the sums; S is `scale`.

    The inverse itself would lose twice as many digits.
    """
    size, problem = len(scale), block.problem

    def inverse_factor(dtype: type) -> Array:
        identity = jnp.eye(size, dtype=dtype)
        matrix = (scale[:, None] * block.values * scale).astype(dtype) + identity
        factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
        return lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True).astype(np.float32)

    largest = jnp.abs(block.values.diagonal() * scale**2).max()
    needs_float64 = highest(largest * np.finfo(np.float32).eps * size**0.5 > 2 / MARGIN)
    W = lax.cond(
        needs_float64, *(functools.partial(inverse_factor, each) for each in (np.float64, np.float32))
    )
    for member in problem.by_group(scale, 0)[: problem.sums]:
        normal = (W * (member / (member.max() + TINY)).astype(W.dtype)).sum(axis=1, keepdims=True)
        normal *= lax.rsqrt((normal**2).sum() + np.finfo(W.dtype).tiny)
        W -= normal * (normal * W).sum(axis=0)
    return W
