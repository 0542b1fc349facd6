"""Rows of the Gram matrix, kept for reuse when the kernel is costly."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.loops import cut, paste, pick, put, steps_to_cover, take
from kgpu.gram.operator import Gram
from kgpu.gram.store import sum_rows
from kgpu.gram.tiles import Columns, Tile

NEVER = np.iinfo(np.int32).min


class RowCache(NamedTuple):
    """A ring of matrix rows, each as long as the active set, so that a smaller set leaves room for more.

    Row number `serial` has its piece for tile t at `store[t * capacity + serial % capacity]`.
    """

    store: Array
    serial: Array  # by position: when its row was added
    head: Array  # the next serial number
    capacity: Array
    is_whole: Array  # whether the active set was every variable, in the problem's order

    @classmethod
    def empty(cls, store: Array, size: int) -> Self:
        return cls(store, jnp.full(size, NEVER, jnp.int32), np.int32(0), np.int32(0), np.False_)

    def room(self, tiles: Array, tile: Tile) -> Array:
        """How many rows of `tiles` tiles fit."""
        return lax.div(np.int32(len(self.store) // tile.width), jnp.maximum(tiles, 1)) * tile.width

    def emptied(self, condition: Array) -> Self:
        return self._replace(
            serial=jnp.where(condition, NEVER, self.serial), head=jnp.where(condition, 0, self.head)
        )

    def reshaped(self, tiles: Array, tile: Tile, is_whole: Array, is_same: Array) -> Self:
        """The cache for a new active set: emptied, unless the set is the one that it has rows for."""
        is_kept = is_same | (is_whole & self.is_whole)
        return self.emptied(~is_kept)._replace(capacity=self.room(tiles, tile), is_whole=is_whole)

    def holds(self, positions: Array) -> Array:
        """Which of these rows are here, and will still be after all the others have been added."""
        return take(self.serial, positions) >= self.head + len(positions) - self.capacity

    def added(
        self, gram: Gram, rows: Array, tiles: Array, positions: Array, count: Array, tile: Tile
    ) -> Self:
        """The cache with the first `count` of `positions`, and as many more as fill the last tile."""
        chunks = steps_to_cover(count, tile.width)
        wanted = take(rows, positions)

        def add(index: Array, store: Array) -> Array:
            along, chunk = lax.div(index, chunks), lax.rem(index, chunks) * tile.width
            values = gram.for_cache(
                cut(wanted, chunk, tile.width), cut(rows, along * tile.height, tile.height)
            )
            return paste(store, values, along * self.capacity + lax.rem(self.head + chunk, self.capacity))

        store = lax.fori_loop(np.int32(0), tiles * chunks, add, self.store)
        offset, total = jnp.arange(len(positions), dtype=jnp.int32), chunks * tile.width
        serial = put(self.serial, jnp.where(offset < total, positions, len(self.serial)), self.head + offset)
        return self._replace(store=store, serial=serial, head=self.head + total)

    def subtract_product(
        self, out: Array, tiles: Array, positions: Array, weights: Array, count: Array
    ) -> Array:
        """`out` less the rows at the first `count` of `positions`, times `weights` (0 after that)."""
        slots = lax.rem(jnp.maximum(take(self.serial, positions), 0), jnp.maximum(self.capacity, 1))
        vector = Columns(slots, weights.astype(self.store.dtype), count)
        return _subtract_rows(out, self.store, self.capacity, tiles, vector)


def _subtract_rows(out: Array, store: Array, capacity: Array, tiles: Array, vector: Columns) -> Array:
    height = store.shape[1]

    def update(along: Array, out: Array) -> Array:
        first = along * capacity
        total = sum_rows(lambda slot: pick(store, first + slot), vector, height)
        return paste(out, cut(out, along * height, height) - total, along * height)

    return lax.fori_loop(np.int32(0), tiles, update, out)
