"""Rows of a problem's Gram matrix in float64, each computed when it is first wanted and then kept."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.loops import cut, put, steps_to_cover, take
from kgpu.gram.operator import Gram
from kgpu.gram.store import Store

# Rows are added this many at a time, and in tiles of so many columns. Both divide the matrix's side.
BATCH, COLUMNS = 64, 256


class Shelf(NamedTuple):
    """Rows lie in the order of their arrival, so memory that is not needed is never touched."""

    values: Array
    slots: Array  # by variable: where its row is, or -1
    used: Array

    @classmethod
    def on(cls, values: Array) -> Self:
        """An empty one, whatever the square buffer holds."""
        return cls(values, jnp.full(len(values), -1, jnp.int32), np.int32(0))

    def emptied(self, condition: Array) -> Self:
        return self._replace(
            slots=jnp.where(condition, -1, self.slots), used=jnp.where(condition, 0, self.used)
        )

    @property
    def store(self) -> Store:
        """In it, the first row to arrive stands in for those that are missing."""
        return Store(self.values.ravel(), 0, len(self.values), slots=jnp.maximum(self.slots, 0))

    def lacks(self, variables: Array) -> Array:
        return (take(self.slots, variables) < 0).any()

    def stocked(self, gram: Gram, rows: Array, count: Array, needed: Array, promise: Array) -> Self:
        """With the rows marked as `needed`, for a problem on the first `count` of `rows`.

        A batch is filled up with the rows of most `promise`, which is at most 0.
        """
        least = np.finfo(np.float32).min
        rank = jnp.where(needed, 1, jnp.where(promise > least, promise, least)).astype(jnp.float32)

        def add_batch(shelf: Self) -> Self:
            batch = lax.top_k(jnp.where(shelf.slots < 0, rank, -jnp.inf), BATCH)[1]
            left = take(rows, batch)

            def add_tile(tile: Array, values: Array) -> Array:
                block = gram.block(left, gram.careful, cut(rows, tile * COLUMNS, COLUMNS))
                return lax.dynamic_update_slice(
                    values, block, (shelf.used, tile * COLUMNS), allow_negative_indices=False
                )

            return shelf._replace(
                values=lax.fori_loop(np.int32(0), steps_to_cover(count, COLUMNS), add_tile, shelf.values),
                slots=put(shelf.slots, batch, shelf.used + jnp.arange(BATCH, dtype=jnp.int32)),
                used=shelf.used + BATCH,
            )

        return lax.while_loop(lambda shelf: (needed & (shelf.slots < 0)).any(), add_batch, self)
