"""Accelerated projected gradient (FISTA) with restarts."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.devices import choices
from kgpu.core.loops import select, when
from kgpu.core.pytree import pytree, static
from kgpu.gram.store import block_product, gathered
from kgpu.solvers.decomposition import Decomposition
from kgpu.solvers.problem import DualProblem, squared_radius
from kgpu.solvers.projection import project
from kgpu.solvers.stepper import LEAST_CURVATURE, LONGEST_STEP, TINY, Block, Stepped, Stepper

# Each accepted step lowers the assumed curvature by this factor, so that steps lengthen as variables
# settle on their bounds. A faster fall has more steps rejected.
RELAXATION = 0.97
# A step may be this many times the widest bounds. A longer one would round away the sums that it must keep.
OVERSHOOT = 1e3
# The most iterations in a round. Each round begins without momentum.
ROUND_STEPS = 1000
# The time of an iteration: per entry of the block in units of `Gram.cost`, and on a GPU in pair steps.
ENTRY_COST, LAUNCHES = 0.25, 4


@pytree
class ProjectedGradient(Decomposition):
    """Accelerated projected gradient, on the whole of a small problem and on working sets of a large one.

    Attributes:
        tol: the gap at which to stop, as in LIBSVM.
        max_steps: the most iterations for each two-class problem. None allows 1,000 per row, but at least
            500,000.
        memory_mb: as for `SMO`.
    """

    tol: Any = 1e-3
    max_steps: Any = None
    memory_mb: float | None = static(default=None)

    def default_steps(self, variables: int) -> int:
        return max(1000 * variables, 500_000)

    @property
    def stepper(self) -> Stepper:
        return GradientSteps()


class _Motion(NamedTuple):
    velocity: Array  # the last change of the coefficients
    drift: Array  # that of the gradient, which is linear in them
    streak: Array  # steps since the last restart
    curvature: Array  # the inverse of the step length; zero before the first


@dataclasses.dataclass(frozen=True)
class GradientSteps(Stepper):
    def cost(self, size: int) -> float:
        return ENTRY_COST * size**2 + LAUNCHES * choices().step_latency

    def round_steps(self, size: int) -> int:
        return ROUND_STEPS

    def blank_memory(self, size: int) -> _Motion:
        return _Motion(jnp.zeros(size), jnp.zeros(size), np.float64(0), np.float64(0))

    def __call__(self, block: Block, target: Array, limit: Array, memory: _Motion | None = None) -> Stepped:
        values, problem, coef, gradient, _ = block
        level, motion = jnp.zeros(max(problem.sums, 1)), memory or self.blank_memory(len(coef))
        start = _Descent(coef, gradient, motion, level, jnp.zeros_like(limit))
        whole, diagonal = gathered(values), values.diagonal()
        end = _descend(whole, diagonal, problem.constraints, target, limit, start)
        is_stuck = (end.steps >= ROUND_STEPS) & (problem.upper == np.inf).any()
        return Stepped(
            when(is_stuck, functools.partial(_leap, whole, problem), end.coef), end.steps, end.motion
        )


class _Descent(NamedTuple):
    coef: Array
    gradient: Array
    motion: _Motion
    level: Array  # the last projection's multiplier, per group: a good guess for the next
    steps: Array


def _descend(
    block: Array, diagonal: Array, problem: DualProblem, target: Array, limit: Array, start: _Descent
) -> _Descent:
    scale, known = jnp.abs(diagonal).max() + TINY, start.motion.curvature
    total = problem.by_group(start.coef, 0).sum(axis=1)

    def is_due(at: _Descent) -> Array:
        return (at.steps < limit) & ((at.steps == 0) | (problem.extremes(at.coef, at.gradient).gap > target))

    curvature = jnp.where(known > 0, known, squared_radius(diagonal, block[0]))
    first = start._replace(motion=start.motion._replace(curvature=curvature))
    iterate = functools.partial(_iterate, block, problem, total, scale)

    def burst(at: _Descent) -> _Descent:
        """On a GPU each look at the gap waits for the host, so several iterations come between two."""
        return lax.fori_loop(0, choices().burst, lambda _, at: select(at.steps < limit, iterate(at), at), at)

    return lax.while_loop(is_due, iterate if choices().lanes == 1 else burst, first)


def _leap(block: Array, problem: DualProblem, coef: Array) -> Array:
    """The coefficients, moved far along any point that has both labels and no bounds.

    Such a dual is unbounded, which steps of a length that suits the other variables are slow to show.
    """
    own = block.diagonal()[:, None] + block.diagonal()
    is_endless = (problem.upper == np.inf)[:, None] & (problem.lower == -np.inf)
    is_twin = is_endless & (own > 0) & (own - 2 * block <= LEAST_CURVATURE * own)
    length = jnp.where(is_twin, 1 / (LEAST_CURVATURE * own), 0)
    return coef + length.sum(axis=1) - length.sum(axis=0)


def _iterate(block: Array, problem: DualProblem, total: Array, scale: Array, at: _Descent) -> _Descent:
    longest = jnp.minimum(LONGEST_STEP / scale, OVERSHOOT * (problem.upper - problem.lower).max() + TINY)
    least = jnp.maximum(np.finfo(np.float64).eps * scale, jnp.abs(at.gradient).max() / longest)
    last = at.motion._replace(curvature=jnp.maximum(at.motion.curvature, least))
    momentum = last.streak / (last.streak + 3)
    ahead, slope = at.coef + momentum * last.velocity, at.gradient + momentum * last.drift
    coef, level = project(problem, ahead + slope / last.curvature, 1 / last.curvature, total, at.level)
    velocity, move = coef - at.coef, coef - ahead
    drift = -block_product(block, velocity)
    bend, squared_length = (move * (momentum * last.drift - drift)).sum(), (move * move).sum()
    # Restart when the gradient step opposes the way that momentum has carried the point.
    streak = jnp.where((move * velocity).sum() < 0, 0, last.streak + 1)
    motion = _Motion(velocity, drift, streak, last.curvature * RELAXATION)
    taken = _Descent(coef, at.gradient + drift, motion, level, at.steps + 1)
    # The objective is quadratic, so the curvature along the move tells exactly if it was too long.
    too_long = (bend > last.curvature * squared_length) & (squared_length > 0)
    shorter = last._replace(curvature=jnp.maximum(2 * last.curvature, bend / squared_length))
    refused = at._replace(motion=shorter, steps=taken.steps)
    return select(too_long, refused, taken)
