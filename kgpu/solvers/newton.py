"""A head start for the linear kernel: proximal steps on the dual, each solved by Newton's method in w.

A proximal step from a *centre* c with length s has the coefficients b = clip(c + s t), where t is the
gradient less the levels. Its unknowns are only w = X'b and the levels, and it is piecewise quadratic in them.
Tens of iterations come as close as a block solver does in a number that grows with C and with the rows.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.loops import steps_to_cover, take, to_front, when
from kgpu.gram.linear import moments, subtract_scores
from kgpu.gram.tiles import Columns, Tile, combine_rows
from kgpu.solvers.problem import DualProblem
from kgpu.solvers.projection import clipped, project

# A step leaves free the variables whose t is within a *band*. Each step's band is this many times narrower,
# and it ends once an iteration moves no t by more than so many bands. Haste here costs iterations later.
NARROWING = 3.0
LOOSENESS = 2.0
# The last band, over the goal. That step is solved exactly.
LAST_BAND = 0.2
# A line search ends when the slope has fallen to this fraction, or after so many trials.
SLOPE_REDUCTION, MOST_TRIALS = 0.3, 30
# Where rounding keeps it from settling, the block solver takes over after this many iterations.
MOST_ITERATIONS = 400


class Newton(NamedTuple):
    best: Array  # the feasible coefficients with the highest objective yet
    objective: Array
    centre: Array
    band: Array
    normal: Array  # w
    slack: Array  # t
    summed: Array  # the coefficients that `excess` is for
    excess: Array  # their X'b, and then how far each of their sums is off
    iterations: Array

    @classmethod
    def at(cls, X: Array, problem: DualProblem, start: Array, tile: Tile) -> Self:
        normal, objective = _appraise(X, problem, start, tile)
        gradient = _subtract_scores(problem.linear, X, problem, normal, tile)
        extremes = problem.extremes(start, gradient)
        slack = gradient - problem.of_group(extremes.middle) if problem.sums else gradient
        excess = jnp.concatenate([normal, jnp.zeros(problem.sums)])
        # Without bounds there is no band, and the problem may have no optimum.
        band = jnp.where(jnp.isfinite((problem.upper - problem.lower).sum()), extremes.gap / 2, 0)
        return cls(start, objective, start, band, normal, slack, start, excess, np.int32(0))

    def is_due(self, goal: Array) -> Array:
        """Whether to go on. A band of zero or NaN says not."""
        return (self.band >= jnp.where(self.iterations > 0, LAST_BAND, 1) * goal) & (
            self.iterations < MOST_ITERATIONS
        )

    def iterate(self, X: Array, problem: DualProblem, goal: Array, tile: Tile) -> Self:
        features, member = len(self.normal), problem.by_group(jnp.ones(len(self.slack)), 0)[: problem.sums].T
        length = (problem.upper - problem.lower).sum() / problem.present.sum() / self.band
        coef = clipped(problem, self.centre + length * self.slack, length)
        free = problem.is_free(coef)

        order, count = to_front(free | (coef != self.summed))
        rows, change, extra, is_counted = take((problem.rows, coef - self.summed, member, free), order)
        moved, scatter = moments(X, Columns(rows, change, count), extra, is_counted, tile.width)
        excess = self.excess + moved
        pull = excess.at[:features].add(-self.normal)
        # A level with no free variable moves as if it had one.
        ridge = jnp.where(jnp.arange(len(pull)) < features, 1, length * (scatter.diagonal() == 0))
        direction = _solve(length * scatter + jnp.diag(ridge), pull)
        along = direction[:features]
        drift = _subtract_scores(-member @ direction[features:], X, problem, along, tile)

        def slope_at(share: Array) -> tuple[Array, Array, Array]:
            """Along the direction: the slope, the curvature, and how many variables have changed roles."""
            trial = clipped(problem, self.centre + length * (self.slack + share * drift), length)
            is_free = problem.is_free(trial)
            crossed = (is_free != free) | (~free & (trial != coef))
            terms = jnp.stack([(trial - coef) * drift, is_free * drift**2, crossed]).sum(axis=1)
            return (
                share * (along @ along) - pull @ direction + terms[0],
                along @ along + length * terms[1],
                terms[2],
            )

        share, is_exact = _search(slope_at, pull @ direction)
        new = self._replace(
            normal=self.normal + share * along,
            slack=self.slack + share * drift,
            summed=coef,
            excess=excess,
            iterations=self.iterations + 1,
        )
        reach, is_last = jnp.abs(drift).max(), self.band <= LAST_BAND * goal
        is_solved = is_exact | (reach <= jnp.where(is_last, 1e-9, LOOSENESS) * self.band)

        def recentre(new: Self) -> Self:
            total = problem.by_group(new.best, 0).sum(axis=1)
            centre = project(problem, new.centre, new.slack, length, total, 0 * total)[0]
            objective = _appraise(X, problem, centre, tile)[1]
            is_better = objective >= new.objective - 1e-12 * jnp.abs(objective)
            return new._replace(
                best=jnp.where(is_better, centre, new.best),
                objective=jnp.where(is_better, objective, new.objective),
                centre=centre,
                band=jnp.where(is_last, 0, jnp.maximum(new.band / NARROWING, LAST_BAND * goal)),
            )

        is_sound = jnp.isfinite(direction.sum())
        return when(is_solved & is_sound, recentre, new._replace(band=jnp.where(is_sound, new.band, 0)))


def _subtract_scores(out: Array, X: Array, problem: DualProblem, normal: Array, tile: Tile) -> Array:
    span = np.int32(0), steps_to_cover(problem.count, tile.height)
    return subtract_scores(out, X, problem.rows, normal, span, tile.height)


def _appraise(X: Array, problem: DualProblem, coef: Array, tile: Tile) -> tuple[Array, Array]:
    """w, and the dual objective."""
    normal = combine_rows(X, Columns.of(problem.rows, coef), tile.width, np.float64)
    return normal, problem.gain(coef).sum() - normal @ normal / 2


def _solve(matrix: Array, right: Array) -> Array:
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    for transposed in (False, True):
        right = lax.linalg.triangular_solve(factor, right, left_side=True, lower=True, transpose_a=transposed)
    return right


class _Search(NamedTuple):
    share: Array
    below: Array
    above: Array
    trials: Array
    is_found: Array
    is_exact: Array


def _search(slope_at: Callable[[Array], tuple[Array, Array, Array]], descent: Array) -> tuple[Array, Array]:
    """The share of the direction to take, and whether it leads to the very minimum."""

    def trial(search: _Search) -> _Search:
        slope, curvature, crossed = slope_at(search.share)
        below = jnp.where(slope < 0, search.share, search.below)
        above = jnp.where(slope < 0, search.above, search.share)
        guess = jnp.minimum(search.share - slope / curvature, 8 * search.share)
        share = jnp.where((guess > below) & (guess < above), guess, (below + above) / 2)
        is_found = ~(jnp.abs(slope) > SLOPE_REDUCTION * descent) | (search.trials >= MOST_TRIALS)
        is_exact = (search.trials == 0) & (crossed == 0) & is_found
        return _Search(
            jnp.where(is_found, search.share, share), below, above, search.trials + 1, is_found, is_exact
        )

    start = _Search(np.float64(1), np.float64(0), np.float64(np.inf), np.int32(0), np.False_, np.False_)
    end = lax.while_loop(lambda search: ~search.is_found, trial, start)
    return end.share, end.is_exact
