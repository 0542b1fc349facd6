"""Products with the training rows' kernel matrix, recomputed in tiles."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree, constant
from kgpu.core.devices import choices
from kgpu.core.lockstep import if_due
from kgpu.core.loops import cut, paste, steps_to_cover, take
from kgpu.core.pytree import pytree, replace
from kgpu.core.tiles import Window, tile_sum
from kgpu.gram.entries import Entries
from kgpu.gram.linear import subtract_scores
from kgpu.gram.precision import (
    Precision,
    on_ladder,
    tile_product,
)
from kgpu.gram.shares import by_owner
from kgpu.gram.tiles import Columns, Tile, combine_rows
from kgpu.kernels.precomputed import Lookup


@pytree
class Gram(Entries):
    """The one way in which solvers see a kernel."""

    def subtract_product(
        self,
        out: Array,
        rows: Array,
        span: tuple[Array, Array],
        vector: Columns,
        tile: Tile,
        precision: Array,
    ) -> Array:
        """`out - K[rows] @ vector` on the tiles of `rows` in `range(*span)`; the rest of `out` is kept."""
        # In lockstep, one that has nothing to do must not hold up the others.
        is_due = span[0] < span[1]
        vector = vector._replace(length=jnp.where(is_due, vector.length, 0))
        tiles = jnp.arange(len(rows)) // tile.height
        in_span = (tiles >= span[0]) & (tiles < span[1])
        if self.mesh:
            shared = self.rows, self._surveyed.narrow
            rest = replace(self, rows=None, survey=self._surveyed._replace(narrow=None))
            own = functools.partial(_own_product, tile)
            return out + by_owner(self.mesh, own, shared, rows, in_span, rest, vector, precision)
        if self.is_linear:
            normal = combine_rows(self.rows, vector, tile.width, np.float64)
            return subtract_scores(out, self.rows, rows, normal, span, tile.height)
        if self.matrix is not None:
            is_read = precision <= self.ladder[0]
            read = combine_rows(self.matrix, vector._replace(length=is_read * vector.length), tile.width)
            out, is_due = out - jnp.where(in_span & is_read, take(read, rows), 0), is_due & ~is_read
            if len(self.ladder) == 1:
                return out
        if choices().lanes == 1:
            return self._subtract_tiles(out, rows, span, vector, tile, precision)

        def compute(
            out: Array, gram: Gram, rows: Array, span: Tree, vector: Columns, precision: Array
        ) -> Array:
            return gram._subtract_tiles(out, rows, span, vector, tile, precision)

        needs = 8 * tile.height * (tile.width + self.features)
        return if_due(
            is_due, compute, out, replace(self, matrix=None), rows, span, vector, precision, needs=needs
        )

    def _subtract_tiles(
        self,
        out: Array,
        rows: Array,
        span: tuple[Array, Array],
        vector: Columns,
        tile: Tile,
        precision: Array,
    ) -> Array:
        chunks = steps_to_cover(vector.length, tile.width)

        def update(index: Array, out: Array) -> Array:
            start = index * tile.height

            def at(rung: Precision) -> Array:
                left = self._side(cut(rows, start, tile.height), rung, is_own=self.is_share)

                def add(chunk: Array, total: Array) -> Array:
                    right = self._side(cut(vector.rows, chunk * tile.width, tile.width), rung)
                    values = self._evaluate(left, right, rung)
                    weights = cut(vector.weights, chunk * tile.width, tile.width).astype(values.dtype)
                    if self.lattice and self.lattice.codes.words:
                        # XLA multiplies such a tile by two columns several times sooner than by one.
                        return total - (values @ jnp.stack([weights, weights], axis=1))[:, 0]
                    # Unlike another product, a sum fuses with the one before it and the kernel's profile.
                    return total - (values * weights).sum(axis=1)

                return lax.fori_loop(np.int32(0), chunks, add, cut(out, start, tile.height))

            return paste(out, on_ladder(self.ladder, precision, at), start)

        return lax.fori_loop(*span, update, out)

    def product(self, rows: Array, count: Array, vector: Columns) -> Array:
        """`K[rows] @ vector`, in the careful precision and with derivatives, for the first `count` rows."""
        if isinstance(self.kernel, Lookup):
            return take(
                self.kernel.product(jnp.zeros(self.kernel.side).at[vector.rows].add(vector.weights)), rows
            )
        tile = Tile(*(min(len(side), choices().product_tile) for side in (rows, vector.rows)))
        across = steps_to_cover(vector.length, tile.width)
        tiles = across * steps_to_cover(jnp.asarray(count, jnp.int32), tile.height)

        def locate(guide: tuple[Array, Array, Array], index: Array) -> tuple[Any, ...]:
            rows, columns, across = guide
            down = Window(lax.div(index, across) * tile.height, tile.height)
            along = Window(lax.rem(index, across) * tile.width, tile.width)
            return None, cut(rows, *down), cut(columns, *along), along, down

        def at(rung: Precision) -> Array:
            shared = self.kernel, constant(take(self.rows, self.anchors))
            parts, guide = (shared, self.rows, self.rows, vector.weights), (rows, vector.rows, across)
            return tile_sum(functools.partial(tile_product, rung), parts, locate, guide, tiles, rows.shape)

        return on_ladder(self.ladder, self.careful, at)


def _own_product(
    tile: Tile, share: Tree, places: Array, most: Array, gram: Gram, vector: Columns, precision: Array
) -> Array:
    """`-K @ vector` at these places of a device's share. All devices fetch each tile's columns together."""
    gram = replace(gram, rows=share[0], survey=gram._surveyed._replace(narrow=share[1]), is_share=True)
    span = np.int32(0), steps_to_cover(most, tile.height)
    return gram._subtract_tiles(jnp.zeros(len(places)), places, span, vector, tile, precision)
