"""Ridge regression's residuals and leverages, from which leave-one-out follows without another fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from kgpu.core.arrays import Array, Tree, ceil_div, constant
from kgpu.core.derivatives import with_derivative_of, with_tangent
from kgpu.spectral.space import Space
from kgpu.spectral.spectrum import Spectrum

# A triangular inverse is found in this many blocks of columns. More skip more zeros, and compile for longer.
BLOCKS = 4


class Smoothed(NamedTuple):
    """Of the weighted rows. The leverage is the diagonal of the hat matrix, without the intercept's part."""

    residual: Array
    leverage: Array


def smooth_by_spectrum(
    space: Space, spectrum: Spectrum, kept: Array, shift: Array, targets: Array
) -> Smoothed:
    """For a fit within the span of the eigenvectors that are `kept`."""
    value = _smooth(constant(space), spectrum, kept, constant(shift), constant(targets))
    return with_derivative_of(_smooth_nearby, value, space, spectrum, kept, shift, targets)


def _gains(space: Space, spectrum: Spectrum, kept: Array, shift: Array) -> tuple[Array, Array]:
    """1 / (eigenvalue + shift), and the hat matrix's factor for each of `space.on_rows(eigenvectors)`."""
    inverse = spectrum.inverse(shift, kept)
    return inverse, inverse * spectrum.values if space.is_dual else inverse


def _smooth(space: Space, spectrum: Spectrum, kept: Array, shift: Array, targets: Array) -> Smoothed:
    columns, gains = space.on_rows(spectrum.vectors), _gains(space, spectrum, kept, shift)[1]
    return Smoothed(targets - columns @ (gains[:, None] * (targets.T @ columns).T), columns**2 @ gains)


def _smooth_nearby(space: Space, spectrum: Spectrum, kept: Array, shift: Array, targets: Array) -> Smoothed:
    """`_smooth` to first order in a change of the matrix, whose eigenvectors stay as they are."""
    inverse, gains = _gains(space, spectrum, kept, constant(shift))
    slopes = spectrum.across(gains, kept) + jnp.outer(inverse, inverse) * (
        constant(shift) if space.is_dual else -1
    )
    change = slopes * (spectrum.vectors.T @ (space.matrix - constant(space.matrix)) @ spectrum.vectors)
    columns, (residual, leverage) = (
        space.on_rows(spectrum.vectors),
        _smooth(space, spectrum, kept, shift, targets),
    )
    moved = constant(columns) @ change
    return Smoothed(
        residual - moved @ constant(columns.T @ targets), leverage + (moved * constant(columns)).sum(axis=1)
    )


def smooth_by_factor(matrix: Array, shift: Array, factor: Array, solution: Array) -> Smoothed:
    """On the exact route, given the Cholesky factor of matrix + shift, and the solution for the targets."""
    size, width = len(factor), ceil_div(len(factor), BLOCKS)

    def squared_lengths(start: int) -> Array:
        unit = jnp.eye(size - start, min(width, size - start))
        columns = lax.linalg.triangular_solve(factor[start:, start:], unit, left_side=True, lower=True)
        return (columns**2).sum(axis=0)

    def tangent(_: Array, linearise: Tree, matrix: Array, shift: Array, factor: Array) -> Array:
        inverse = jax.scipy.linalg.cho_solve((factor, True), jnp.eye(size))
        change = linearise(lambda matrix, shift, _: matrix + shift * jnp.eye(size))
        return -(inverse @ change * inverse).sum(axis=1)

    diagonal = jnp.concatenate([squared_lengths(start) for start in range(0, size, width)])
    return Smoothed(shift * solution, 1 - shift * with_tangent(diagonal, tangent, matrix, shift, factor))
