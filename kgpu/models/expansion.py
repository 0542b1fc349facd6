"""What every learner fits: f(x) = k(x, points) @ coef + intercept."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax import lax

from kgpu.core.arrays import (
    Array,
    Tree,
    ceil_div,
    constant,
    is_traced,
    pad_rows,
    pad_with_last,
)
from kgpu.core.derivatives import with_derivative_of
from kgpu.core.devices import choices, default_device
from kgpu.core.fork import is_forked, refuse_if_forked
from kgpu.core.lockstep import even_width
from kgpu.core.placement import fetch, placed, to_host, window
from kgpu.core.precision import Double, default_float
from kgpu.core.pytree import pytree, replace, static
from kgpu.core.seal import in_float64
from kgpu.core.sparse import carried, entries
from kgpu.gram.precision import (
    SMALL,
    Ladder,
    Precision,
    if_known,
    ladder_for,
    only,
)
from kgpu.kernels.base import Kernel
from kgpu.kernels.resolution import bears_rounding
from kgpu.models.sums import Slab, anchors_of, kernel_sums, lay_out, smooth_sums, tile_width

# The most points in one call, and the most entries that a call's points or new rows may have.
SLAB_POINTS = 8192
SLAB_ENTRIES = 1 << 23
# With up to this many new rows, and sums for each, NumPy is mostly done sooner than the device. The
# number of points has no say, or another C could call for a new program.
NUMPY_SHAPE, NUMPY_SHAPE_IF_SMALL = (8, 128), (256, 1024)
# Coefficients still count when they are this many times smaller than their function's largest.
COEF_SPREAD = 1e4


class KernelOverflow(ValueError):
    """A kernel's values on new rows are not finite."""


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

    remembered, derived = ("lost",), ("bears_rounding",)

    @property
    def bears_rounding(self) -> Array:
        """Whether the caller's float type is fine enough for new rows."""
        if "bears_rounding" in vars(self):
            return vars(self)["bears_rounding"]
        return self._bears_float32 if default_float() == np.float32 else np.True_

    @functools.cached_property
    def _bears_float32(self) -> np.bool_:
        return bears_rounding(self.kernel, self.points)

    @property
    def lost(self) -> tuple[str, ...]:
        """What its leaves lack, or will in the caller's float type. The leaves themselves could not tell."""
        return vars(self).get("lost") or (self._beyond_float32 if default_float() == np.float32 else ())

    @functools.cached_property
    def _beyond_float32(self) -> tuple[str, ...]:
        # Each gamma has its own feature's scale. Elsewhere, only an array's largest entries count.
        kernel = any(
            _is_beyond_float32(leaf, axis=() if jax.tree_util.keystr(path).endswith(".gamma") else None)
            for path, leaf in jax.tree.leaves_with_path(self.kernel)
        )
        coef = getattr(self.coef, "is_known", False) and _is_beyond_float32(self.coef.value, 0, COEF_SPREAD)
        return ("kernel's parameters",) * kernel + ("coefficients",) * coef

    def require_intact(self) -> None:
        """Refuse to go on with numbers that were lost on the way into or out of a transformation."""
        if (parts := vars(self).get("lost")) and parts != self._beyond_float32:
            raise ValueError(
                f"this model has passed through JAX in float32, which cannot hold its {' and '.join(parts)}: "
                "close over the model, scale the data, or turn on jax_enable_x64 from the start"
            )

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
        if self._suits_numpy(X):
            return self._map_in_numpy(X, finish, args)
        if is_forked() and self.kernel.has_numpy and isinstance(X, np.ndarray):
            return map_rows(X, max(len(self.group), self._sums), self._map_in_numpy, finish, args)
        refuse_if_forked()
        kernel, anchors, slabs = self._on_device()
        height = self._height(X)
        ladder = self._ladder(anchors, height, float32=True)

        def launch(start: int) -> list[Array]:
            rows = kernel.warp(window(X, start, height))
            return [
                kernel_sums(self.groups, ladder, kernel, anchors, slab, rows, precision, self.careful)
                for slab in slabs
            ]

        results, running = [], launch(0)
        for start in range(0, len(X), height):
            # The device works on the next tile while NumPy finishes this one.
            parts, running = running, launch(start + height) if start + height < len(X) else []
            sums = functools.reduce(np.add, map(np.asarray, parts))
            results.append(finish(sums.transpose(2, 0, 1)[: len(X) - start], *args))
        return np.concatenate(results)

    def _map_in_numpy(self, X: np.ndarray, finish: Any, args: Tree) -> np.ndarray:
        with np.errstate(all="ignore"):
            values, by_group = self._on_host
            sums = values(X.astype(np.float64)) @ by_group
            return finish(sums.reshape(len(X), self.groups, -1), *args)

    @property
    def _sums(self) -> int:
        return self.groups * self.coef.shape[1]

    def _suits_numpy(self, X: Array) -> bool:
        rows, sums = NUMPY_SHAPE_IF_SMALL if self.is_small else NUMPY_SHAPE
        return (
            self.kernel.has_numpy
            and isinstance(X, np.ndarray)
            and len(X) <= rows
            and self._sums <= sums
            and (self.is_small or X.size <= choices().numpy_entries)
        )

    def _height(self, X: Array) -> int:
        widest = max(entries(X).shape[1], self._sums)
        least, *others = choices().heights
        heights = [least, *(height for height in others if height * widest <= SLAB_ENTRIES)]
        return next((height for height in heights if len(X) <= 4 * height), heights[-1])

    def _ladder(self, anchors: Tree, height: int, float32: bool) -> Ladder:
        return ladder_for(self.kernel, anchors, height if self.is_small else SMALL, float32)

    @functools.cached_property
    def _on_host(self) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
        """The kernel against the points in use, and a column of coefficients for each sum."""

        def build(kernel: Kernel, points: Array, coef: np.ndarray, group: np.ndarray) -> Tree:
            used = np.flatnonzero(coef.any(axis=1))
            by_group = np.zeros((len(used), self.groups, coef.shape[1]))
            by_group[np.arange(len(used)), group[used]] = coef[used]
            rows = to_host(points) if len(used) == len(coef) else fetch(points, used)
            return kernel.in_numpy(rows), by_group.reshape(-1, self._sums)

        return in_float64(build, self.kernel, self.points, self.coef, self.group)

    @functools.cached_property
    def _copies(self) -> dict[Any, Any]:
        return {}

    def _on_device(self) -> tuple[Kernel, Tree, list[Slab]]:
        def build(kernel: Kernel, points: np.ndarray, coef: np.ndarray, group: np.ndarray) -> Tree:
            points, coef, group = _at_least_one(points, coef, group)
            index, weights, tile_group, tiles = lay_out(coef, group, self.groups, None)
            width = tile_width(self.groups)
            most = min(SLAB_POINTS, SMALL + self.groups * width) if self.is_small else SLAB_POINTS
            per_slab = max(
                1, min(SLAB_ENTRIES // max(entries(points).shape[1], coef.shape[1]), most) // width
            )

            def slab(first: int) -> Slab:
                last = min(first + per_slab, tiles)
                part = slice(first * width, last * width)
                rows = kernel.warp(pad_rows(fetch(points, index[part]), per_slab * width))
                groups = pad_rows(tile_group[first:last], per_slab)
                return Slab(rows, pad_rows(weights[part], per_slab * width), groups, np.int32(last - first))

            slabs = [slab(first) for first in range(0, max(tiles, 1), per_slab)]
            return placed((kernel, kernel.warp(anchors_of(points, index, tiles * width)), slabs), None)

        if (key := (default_device(), tile_width(self.groups))) not in self._copies:
            self._copies[key] = in_float64(build, self.kernel, self.points, self.coef, self.group)
        return self._copies[key]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if not name.startswith("_")}


def _is_beyond_float32(leaf: Any, axis: Any, spread: float = 1.0) -> bool:
    """Whether a known array's largest entry along `axis` is out of range, or `spread` times less is."""
    if not isinstance(leaf, float | np.ndarray) or np.result_type(leaf) != np.float64:
        return False
    size, limits = np.max(np.abs(leaf), axis, initial=0), np.finfo(np.float32)
    return bool(
        (((size > 0) & (size < spread * limits.tiny)) | ((size > limits.max) & (size < np.inf))).any()
    )


def _at_least_one(points: Array, coef: Array, group: Array) -> tuple[Array, ...]:
    """Tiles are filled up with a real point, so an expansion of none gets one with no coefficient."""
    return (points, coef, group) if len(group) else pad_rows((points, coef, group), 1)


def _map_sealed(
    X: Array, finish: Any, expansion: Any, precision: Array, careful: Precision | None, args: Tree
) -> Array:
    """`Expansion.map` inside `in_float64`, where each `Double` of the expansion is a plain array."""
    if not is_traced(X):
        return expansion._map_known(finish, precision, X, args)
    kernel, groups = expansion.kernel, expansion.groups
    points, coef, group = _at_least_one(expansion.points, expansion.coef, expansion.group)
    index, weights, tile_group, tiles = lay_out(coef, group, groups, expansion.dormant)
    slab = Slab(kernel.warp(points[index]), weights, tile_group, tiles.astype(np.int32))
    anchors = constant(kernel.warp(anchors_of(points, index, tiles * tile_width(groups))))
    height = min(expansion._height(X), len(X))
    ladder, wide = (expansion._ladder(anchors, height, float32) for float32 in (True, False))
    smooth = functools.partial(smooth_sums, groups, only(wide, careful))

    def tile(rows: Array) -> Array:
        operands = kernel, anchors, slab, kernel.warp(rows)
        sums = kernel_sums(groups, ladder, *constant(operands), precision, expansion.careful)
        return finish(
            with_derivative_of(smooth, sums.transpose(2, 0, 1), *operands, expansion.careful), *args
        )

    side = choices().product_tile
    return _in_tiles(tile, X, height if height <= side else ceil_div(even_width(len(X), height), side) * side)


def map_rows(X: Array, width: int, function: Any, *args: Tree) -> Array:
    """`function(rows, *args)` on tiles of X, for a function that holds `width` numbers per row."""
    if not len(X):
        return function(pad_rows(X, 1), *args)[:0]
    height = min(len(X), max(1, SLAB_ENTRIES // 8 // max(width, entries(X).shape[1])))
    return _in_tiles(lambda rows: function(rows, *args), X, height)


def _in_tiles(function: Any, X: Array, height: int) -> Array:
    if not is_traced(X):
        return np.concatenate([function(X[start : start + height]) for start in range(0, len(X), height)])
    padded = pad_with_last(X, ceil_div(len(X), height) * height)
    results = lax.map(
        jax.checkpoint(function), jax.tree.map(lambda leaf: leaf.reshape(-1, height, *leaf.shape[1:]), padded)
    )
    return results.reshape(-1, *results.shape[2:])[: len(X)]
