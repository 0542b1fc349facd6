"""Blocks and products of the training rows' kernel matrix, recomputed in tiles."""

import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from kgpu.core.arrays import Array, Tree, constant, pad_rows, size_class
from kgpu.core.compile import program
from kgpu.core.devices import choices
from kgpu.core.lockstep import highest
from kgpu.core.loops import cut, paste, steps_to_cover, take
from kgpu.core.placement import by_rows, mesh_of, replicated, to_host
from kgpu.core.precision import cast
from kgpu.core.pytree import pytree, replace, static
from kgpu.core.sparse import entries
from kgpu.core.tiles import Window, tile_sum
from kgpu.gram.lattice import Lattice
from kgpu.gram.precision import (
    SMALL,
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
from kgpu.gram.shares import by_owner, from_owners
from kgpu.gram.survey import SURVEY_ROWS, Survey, look_at
from kgpu.gram.tiles import TILE_UNIT, Columns, Tile, combine_rows
from kgpu.kernels.base import Kernel, anchor_index
from kgpu.kernels.custom import Lookup, Precomputed
from kgpu.kernels.dot import Linear


@pytree
class Gram:
    """The kernel matrix of the training rows. Rows are named by index; padding is never named.

    Attributes:
        mesh: the devices that share the rows, if several do. Each computes products for its own.
        matrix: all the values in the lowest precision of the ladder, if they are stored.
        lattice: the rows as small integers, if they are such. Where those are exact, `rows` is None.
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
    lattice: Lattice | None = None

    @classmethod
    def of(
        cls, kernel: Kernel, X: Array, variables: int, float32: bool, lattice: Lattice | None = None
    ) -> "Gram":
        """The operator for `X`, padded to its size class. Its problems have up to `variables` variables."""
        count, size, mesh = len(X), size_class(len(X)), mesh_of(X)
        lattice = lattice if lattice and (lattice.is_exact or float32) else None
        if isinstance(kernel, Precomputed):
            matrix, mesh = pad_rows(to_host(X) if mesh else X, size, size), None
            kernel, rows = Lookup(matrix), np.arange(size, dtype=np.int32)
        elif lattice and lattice.is_exact:
            rows = None
        else:  # Padding would move rows between devices.
            rows = jax.device_put(kernel.warp(X), by_rows(mesh)) if mesh else kernel.warp(pad_rows(X, size))
        if rows is None:
            ladder = (Precision.NARROW, Precision.WIDE)[not float32 :]
        elif (
            isinstance(kernel, Linear) and variables >= SMALL
        ):  # Its products are too quick to gain by float32.
            ladder = (Precision.WIDE,)
        else:
            ladder = ladder_for(kernel, rows, variables, float32)
        features = lattice.features if lattice else count_features(rows)
        return cls(
            kernel, rows, np.int32(count), anchor_index(count), ladder, features, mesh, lattice=lattice
        )

    def surveyed(self) -> Self:
        """This operator with its survey, which everything below needs."""
        return self if self.survey is not None else replace(self, survey=_survey(constant(self)))

    def is_worth_storing(self, variables: int, budget: float) -> bool:
        """Whether the matrix fits, and a row of it is read sooner than a problem's part of it is computed."""
        return (
            choices().stores_whole
            and self.mesh is None
            and not (self.is_linear or isinstance(self.kernel, Lookup))
            and self.size**2 * np.dtype(self.cached_type).itemsize <= budget
            and self.size <= 2 * self.cost * variables
        )

    def stored(self) -> Self:
        """This operator, surveyed, with its matrix."""
        return replace(self, matrix=_whole_matrix(self))

    @property
    def size(self) -> int:
        """The number of rows, padding included."""
        return len(jax.tree.leaves(self.lattice.codes if self.lattice else self.rows)[0])

    @property
    def is_linear(self) -> bool:
        """Whether a product with the matrix is quicker than reading it would be."""
        return isinstance(self.kernel, Linear)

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
            other = side if columns is None else self._side(columns, rung)
            # A cast cannot be in place.
            return self._evaluate(side, other, rung, is_kept=rung != Precision.NARROW).astype(jnp.float64)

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
        return self._evaluate(self._side(rows, rung), self._side(columns, rung), rung)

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
        tiles = jnp.arange(len(rows)) // tile.height
        in_span = (tiles >= span[0]) & (tiles < span[1])
        if self.mesh:
            shared = self.rows, self._surveyed.narrow
            rest = replace(self, rows=None, survey=self._surveyed._replace(narrow=None))
            own = functools.partial(_own_product, tile)
            return out + by_owner(self.mesh, own, shared, rows, in_span, rest, vector, precision)
        if self.is_linear:
            return self._subtract_linear(out, rows, span, vector, tile)
        if self.matrix is None:
            return self._subtract_tiles(out, rows, span, vector, tile, precision)
        return lax.cond(
            precision <= self.ladder[0],
            lambda: out - jnp.where(in_span, take(combine_rows(self.matrix, vector, tile.width), rows), 0),
            lambda: self._subtract_tiles(out, rows, span, vector, tile, precision),
        )

    def _subtract_linear(
        self, out: Array, rows: Array, span: tuple[Array, Array], vector: Columns, tile: Tile
    ) -> Array:
        """X (X' vector), which needs no kernel values."""
        normal = combine_rows(self.rows, vector, tile.width, np.float64)

        def update(index: Array, out: Array) -> Array:
            start = index * tile.height
            part = take(self.rows, cut(rows, start, tile.height))
            return paste(out, cut(out, start, tile.height) - entries(part * normal).sum(axis=1), start)

        return lax.fori_loop(*span, update, out)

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
                        return total - values @ weights
                    # Unlike another product, a sum fuses with the one before it and the kernel's profile.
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

    def _is_coded(self, precision: Precision) -> bool:
        return self.lattice is not None and (self.lattice.is_exact or precision == Precision.NARROW)

    def _side(self, rows: Array, precision: Precision, is_own: bool = False) -> Tree:
        """What `_evaluate` takes for these rows. With `is_own`, they are places in this device's share."""
        if self.lattice and self._is_coded(precision):
            return take(self.lattice.codes, rows)
        source = self._surveyed.narrow if precision == Precision.NARROW else self.rows
        found = take(source, rows) if is_own else self._fetch(source, rows)
        if precision == Precision.NARROW:
            return found
        return prepare(self.kernel, found, self._fetch(self.rows, self.anchors), precision)

    def _evaluate(self, A: Tree, B: Tree, precision: Precision, is_kept: bool = False) -> Array:
        if self.lattice and self._is_coded(precision):
            return self.lattice.evaluate(
                self.kernel, A, B, np.float32 if precision == Precision.NARROW else np.float64
            )
        return (evaluate_whole if is_kept else evaluate)(self.kernel, A, B, precision)

    def _fetch(self, source: Tree, rows: Array) -> Tree:
        return from_owners(source, rows) if self.is_share else replicated(take(source, rows), self.mesh)


def _own_product(
    tile: Tile, share: Tree, places: Array, most: Array, gram: Gram, vector: Columns, precision: Array
) -> Array:
    """`-K @ vector` at these places of a device's share. All devices fetch each tile's columns together."""
    gram = replace(gram, rows=share[0], survey=gram._surveyed._replace(narrow=share[1]), is_share=True)
    span = np.int32(0), steps_to_cover(most, tile.height)
    return gram._subtract_tiles(jnp.zeros(len(places)), places, span, vector, tile, precision)


@program()
def _whole_matrix(gram: Gram) -> Array:
    index = jnp.minimum(jnp.arange(gram.size, dtype=jnp.int32), gram.count - 1)
    slabs = index.reshape(-1, math.gcd(gram.size, TILE_UNIT))
    return lax.collapse(lax.map(lambda rows: gram.for_cache(rows, index), slabs), 0, 2)


@program()
def _survey(gram: Gram) -> Survey:
    kernel, lattice, mesh = gram.kernel, gram.lattice, gram.mesh
    if lattice:
        rounding, narrow = lattice.rounding(kernel, take(lattice.codes, gram.anchors)), None
    else:
        narrows, anchors = Precision.NARROW in gram.ladder, gram._fetch(gram.rows, gram.anchors)
        rounding, narrow = look_at(kernel, gram.rows, anchors, narrows, in_tiles=narrows and not mesh)
    if mesh:
        rounding, narrow = replicated(rounding, mesh), lax.with_sharding_constraint(narrow, by_rows(mesh))
    survey = Survey.of(rounding, narrow, gram.count, gram.ladder)
    exact = np.int32(Precision.EXACT)
    return (
        survey if kernel.has_product else survey._replace(fastest=exact, careful=exact, hidden=np.float64(1))
    )
