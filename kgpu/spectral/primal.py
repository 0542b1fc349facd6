"""The linear kernel's space, from the columns themselves.

A Gram matrix adds up the columns' squares, so one that is 1e8 times larger leaves no trace of the others. A
singular value decomposition of the rows keeps each column's own digits.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, constant
from kgpu.core.compile import program
from kgpu.core.pytree import pytree
from kgpu.gram.operator import Gram
from kgpu.kernels.base import root_of_weights
from kgpu.kernels.dot import Linear
from kgpu.spectral.basis import select
from kgpu.spectral.space import Explicit, Limits
from kgpu.spectral.spectrum import EPS, Spectrum, cholesky_solve

# Columns that cancel to this share of their spread are collinear.
COLLINEAR = 1e-10
# So are those that cancel to this many units of rounding in their entries, times the root of the rows.
ROUNDINGS = 8
# A turn of the axes by less than this leaves them orthonormal to within rounding.
SLIGHT_TURN = 1e-8


@pytree
class Primal(Explicit):
    """Its features are the coordinates on the principal axes, so its matrix is diagonal."""

    axes: Array  # a column for each feature
    is_real: Array  # which features are more than rounding
    basis: tuple[Array, Array] | None  # its rows, and each axis's coefficients on them

    is_diagonal: ClassVar[bool] = True

    def spectrum(self, count: int | None = None) -> Spectrum:
        values, vectors = _diagonal_eigh(constant(self.matrix))
        return Spectrum(values, vectors, np.float64(0), is_graded=np.True_)

    def normals(self, solution: Array) -> Array:
        return (self.axes @ solution).T

    def expand(self, solution: Array, rows: Array, dual: Array) -> tuple[Array, Array, Array]:
        if self.basis is not None:
            return self.basis[0], self.basis[1] @ solution, -self.mean @ solution
        dual = jnp.zeros((len(rows), solution.shape[1])) if dual is None else dual
        matrix = self.matrix + jnp.diag(~self.is_real)
        dual += self.on_rows(cholesky_solve(matrix, 0.0, solution - self.lift(dual))[0])
        return rows, self.root[:, None] * dual, -self.mean @ solution


@program()
def _diagonal_eigh(matrix: Array) -> tuple[Array, Array]:
    return jnp.diagonal(matrix), jnp.eye(len(matrix))


@program(static_argnums=(0, 1))
def make_primal(
    is_centred: bool, basis: int | None, X: Array, origin: Array, rows: Array, weight: Array, unit: Array
) -> tuple[Primal, Array]:
    """The space of X, which holds the `rows` less the `origin`; and whether it is finite."""
    root, share = root_of_weights(weight), is_centred * weight / weight.sum()
    X = X.astype(jnp.float64)
    size = constant(jnp.sqrt(weight @ (X + origin) ** 2))
    is_finite = jnp.isfinite((size**2).sum())
    X, size = jnp.where(is_finite, X, 0), jnp.where(is_finite, size, 0)
    mean = share @ X
    F = root[:, None] * (X - mean)
    spread = constant(jnp.linalg.norm(F, axis=0))
    noise = jnp.maximum(COLLINEAR * spread, jnp.maximum(unit, ROUNDINGS * len(X) ** 0.5 * EPS) * size)
    # Householder's reflections keep the digits of small columns only if the large ones come first.
    order = jnp.argsort(-spread)

    spanning, chosen = F, None
    if basis is not None:
        scale = jnp.where(spread > noise, 1 / jnp.where(spread > 0, spread, 1), 0)
        gram = Gram.of(Linear(), constant(X * scale), len(X), float32=False).surveyed()
        most = min(basis, X.shape[1])
        found = select(gram, jnp.arange(len(X), dtype=jnp.int32), weight, most, EPS)
        chosen, spanning = found.rows[:most], (X[found.rows] * found.is_used[:, None])[:most]
    if is_partial := len(spanning) < X.shape[1]:
        span, triangle, _ = jax.scipy.linalg.qr(constant(spanning).T[order], mode="economic", pivoting=True)
        span *= jnp.diagonal(triangle) != 0
        axes = span @ _right_singular_vectors(constant(F)[:, order] @ span)
    else:
        axes = _right_singular_vectors(constant(F)[:, order])
    axes = _polished(constant(F), axes[jnp.argsort(order)])
    lengths = jnp.linalg.norm(constant(F) @ axes, axis=0)
    lengths *= lengths > noise @ jnp.abs(axes)
    rank_order = jnp.argsort(-lengths)
    # A spectrum has at least two eigenvalues.
    padding = 0, int(len(lengths) == 1)
    axes, lengths = jnp.pad(axes[:, rank_order], ((0, 0), padding)), jnp.pad(lengths[rank_order], padding)
    is_real = lengths > 0

    def on_basis(axes: Array) -> Array:
        return jnp.linalg.pinv((spanning * scale).T) @ (scale[:, None] * axes)

    if is_partial:  # The axes move with the rows that span them.
        weights = (
            F @ axes * is_real / jnp.where(is_real, lengths, 1) ** 2 if basis is None else on_basis(axes)
        )
        moved = (spanning - constant(spanning)).T @ constant(weights)
        axes += moved - axes @ (axes.T @ moved)
    features = (F @ axes).T
    # A feature that is only rounding is zero, but a change in the rows would still move it.
    features -= constant(features * ~is_real[:, None])
    matrix = features @ features.T
    norms = jnp.where(is_real, lengths, 1)
    skew = jnp.abs(constant(matrix) / norms / norms[:, None] - jnp.diag(is_real)).max()
    limits = Limits(np.float64(0), np.float64(0), jnp.full(2, jnp.inf), skew)
    on_rows = None if chosen is None else (rows[chosen], on_basis(axes) * found.is_used[:most, None])
    return Primal(matrix, root, mean @ axes, limits, features, axes, is_real, on_rows), is_finite


def _polished(F: Array, axes: Array) -> Array:
    """Each axis less its trace of the earlier ones, which a large column would magnify."""
    scatter = (F @ axes).T @ (F @ axes)
    turn = jnp.triu(scatter / jnp.diagonal(scatter)[:, None], 1)
    return axes - axes @ jnp.where(jnp.abs(turn) < SLIGHT_TURN, turn, 0)


def _right_singular_vectors(F: Array) -> Array:
    """As columns. Unlike divide and conquer, QR iteration finds small singular values to their own digits."""
    return lax.linalg.svd(jnp.linalg.qr(F, mode="r"), algorithm=lax.linalg.SvdAlgorithm.QR)[2].T
