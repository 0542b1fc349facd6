"""Rows of the Gram matrix that are in memory: sums of them, and blocks that are read from them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.devices import choices
from kgpu.core.loops import cut, paste, pick, steps_to_cover, take
from kgpu.gram.tiles import Columns

# Rows added to a sum in one pass over it. More would save little traffic and compile more code.
UNROLL = 8
# The time to read a value, in units of `Gram.cost`.
READ_COST = 0.6


class Scattered(NamedTuple):
    """A block that is left in a larger store, and read a row at a time: pair steps use only some rows."""

    values: Array
    starts: Array  # entry (i, j) is at `starts[i] + columns[j]`
    columns: Array

    def diagonal(self) -> Array:
        return self.at(self.starts + self.columns)

    def at(self, index: Array) -> Array:
        return take(self.values, index).astype(np.float64)


def row_of(block: Array | Scattered, i: Array) -> Array:
    return block.at(pick(block.starts, i) + block.columns) if isinstance(block, Scattered) else pick(block, i)


def gathered(block: Array | Scattered) -> Array:
    if isinstance(block, Scattered):
        return block.at((block.starts[:, None] + block.columns).ravel()).reshape(len(block.starts), -1)
    return block


class Store(NamedTuple):
    """A symmetric matrix, flattened, whose rows are `side` long and begin at `first`."""

    values: Array
    first: int
    side: int
    rows: Array = None  # each variable's row, unless they are in the matrix's own order
    slots: Array = None  # each variable's row, where that is not also its column

    def block(self, variables: Array) -> Scattered:
        return Scattered(self.values, self._starts(variables), self._look_up(self.rows, variables))

    def product(self, vector: Columns) -> Array:
        """The product with a vector whose `rows` name variables."""
        vector = vector._replace(rows=self._starts(vector.rows))
        total = sum_rows(lambda start: cut(self.values, start, self.side), vector, self.side)
        return total if self.rows is None else take(total, self.rows)

    def _starts(self, variables: Array) -> Array:
        return (
            self.first + self._look_up(self.rows if self.slots is None else self.slots, variables) * self.side
        )

    def _look_up(self, table: Array, variables: Array) -> Array:
        found = variables if table is None else take(table, variables)
        return found.astype(np.int32 if len(self.values) < 2**31 else np.int64)


def sum_rows(row: Callable[[Array], Array], vector: Columns, length: int) -> Array:
    """The sum of each weight times `row(its entry of rows)`, in the weights' type."""

    def add(index: Array, total: Array) -> Array:
        for offset in range(UNROLL):
            at = index * UNROLL + offset
            total += pick(vector.weights, at) * row(pick(vector.rows, at))
        return total

    passes = steps_to_cover(vector.length, UNROLL)
    return lax.fori_loop(np.int32(0), passes, add, jnp.zeros(length, vector.weights.dtype))


def block_product(block: Array, vector: Array) -> Array:
    """`vector @ block`. On a CPU its cost follows the entries that are not zero."""
    if choices().lanes > 1:
        return vector @ block

    def note(at: Array, found: Columns) -> Columns:
        row, weight = at.astype(np.int32)[None], cut(vector, at, 1)
        rows, weights = paste(found.rows, row, found.length), paste(found.weights, weight, found.length)
        return Columns(rows, weights, found.length + (weight[0] != 0))

    none = Columns(jnp.zeros(len(vector), jnp.int32), jnp.zeros_like(vector), np.int32(0))
    return sum_rows(functools.partial(pick, block), lax.fori_loop(0, len(vector), note, none), len(vector))
