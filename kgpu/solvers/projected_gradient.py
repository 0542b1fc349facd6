"""Accelerated projected gradient (FISTA) with restarts, in float64."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, ceil_div, size_class
from kgpu.core.devices import choices
from kgpu.core.loops import steps_to_cover
from kgpu.core.pytree import pytree, static
from kgpu.gram.operator import Gram
from kgpu.gram.precision import SMALL
from kgpu.gram.tiles import Columns, Tile, stored_product
from kgpu.solvers.method import Method, Solver
from kgpu.solvers.problem import DualProblem, Limits, Problems, Verdict, judge, squared_radius
from kgpu.solvers.projection import find_shift

# Each accepted step lowers the assumed curvature by this factor, so that steps lengthen as variables
# settle on their bounds. A faster fall has more steps rejected.
RELAXATION = 0.97
# The most iterations between two judgements, each of which recomputes the gradient from scratch.
BURST = 64
# Kernel values (as `Gram.cost` weighs them) in a burst: about a tenth of a second on a CPU.
BURST_WORK = 3e8


@pytree
class ProjectedGradient(Solver):
    """Accelerated projected gradient. Every iteration is one product with the Gram matrix.

    Attributes:
        tol: the gap at which to stop, as in LIBSVM.
        max_steps: the most iterations for each two-class problem. None allows 500,000.
        memory_mb: the Gram matrix is stored if it fits in this, and recomputed in tiles if not. None is
            as for `SMO`.
    """

    tol: Any = 1e-3
    max_steps: Any = None
    memory_mb: float | None = static(default=None)

    def default_steps(self, variables: int) -> int:
        return 500_000

    def uses_float32(self, problems: Problems, workers: int) -> bool:
        return False

    def method(self, problems: Problems, gram: Gram, workers: int) -> Method:
        size = size_class(problems.largest)
        # The matrix, and as much again while it is computed.
        is_stored = 2 * 8 * size**2 * workers <= self.budget
        if is_stored and not (gram.is_linear and size >= SMALL):
            return Accelerated(size, Tile(size, size))
        tile = Tile.within(size, gram.features, self.budget / workers)
        return Accelerated(ceil_div(size, tile.height) * tile.height, tile)


class State(NamedTuple):
    coef: Array
    gradient: Array
    verdict: Verdict
    steps: Array
    work: Array
    velocity: Array  # the last change of the coefficients
    drift: Array  # that of the gradient, which is linear in them
    streak: Array  # steps since the last restart
    curvature: Array  # the inverse of the step length
    shift: Array  # the last projection's, per group: a good guess for the next
    total: Array  # the sum to keep, per group
    squared_radius: Array


@dataclasses.dataclass(frozen=True)
class Accelerated(Method):
    size: int
    piece: Tile

    @property
    def tile(self) -> Tile:
        return self.piece

    @property
    def is_stored(self) -> bool:
        return self.tile.width == self.size

    def workspace(self, gram: Gram, problem: DualProblem, old: Array) -> Array:
        """The Gram matrix if it is stored; otherwise its first corner, which shows its scale."""
        return gram.block(problem.rows if self.is_stored else problem.rows[: self.tile.width], gram.careful)

    def init(
        self,
        gram: Gram,
        problem: DualProblem,
        workspace: Array,
        start: Array,
        old: State | None,
        follows: Array,
    ) -> State:
        zeros, radius = jnp.zeros(self.size), squared_radius(workspace.diagonal(), workspace[0])
        total = problem.by_group(start, 0).sum(axis=1)
        least = np.finfo(np.float64).eps * jnp.abs(jnp.diagonal(workspace)).max() + 1e-100
        return State(
            coef=start,
            gradient=problem.linear,
            verdict=Verdict.pending(),
            steps=np.int64(0),
            work=np.float64(0),
            velocity=zeros,
            drift=zeros,
            streak=np.float64(0),
            curvature=jnp.maximum(radius, least),
            shift=jnp.zeros_like(total),
            total=total,
            squared_radius=radius,
        )

    def step(self, gram: Gram, problem: DualProblem, workspace: Array, limits: Limits, state: State) -> State:
        gradient = problem.linear - self._product(gram, problem, workspace, state.coef)
        verdict = judge(
            problem,
            state.coef,
            gradient,
            gram.errors(problem.rows),
            state.squared_radius,
            state.steps,
            limits,
        )
        each = self.size * (self.size * (1 if self.is_stored else 2 * gram.cost) + 100.0)
        end = jnp.minimum(
            state.steps + int(np.clip(BURST_WORK * choices().pace / each, 4, BURST)), limits.max_steps
        )

        def is_due(state: State) -> Array:
            return (
                verdict.running
                & (state.steps < end)
                & ~(problem.extremes(state.coef, state.gradient).gap <= verdict.aim)
            )

        start = state._replace(gradient=gradient, verdict=verdict)
        state = lax.while_loop(is_due, lambda state: self._iterate(gram, problem, workspace, state), start)
        return state._replace(work=state.work + each * (1 + state.steps - start.steps))

    def _iterate(self, gram: Gram, problem: DualProblem, workspace: Array, state: State) -> State:
        momentum = state.streak / (state.streak + 3)
        ahead, slope = state.coef + momentum * state.velocity, state.gradient + momentum * state.drift
        point, shift = ahead + slope / state.curvature, state.shift
        if problem.tube is None:
            points, lower, upper = point[None], problem.lower[None], problem.upper[None]
        else:  # Shrinking towards zero is clipping each sign's part on its own.
            points = point + np.array([[-1], [1]]) * problem.tube / state.curvature
            lower, upper = jnp.stack([0 * point, problem.lower]), jnp.stack([problem.upper, 0 * point])
        if problem.sums:
            bounds = zip(problem.by_group(lower, 0), problem.by_group(upper, 0), strict=True)
            shift = jnp.stack(
                [find_shift(points, *box, state.total[g], shift[g]) for g, box in enumerate(bounds)]
            )
        coef = jnp.clip(points - problem.of_group(shift), lower, upper).sum(axis=0)

        velocity, move = coef - state.coef, coef - ahead
        drift = -self._product(gram, problem, workspace, velocity)
        terms = jnp.stack([momentum * state.drift - drift, move, velocity])
        bend, squared_length, agreement = (move * terms).sum(axis=1)
        taken = state._replace(
            coef=coef,
            gradient=state.gradient + drift,
            velocity=velocity,
            drift=drift,
            # Restart when the gradient step opposes the way that momentum has carried the point.
            streak=jnp.where(agreement < 0, 0, state.streak + 1),
            curvature=state.curvature * RELAXATION,
            shift=shift,
        )
        # The objective is quadratic, so the curvature along the move tells exactly if it was too long.
        refused = state._replace(curvature=jnp.maximum(2 * state.curvature, bend / squared_length))
        too_long = (bend > state.curvature * squared_length) & (squared_length > 0)
        return lax.cond(too_long, lambda: refused, lambda: taken)._replace(steps=state.steps + 1)

    def _product(self, gram: Gram, problem: DualProblem, workspace: Array, vector: Array) -> Array:
        """K @ vector. Most variables soon rest on a bound, so only the other columns are visited."""
        if self.is_stored:
            return stored_product(workspace, vector)
        columns = Columns.of(problem.rows, -vector)
        span = (np.int32(0), steps_to_cover(problem.count, self.tile.height))
        return gram.subtract_product(
            jnp.zeros(self.size), problem.rows, span, columns, self.tile, gram.careful
        )
