"""The training rows in feature space: centred, and each scaled by the root of its weight.

Call those rows F. Every method here solves with, or decomposes, one symmetric `matrix`: F F' on the exact
route, and the much smaller F'F on a basis. A *solution* is a matrix of vectors of that size, and stands for
directions in feature space.
"""

import abc
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from kgpu.core.arrays import Array
from kgpu.core.pytree import pytree
from kgpu.spectral.spectrum import Spectrum

# A fit is imprecise if rounding may reach this share of an eigenvalue that matters.
MOST_ERROR = 0.01
# Bounds on rounding are generous by about this factor: a floor is that far above the errors that it hides.
MARGIN = 10


class Limits(NamedTuple):
    """How far a space's matrix can be trusted."""

    noise: Array  # how far rounding in the kernel values may move an eigenvalue
    missed: Array  # the sum of the eigenvalues that were too small for a basis to find
    signals: Array  # the eigenvalues owed to the column that varies least, and to the median one
    doubt: Array  # a relative error that no shift would lessen

    def error(self, floor: Array, shift: Array, is_typical: bool = False) -> Array:
        """A rough relative error, for a fit with this shift that cannot see eigenvalues below `floor`.

        It is that along the column that varies least, or if `is_typical`, along the median one.
        """
        seen = self.signals[int(is_typical)] + MARGIN * shift
        lost = jnp.maximum(jnp.maximum(self.noise, self.missed), floor / MARGIN)
        return jnp.maximum(jnp.where(seen > 0, lost / seen, 0), self.doubt)


@pytree
class Space(abc.ABC):
    matrix: Array
    root: Array  # of each row's weight
    mean: Array  # the centre's inner product with each row, or its coordinates on a basis
    limits: Limits

    # Whether the matrix stands for F F', and a solution for a combination of the rows.
    is_dual: ClassVar[bool]
    # Whether its spectrum is known without a decomposition.
    is_diagonal: ClassVar[bool] = False

    def spectrum(self, count: int | None = None) -> Spectrum:
        """At least `count` of the largest eigenvalues; by default all."""
        return Spectrum.first(count or len(self.matrix), self.matrix, self.limits.noise)

    def normals(self, solution: Array) -> Array:
        """The directions as rows, if they are known better than their expansions would give them."""
        return None

    @abc.abstractmethod
    def lift(self, targets: Array) -> Array:
        """The right side for a fit of these weighted targets."""

    @abc.abstractmethod
    def on_rows(self, vectors: Array) -> Array:
        """The transpose of `lift`."""

    @abc.abstractmethod
    def values(self, solution: Array) -> Array:
        """The weighted rows' inner products with the directions."""

    @abc.abstractmethod
    def squared_norms(self, solution: Array) -> Array:
        """Of the directions."""

    @abc.abstractmethod
    def unit_directions(self, values: Array, vectors: Array) -> Array:
        """The solution for the principal axes, from eigenvalues and eigenvectors of `matrix`."""

    @abc.abstractmethod
    def expand(self, solution: Array, rows: Array, dual: Array) -> tuple[Array, Array, Array]:
        """The directions as functions: their points' row numbers, coefficients and intercepts.

        Where many combinations of the weighted rows give a direction, it takes the one nearest to `dual`.
        """


@pytree
class Dual(Space):
    is_dual: ClassVar[bool] = True

    def values(self, solution: Array) -> Array:
        return self.on_rows(self.matrix @ solution)

    def squared_norms(self, solution: Array) -> Array:
        return (solution * (self.matrix @ solution)).sum(axis=0)

    def unit_directions(self, values: Array, vectors: Array) -> Array:
        return vectors * jax.lax.rsqrt(values)


@pytree
class Whole(Dual):
    share: Array  # each row's in the centre

    def lift(self, targets: Array) -> Array:
        return targets

    def on_rows(self, vectors: Array) -> Array:
        return vectors

    def expand(self, solution: Array, rows: Array, dual: Array) -> tuple[Array, Array, Array]:
        coef = self.root[:, None] * solution
        coef -= self.share[:, None] * coef.sum(axis=0)
        return rows, coef, -self.mean @ coef


@pytree
class Explicit(Space):
    features: Array  # F'

    is_dual: ClassVar[bool] = False

    def lift(self, targets: Array) -> Array:
        return self.features @ targets

    def on_rows(self, vectors: Array) -> Array:
        return (vectors.T @ self.features).T

    def values(self, solution: Array) -> Array:
        return self.on_rows(solution)

    def squared_norms(self, solution: Array) -> Array:
        return (solution**2).sum(axis=0)

    def unit_directions(self, values: Array, vectors: Array) -> Array:
        return vectors


@pytree
class Spanned(Explicit):
    factor: Array
    rows: Array
    is_used: Array

    def expand(self, solution: Array, rows: Array, dual: Array) -> tuple[Array, Array, Array]:
        coef = jax.scipy.linalg.solve_triangular(self.factor, solution, lower=True, trans="T")
        return self.rows, coef * self.is_used[:, None], -self.mean @ solution
