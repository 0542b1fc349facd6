"""A kernel with a user's code is saved with a few of its values, to tell whether `like` has the same code."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import subjaxprs

from kgpu.core.arrays import Array
from kgpu.core.precision import is_float
from kgpu.core.seal import in_float64
from kgpu.core.sparse import carried
from kgpu.kernels.base import Kernel, widest

PROBE_POINTS = 8
# The share by which values may differ. It allows for constants in the code, which x64 off rounds to float32.
TOLERANCE = 1e-5
# Another device rounds otherwise: by this many units of the code's shortest float, but at most this share.
ROUNDING_UNITS, MOST_ROUNDING = 1000, 1e-2


def probe(kernel: Kernel, points: Any) -> np.ndarray:
    """The Gram matrix of a few of the points."""
    return np.asarray(in_float64(_by_formula, kernel, _sample(points)))


def check_probe(kernel: Kernel, points: Any, saved: np.ndarray) -> None:
    fault = "like does not have the kernel that was saved"
    try:
        found = probe(kernel, points)
    except Exception as error:  # The user's code may raise anything.
        raise ValueError(f"{fault}: with the saved parameters it raises {error!r}") from error
    size = np.where(np.isfinite(saved), np.abs(saved), 0)
    rounding = min(ROUNDING_UNITS * in_float64(_epsilon, kernel, _sample(points)), MOST_ROUNDING)
    # A narrow kernel's diagonal dwarfs the other entries, and says nothing of its width.
    allowed = TOLERANCE * np.triu(size, 1).max(initial=0) + rounding * size.max(initial=0)
    if not np.allclose(found, saved, rtol=TOLERANCE, atol=allowed, equal_nan=True):
        raise ValueError(f"{fault}: it gives other values on the model's own points")


def _sample(points: Any) -> Any:
    count = min(len(points), PROBE_POINTS)
    return carried(points[np.arange(count) * len(points) // max(count, 1)])


@jax.jit
def _by_formula(kernel: Kernel, points: Any) -> Array:
    rows = kernel.warp(widest(points))
    return kernel.pairwise(rows, rows)


def _epsilon(kernel: Kernel, points: Any) -> float:
    """The unit of rounding of the shortest float that the kernel computes in."""
    return max(float(jnp.finfo(dtype).eps) for dtype in _floats(_by_formula.trace(kernel, points).jaxpr))


def _floats(jaxpr: Any) -> Iterator[np.dtype]:
    yield np.dtype(np.float64)
    yield from (out.aval.dtype for step in jaxpr.eqns for out in step.outvars if is_float(out.aval))
    for inner in subjaxprs(jaxpr):
        yield from _floats(inner)
