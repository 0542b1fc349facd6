"""Blocks and products of the training rows' kernel matrix, recomputed in tiles."""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from kgpu.core.arrays import Array, Tree, ceil_div, constant, pad_rows, size_class
from kgpu.core.compile import program
from kgpu.core.devices import choices
from kgpu.core.lockstep import even_width, highest
from kgpu.core.loops import cut, paste, put, steps_to_cover, take, to_front
from kgpu.core.placement import AXIS, by_rows, mesh_of, replicated, to_host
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
# The height of a tile is a multiple of this, unless it covers a smaller problem whole.
TILE_UNIT = 1024
# The share of a memory budget for one tile, in float64.
TILE_SHARE = 1 / 8


class Tile(NamedTuple):
    """The shape of the piece of the matrix that exists at one time."""

    height: int
    width: int

    @classmethod
    def within(cls, size: int, gram: "Gram", budget: float) -> Self:
        """The device's tile for `size` variables, as tall as the budget allows, and wasting few rows."""
        tallest, width = choices().tile
        most = min(tallest, TILE_SHARE * budget / (8 * (width + gram.features)))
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
    """The kernel matrix of the training rows. Rows are named by index; padding is never named.

    Attributes:
        mesh: the devices that share the rows, if several do. Each computes products for its own.
        matrix: all the values in the lowest precision of the ladder, if they are stored.
    """

    kernel: Kernel
    rows: Tree
    count: Array
    anchors: Array
    ladder: Ladder = static()
    features: int = static()
    mesh: Mesh | None = static()
    is_share: bool = static(default=False)  # whether this is one device's view, with its own rows alone
    survey: Survey | None = None
    matrix: Array = None

    @classmethod
    def of(cls, kernel: Kernel, X: Array, variables: int, float32: bool) -> "Gram":
        """The operator for `X`, padded to its size class. Its problems have up to `variables` variables."""
        count, size, mesh = len(X), size_class(len(X)), mesh_of(X)
        if isinstance(kernel, Precomputed):
            kernel, rows, mesh = (
                Lookup(pad_rows(to_host(X) if mesh else X, size, size)),
                np.arange(size, dtype=np.int32),
                None,
            )
        else:  # Padding would move rows between devices.
            rows = jax.device_put(kernel.warp(X), by_rows(mesh)) if mesh else kernel.warp(pad_rows(X, size))
        ladder = ladder_for(kernel, rows, variables, float32)
        return cls(kernel, rows, np.int32(count), anchor_index(count), ladder, count_features(rows), mesh)

    def surveyed(self) -> Self:
        """This operator with its survey, which everything below needs."""
        return self if self.survey is not None else replace(self, survey=_survey(constant(self)))

    def is_worth_storing(self, variables: int, budget: float) -> bool:
        """Whether the matrix fits, and a row of it is read sooner than a problem's part of it is computed."""
        return (
            choices().stores_whole
            and self.mesh is None
            and not isinstance(self.kernel, Lookup)
            and self.size**2 * np.dtype(self.cached_type).itemsize <= budget
            and self.size <= 2 * self.cost * variables
        )

    def stored(self) -> Self:
        """This operator, surveyed, with its matrix."""
        return replace(self, matrix=_whole_matrix(self))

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
            if self._reads(rung):
                return (
                    self.matrix.at[rows[:, None], rows if columns is None else columns]
                    .get(mode="promise_in_bounds", wrap_negative_indices=False)
                    .astype(jnp.float64)
                )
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
        # In lockstep, one that has nothing to do must not hold up the others, nor raise their precision.
        is_due = span[0] < span[1]
        vector = vector._replace(length=jnp.where(is_due, vector.length, 0))
        precision = highest(jnp.where(is_due, precision, self.ladder[0]))
        in_span = (jnp.arange(len(rows)) >= span[0] * tile.height) & (
            jnp.arange(len(rows)) < span[1] * tile.height
        )
        if self.mesh:
            return out + self._shared_product(rows, in_span, vector, tile, precision)
        if self.matrix is None:
            return self._subtract_tiles(out, rows, span, vector, tile, precision)
        return lax.cond(
            precision <= self.ladder[0],
            lambda: out - jnp.where(in_span, take(combine_rows(self.matrix, vector, tile.width), rows), 0),
            lambda: self._subtract_tiles(out, rows, span, vector, tile, precision),
        )

    def _shared_product(
        self, rows: Array, wanted: Array, vector: Columns, tile: Tile, precision: Array
    ) -> Array:
        """`-K[rows] @ vector` where it is `wanted`, with each device taking the rows that it has."""
        own, whole = PartitionSpec(AXIS), PartitionSpec()
        layout = jax.tree.map(lambda _: whole, self)
        layout = replace(layout, rows=own, survey=layout._surveyed._replace(narrow=own))

        def on_device(gram: Gram, rows: Array, wanted: Array, vector: Columns, precision: Array) -> Array:
            gram = replace(gram, is_share=True)
            place, is_own = gram._locate(rows)
            order, count = to_front(wanted & is_own)
            # Every device must fetch each tile's columns, so all go through as many tiles.
            span = np.int32(0), lax.pmax(steps_to_cover(count, tile.height), AXIS)
            part = gram._subtract_tiles(
                jnp.zeros(len(rows)), take(place, order), span, vector, tile, precision
            )
            return lax.psum(put(part, order, jnp.where(jnp.arange(len(rows)) < count, part, 0)), AXIS)

        specs = layout, whole, whole, whole, whole
        shared = jax.shard_map(on_device, mesh=self.mesh, in_specs=specs, out_specs=whole, check_vma=False)
        return shared(self, rows, wanted, vector, precision)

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

    @property
    def _surveyed(self) -> Survey:
        assert self.survey is not None
        return self.survey

    def _reads(self, precision: Precision) -> bool:
        return self.matrix is not None and precision == self.ladder[0]

    def _side(self, rows: Array, precision: Precision, is_own: bool = False) -> Tree:
        """What `evaluate` takes for these rows. With `is_own`, they are places in this device's share."""
        source = self._surveyed.narrow if precision == Precision.NARROW else self.rows
        found = take(source, rows) if is_own else self._fetch(source, rows)
        if precision == Precision.NARROW:
            return found
        return prepare(self.kernel, found, self._fetch(self.rows, self.anchors), precision)

    def _fetch(self, source: Tree, rows: Array) -> Tree:
        if not self.is_share:
            return replicated(take(source, rows), self.mesh)
        place, is_own = self._locate(rows)
        return lax.psum(jax.tree.map(lambda leaf: jnp.where(is_own, leaf.T, 0).T, take(source, place)), AXIS)

    def _locate(self, rows: Array) -> tuple[Array, Array]:
        """Where rows are in this device's share, and which of them are in it at all."""
        place = rows - lax.axis_index(AXIS) * self.size
        return place.clip(0, self.size - 1), (place >= 0) & (place < self.size)


def combine_rows(matrix: Array, vector: Columns, width: int) -> Array:
    """`vector @ matrix`, from `width` rows at a time."""

    def add(chunk: Array, total: Array) -> Array:
        rows, weights = (cut(part, chunk * width, width) for part in vector[:2])
        return total + weights.astype(matrix.dtype) @ take(matrix, rows)

    return lax.fori_loop(np.int32(0), steps_to_cover(vector.length, width), add, jnp.zeros(matrix.shape[1]))


def stored_product(block: Array, vector: Array) -> Array:
    """`block @ vector` for a symmetric block. On a CPU its cost follows the entries that are not zero."""
    if len(vector) <= DENSE_LIMIT or choices().stores_whole:
        return block @ vector
    return combine_rows(block, Columns.of(jnp.arange(len(vector), dtype=jnp.int32), vector), STORED_ROWS)


@program()
def _whole_matrix(gram: Gram) -> Array:
    index = jnp.minimum(jnp.arange(gram.size, dtype=jnp.int32), gram.count - 1)
    slabs = index.reshape(-1, math.gcd(gram.size, TILE_UNIT))
    return lax.collapse(lax.map(lambda rows: gram.for_cache(rows, index), slabs), 0, 2)


@program()
def _survey(gram: Gram) -> Survey:
    anchors, height = gram._fetch(gram.rows, gram.anchors), math.gcd(gram.size, SURVEY_ROWS)

    def visit(rows: Tree) -> Tree:
        features = prepare(gram.kernel, rows, anchors, Precision.WIDE)
        narrow = cast(features, jnp.float32) if Precision.NARROW in gram.ladder else None
        return gram.kernel.rounding(features), narrow

    if gram.mesh:
        (size, amplification), narrow = visit(gram.rows)
        size, amplification = replicated((size, amplification), gram.mesh)
        narrow = lax.with_sharding_constraint(narrow, by_rows(gram.mesh))
    elif Precision.NARROW in gram.ladder:  # In tiles, so that the float64 features never exist whole.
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
