"""With x64 off, JAX rounds new rows to float32. Known rows show whether a kernel can bear that."""

from typing import Any

import jax
import numpy as np

from kgpu.core.arrays import Array, constant, is_traced, namespace
from kgpu.core.checks import Checks
from kgpu.core.placement import fetch
from kgpu.core.precision import Double
from kgpu.core.seal import in_float64
from kgpu.kernels import base

# Rounding a feature by less than this share of its range is harmless, and the kernel need not be asked.
HARMLESS = 1e-4
# Rounding may move kernel values by this share of their range, and by this share of their size.
MOST_MOVED, NEGLIGIBLE = 1e-2, 1e-12


def has_offset(points: Any) -> bool:
    """Whether known points have a feature so far from zero that float32 would blur its differences."""
    if not getattr(points, "is_known", False) or points.value.dtype != np.float64 or 0 in points.shape:
        return False
    sample = fetch(points.value, base.anchor_index(points.shape[0]))
    with np.errstate(all="ignore"):
        error, span = np.abs(sample - _rounded(sample)).max(axis=0), np.ptp(sample, axis=0)
        return bool((error > HARMLESS * np.where(span > 0, span, span.max())).any())


def if_resolved(X: Array, kernel: "base.Kernel", points: Double, scaling: Any = None) -> Array:
    """X, unless rounding such rows moves their kernel values. That is an error, or NaN where it is traced.

    With a `scaling`, the points are in its units.
    """
    checks = Checks()
    checks.require(
        in_float64(_bears_rounding, *constant((kernel, points, scaling))),
        "JAX has rounded X to float32, which is too coarse for features so far from zero: pass X as a NumPy "
        "array (under jit, close over it), subtract its offset before the fit, or turn on jax_enable_x64",
    )
    return checks.or_nan(X)


def _bears_rounding(kernel: "base.Kernel", points: Array, scaling: Any) -> Array:
    sample = fetch(points, base.anchor_index(len(points)))
    rounded = _rounded(sample) if scaling is None else scaling.of(_rounded(scaling.undo(sample)))
    xp = namespace(sample)
    exact, moved = (xp.asarray(base.gram_matrix(kernel, rows, sample)) for rows in (sample, rounded))
    return abs(moved - exact).max() <= MOST_MOVED * xp.ptp(exact) + NEGLIGIBLE * abs(exact).max()


def _rounded(rows: Array) -> Array:
    if is_traced(rows):
        return jax.lax.reduce_precision(rows, exponent_bits=8, mantissa_bits=23)
    with np.errstate(over="ignore"):
        return rows.astype(np.float32).astype(np.float64)
