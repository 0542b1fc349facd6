"""With x64 off, JAX rounds new rows to float32. Known rows show whether a kernel can bear that."""

from typing import Any

import jax
import numpy as np

from kgpu.core.arrays import Array, constant, is_traced, namespace
from kgpu.core.checks import Checks
from kgpu.core.placement import fetch
from kgpu.core.seal import in_float64
from kgpu.kernels import base

# Rounding a feature by less than this share of its range is harmless, and the kernel need not be asked.
HARMLESS = 1e-4
# Rounding may move kernel values by this share of their range, and by this share of their size.
MOST_MOVED, NEGLIGIBLE = 1e-2, 1e-12


def if_resolved(X: Array, is_resolved: Array) -> Array:
    """X, if float32 is fine enough for it. If not, that is an error, or NaN where the verdict is traced."""
    checks = Checks()
    checks.require(
        is_resolved,
        "JAX has rounded X to float32, which is too coarse for features so far from zero: pass X as a NumPy "
        "array (under jit, close over it), subtract its offset before the fit, or turn on jax_enable_x64",
    )
    return checks.or_nan(X)


def bears_rounding(kernel: Any, points: Any) -> np.bool_:
    """Whether rounding rows like these leaves their kernel values alone. Only known points can say no."""
    if not getattr(points, "is_known", False) or points.value.dtype != np.float64 or 0 in points.shape:
        return np.True_
    sample = sample_of(points.value)
    if (share := _share_moved(sample, _rounded(sample))) <= HARMLESS:
        return np.True_
    if is_traced(kernel := constant(kernel)):
        return np.bool_(share <= MOST_MOVED)
    return np.bool_(in_float64(_keeps_kernel_values, kernel, sample))


def scaling_bears_rounding(points: Array, scaling: Any) -> Array:
    """The same for points that were scaled, so that every feature counts. Call this inside `in_float64`."""
    sample = sample_of(points)
    return _share_moved(sample, scaling.of(_rounded(scaling.undo(sample)))) <= MOST_MOVED


def sample_of(points: Array) -> Array:
    return fetch(points, base.anchor_index(len(points)))


def _share_moved(rows: Array, rounded: Array) -> Array:
    """The most that a feature has moved, over its range. A constant one goes by the widest range."""
    xp = namespace(rows)
    with np.errstate(all="ignore"):
        error, span = abs(rounded - rows).max(axis=0), xp.ptp(rows, axis=0)
        return (error / xp.where(span > 0, span, xp.where(span.any(), span.max(), 1))).max()


def _keeps_kernel_values(kernel: Any, sample: np.ndarray) -> Array:
    exact, moved = (np.asarray(base.gram_matrix(kernel, rows, sample)) for rows in (sample, _rounded(sample)))
    with np.errstate(all="ignore"):
        return abs(moved - exact).max() <= MOST_MOVED * np.ptp(exact) + NEGLIGIBLE * abs(exact).max()


def _rounded(rows: Array) -> Array:
    if is_traced(rows):
        return jax.lax.reduce_precision(rows, exponent_bits=8, mantissa_bits=23)
    with np.errstate(over="ignore"):
        return rows.astype(np.float32).astype(np.float64)
