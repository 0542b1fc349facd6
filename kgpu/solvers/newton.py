"""A short cut for the linear kernel: proximal steps on the dual, each solved by Newton's method in w.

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
from kgpu.core.loops import steps_to_cover, take, to_front
from kgpu.gram.linear import moments, subtract_scores
from kgpu.gram.tiles import Columns, Tile
from kgpu.solvers.problem import SNAP, DualProblem
from kgpu.solvers.projection import clipped

# A step leaves free the variables whose t is within a *band*. Each step's band is this many times narrower,
# and it ends once an iteration moves no t by more than so many bands. Haste here costs iterations later.
NARROWING = 3.0
LOOSENESS = 2.0
# The last band, over the goal. That step is solved all but exactly.
LAST_BAND, LAST_LOOSENESS = 0.2, 1e-9
# A line search ends when the slope has fallen to this fraction, or after so many trials.
SLOPE_REDUCTION, MOST_TRIALS = 0.3, 100
# Until the minimum is bracketed, trials differ by up to this factor.
LEAP = 8.0
# Where rounding keeps it from settling, the block solver takes over after this many iterations.
MOST_ITERATIONS = 400


class Newton(NamedTuple):
    centre: Array
    band: Array  # zero once it has ended, or NaN
    slack: Array  # t
    coef: Array
    pull: Array  # X' coef - w, and then how far each sum of `coef` is off
    iterations: Array

    @classmethod
    def at(cls, problem: DualProblem, coef: Array, gradient: Array, features: int) -> Self:
        extremes = problem.extremes(coef, gradient)
        slack = gradient - problem.of_group(extremes.middle) if problem.sums else gradient
        return cls(coef, extremes.gap / 2, slack, coef, jnp.zeros(features + problem.sums), np.int32(0))

    @classmethod
    def blank(cls, size: int, unknowns: int) -> Self:
        zeros = jnp.zeros(size)
        return cls(zeros, np.float64(0), zeros, zeros, jnp.zeros(unknowns), np.int32(0))

    @property
    def is_due(self) -> Array:
        return (self.band > 0) & (self.iterations < MOST_ITERATIONS)

    def solution(self, problem: DualProblem, start: Array) -> Array:
        """The last centre with the sums of `start`, if it has come to the end. Otherwise `start`."""

        def excess(coef: Array) -> Array:
            return problem.by_group(coef - start, 0).sum(axis=1) * (problem.sums > 0)

        free = problem.is_free(self.centre)
        share = excess(self.centre) / jnp.maximum(problem.by_group(free, False).sum(axis=1), 1)
        coef = jnp.clip(self.centre - free * problem.of_group(share), problem.lower, problem.upper)
        is_feasible = jnp.abs(excess(coef)).sum() <= SNAP * jnp.abs(coef).sum()
        return jnp.where((self.band == 0) & is_feasible, coef, start)

    def iterate(self, X: Array, problem: DualProblem, goal: Array, tile: Tile) -> Self:
        features, member = X.shape[1], problem.by_group(jnp.ones(len(self.slack)), 0)[: problem.sums].T
        length = (problem.upper - problem.lower).sum() / problem.present.sum() / self.band

        def coef_at(slack: Array) -> Array:
            return clipped(problem, self.centre + length * slack, length)

        free = problem.is_free(coef := coef_at(self.slack))
        order, count = to_front(free | (coef != self.coef))
        rows, change, extra, is_counted = take((problem.rows, coef - self.coef, member, free), order)
        moved, scatter = moments(X, Columns(rows, change, count), extra, is_counted, tile.width)
        pull, is_feature = self.pull + moved, jnp.arange(len(moved)) < features
        # A level with no free variable moves as if it had one.
        ridge = jnp.where(is_feature, 1, length * (scatter.diagonal() == 0))
        direction = _solve(length * scatter + jnp.diag(ridge), pull)
        along, span = direction[:features], (np.int32(0), steps_to_cover(problem.count, tile.height))
        drift = subtract_scores(-member @ direction[features:], X, problem.rows, along, span, tile.height)

        def slope_at(share: Array) -> tuple[Array, Array, Array]:
            """Along the direction: the slope, the curvature, and how many variables have changed roles."""
            trial = coef_at(self.slack + share * drift)
            is_free = problem.is_free(trial)
            crossed = (is_free != free) | (~free & (trial != coef))
            terms = jnp.stack([(trial - coef) * drift, is_free * drift**2, crossed]).sum(axis=1)
            return (
                share * (along @ along) - pull @ direction + terms[0],
                along @ along + length * terms[1],
                terms[2],
            )

        share, is_exact = _search(slope_at, pull @ direction)
        slack, is_last = self.slack + share * drift, self.band <= LAST_BAND * goal
        is_solved = is_exact | (
            jnp.abs(drift).max() <= jnp.where(is_last, LAST_LOOSENESS, LOOSENESS) * self.band
        )
        narrower = jnp.where(is_last, 0, jnp.maximum(self.band / NARROWING, LAST_BAND * goal))
        return type(self)(
            centre=jnp.where(is_solved, coef_at(slack), self.centre),
            band=jnp.where(is_solved, narrower, self.band) + 0 * direction.sum(),
            slack=slack,
            coef=coef,
            pull=pull - share * is_feature * direction,
            iterations=self.iterations + 1,
        )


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
        guess = jnp.minimum(search.share - slope / curvature, LEAP * search.share)
        share = jnp.where(
            (guess > below) & (guess < above), guess, jnp.where(below > 0, (below + above) / 2, above / LEAP)
        )
        is_found = ~(jnp.abs(slope) > SLOPE_REDUCTION * descent) | (search.trials >= MOST_TRIALS)
        is_exact = (search.trials == 0) & (crossed == 0) & is_found
        return _Search(
            jnp.where(is_found, search.share, share), below, above, search.trials + 1, is_found, is_exact
        )

    start = _Search(np.float64(1), np.float64(0), np.float64(np.inf), np.int32(0), np.False_, np.False_)
    end = lax.while_loop(lambda search: ~search.is_found, trial, start)
    return end.share, end.is_exact
