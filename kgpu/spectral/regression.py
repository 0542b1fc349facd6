"""The ridge regression on the classes that underlies GDA, and the choice of its ridge by leave-one-out.

A ridge and a cutoff are shares of the largest eigenvalue.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, constant
from kgpu.spectral.smoother import Smoothed, smooth_by_factor, smooth_by_spectrum
from kgpu.spectral.space import MARGIN, MOST_ERROR, Space
from kgpu.spectral.spectrum import Spectrum, cholesky_solve, extremes
from kgpu.spectral.twins import HeldOut

# What leave-one-out chooses from.
RIDGES = 10.0 ** np.arange(-12, 0.25, 0.5)
# Where small eigenvalues have all their digits, it goes on down to this share of the least.
GRADED_RIDGES, GRADED_REACH = 10.0 ** np.arange(-37, 0.25, 0.5), 1e-4
# Losses this close, relatively, tie, and the larger ridge wins. Else rounding would choose among small ones.
TIED_LOSS = 1e-5
# A fit that interpolates has residuals of 0 / 0, so rows are held out at this share of the least eigenvalue.
HELD_OUT_RIDGE = 1e-3
# An eigenvector that one row holds above the cutoff would go with it. This share of the cutoff does as much.
HELD_OUT_CUTOFF = 0.25
# From this ridge up, the null space of the matrix does no harm and needs no cutting.
SAFE_RIDGE = 1e-9
# Residuals that leave-one-out holds at a time.
SLAB_ENTRIES = 1 << 22


class Regression(NamedTuple):
    solution: Array
    smoothed: Smoothed
    ridge: Array
    rank: Array
    error: Array  # from `Limits.error`


def by_spectrum(
    ridge: Array,
    cutoff: Array,
    space: Space,
    spectrum: Spectrum,
    Y: Array,
    held_out: HeldOut,
    indicators: Array,
) -> Regression:
    """Of the weighted contrasts Y. With no ridge, it takes the one that best predicts the `indicators`."""
    floor, largest = spectrum.floor(jnp.count_nonzero(held_out.weight)), spectrum.largest(space.matrix)
    cutoff = 0.0 if cutoff is None else cutoff
    cut = constant(cutoff * largest)
    kept, top = spectrum.values >= jnp.maximum(floor, cut), spectrum.values[0]
    least = jnp.where(kept, spectrum.values, jnp.abs(top)).min()
    if ridge is None:
        ridge = _leave_one_out(*constant((space, spectrum, kept, least, held_out, indicators)))
        # It can find nothing along a column that even its least ridge hides.
        error = space.limits.error(
            jnp.maximum(floor, MARGIN * MOST_ERROR * RIDGES[0] * top), cut, is_typical=True
        )
    else:
        error = space.limits.error(floor, jnp.maximum(constant(ridge) * top, cut))
    is_uncut = (cut == 0) & (ridge >= SAFE_RIDGE) & (largest > floor)
    used = kept | (is_uncut & (spectrum.values > -floor))
    solution = spectrum.solve(space.matrix, ridge * largest, used, space.lift(Y))
    shift = jnp.maximum(ridge, HELD_OUT_CUTOFF * cutoff) * largest
    shift = jnp.where(ridge >= SAFE_RIDGE, shift, jnp.maximum(shift, HELD_OUT_RIDGE * least))
    return Regression(solution, smooth_by_spectrum(space, spectrum, used, shift, Y), ridge, kept.sum(), error)


def by_cholesky(ridge: Array, space: Space, Y: Array, held_out: HeldOut) -> Regression:
    """For a given ridge and no cutoff. Unless it falls back on the spectrum, its rank is only a bound."""
    largest, least = extremes(space.matrix)
    solution, works, factor = cholesky_solve(space.matrix, ridge * largest, Y)
    works &= (ridge >= SAFE_RIDGE) & (least > -SAFE_RIDGE * largest)

    def by_factor() -> Regression:
        smoothed = smooth_by_factor(space.matrix, ridge * largest, factor, solution)
        error = space.limits.error(0.0, constant(ridge * largest))
        return Regression(solution, smoothed, ridge, np.int64(len(Y)), error)

    return lax.cond(
        works, by_factor, lambda: by_spectrum(ridge, None, space, space.spectrum(), Y, held_out, None)
    )


def held_out_errors(space: Space, held_out: HeldOut, smoothed: Smoothed) -> Array:
    """Each row's residual, unweighted, in a fit that does not have it. With no weight, it may be noise."""
    leverage = smoothed.leverage + held_out.weight / held_out.weight.sum()
    return held_out.errors(smoothed.residual / space.root[:, None], leverage)


def _leave_one_out(
    space: Space, spectrum: Spectrum, kept: Array, least: Array, held_out: HeldOut, indicators: Array
) -> Array:
    """The ridge whose regression on the centred indicators best predicts each row from the others."""
    targets, top = space.root[:, None] * indicators, spectrum.values[0]
    ridges = jnp.asarray(GRADED_RIDGES if space.is_diagonal else RIDGES)

    def loss(ridge: Array) -> Array:
        smoothed = smooth_by_spectrum(space, spectrum, kept, ridge * top, targets)
        return held_out.weight @ (held_out_errors(space, held_out, smoothed) ** 2).sum(axis=1)

    # Batches of one size leave no remainder to compile.
    batch = max(
        size for size in (1, 5, 25, 75) if size <= max(1, min(len(ridges), SLAB_ENTRIES // targets.size))
    )
    losses = lax.map(loss, ridges, batch_size=batch)
    is_offered = (ridges >= RIDGES[0]) | (ridges * top >= GRADED_REACH * least)
    losses = jnp.where(is_offered & ~jnp.isnan(losses), losses, jnp.inf)
    return jnp.where(losses <= (1 + TIED_LOSS) * losses.min(), ridges, 0).max()
