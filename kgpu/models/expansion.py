"""What every learner fits: f(x) = k(x, points) @ coef + intercept."""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import (
    Array,
    Tree,
    ceil_div,
    constant,
    count_values,
    is_traced,
    namespace,
    pad_rows,
    scatter_rows,
)
from kgpu.core.compile import program
from kgpu.core.derivatives import with_derivative_of
from kgpu.core.devices import choices, default_device
from kgpu.core.lockstep import even_width
from kgpu.core.loops import cut, paste, pick
from kgpu.core.placement import fetch, placed, window
from kgpu.core.precision import Double, default_float
from kgpu.core.pytree import pytree, replace, static
from kgpu.core.seal import in_float64
from kgpu.core.sparse import carried, entries
from kgpu.core.tiles import Window, tile_sum
from kgpu.gram.precision import (
    SMALL,
    Ladder,
    Precision,
    evaluate,
    evaluate_whole,
    if_known,
    ladder_for,
    on_ladder,
    only,
    prepare,
    tile_product,
)
from kgpu.kernels.base import ANCHORS, Kernel

# The most points in one call, and the most entries that a call's points or new rows may have.
SLAB_POINTS = 8192
SLAB_ENTRIES = 1 << 23
# Up to this many new rows x points x features, NumPy is done before a call to the device would be.
NUMPY_ENTRIES = 1 << 17


class KernelOverflow(ValueError):
    """A kernel's values on new rows are not finite."""


class _Slab(NamedTuple):
    """Tiles of points in a buffer of fixed size, so that their number never calls for a new program."""

    rows: Tree
    coef: Array
    group: Array  # of each tile
    tiles: Array


@pytree
class Expansion:
    """Weighted sums of kernel values, taken apart for each group of points.

    Attributes:
        coef: a row per point.
        group: each point's group. One-vs-one models group by class; all others have one group.
        dormant: None, or the points whose coefficients are zero but have a derivative.
        precision: the `Precision` that keeps rounding within the fit's tolerance.
        careful: the `Precision` to use where that one overflows, or where x64 is on.
        is_small: whether it was fitted on few rows. A few more then get a program that compiles sooner.
    """

    kernel: Kernel
    points: Double
    coef: Double
    group: Array
    dormant: Array
    precision: Array
    careful: Array
    groups: int = static()
    is_small: bool = static()

    def subset(self, index: np.ndarray) -> Self:
        """The expansion on some of its points."""
        points, coef = (carried(fetch(part.joined(), index)) for part in (self.points, self.coef))
        return replace(self, points=points, coef=coef, group=np.asarray(self.group)[index], dormant=None)

    def map(self, X: Double, finish: Any, *args: Tree) -> Array:
        """`finish(sums, *args)` for the rows of X, with sums of shape (rows, groups, columns) in float64.

        `finish` sees one tile of rows at a time, in NumPy where values are known. It is static.
        """
        precision = self.precision if default_float() == np.float32 else self.careful
        if is_traced(self, X, args):
            return in_float64(
                _map_sealed, X, finish, self, precision, if_known(self.careful), args, rowwise=True
            )
        return in_float64(functools.partial(self._map_known, finish, precision), X, args)

    def at_points(self, finish: Any, *args: Tree) -> Array:
        """`map` on the expansion's own points, never in float32."""
        return replace(self, precision=self.careful).map(self.points, finish, *args)

    def _map_known(self, finish: Any, precision: Array, X: np.ndarray, args: Tree) -> np.ndarray:
        is_dense = self.kernel.has_numpy and isinstance(X, np.ndarray)
        if is_dense and X.size * self.coef.shape[0] <= NUMPY_ENTRIES and (few := self._on_host):
            kernel, points, by_group = few
            with np.errstate(all="ignore"):
                sums = kernel.in_numpy(X.astype(np.float64), points) @ by_group
                return finish(sums.reshape(len(X), self.groups, -1), *args)
        kernel, anchors, slabs = self._on_device()
        height = self._height(X)
        ladder = self._ladder(anchors, height, float32=True)

        def launch(start: int) -> list[Array]:
            rows = kernel.warp(window(X, start, height))
            return [
                _sums(self.groups, ladder, kernel, anchors, slab, rows, precision, self.careful)
                for slab in slabs
            ]

        results, running = [], launch(0)
        for start in range(0, len(X), height):
            # The device works on the next tile while NumPy finishes this one.
            parts, running = running, launch(start + height) if start + height < len(X) else []
            sums = functools.reduce(np.add, map(np.asarray, parts))
            results.append(finish(sums.transpose(2, 0, 1)[: len(X) - start], *args))
        return np.concatenate(results)

    def _height(self, X: Array) -> int:
        widest = max(entries(X).shape[1], self.groups * self.coef.shape[1])
        least, *others = choices().heights
        heights = [least, *(height for height in others if height * widest <= SLAB_ENTRIES)]
        return next((height for height in heights if len(X) <= 4 * height), heights[-1])

    def _ladder(self, anchors: Tree, height: int, float32: bool) -> Ladder:
        return ladder_for(self.kernel, anchors, height if self.is_small else SMALL, float32)

    @functools.cached_property
    def _on_host(self) -> tuple[Kernel, np.ndarray, np.ndarray] | None:
        """The kernel, the points in use, and a column of coefficients for each sum, unless those are many."""

        def build(kernel: Kernel, points: Array, coef: np.ndarray, group: np.ndarray) -> Tree:
            used = np.flatnonzero(coef.any(axis=1))
            by_group = np.zeros((len(used), self.groups, coef.shape[1]))
            by_group[np.arange(len(used)), group[used]] = coef[used]
            return (
                kernel,
                fetch(points, used).astype(np.float64),
                by_group.reshape(-1, self.groups * coef.shape[1]),
            )

        is_few = self.groups * math.prod(self.coef.shape) <= NUMPY_ENTRIES
        return in_float64(build, self.kernel, self.points, self.coef, self.group) if is_few else None

    @functools.cached_property
    def _copies(self) -> dict[Any, Any]:
        return {}

    def _on_device(self) -> tuple[Kernel, Tree, list[_Slab]]:
        def build(kernel: Kernel, points: np.ndarray, coef: np.ndarray, group: np.ndarray) -> Tree:
            if len(points) == 0:
                points, coef, group = pad_rows(points, 1), pad_rows(coef, 1), pad_rows(group, 1)
            index, weights, tile_group, tiles = _lay_out(coef, group, self.groups, None)
            width = _width(self.groups)
            most = min(SLAB_POINTS, SMALL + self.groups * width) if self.is_small else SLAB_POINTS
            per_slab = max(
                1, min(SLAB_ENTRIES // max(entries(points).shape[1], coef.shape[1]), most) // width
            )

            def slab(first: int) -> _Slab:
                last = min(first + per_slab, tiles)
                part = slice(first * width, last * width)
                rows = kernel.warp(pad_rows(fetch(points, index[part]), per_slab * width))
                groups = pad_rows(tile_group[first:last], per_slab)
                return _Slab(rows, pad_rows(weights[part], per_slab * width), groups, np.int32(last - first))

            slabs = [slab(first) for first in range(0, max(tiles, 1), per_slab)]
            return placed((kernel, kernel.warp(_anchors(points, index, tiles * width)), slabs), None)

        if (key := (default_device(), _width(self.groups))) not in self._copies:
            self._copies[key] = in_float64(build, self.kernel, self.points, self.coef, self.group)
        return self._copies[key]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if not name.startswith("_")}


def _width(groups: int) -> int:
    """Points in a tile. Each tile holds points of one group, so a group wastes half a tile on average."""
    return choices().points if groups <= 32 else 32 if groups <= 128 else 8


def _lay_out(coef: Array, group: Array, groups: int, dormant: Array) -> tuple[Array, Array, Array, Array]:
    """Deal the points with a coefficient into tiles of one group each.

    Return each place's point and coefficients, each tile's group, and the number of tiles in use.
    """
    xp, width = namespace(coef, group), _width(groups)
    capacity = ceil_div(len(coef), width) + groups
    is_used = (coef != 0).any(axis=1)
    key = xp.where(is_used if dormant is None else is_used | dormant, group, groups)
    order = xp.argsort(key, stable=True)
    key, sizes = key[order], count_values(key, groups + 1)
    tiles = ceil_div(sizes, width)
    ends = xp.cumsum(tiles)
    place = xp.arange(len(coef)) + ((ends - tiles) * width - (xp.cumsum(sizes) - sizes))[key]
    place = xp.where(key < groups, place, capacity * width)
    # An empty place repeats a real point, where the kernel is sure to be finite.
    index = scatter_rows(capacity * width, place, order - order[0]) + order[0]
    tile_group = (xp.arange(capacity)[:, None] >= ends[: groups - 1]).sum(axis=1).astype(np.int32)
    return index, scatter_rows(capacity * width, place, xp.asarray(coef)[order]), tile_group, ends[groups - 1]


def _anchors(points: Array, index: Array, places: Array) -> Array:
    return fetch(points, index[np.arange(ANCHORS) * places // ANCHORS])


def _map_sealed(
    X: Array, finish: Any, expansion: Any, precision: Array, careful: Precision | None, args: Tree
) -> Array:
    """`Expansion.map` inside `in_float64`, where each `Double` of the expansion is a plain array."""
    if not is_traced(X):
        return expansion._map_known(finish, precision, X, args)
    kernel, points, groups = expansion.kernel, expansion.points, expansion.groups
    index, weights, tile_group, tiles = _lay_out(expansion.coef, expansion.group, groups, expansion.dormant)
    slab = _Slab(kernel.warp(points[index]), weights, tile_group, tiles.astype(np.int32))
    anchors = constant(kernel.warp(_anchors(points, index, tiles * _width(groups))))
    height = min(expansion._height(X), len(X))
    ladder, wide = (expansion._ladder(anchors, height, float32) for float32 in (True, False))
    smooth = functools.partial(_smooth_sums, groups, only(wide, careful))

    def tile(rows: Array) -> Array:
        operands = kernel, anchors, slab, kernel.warp(rows)
        sums = _sums(groups, ladder, *constant(operands), precision, expansion.careful)
        return finish(
            with_derivative_of(smooth, sums.transpose(2, 0, 1), *operands, expansion.careful), *args
        )

    side = choices().product_tile
    return _in_tiles(tile, X, height if height <= side else ceil_div(even_width(len(X), height), side) * side)


def _smooth_sums(
    groups: int, ladder: Ladder, kernel: Kernel, anchors: Tree, slab: _Slab, rows: Tree, careful: Array
) -> Array:
    """`_sums` in float64 and with derivatives, of shape (rows, groups, columns)."""
    count, width = len(jax.tree.leaves(rows)[0]), _width(groups)
    height = min(count, choices().product_tile)
    down = np.int32(count // height)

    def locate(group: Array, index: Array) -> tuple[Window | None, ...]:
        tile, first = lax.div(index, down), lax.rem(index, down) * height
        along = Window(tile * width, width)
        return None, Window(first, height), along, along, Window(pick(group, tile) * count + first, height)

    def at(rung: Precision) -> Array:
        parts, shape = ((kernel, anchors), rows, slab.rows, slab.coef), (groups * count, slab.coef.shape[1])
        return tile_sum(
            functools.partial(tile_product, rung), parts, locate, slab.group, slab.tiles * down, shape
        )

    return on_ladder(ladder, careful, at).reshape(groups, count, -1).transpose(1, 0, 2)


def map_rows(X: Array, width: int, function: Any, *args: Tree) -> Array:
    """`function(rows, *args)` on tiles of X, for a function that holds `width` numbers per row."""
    height = min(len(X), max(1, SLAB_ENTRIES // 8 // max(width, X.shape[1])))
    return _in_tiles(lambda rows: function(rows, *args), X, height)


def _in_tiles(function: Any, X: Array, height: int) -> Array:
    if not is_traced(X):
        return np.concatenate([function(X[start : start + height]) for start in range(0, len(X), height)])
    padded = pad_rows(X, ceil_div(len(X), height) * height)
    results = lax.map(
        jax.checkpoint(function), jax.tree.map(lambda leaf: leaf.reshape(-1, height, *leaf.shape[1:]), padded)
    )
    return results.reshape(-1, *results.shape[2:])[: len(X)]


@program(static_argnums=(0, 1))
def _sums(
    groups: int,
    ladder: Ladder,
    kernel: Kernel,
    anchors: Tree,
    slab: _Slab,
    rows: Tree,
    precision: Array,
    careful: Array,
) -> Array:
    """Shape (groups, columns, rows)."""
    width = _width(groups)
    zeros = jnp.zeros((groups, slab.coef.shape[1], len(jax.tree.leaves(rows)[0])))

    def at(rung: Precision) -> Array:
        left = prepare(kernel, rows, anchors, rung)

        def add(tile: Array, sums: Array) -> Array:
            points, coef = jax.tree.map(lambda leaf: cut(leaf, tile * width, width), (slab.rows, slab.coef))
            right, group = prepare(kernel, points, anchors, rung), pick(slab.group, tile)
            if coef.shape[1] == 1:  # A sum beats a product here, because it fuses with the kernel's profile.
                values = evaluate(kernel, left, right, rung)
                part = (values * coef[:, 0].astype(values.dtype)).sum(axis=1)
            else:
                values = evaluate_whole(kernel, right, left, rung)
                part = coef.T.astype(values.dtype) @ values
            return paste(sums, cut(sums, group, 1) + part, group)

        return lax.fori_loop(np.int32(0), slab.tiles, add, zeros)

    if len(ladder) == 1:
        return at(ladder[0])

    # New rows may overflow float32 where the training rows did not: then go round once more.
    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sums = on_ladder(ladder, carry[0], at)
        return jnp.where(jnp.isfinite(sums.sum()) | (carry[0] >= careful), -1, careful), sums

    return lax.while_loop(lambda carry: carry[0] >= 0, attempt, (precision, zeros))[1]
