"""A Cholesky factor in tiles, whose size and cost follow the data within a fixed capacity."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.loops import cut, paste, pick


class Factor(NamedTuple):
    """L, with L L' the leading `count` by `count` tiles of a matrix. Tile (i, j) is `tiles[_place(i, j)]`."""

    tiles: Array
    count: Array

    @classmethod
    def empty(cls, capacity: int, width: int, count: Array) -> Self:
        return cls(jnp.zeros((capacity * (capacity + 1) // 2, width, width)), jnp.minimum(count, capacity))

    @property
    def width(self) -> int:
        return self.tiles.shape[1]

    @property
    def last_pivots(self) -> Array:
        """The pivots of the last tile. They are NaN if the matrix is not positive definite."""
        last = jnp.maximum(self.count - 1, 0)
        return jnp.diagonal(pick(self.tiles, _place(last, last))) ** 2

    def of(self, tile: Callable[[Array, Array], Array]) -> Self:
        """The factor of the matrix whose tile (i, j) is `tile(i, j)`."""

        def fill_row(i: Array, tiles: Array) -> Array:
            def fill(j: Array, tiles: Array) -> Array:
                def subtract(k: Array, rest: Array) -> Array:
                    return rest - pick(tiles, _place(i, k)) @ pick(tiles, _place(j, k)).T

                done = lax.cond(
                    i == j,
                    lambda rest, _: lax.linalg.cholesky(rest, symmetrize_input=False),
                    lambda rest, corner: lax.linalg.triangular_solve(
                        corner, rest, lower=True, transpose_a=True
                    ),
                    lax.fori_loop(np.int32(0), j, subtract, tile(i, j)),
                    pick(tiles, _place(j, j)),
                )
                return paste(tiles, done[None], _place(i, j))

            return lax.fori_loop(np.int32(0), i + 1, fill, tiles)

        return self._replace(tiles=lax.fori_loop(np.int32(0), self.count, fill_row, self.tiles))

    def solve(self, vector: Array) -> Array:
        """`vector`, with its leading tiles multiplied by the inverse of L L'."""
        return self._substitute(self._substitute(vector, transposed=False), transposed=True)

    def _substitute(self, vector: Array, transposed: bool) -> Array:
        width = self.width

        def visit(step: Array, vector: Array) -> Array:
            i = self.count - 1 - step if transposed else step

            def subtract(k: Array, rest: Array) -> Array:
                known = cut(vector, k * width, width)
                if transposed:
                    return rest - known @ pick(self.tiles, _place(k, i))
                return rest - pick(self.tiles, _place(i, k)) @ known

            first, last = (i + 1, self.count) if transposed else (np.int32(0), i)
            rest = lax.fori_loop(first, last, subtract, cut(vector, i * width, width))
            corner = pick(self.tiles, _place(i, i))
            piece = lax.linalg.triangular_solve(
                corner, rest, left_side=True, lower=True, transpose_a=transposed
            )
            return paste(vector, piece, i * width)

        return lax.fori_loop(np.int32(0), self.count, visit, vector)


def _place(i: Array, j: Array) -> Array:
    return (i * (i + 1) >> 1) + j
