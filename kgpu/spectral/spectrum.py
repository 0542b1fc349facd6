"""Eigenvalues and shifted inverses of a symmetric matrix, with derivatives that stay finite at ties.

JAX's derivative of `eigh` divides by the differences of all the eigenvalues. Here a derivative divides only
by those that the result depends on.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree, constant
from kgpu.core.compile import program
from kgpu.core.derivatives import with_tangent, without_derivative
from kgpu.core.devices import default_device, platform_of
from kgpu.spectral.lanczos import lanczos

EPS = float(np.finfo(np.float64).eps)
# Eigenvalues this close, relative to the largest, are tied: their vectors do not turn into each other.
TIED = 1e-12
# A tie, once the data have been rounded to float32.
NEARLY_TIED = 1e-7
# Steps of Lanczos for the extreme eigenvalues. Each is a pass over the matrix.
LANCZOS_STEPS = 32
# One eigenvalue in this many is found sooner than all of them, unless the spectrum is flat.
FEW = 64
# The residuals at which those, and their derivatives, are done.
RESIDUAL, TURN_RESIDUAL = 2e-11, 1e-9
# cuSOLVER's `eigh` refuses a matrix of more rows, however much memory the card has.
CUSOLVER_ROWS = 25_000


def most_eigh_rows() -> float:
    """The size of the largest matrix that the default device can decompose."""
    return CUSOLVER_ROWS if platform_of(default_device()) == "cuda" else np.inf


def _first_order(value: Tree, matrix: Array) -> Tree:
    return without_derivative(
        "GDA, KernelPCA and a singular KernelRidge have no second derivative", value, matrix
    )


class Spectrum(NamedTuple):
    """Largest first. It is a constant: the methods below add the derivatives."""

    values: Array
    vectors: Array
    noise: Array  # of the matrix, from before it was centred
    is_graded: Array = np.False_  # whether even the least eigenvalues have all their digits

    @classmethod
    def of(cls, matrix: Array, noise: Array = 0.0) -> Self:
        values, vectors = _eigh(constant(matrix))
        return cls(values, vectors, noise)

    @classmethod
    def first(cls, count: int, matrix: Array, noise: Array) -> Self:
        """At least `count` of the largest. With fewer than all, it cannot `solve`."""
        if not is_few(count, len(matrix)):
            return cls.of(matrix, noise)
        return cls(*_few(count, constant(matrix), noise))

    def floor(self, rows: Array) -> Array:
        """Eigenvalues below this are rounding."""
        return jnp.maximum(~self.is_graded * rows * EPS * jnp.abs(self.values).max(), self.noise + 1e-300)

    def inverse(self, shift: Array, kept: Array) -> Array:
        """1 / (eigenvalue + shift) for those that are `kept`, and zero for the others."""
        return jnp.where(kept, 1 / jnp.where(kept, self.values + shift, 1), 0)

    def across(self, function: Array, kept: Array) -> Array:
        """The divided differences of a function of the eigenvalues, between one that is kept and one not."""
        gaps = _reciprocal_gaps(self.values, self.values, self.is_graded)
        return (kept != kept[:, None]) * (function - function[:, None]) * gaps

    def leading(self, matrix: Array, count: int) -> tuple[Array, Array]:
        """The first eigenvalues and eigenvectors, as functions of the matrix."""
        return with_tangent((self.values[:count], self.vectors[:, :count]), _turn, matrix, self)

    def largest(self, matrix: Array) -> Array:
        """The first eigenvalue. Where two tie for that, its derivative is the mean of its two sides."""
        first, second = self.leading(matrix, 2)[0]
        half = (second - first) / 2
        return first + jnp.where(-half <= NEARLY_TIED * first, half - constant(half), 0)

    def solve(self, matrix: Array, shift: Array, kept: Array, right: Array) -> Array:
        """(matrix + shift)^-1 right, within the span of the eigenvectors that are `kept`."""
        inverse = self.inverse(constant(shift), kept)
        solution = self.vectors @ (inverse[:, None] * (self.vectors.T @ constant(right)))
        return with_tangent(solution, _follow, matrix, shift, right, self, inverse)


def is_few(count: int, size: int) -> bool:
    """Whether `Spectrum.first` finds so many eigenvalues without the others."""
    return size >= FEW * max(count, 8)


@program()
def _eigh(matrix: Array) -> tuple[Array, Array]:
    if len(matrix) > most_eigh_rows():  # Only a fallback gets here, and must not fail unless it is taken.
        return jnp.full(len(matrix), jnp.nan), jnp.full_like(matrix, jnp.nan)
    values, vectors = jnp.linalg.eigh(matrix, symmetrize_input=False)
    return values[::-1], vectors[:, ::-1]


def _most_passes(size: int, width: int) -> int:
    """Products with `width` vectors that together cost a good deal less than `_eigh`."""
    return max(30, size // (4 * max(width, 4)))


@program(static_argnums=0)
def _few(count: int, matrix: Array, noise: Array) -> tuple[Array, Array, Array]:
    found = lanczos(matrix, count, count + 2, _most_passes(len(matrix), count + 2), RESIDUAL)
    values, vectors = lax.cond(
        found.residual <= RESIDUAL,
        lambda: (found.values, found.vectors),
        lambda: tuple(part[..., :count] for part in _eigh(matrix)),
    )
    # `Spectrum.floor` will not see the negative eigenvalues, which may be the largest in size.
    return values, vectors, jnp.maximum(noise, -len(matrix) * EPS * found.least)


def _reciprocal_gaps(values: Array, others: Array, is_graded: Array = False) -> Array:
    """1 / (others_j - values_i), or zero at a tie."""
    gaps = others - values[:, None]
    is_tied = jnp.abs(gaps) <= TIED * jnp.where(is_graded, jnp.abs(others), jnp.abs(values).max())
    return jnp.where(is_tied, 0, 1 / jnp.where(is_tied, 1, gaps))


def _turn(
    leading: tuple[Array, Array], linearise: Tree, matrix: Array, spectrum: Spectrum
) -> tuple[Array, Array]:
    (values, vectors, _, is_graded), count = _first_order(spectrum, matrix), len(leading[0])
    moved = linearise(lambda matrix, _: matrix) @ vectors[:, :count]
    change = vectors.T @ moved
    turned = vectors @ (change * _reciprocal_gaps(values, values[:count], is_graded))
    if len(values) < len(matrix):
        turned += _beyond(constant(matrix), values[:count], vectors, moved)
    return jnp.diagonal(change), turned


def _beyond(matrix: Array, values: Array, known: Array, right: Array) -> Array:
    """(values_j - matrix)^-1 right_j, in the span of the eigenvectors that come after the `known` ones."""

    def outside(rows: Array) -> Array:
        return rows - rows @ known @ known.T

    def shifted(rows: Array) -> Array:
        return outside(values[:, None] * rows - rows @ matrix)

    def by_spectrum(right: Array) -> Array:
        every, vectors = _eigh(matrix)
        return outside((right @ vectors * _reciprocal_gaps(every, values).T) @ vectors.T)

    def solve(_: object, right: Array) -> Array:
        right = outside(outside(right))  # The first may leave only rounding.
        # The rows are one system, so each is brought to the same size.
        size = jnp.abs(right).max(axis=1, keepdims=True)
        unit, scale = right / jnp.where(size > 0, size, 1), jnp.abs(values)[:, None] + 1e-300
        found = jax.scipy.sparse.linalg.cg(
            lambda rows: shifted(rows) / scale,
            unit,
            tol=TURN_RESIDUAL,
            maxiter=2 * _most_passes(len(matrix), len(values)),
        )[0]
        norm = jnp.linalg.norm
        works = norm(shifted(found) / scale - unit) <= 10 * TURN_RESIDUAL * norm(unit)
        works &= NEARLY_TIED * norm(found) <= norm(unit)
        return lax.cond(works, lambda: outside(found) * size / scale, lambda: by_spectrum(right))

    return lax.custom_linear_solve(shifted, right.T, solve, symmetric=True).T


def _follow(
    solution: Array,
    linearise: Tree,
    matrix: Array,
    shift: Array,
    right: Array,
    spectrum: Spectrum,
    inverse: Array,
) -> Array:
    """A function f of a matrix changes, between eigenvectors i and j, by (f_i - f_j) / (L_i - L_j)."""
    spectrum = _first_order(spectrum, matrix)
    vectors = spectrum.vectors
    d_matrix, d_shift, d_right = linearise(lambda *args: args[:3])
    within = inverse[:, None] * (vectors.T @ (d_right - d_matrix @ solution - d_shift * solution))
    parts, slopes = vectors.T @ right, spectrum.across(inverse, inverse != 0)
    return vectors @ (within + (slopes * (vectors.T @ d_matrix @ vectors)) @ parts)


def extremes(matrix: Array) -> tuple[Array, Array]:
    """By Lanczos: the largest eigenvalue, as a function of the matrix, and an estimate of the least."""
    found = lanczos(constant(matrix), 1, 1, LANCZOS_STEPS, 0.0)

    def tangent(_: Array, linearise: Tree, matrix: Array, top: Array) -> Array:
        top = _first_order(top, matrix)
        return top @ linearise(lambda matrix, _: matrix) @ top

    return with_tangent(found.values[0], tangent, matrix, found.vectors[:, 0]), found.least


def cholesky_solve(matrix: Array, shift: Array, right: Array) -> tuple[Array, Array, Array]:
    """(matrix + shift)^-1 right; whether that matrix is definite (if not, the result is zero); its factor."""
    factor = lax.linalg.cholesky(constant(matrix + shift * jnp.eye(len(matrix))), symmetrize_input=False)
    works = jnp.isfinite(factor[-1, -1])

    def solve(_: object, right: Array) -> Array:
        return jnp.where(works, jax.scipy.linalg.cho_solve((factor, True), right), 0)

    return (
        lax.custom_linear_solve(lambda x: matrix @ x + shift * x, right, solve, symmetric=True),
        works,
        factor,
    )
