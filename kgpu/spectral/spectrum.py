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
from kgpu.core.devices import choices

EPS = float(np.finfo(np.float64).eps)
# Eigenvalues this close, relative to the largest, are tied: their vectors do not turn into each other.
TIED = 1e-12
# A tie, once the data have been rounded to float32.
NEARLY_TIED = 1e-7
# Steps of Lanczos for the extreme eigenvalues. Each is a pass over the matrix.
LANCZOS_STEPS = 32
# On a CPU, one eigenvalue in this many is found sooner than all of them, if so many passes suffice.
FEW, PASSES = 64, 30
# The residual at which those are done, relative to the largest.
RESIDUAL = 1e-11


def _first_order(value: Tree, matrix: Array) -> Tree:
    return without_derivative(
        "GDA, KernelPCA and a singular KernelRidge have no second derivative", value, matrix
    )


class Spectrum(NamedTuple):
    """Largest first. It is a constant: the methods below add the derivatives."""

    values: Array
    vectors: Array
    noise: Array  # of the matrix, from before it was centred

    @classmethod
    def of(cls, matrix: Array, noise: Array = 0.0) -> Self:
        values, vectors = _eigh(constant(matrix))
        return cls(values, vectors, noise)

    @classmethod
    def first(cls, count: int, matrix: Array, noise: Array) -> Self:
        """At least `count` of the largest, for a known matrix. With fewer than all there is no derivative."""
        is_few = len(matrix) >= FEW * max(count, 8) and choices().lanes == 1
        found = _by_blocks(np.asarray(matrix), count) if is_few else None
        return cls(*found, noise) if found else cls.of(matrix, noise)

    def floor(self, rows: Array) -> Array:
        """Eigenvalues below this are rounding."""
        return jnp.maximum(rows * EPS * jnp.abs(self.values).max(), self.noise + 1e-300)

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
        inverse = jnp.where(kept, 1 / jnp.where(kept, self.values + constant(shift), 1), 0)
        solution = self.vectors @ (inverse[:, None] * (self.vectors.T @ constant(right)))
        return with_tangent(solution, _follow, matrix, shift, right, self, inverse)


@program()
def _eigh(matrix: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(matrix, symmetrize_input=False)
    return values[::-1], vectors[:, ::-1]


def _by_blocks(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The largest eigenvalues and their vectors by block Lanczos, unless the spectrum is too flat.

    A block is as wide as the count, since from one vector Lanczos finds one copy of a repeated eigenvalue.
    """
    basis = images = np.zeros((0, len(matrix)))
    block = np.random.default_rng(0).normal(size=(count + 2, len(matrix)))
    for _ in range(min(PASSES, len(matrix) // len(block) // 2)):
        for _ in range(2):  # If the block was already spanned, the first pass leaves only rounding.
            block = np.linalg.qr((block - (block @ basis.T) @ basis).T)[0].T
        basis, images = np.concatenate([basis, block]), np.concatenate([images, block := block @ matrix])
        values, turns = np.linalg.eigh(basis @ images.T)
        scale, values, turns = np.abs(values).max(), values[: -count - 1 : -1], turns[:, : -count - 1 : -1]
        vectors = basis.T @ turns
        if np.linalg.norm(images.T @ turns - vectors * values, axis=0).max() <= RESIDUAL * scale:
            return values, vectors
    return None


def _reciprocal_gaps(values: Array, others: Array) -> Array:
    """1 / (others_j - values_i), or zero at a tie."""
    gaps = others - values[:, None]
    is_tied = jnp.abs(gaps) <= TIED * jnp.abs(values).max()
    return jnp.where(is_tied, 0, 1 / jnp.where(is_tied, 1, gaps))


def _turn(
    leading: tuple[Array, Array], linearise: Tree, matrix: Array, spectrum: Spectrum
) -> tuple[Array, Array]:
    (values, vectors, _), count = _first_order(spectrum, matrix), len(leading[0])
    change = vectors.T @ (linearise(lambda matrix, _: matrix) @ vectors[:, :count])
    return jnp.diagonal(change), vectors @ (change * _reciprocal_gaps(values, values[:count]))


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
    values, vectors, _ = _first_order(spectrum, matrix)
    d_matrix, d_shift, d_right = linearise(lambda *args: args[:3])
    within = inverse[:, None] * (vectors.T @ (d_right - d_matrix @ solution - d_shift * solution))
    parts, is_kept = vectors.T @ right, inverse != 0
    slopes = (is_kept != is_kept[:, None]) * (inverse - inverse[:, None]) * _reciprocal_gaps(values, values)
    return vectors @ (within + (slopes * (vectors.T @ d_matrix @ vectors)) @ parts)


class _Lanczos(NamedTuple):
    basis: Array  # a row for each step
    images: Array  # the matrix times each
    vector: Array  # the next, before it is made orthogonal


def extremes(matrix: Array) -> tuple[Array, Array]:
    """By Lanczos: the largest eigenvalue, as a function of the matrix, and an estimate of the least."""
    fixed, size = constant(matrix), len(matrix)
    steps = min(LANCZOS_STEPS, size)

    def extend(step: Array, state: _Lanczos) -> _Lanczos:
        basis, vector = state.basis, state.vector
        for _ in range(2):
            length = jnp.linalg.norm(vector)
            vector = vector - (basis @ vector) @ basis
        # If the second pass still shortens it, nothing but rounding was left.
        is_new = jnp.linalg.norm(vector) > length / 2
        vector = jnp.where(is_new, vector / jnp.linalg.norm(vector), 0)
        image = fixed @ vector
        return _Lanczos(basis.at[step].set(vector), state.images.at[step].set(image), image)

    zeros, start = jnp.zeros((steps, size)), jnp.cos(jnp.arange(size, dtype=jnp.float64) ** 2)
    end = lax.fori_loop(0, steps, extend, _Lanczos(zeros, zeros, start))
    values, vectors = jnp.linalg.eigh(end.basis @ end.images.T)

    def tangent(_: Array, linearise: Tree, matrix: Array, top: Array) -> Array:
        top = _first_order(top, matrix)
        return top @ linearise(lambda matrix, _: matrix) @ top

    return with_tangent(values[-1], tangent, matrix, vectors[:, -1] @ end.basis), values[0]


def cholesky_solve(matrix: Array, shift: Array, right: Array) -> tuple[Array, Array]:
    """(matrix + shift)^-1 right, and whether that matrix is positive definite. If not, the result is zero."""
    factor = lax.linalg.cholesky(constant(matrix + shift * jnp.eye(len(matrix))), symmetrize_input=False)
    works = jnp.isfinite(factor[-1, -1])

    def solve(_: object, right: Array) -> Array:
        return jnp.where(works, jax.scipy.linalg.cho_solve((factor, True), right), 0)

    return lax.custom_linear_solve(lambda x: matrix @ x + shift * x, right, solve, symmetric=True), works
