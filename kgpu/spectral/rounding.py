"""What the rows themselves tell about rounding: how coarse it is, and which columns it may hide."""

import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array, constant, count_values, namespace
from kgpu.core.placement import fetch
from kgpu.core.sparse import UNROLL, Sparse, entries
from kgpu.kernels.base import Kernel
from kgpu.spectral.spectrum import EPS

EPS32 = float(np.finfo(np.float32).eps)
# Rows that stand for all. More would see rarer columns, and cost every fit.
SAMPLE_ROWS = 128
# Numbers of up to this many bits, such as counts and pixels, are exact even in float32.
EXACT_BITS = 20
# How far from the origin the kernel is probed along a column, in deviations of that column.
STEPS = 10.0 ** np.arange(-12, 13, 2)
# A probe counts once it moves the kernel by this share of its value.
LEAST_CHANGE = 1e-10


def sample_of(rows: np.ndarray) -> np.ndarray:
    """At most `SAMPLE_ROWS` of these row numbers, evenly spread."""
    count = min(len(rows), SAMPLE_ROWS)
    return rows[np.arange(count) * len(rows) // count]


def unit_of_rounding(X: Array, rows: np.ndarray) -> Array:
    """That of float32 if the entries were rounded to it, whatever their type is now. Else that of float64."""
    values = constant(entries(fetch(X, sample_of(rows))))
    xp = namespace(values)
    fraction = xp.frexp(values)[0].astype(np.float64)
    fits, is_exact = ((xp.round(fraction * 2**bits) == fraction * 2**bits).all() for bits in (24, EXACT_BITS))
    return xp.where(fits & ~is_exact, EPS32, EPS)


def probes_for(X: Array, weight: Array, rows: np.ndarray) -> Array:
    """The origin, then `STEPS` along the column that varies least, and along the median one."""
    index = sample_of(rows)
    X, weight = constant((fetch(X, index), weight[index]))
    xp, width = namespace(X, weight), X.shape[1]
    with np.errstate(all="ignore"):
        spread = xp.sqrt(_variances(X, weight / weight.sum()))
    count = (spread > 0).sum()
    column = xp.argsort(xp.where(spread > 0, spread, np.inf))[
        xp.array([0, 1]) * xp.maximum(count - 1, 0) // 2
    ]
    value = xp.pad((spread[column][:, None] * STEPS).ravel(), (1, 0))[:, None]
    column = xp.pad(xp.repeat(column, len(STEPS)), (1, 0))[:, None].astype(np.int32)
    if isinstance(X, Sparse):
        rest = (0, 0), (0, UNROLL - 1)
        index = xp.pad(column, rest, constant_values=width)
        return Sparse(index, xp.pad(value, rest), np.ones(len(value), np.int32), width)
    return xp.where(column == np.arange(width), value, 0)


def _variances(X: Array, share: Array) -> Array:
    """Of each column. That of a constant one is zero."""
    if isinstance(X, Sparse):
        mean, square = (
            count_values(X.index.ravel(), X.width + 1, (share[:, None] * X.values**power).ravel())[:-1]
            for power in (1, 2)
        )
        variance = square - mean**2
        return variance * (variance > SAMPLE_ROWS * EPS * square)
    X = X.astype(np.float64)
    X = X - X[share.argmax()]
    return share @ (X - share @ X) ** 2


def column_signals(kernel: Kernel, probes: Array) -> Array:
    """The variance in feature space that each of the two columns gives, to first order about the origin.

    It is infinite where the probes tell nothing.
    """
    rows = kernel.warp(probes)
    K = kernel.pairwise(rows, rows)
    change = jnp.abs(jnp.diagonal(K) - 2 * K[0] + K[0, 0])[1:].reshape(2, -1)
    # A homogeneous polynomial has no first order, so it is probed at the column's own size.
    counts = (change > LEAST_CHANGE * jnp.abs(K[0, 0])) & ((K[0, 0] != 0) | (STEPS >= 1))
    nearest = counts & (counts.cumsum(axis=1) == 1)
    return jnp.where(nearest, change / STEPS**2, jnp.inf).min(axis=1)
