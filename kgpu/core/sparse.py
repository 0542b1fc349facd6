"""Wide sparse rows, each padded to the length of the longest, so that they can be gathered and tiled."""

__lazy_modules__ = ["scipy.sparse"]

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.sparse import csr_array

from kgpu.core.arrays import Array, is_traced, namespace, size_class
from kgpu.core.derivatives import with_derivative_of
from kgpu.core.devices import device_memory
from kgpu.core.loops import cut, pick, steps_to_cover
from kgpu.core.placement import is_resident
from kgpu.core.precision import Double
from kgpu.core.pytree import pytree, replace, static

# A matrix stays sparse from this many columns, if at most this share of it is filled. Otherwise a dense
# product is faster.
LEAST_WIDTH, MOST_FILLED = 1024, 1 / 16
# A fit holds about this many copies of the padded rows.
COPIES = 3
# Entries of a row taken in one pass over its sums. It divides every size class.
UNROLL = 8
# Rows of one side that are made dense at a time, as many as keep them within this many entries.
LANES, DENSE_ENTRIES = (32, 16, 8), 1 << 20


@pytree
class Sparse:
    """It can stand where a `Double` does. For a single row, each leaf loses its first axis."""

    index: Array  # rising along each row, and then `width`
    values: Array
    count: Array
    width: int = static()

    @staticmethod
    def suits(matrix: Any) -> bool:
        return (
            matrix.ndim == 2
            and matrix.shape[1] >= LEAST_WIDTH
            and matrix.nnz <= MOST_FILLED * matrix.shape[0] * matrix.shape[1]
        )

    @classmethod
    def of(cls, matrix: Any) -> Self:
        """From a SciPy matrix or a dense one."""
        (rows, width), xp = matrix.shape, namespace(matrix)
        if is_traced(matrix):
            values = xp.pad(matrix, ((0, 0), (0, -width % UNROLL)))
            index = xp.broadcast_to(
                xp.minimum(xp.arange(values.shape[1], dtype=np.int32), width), values.shape
            )
            return cls(index, values, xp.full(rows, width, np.int32), width)
        matrix = csr_array(matrix, dtype=np.float64, copy=True)
        matrix.sum_duplicates()
        count = np.diff(matrix.indptr).astype(np.int32)
        if (needed := COPIES * 12 * rows * size_class(int(count.max()))) > device_memory():
            raise ValueError(
                f"sparse rows are padded to the longest, and row {count.argmax()} has {count.max():,} "
                f"entries, so X needs about {needed / 1e9:,.0f} GB: drop or shorten the longest rows"
            )
        is_entry = np.arange(size_class(int(count.max()))) < count[:, None]
        index, values = np.full(is_entry.shape, width, np.int32), np.zeros(is_entry.shape)
        index[is_entry], values[is_entry] = matrix.indices, matrix.data
        return cls(index, values, count, width)

    def to_scipy(self) -> Any:
        index, values, count = jax.device_get((self.index, self.values, self.count))
        is_entry = np.arange(index.shape[1]) < count[:, None]
        return csr_array((values[is_entry], index[is_entry], np.r_[0, count.cumsum()]), self.shape)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def nbytes(self) -> int:
        return self.index.nbytes + self.values.nbytes

    @property
    def value(self) -> Self:
        return self if is_traced(self) else jax.device_get(self)

    def joined(self) -> Self:
        return self.value

    def __len__(self) -> int:
        return len(self.count)

    def __getitem__(self, rows: Any) -> Self:
        return jax.tree.map(lambda leaf: leaf[rows], self)

    def __mul__(self, factors: Array) -> Self:
        """Each column times its factor, or all times one."""
        return replace(self, values=self.values * self.spread(factors))

    def spread(self, by_column: Array) -> Array:
        """Each entry's column's value."""
        return jnp.take(by_column, self.index, mode="clip") if jnp.ndim(by_column) else by_column

    def at(self, index: Array) -> Array:
        """For a single row: its values in these columns."""
        place = jnp.minimum(jnp.searchsorted(self.index, index), len(self.index) - 1)
        return jnp.where(self.index[place] == index, self.values[place], 0)


def carried(rows: Any) -> Any:
    """Rows in a form that keeps their digits outside `in_float64`."""
    return rows if isinstance(rows, Sparse) else Double(rows, is_resident(rows))


def entries(rows: Any) -> Array:
    """The values that are stored for each row."""
    return rows.values if isinstance(rows, Sparse) else rows


def sparse_products(A: Sparse, B: Sparse) -> Array:
    """A B'."""
    if len(A) < len(B):
        return sparse_products(B, A).T
    value = lax.platform_dependent(
        *lax.stop_gradient((A, B)), cpu=functools.partial(_by_entry, A is B), default=_by_place
    )
    return with_derivative_of(_by_place, value, A, B)


def _by_place(A: Sparse, B: Sparse) -> Array:
    """All the rows' first entries, then their second, and so on to the longest."""
    dense = (
        jnp.zeros((B.width + 1, len(B)), B.values.dtype)
        .at[B.index, jnp.arange(len(B))[:, None]]
        .add(B.values)
    )

    def add(total: Array, place: tuple[Array, Array]) -> tuple[Array, None]:
        return total + place[1][:, None] * dense[place[0]], None

    return lax.scan(add, jnp.zeros((len(A), len(B)), dense.dtype), (A.index.T, A.values.T))[0]


def _by_entry(is_symmetric: bool, A: Sparse, B: Sparse) -> Array:
    """The same at a cost that follows the entries, in loops that only a CPU runs well."""
    lanes = next((lanes for lanes in LANES if lanes * B.width <= DENSE_ENTRIES), LANES[-1])
    padded = jax.tree.map(lambda leaf: jnp.pad(leaf, [(0, -len(B) % lanes)] + [(0, 0)] * (leaf.ndim - 1)), B)
    dense, out = (jnp.zeros(shape, B.values.dtype) for shape in ((B.width + 1, lanes), (len(A), len(padded))))
    out = _fill(is_symmetric, A, padded, dense, out)[0][:, : len(B)]
    return jnp.where(jnp.tri(len(A), dtype=bool), out, out.T) if is_symmetric else out


def _fill(is_symmetric: bool, A: Sparse, B: Sparse, dense: Array, out: Array) -> tuple[Array, Array]:
    lanes, zero = dense.shape[1], np.int32(0)

    def put(array: Array, piece: Array, start: tuple[Array, Array]) -> Array:
        return lax.dynamic_update_slice(
            array, piece, [at.astype(np.int32) for at in start], allow_negative_indices=False
        )

    def entry(rows: Sparse, row: Array, place: Array) -> list[Array]:
        return [
            lax.dynamic_slice(leaf, (row.astype(place.dtype), place), (1, 1), allow_negative_indices=False)[
                0, 0
            ]
            for leaf in (rows.index, rows.values)
        ]

    def write(first: Array, count: Array, dense: Array, is_set: bool) -> Array:
        def write_row(lane: Array, dense: Array) -> Array:
            def write_entry(place: Array, dense: Array) -> Array:
                column, value = entry(B, first + lane, place)
                return put(dense, (value if is_set else jnp.zeros_like(value))[None, None], (column, lane))

            return lax.fori_loop(zero, pick(B.count, first + lane), write_entry, dense)

        return lax.fori_loop(zero, jnp.asarray(count, np.int32), write_row, dense)

    def visit(group: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (out, dense), first = carry, group * lanes
        dense = write(first, lanes, write(first - lanes, jnp.minimum(first, lanes), dense, False), True)

        def multiply(row: Array, out: Array) -> Array:
            def add(step: Array, total: Array) -> Array:
                for offset in range(UNROLL):
                    column, value = entry(A, row, step * UNROLL + offset)
                    total += value * cut(dense, column, 1)
                return total

            steps = steps_to_cover(pick(A.count, row), UNROLL)
            return put(out, lax.fori_loop(zero, steps, add, jnp.zeros((1, lanes), out.dtype)), (row, first))

        top = first.astype(np.int32) if is_symmetric else zero
        return lax.fori_loop(top, np.int32(len(A)), multiply, out), dense

    return lax.fori_loop(zero, np.int32(len(B) // lanes), visit, (out, dense))
