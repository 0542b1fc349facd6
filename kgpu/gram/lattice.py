"""Rows whose entries are a few evenly spaced values: flags, pixels, small counts.

Their squared distances are whole multiples of one unit, so they can be found exactly and in small integers:
by counting the bits that differ where there are two values, and otherwise by a product in int8.
"""

import functools
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, ceil_div, pad_rows, size_class
from kgpu.core.devices import choices
from kgpu.core.precision import cast
from kgpu.core.pytree import pytree, static
from kgpu.kernels.base import Kernel, Rounding
from kgpu.kernels.radial import Points, RadialKernel

# The features between which bits beat a float product; each 64 more are one more operation to compile.
LEAST_FEATURES, MOST_BITS = 16, 1024
# Those between which int8 does, and its sums fit in int32.
BYTE_FEATURES = (96, 1 << 14)
# How many features of each kind take as long as one in a float product.
BIT_SPEED, BYTE_SPEED = 24, 1.6
# Entries looked at to guess the values, and entries converted at a time so that they stay in the CPU's cache.
GUESS_ENTRIES, SLAB_ENTRIES = 1 << 13, 1 << 16


class Codes(NamedTuple):
    """Rows as `words` of 64 bits each, or else as `levels` in int8 with their squared norms."""

    words: tuple[Array, ...] = ()
    levels: Array = None
    squared_norm: Array = None

    def distances(self, other: Self) -> Array:
        """The squared distance from each row to each of the other's, in squared units."""
        if self.words:
            counts = (
                lax.population_count(x[:, None] ^ z) for x, z in zip(self.words, other.words, strict=True)
            )
            return functools.reduce(lax.add, counts).astype(np.int32)
        products = lax.dot_general(
            self.levels, other.levels, (((1,), (1,)), ((), ())), preferred_element_type=np.int32
        )
        return self.squared_norm[:, None] + other.squared_norm - 2 * products


@pytree
class Lattice:
    """A matrix as `codes`, padded to its size class.

    Attributes:
        is_exact: whether they are the rows to float64's last digits. If not, they are to float32's.
        features: as many as would take the same time in a float product.
    """

    codes: Codes
    squared_unit: Array
    is_exact: bool = static()
    features: int = static()

    @classmethod
    def find(cls, kernel: Kernel, X: Any) -> "Lattice | None":
        """The lattice of X, if it has one and the kernel can use it."""
        suits = isinstance(kernel, RadialKernel) and kernel.tolerates_float32 and not np.ndim(kernel.weights)
        if not (suits and choices().counts_in_integers and isinstance(X, np.ndarray)):
            return None
        if (features := X.shape[1]) < LEAST_FEATURES:
            return None
        values = np.unique(X[:: max(1, X.size // GUESS_ENTRIES)]).astype(np.float64)
        if len(values) == 2 and features <= MOST_BITS:
            codes = _as_bits(X, *values.astype(X.dtype))
            if codes is not None:
                return cls(codes, np.diff(values)[0] ** 2, True, features // BIT_SPEED)
        if 2 <= len(values) <= 256 and BYTE_FEATURES[0] <= features <= BYTE_FEATURES[1]:
            span = values[-1] - values[0]
            steps = np.rint(span / np.diff(values).min())
            if steps <= 255 and (found := _as_bytes(X, values[0], span / steps, int(steps))):
                return cls(found[0], (span / steps) ** 2, found[1], int(features / BYTE_SPEED))
        return None

    def evaluate(self, kernel: Any, A: Codes, B: Codes, dtype: Any) -> Array:
        """The kernel values between two sets of rows."""
        scale = jnp.minimum(kernel.weights * self.squared_unit, np.finfo(dtype).max).astype(dtype)
        return cast(kernel, dtype).profile(A.distances(B).astype(dtype) * scale)

    def rounding(self, kernel: Any, anchors: Codes) -> Rounding:
        """`kernel.rounding` of the rows themselves, which a prediction will multiply as floats."""
        squared = self.codes.distances(anchors).mean(axis=1) - anchors.distances(anchors).mean() / 2
        norm = kernel.weights * self.squared_unit * squared.astype(np.float64)
        return kernel.rounding(Points(None, norm))


def _slabs(X: np.ndarray) -> list[slice]:
    height = ceil_div(SLAB_ENTRIES, X.shape[1])
    return [slice(start, min(start + height, len(X))) for start in range(0, len(X), height)]


def _as_bits(X: np.ndarray, low: Any, high: Any) -> Codes | None:
    packed = np.zeros((size_class(len(X)), 8 * ceil_div(X.shape[1], 64)), np.uint8)
    for slab in _slabs(X):
        is_high = X[slab] == high
        if np.count_nonzero(is_high) + np.count_nonzero(X[slab] == low) < is_high.size:
            return None
        packed[slab, : ceil_div(X.shape[1], 8)] = np.packbits(is_high, axis=1)
    return Codes(words=tuple(packed.view(np.uint64).T.copy()))


def _as_bytes(X: np.ndarray, low: float, unit: float, steps: int) -> tuple[Codes, bool] | None:
    """The codes, and whether they are exact, if the values run from about `low` to `steps` units above it."""
    # Rare values may lie beyond those, most likely above them.
    below = 128 - (255 - steps) // 4
    levels = pad_rows(np.zeros((0, X.shape[1]), np.int8), size_class(len(X)))
    norms, worst = np.zeros(len(levels), np.int32), 0.0
    for slab in _slabs(X):
        position = np.multiply(X[slab], 1 / unit, dtype=np.float64)
        position -= low / unit + below
        level = np.rint(position)
        position -= level
        worst = max(worst, position.max(), -position.min())
        if not worst <= steps * np.finfo(np.float32).eps / 2 or level.min() < -128 or level.max() > 127:
            return None
        levels[slab], norms[slab] = level, np.einsum("ij,ij->i", level, level)
    return Codes(levels=levels, squared_norm=norms), bool(worst <= 256 * np.finfo(np.float64).eps)
