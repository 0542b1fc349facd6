"""Blocks and products of the training rows' kernel matrix, recomputed in tiles."""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree, constant, pad_rows, size_class
from kgpu.core.compile import program
from kgpu.core.loops import cut, paste, steps_to_cover, take, to_front
from kgpu.core.precision import cast
from kgpu.core.pytree import pytree, replace, static
from kgpu.core.tiles import Window, tile_sum
from kgpu.gram.precision import (
    Ladder,
    Precision,
    count_features,
    evaluate,
    evaluate_whole,
    ladder_for,
    on_ladder,
    prepare,
    tile_product,
)
from kgpu.kernels.base import AMPLIFICATION_LIMIT, Kernel, anchor_index
from kgpu.kernels.custom import Lookup, Precomputed

# Kernel values outside this range could overflow float32, or underflow it, in a sum or a square.
FLOAT32_RANGE = (1e-15, 1e15)
# Above this amplification of rounding, float32 values have too few digits to be worth a try.
FLOAT32_AMPLIFICATION = 1e4
# Rows surveyed at a time.
SURVEY_ROWS = 512
# Rows of a stored block read at a time; it divides every size class. A block up to the limit is read whole.
STORED_ROWS = 32
DENSE_LIMIT = 256
# The side of a tile of `Gram.product`. Its derivative holds several at once.
PRODUCT_TILE = 256


class Tile(NamedTuple):
    """The shape of the piece of the matrix that exists at one time."""

    height: int
    width: int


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


class Survey(NamedTuple):
    """What one pass over the rows finds.

    Entry (i, j) is rounded by about eps * noise[i] * reach[j].
    """

    noise: Array
    reach: Array
    fastest: Array  # the precision to start in
    careful: Array  # the precision to check in
    narrow: Tree  # float32 features, if the ladder has that rung
    hidden: Array = 1.0  # how much noisier a product would be, if the ladder has none


@pytree
class Gram:
    """The kernel matrix of the training rows. Rows are named by index; padding is never named."""

    kernel: Kernel
    rows: Tree
    count: Array
    anchors: Array
    ladder: Ladder = static()
    features: int = static()
    survey: Survey | None = None

    @classmethod
    def of(cls, kernel: Kernel, X: Array, variables: int, float32: bool) -> "Gram":
        """The operator for `X`, padded to its size class. Its problems have up to `variables` variables."""
        count, size = len(X), size_class(len(X))
        if isinstance(kernel, Precomputed):
            kernel, rows = Lookup(pad_rows(X, size, size)), np.arange(size, dtype=np.int32)
        else:
            rows = kernel.warp(pad_rows(X, size))
        ladder = ladder_for(kernel, rows, variables, float32)
        return cls(kernel, rows, np.int32(count), anchor_index(count), ladder, count_features(rows))

    def surveyed(self) -> Self:
        """This operator with its survey, which everything below needs."""
        return self if self.survey is not None else replace(self, survey=_survey(constant(self)))

    @property
    def size(self) -> int:
        """The number of rows, padding included."""
        return len(jax.tree.leaves(self.rows)[0])

    @property
    def cost(self) -> float:
        """The time for one kernel value, in units of a value with no features."""
        return 1 + self.features / (48 if self.kernel.has_product else 2)

    @property
    def careful(self) -> Array:
        """The precision whose answers count as true."""
        return self._surveyed.careful

    @property
    def fastest(self) -> Array:
        return self._surveyed.fastest

    @property
    def hidden_noise(self) -> Array:
        """The factor by which `errors` understates those of a product, which a prediction may use."""
        return self._surveyed.hidden

    def errors(self, rows: Array) -> tuple[Array, Array]:
        """`noise` and `reach` of `rows`: entry (i, j) is rounded by about eps * noise[i] * reach[j]."""
        return take((self._surveyed.noise, self._surveyed.reach), rows)

    def block(self, rows: Array, precision: Array, columns: Array = None) -> Array:
        """K[rows][:, columns], as float64. By default the columns are the rows."""

        def at(rung: Precision) -> Array:
            side = self._side(rows, rung)
            whole = evaluate if rung == Precision.NARROW else evaluate_whole  # A cast cannot be in place.
            other = side if columns is None else self._side(columns, rung)
            return whole(self.kernel, side, other, rung).astype(jnp.float64)

        return on_ladder(self.ladder, precision, at)

    def diagonal(self, rows: Array) -> Array:
        def entry(row: Array) -> Array:
            x = cast(jax.tree.map(lambda leaf: leaf[row], self.rows), jnp.float64)
            return self.kernel.formula(x, x)

        return lax.map(entry, rows, batch_size=min(len(rows), SURVEY_ROWS))

    @property
    def cached_type(self) -> type:
        return np.float32 if self.ladder[0] == Precision.NARROW else np.float64

    def for_cache(self, rows: Array, columns: Array) -> Array:
        """K[rows][:, columns] in the lowest precision of the ladder."""
        rung = self.ladder[0]
        return evaluate(self.kernel, self._side(rows, rung), self._side(columns, rung), rung)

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
        chunks = steps_to_cover(vector.length, tile.width)

        def update(index: Array, out: Array) -> Array:
            start = index * tile.height

            def at(rung: Precision) -> Array:
                left = self._side(cut(rows, start, tile.height), rung)

                def add(chunk: Array, total: Array) -> Array:
                    right = self._side(cut(vector.rows, chunk * tile.width, tile.width), rung)
                    values = evaluate(self.kernel, left, right, rung)
                    weights = cut(vector.weights, chunk * tile.width, tile.width).astype(values.dtype)
                    # Unlike a matrix product, a sum fuses with the kernel's profile.
                    return total - (values * weights).sum(axis=1)

                return lax.fori_loop(np.int32(0), chunks, add, cut(out, start, tile.height))

            return paste(out, on_ladder(self.ladder, precision, at), start)

        return lax.fori_loop(*span, update, out)

    def product(self, rows: Array, count: Array, vector: Columns) -> Array:
        """`K[rows] @ vector`, in the careful precision and with derivatives, for the first `count` rows."""
        if isinstance(self.kernel, Lookup):  # By tiles, each would have a cotangent as large as the matrix.
            matrix = self.kernel.matrix.astype(jnp.float64)
            dense = jnp.zeros(len(matrix)).at[vector.rows].add(vector.weights)
            return take(matrix @ dense + dense @ matrix, rows) / 2
        tile = Tile(min(len(rows), PRODUCT_TILE), min(len(vector.rows), PRODUCT_TILE))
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

    @property
    def _surveyed(self) -> Survey:
        assert self.survey is not None
        return self.survey

    def _side(self, rows: Array, precision: Precision) -> Tree:
        if precision == Precision.NARROW:
            return take(self._surveyed.narrow, rows)
        return prepare(self.kernel, take(self.rows, rows), take(self.rows, self.anchors), precision)


def stored_product(block: Array, vector: Array) -> Array:
    """`block @ vector` for a symmetric block, at a cost that follows the entries that are not zero."""
    if len(vector) <= DENSE_LIMIT:
        return block @ vector
    columns = Columns.of(jnp.arange(len(vector), dtype=jnp.int32), vector)

    def add(chunk: Array, total: Array) -> Array:
        rows, weights = (cut(part, chunk * STORED_ROWS, STORED_ROWS) for part in columns[:2])
        return total + weights @ take(block, rows)

    return lax.fori_loop(
        np.int32(0), steps_to_cover(columns.length, STORED_ROWS), add, jnp.zeros_like(vector)
    )


@program()
def _survey(gram: Gram) -> Survey:
    anchors, height = take(gram.rows, gram.anchors), math.gcd(gram.size, SURVEY_ROWS)

    def visit(rows: Tree) -> Tree:
        features = prepare(gram.kernel, rows, anchors, Precision.WIDE)
        narrow = cast(features, jnp.float32) if Precision.NARROW in gram.ladder else None
        return gram.kernel.rounding(features), narrow

    if Precision.NARROW in gram.ladder:  # In tiles, so that the float64 features never exist whole.
        found = lax.map(
            visit, jax.tree.map(lambda leaf: leaf.reshape(-1, height, *leaf.shape[1:]), gram.rows)
        )
        (size, amplification), narrow = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), found)
    else:
        (size, amplification), narrow = visit(gram.rows)
    real = jnp.arange(len(size)) < gram.count
    reach = jnp.sqrt(size)
    if not gram.kernel.has_product:
        return Survey(reach, reach, np.int32(Precision.EXACT), np.int32(Precision.EXACT), None)

    worst, largest = jnp.where(real, amplification, 0).max(), jnp.where(real, size, 0).max()
    delicate = worst > AMPLIFICATION_LIMIT
    careful = jnp.where(delicate, Precision.EXACT, Precision.WIDE).astype(jnp.int32)
    if len(gram.ladder) == 1:
        return Survey(reach, reach, careful, careful, None, worst)
    noise = reach * jnp.where(delicate, 1, amplification)
    if Precision.NARROW not in gram.ladder:
        return Survey(noise, reach, careful, careful, None)
    safe = (worst < FLOAT32_AMPLIFICATION) & (largest > FLOAT32_RANGE[0]) & (largest < FLOAT32_RANGE[1])
    fastest = jnp.where(safe, np.int32(Precision.NARROW), careful)
    return Survey(noise, reach, fastest, careful, narrow)
