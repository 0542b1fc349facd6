"""The linear system on a solution's free variables: K u = r there, up to a level, with no sum changed.

The first free variable of each group is its *anchor*, which takes up the change in the others. What is
left is symmetric and positive semi-definite: the Gram matrix of their differences from the anchor.

Conjugate gradients solve it from products alone. They are preconditioned by an exact factor of as many
variables as memory allows, so one iteration is enough unless the free variables outnumber those.
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, scatter_rows
from kgpu.core.loops import cut, steps_to_cover, take, to_front
from kgpu.gram.operator import Gram
from kgpu.gram.tiles import Columns
from kgpu.solvers.cholesky import Factor
from kgpu.solvers.problem import DualProblem

# Variables in a tile of the factor.
WIDTH = 256
# The factor has room for this many variables, or a quarter of all if that is more, within the memory
# budget. Its room is cleared whether or not it is used.
USUAL_ROOM = 4096
# Added to the diagonal, relative to it. It covers duplicate rows, and rows so close that the solver could
# not tell which of them is free. A larger one would bias the answer at a large C.
RIDGE = 1e-10
# ... and this many times the rounding of an entry.
RIDGE_ROUNDINGS = 64.0
# If the factor fails (the kernel is indefinite), its own ridge grows by this much, at most so often.
RETRY_GROWTH, TRIES = 1e3, 6
RESIDUAL_REDUCTION = 1e-7
MOST_ITERATIONS = 1000


class _Search(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    image: Array  # the matrix times the direction
    energy: Array
    iterations: Array


class _Try(NamedTuple):
    factor: Factor
    tries: Array


class _Guess(NamedTuple):
    vector: Array
    image: Array  # the matrix times it


class FreeSystem(NamedTuple):
    """Its vectors are in its own order, with the free variables first."""

    order: Array  # the problem's variable at each position
    count: Array
    rows: Array
    member: Array  # by group: 1 at its free variables
    anchors: Array  # by group: a position
    is_unknown: Array  # free, and not an anchor

    @classmethod
    def of(cls, problem: DualProblem, free: Array) -> Self:
        order, count = to_front(free)
        part, free = problem.subset(order), take(free, order)
        member = part.by_group(free, False)[: problem.sums]
        is_anchor = member & (jnp.cumsum(member, axis=1) == 1)
        anchors = is_anchor.argmax(axis=1).astype(jnp.int32)
        return cls(
            order, count, part.rows, member.astype(jnp.float64), anchors, free & ~is_anchor.any(axis=0)
        )

    def cancel(self, sums: Array) -> Array:
        """The change to the anchors that cancels these changes to the sums. With no anchor, none does."""
        return jnp.zeros(len(self.rows)).at[self.anchors].add(-sums * self.member.any(axis=1))

    def restore_order(self, vector: Array) -> Array:
        return scatter_rows(len(vector), self.order, vector)

    def solve(self, gram: Gram, right: Array, budget: float) -> Array:
        """u, for r = `right`. It is linear in that, and can be transposed and differentiated."""

        def solve(_: object, right: Array) -> Array:
            return self._conjugate_gradients(gram, right, budget)

        multiply = lambda vector: self._multiply(gram, vector, self.is_unknown)  # noqa: E731
        return self._lift(lax.custom_linear_solve(multiply, self._lower(right), solve, symmetric=True))

    def _lift(self, vector: Array) -> Array:
        vector = jnp.where(self.is_unknown, vector, 0)
        return vector + self.cancel(self.member @ vector)

    def _lower(self, vector: Array) -> Array:
        """The transpose of `_lift`."""
        return jnp.where(self.is_unknown, vector - take(vector, self.anchors) @ self.member, 0)

    def _multiply(self, gram: Gram, vector: Array, used: Array) -> Array:
        """The reduced matrix times a vector that is zero where it is not `used`."""
        columns = Columns.at(
            self.rows, self._lift(vector), used | (self.member.any(axis=0) & ~self.is_unknown)
        )
        return self._lower(gram.product(self.rows, self.count, columns))

    def _tile(self, gram: Gram, i: Array, j: Array, width: int) -> Array:
        """Tile (i, j) of the reduced matrix, with zeros at the variables that are not unknowns."""

        def side(tile: Array) -> list[Array]:
            rows, member, is_unknown = (
                cut(part, tile * width, width) for part in (self.rows, self.member.T, self.is_unknown)
            )
            return [jnp.concatenate([rows, take(self.rows, self.anchors)]), member, is_unknown]

        (rows, left, left_counts), (columns, right, right_counts) = side(i), side(j)
        K = gram.block(rows, gram.careful, columns)
        K = K[:width] - left @ K[width:]
        return jnp.where(left_counts[:, None] & right_counts, K[:, :width] - K[:, width:] @ right.T, 0)

    def _factor(self, gram: Gram, budget: float) -> tuple[Factor, Array]:
        """The factor of the leading variables, and the ridge."""
        size = len(self.rows)
        width = min(size, WIDTH)
        room = min(size, max(USUAL_ROOM, size // 4), math.isqrt(int(budget) // 4))
        empty = Factor.empty(max(room // width, 1), width, steps_to_cover(self.count, width))
        noise, reach = (
            jnp.where(jnp.arange(size) < self.count, part, 0).max() for part in gram.errors(self.rows)
        )
        diagonal = jnp.abs(jnp.diagonal(self._tile(gram, np.int32(0), np.int32(0), min(width, 32))))
        ridge = RIDGE * diagonal.mean() + RIDGE_ROUNDINGS * np.finfo(np.float64).eps * noise * reach + 1e-300

        def attempt(last: _Try) -> _Try:
            def tile(i: Array, j: Array) -> Array:
                extra = jnp.where(
                    cut(self.is_unknown, i * width, width), ridge * RETRY_GROWTH**last.tries, ridge / RIDGE
                )
                return self._tile(gram, i, j, width) + jnp.diag(extra) * (i == j)

            return _Try(last.factor.of(tile), last.tries + 1)

        def is_due(last: _Try) -> Array:
            return (last.tries == 0) | ((last.tries < TRIES) & jnp.isnan(last.factor.last_pivots.sum()))

        return lax.while_loop(is_due, attempt, _Try(empty, np.int32(0))).factor, ridge

    def _conjugate_gradients(self, gram: Gram, right: Array, budget: float) -> Array:
        factor, ridge = self._factor(gram, budget)
        is_factored = jnp.arange(len(right)) < factor.count * factor.width
        sweeps = jnp.where(self.count > factor.count * factor.width, 3, 1)
        scale, zeros = jnp.abs(right).max() + 1e-300, jnp.zeros_like(right)

        def precondition(residual: Array) -> _Guess:
            """Block Gauss-Seidel: the factored variables, the rest, and the first again."""

            def sweep(turn: Array, guess: _Guess) -> _Guess:
                used, rest = self.is_unknown & (is_factored == (turn != 1)), residual - guess.image
                change = jnp.where(
                    used, jnp.where(is_factored, factor.solve(rest), rest / factor.last_pivots.mean()), 0
                )
                return _Guess(
                    guess.vector + change, guess.image + self._multiply(gram, change, used) + ridge * change
                )

            return lax.fori_loop(0, sweeps, sweep, _Guess(zeros, zeros))

        def iterate(search: _Search) -> _Search:
            guess, image = precondition(search.residual)
            energy = search.residual @ guess
            direction, image = (
                new + energy / search.energy * old
                for new, old in ((guess, search.direction), (image, search.image))
            )
            length = energy / (direction @ image)
            solution, residual = search.solution + length * direction, search.residual - length * image
            return _Search(solution, residual, direction, image, energy, search.iterations + 1)

        def is_due(search: _Search) -> Array:
            return (jnp.abs(search.residual).max() > RESIDUAL_REDUCTION) & (
                search.iterations < MOST_ITERATIONS
            )

        start = _Search(zeros, right / scale, zeros, zeros, np.float64(np.inf), np.int32(0))
        return scale * lax.while_loop(is_due, iterate, start).solution
