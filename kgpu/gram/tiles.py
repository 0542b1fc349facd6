"""The pieces that products with the Gram matrix are made in."""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, ceil_div
from kgpu.core.devices import choices
from kgpu.core.lockstep import even_width
from kgpu.core.loops import cut, steps_to_cover, take, to_front
from kgpu.core.sparse import Sparse

# The height of a tile is a multiple of this, unless it covers a smaller problem whole.
TILE_UNIT = 1024
# The share of a memory budget for one tile, in float64.
TILE_SHARE = 1 / 8


class Tile(NamedTuple):
    """The shape of the piece of the matrix that exists at one time."""

    height: int
    width: int

    @classmethod
    def within(cls, size: int, features: int, budget: float, block: int) -> Self:
        """The device's tile for `size` variables, as tall as the budget allows, and wasting few rows.

        It is wide enough for half a working set of `block` variables, since each tile waits for the host.
        """
        tallest, width = choices().tile[0], max(choices().tile[1], min(block // 2, TILE_UNIT))
        most = min(tallest, TILE_SHARE * budget / (8 * (width + features)))
        if size <= max(most, TILE_UNIT):
            return cls(size, math.gcd(size, width))
        return cls(TILE_UNIT * even_width(ceil_div(size, TILE_UNIT), most / TILE_UNIT), width)


class Columns(NamedTuple):
    """A sparse vector: `weights` at the first `length` of `rows`, and zeros after them."""

    rows: Array
    weights: Array
    length: Array

    @classmethod
    def of(cls, rows: Array, weights: Array) -> Self:
        """The entries of `weights` that are not zero."""
        order, length = to_front(weights != 0)
        return cls(take(rows, order), take(weights, order), length)

    @classmethod
    def at(cls, rows: Array, weights: Array, used: Array) -> Self:
        """The entries that are `used`, even if zero: they may have a derivative."""
        order, length = to_front(used)
        return cls(take(rows, order), take(jnp.where(used, weights, 0), order), length)


def combine_rows(matrix: Array, vector: Columns, width: int, dtype: Any = None) -> Array:
    """`vector @ matrix` in float64, from sums of `width` rows in `dtype` (by default the matrix's)."""

    def add(chunk: Array, total: Array) -> Array:
        rows, weights = (cut(part, chunk * width, width) for part in vector[:2])
        part = take(matrix, rows)
        if isinstance(part, Sparse):
            return total.at[part.index].add(weights[:, None] * part.values, mode="drop")
        return total + weights.astype(dtype or part.dtype) @ part.astype(dtype or part.dtype)

    return lax.fori_loop(np.int32(0), steps_to_cover(vector.length, width), add, jnp.zeros(matrix.shape[1]))
