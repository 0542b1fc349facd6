"""The training rows in feature space: centred, and each scaled by the root of its weight.

Call those rows F. Every method here solves with, or decomposes, one symmetric `matrix`: F F' on the exact
route, and the much smaller F'F on a basis. A *solution* is a matrix of vectors of that size, and stands for
directions in feature space.
"""

import abc

import jax
import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array, constant
from kgpu.core.compile import program
from kgpu.core.pytree import pytree, replace
from kgpu.gram.operator import Gram
from kgpu.kernels.base import root_of_weights
from kgpu.spectral.basis import select
from kgpu.spectral.spectrum import EPS

# What stands in for a weight of zero that is differentiated, relative to the largest.
LEAST_WEIGHT = 1e-12


@pytree
class Space(abc.ABC):
    matrix: Array
    root: Array  # of each row's weight
    noise: Array  # how far rounding in the kernel values may move an eigenvalue
    mean: Array  # the centre's inner product with each row, or its coordinates on a basis

    @abc.abstractmethod
    def lift(self, targets: Array) -> Array:
        """The right side for a fit of these weighted targets."""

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
    def expand(self, solution: Array, rows: Array) -> tuple[Array, Array, Array]:
        """The directions as functions: their points' row numbers, coefficients and intercepts."""


@pytree
class Whole(Space):
    share: Array  # each row's in the centre

    def lift(self, targets: Array) -> Array:
        return targets

    def values(self, solution: Array) -> Array:
        return self.matrix @ solution

    def squared_norms(self, solution: Array) -> Array:
        return (solution * self.values(solution)).sum(axis=0)

    def unit_directions(self, values: Array, vectors: Array) -> Array:
        return vectors * jax.lax.rsqrt(values)

    def expand(self, solution: Array, rows: Array) -> tuple[Array, Array, Array]:
        coef = self.root[:, None] * solution
        coef -= self.share[:, None] * coef.sum(axis=0)
        return rows, coef, -self.mean @ coef


@pytree
class Spanned(Space):
    features: Array  # F'
    factor: Array
    rows: Array
    is_used: Array

    def lift(self, targets: Array) -> Array:
        return self.features @ targets

    def values(self, solution: Array) -> Array:
        return (solution.T @ self.features).T

    def squared_norms(self, solution: Array) -> Array:
        return (solution**2).sum(axis=0)

    def unit_directions(self, values: Array, vectors: Array) -> Array:
        return vectors

    def expand(self, solution: Array, rows: Array) -> tuple[Array, Array, Array]:
        coef = jax.scipy.linalg.solve_triangular(self.factor, solution, lower=True, trans="T")
        return self.rows, coef * self.is_used[:, None], -self.mean @ solution


@program(static_argnums=(0, 1))
def make_space(
    is_centred: bool, basis: int | None, gram: Gram, rows: Array, weight: Array, weight_moves: Array
) -> tuple[Space, Array, Array]:
    """The space of these rows; whether it is finite (if not, its matrix is zero); and `Gram.careful`."""
    gram, root, share = gram.surveyed(), root_of_weights(weight), is_centred * weight / weight.sum()
    if basis is None:
        # Eigenvectors are too coarse to carry a derivative through the root of a zero.
        root = root_of_weights(weight + constant(weight_moves * (weight == 0) * LEAST_WEIGHT * weight.max()))
        K = gram.block(rows, gram.careful)
        mean = K @ share
        matrix = root[:, None] * (K - (mean[:, None] + mean) + mean @ share) * root
        space: Space = Whole(matrix, root, constant(4 * EPS * weight @ jnp.abs(jnp.diagonal(K))), mean, share)
    else:
        chosen, is_used, features, factor = select(gram, rows, weight, basis)
        mean = features @ share
        features = (features - mean[:, None]) * root
        matrix = features @ features.T
        space = Spanned(matrix, root, np.float64(0), mean, features, factor, chosen, is_used)
    is_finite = jnp.isfinite(mean.sum() + jnp.trace(matrix) + gram.errors(rows).reach.sum())
    return replace(space, matrix=jnp.where(is_finite, matrix, 0)), is_finite, gram.careful
