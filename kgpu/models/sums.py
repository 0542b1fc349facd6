"""Weighted sums of kernel values over an expansion's points, a tile of points at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import (
    Array,
    Tree,
    ceil_div,
    count_values,
    namespace,
    scatter_rows,
)
from kgpu.core.compile import program
from kgpu.core.devices import choices
from kgpu.core.loops import cut, paste, pick
from kgpu.core.placement import fetch
from kgpu.core.tiles import Window, tile_sum
from kgpu.gram.precision import (
    Ladder,
    Precision,
    evaluate,
    on_ladder,
    prepare,
    tile_product,
)
from kgpu.kernels.base import ANCHORS, Kernel

# With more than so many groups, a tile has so many points: each group wastes half a tile on average.
NARROW_TILES = ((128, 8), (32, 32))


class Slab(NamedTuple):
    """Tiles of points in a buffer of fixed size, so that their number never calls for a new program."""

    rows: Tree
    coef: Array
    group: Array  # of each tile
    tiles: Array


class _Attempt(NamedTuple):
    precision: Array  # for the next; negative if none is needed
    sums: Array


def tile_width(groups: int) -> int:
    """Points in a tile. Each tile holds points of one group."""
    return next((width for most, width in NARROW_TILES if groups > most), choices().points)


def lay_out(coef: Array, group: Array, groups: int, dormant: Array) -> tuple[Array, Array, Array, Array]:
    """Deal the points with a coefficient into tiles of one group each.

    Return each place's point and coefficients, each tile's group, and the number of tiles in use.
    """
    xp, width = namespace(coef, group), tile_width(groups)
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


def anchors_of(points: Array, index: Array, places: Array) -> Array:
    return fetch(points, index[np.arange(ANCHORS) * places // ANCHORS])


def smooth_sums(
    groups: int, ladder: Ladder, kernel: Kernel, anchors: Tree, slab: Slab, rows: Tree, careful: Array
) -> Array:
    """`kernel_sums` in float64 and with derivatives, of shape (rows, groups, columns)."""
    count, width = len(jax.tree.leaves(rows)[0]), tile_width(groups)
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


@program(static_argnums=(0, 1))
def kernel_sums(
    groups: int,
    ladder: Ladder,
    kernel: Kernel,
    anchors: Tree,
    slab: Slab,
    rows: Tree,
    precision: Array,
    careful: Array,
) -> Array:
    """Shape (groups, columns, rows)."""
    width = tile_width(groups)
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
                values = evaluate(kernel, right, left, rung)
                part = coef.T.astype(values.dtype) @ values
            return paste(sums, cut(sums, group, 1) + part, group)

        return lax.fori_loop(np.int32(0), slab.tiles, add, zeros)

    if len(ladder) == 1:
        return at(ladder[0])

    # New rows may overflow float32 where the training rows did not: then go round once more.
    def attempt(last: _Attempt) -> _Attempt:
        sums = on_ladder(ladder, last.precision, at)
        return _Attempt(jnp.where(jnp.isfinite(sums.sum()) | (last.precision >= careful), -1, careful), sums)

    return lax.while_loop(lambda last: last.precision >= 0, attempt, _Attempt(precision, zeros)).sums
