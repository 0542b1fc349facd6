"""Feature vector selection: a few rows that span the data in feature space, by pivoted Cholesky.

Pivots are drawn a block at a time, in proportion to what the basis leaves of each row, and taken greedily
within the block. Always taking the worst row would spend the basis on outliers, one matrix pass each.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, ceil_div, constant
from kgpu.core.derivatives import with_derivative_of
from kgpu.core.loops import cut, paste, steps_to_cover, take
from kgpu.gram.operator import Gram

# Rows drawn for one pass over the data. More mean fewer passes, but draws that know less of each other.
BLOCK = 128
# The search ends at a pivot below this fraction of the largest diagonal entry.
LEAST_PIVOT = 1e-10
# Or below this many units of the rounding in that entry, if the kernel values are coarse.
ROUNDINGS = 64
# A pivot this far below the largest that is left would spoil the factor, and waits for a later block.
PIVOT_RATIO = 1e-4
# Rows whose kernel values are computed at a time.
SLAB = 1024


class Basis(NamedTuple):
    """K is about `features' features`. Places past the last pivot have no row in use, and zero features."""

    rows: Array
    is_used: Array
    features: Array  # by basis vector, then by row
    factor: Array  # the Cholesky factor of the basis's own Gram matrix
    missed: Array  # the weighted scatter that is left, if the search ended for want of pivots
    negative: Array  # the share of the diagonal's size by which the basis overshoots it


class _Search(NamedTuple):
    rows: Array
    features: Array
    left: Array  # the squared distance of each row from the span
    count: Array


class _Pivoting(NamedTuple):
    rest: Array  # the block, less what the pivots so far explain
    columns: Array  # of the factor, one to a row
    order: Array
    count: Array


def select(gram: Gram, rows: Array, weight: Array, size: int, unit: Array) -> Basis:
    """At most `size` of `rows`, given the kernel's `unit` of rounding. Derivatives hold the choice fixed."""
    weight = constant(weight)
    diagonal = jnp.where(weight > 0, constant(gram).diagonal(rows), 0)
    least = jnp.maximum(LEAST_PIVOT, ROUNDINGS * unit) * jnp.abs(diagonal).max()
    found = _search(constant(gram), rows, weight, diagonal, least, size)
    is_used = jnp.arange(len(found.rows)) < found.count
    own = gram.block(found.rows, gram.careful)
    factor = jnp.linalg.cholesky(jnp.where(is_used & is_used[:, None], own, jnp.eye(len(own))))
    features = with_derivative_of(_features, found.features, gram, rows, found.rows, is_used, factor)
    missed = jnp.where(found.left.max() > least, 0, weight @ jnp.abs(found.left))
    negative = weight @ jnp.maximum(-found.left - least, 0) / (weight @ jnp.abs(diagonal) + 1e-300)
    return Basis(found.rows, is_used, features, factor, missed, negative)


def kernel_columns(gram: Gram, rows: Array, chosen: Array) -> Array:
    """K[chosen][:, rows], without a copy of every row."""
    if len(rows) <= SLAB:
        return gram.block(chosen, gram.careful, rows)
    slabs = jnp.pad(rows, (0, -len(rows) % SLAB), mode="edge").reshape(-1, SLAB)
    values = lax.map(jax.checkpoint(lambda slab: gram.block(slab, gram.careful, chosen)), slabs)
    return values.reshape(-1, len(chosen))[: len(rows)].T


def _features(gram: Gram, rows: Array, chosen: Array, is_used: Array, factor: Array) -> Array:
    return jax.scipy.linalg.solve_triangular(
        factor, kernel_columns(gram, rows, chosen) * is_used[:, None], lower=True
    )


def _search(gram: Gram, rows: Array, weight: Array, diagonal: Array, least: Array, size: int) -> _Search:
    width = min(BLOCK, size, len(rows))
    room = (ceil_div(size, width) + 1) * width

    def add_block(search: _Search) -> _Search:
        noise = jax.random.gumbel(
            jax.random.fold_in(jax.random.key(0), search.count), weight.shape, jnp.float32
        )
        odds = jnp.where(search.left > least, jnp.log(weight * search.left) + noise, -jnp.inf)
        drawn = lax.top_k(odds.at[search.left.argmax()].set(jnp.inf).astype(jnp.float32), width)[1]

        def subtract(block: Array, rest: Array) -> Array:
            done = cut(search.features, block * width, width)
            return rest - done[:, drawn].T @ done

        rest = lax.fori_loop(
            np.int32(0),
            steps_to_cover(search.count, width),
            subtract,
            kernel_columns(gram, rows, take(rows, drawn)),
        )
        floor = jnp.maximum(least, PIVOT_RATIO * search.left.max())
        order, factor, count = _pivot(
            rest[:, drawn] * (weight[drawn] > 0) * (weight[drawn, None] > 0), floor, size - search.count
        )
        inverse = jax.scipy.linalg.solve_triangular(factor, jnp.eye(width), lower=True)
        features = (inverse * (jnp.arange(width) < count)[:, None]) @ rest[order]
        left = jnp.where(weight > 0, search.left - (features**2).sum(axis=0), 0)
        # The worst row was drawn, so if none was taken, only rounding had kept it above the floor.
        left = left.at[search.left.argmax()].multiply(count > 0)
        chosen = paste(search.rows, take(rows, drawn[order]), search.count)
        return _Search(chosen, paste(search.features, features, search.count), left, search.count + count)

    start = _Search(jnp.full(room, rows[0]), jnp.zeros((room, len(rows))), diagonal, np.int32(0))
    return lax.while_loop(
        lambda search: (search.count < size) & (search.left.max() > least), add_block, start
    )


def _pivot(block: Array, floor: Array, most: Array) -> tuple[Array, Array, Array]:
    """Greedy pivots above `floor`: their order, Cholesky factor (padded with the identity) and number."""
    size = len(block)

    def step(state: _Pivoting) -> _Pivoting:
        at = jnp.diagonal(state.rest).argmax().astype(jnp.int32)
        column = state.rest[at] * lax.rsqrt(state.rest[at, at])
        return _Pivoting(
            rest=state.rest - jnp.outer(column, column),
            columns=state.columns.at[state.count].set(column),
            order=state.order.at[state.count].set(at),
            count=state.count + 1,
        )

    def is_due(state: _Pivoting) -> Array:
        return (state.count < jnp.minimum(most, size)) & (jnp.diagonal(state.rest).max() > floor)

    start = _Pivoting(block, jnp.zeros_like(block), jnp.zeros(size, jnp.int32), np.int32(0))
    end = lax.while_loop(is_due, step, start)
    taken = jnp.arange(size) < end.count
    return end.order, jnp.where(taken & taken[:, None], end.columns.T[end.order], jnp.eye(size)), end.count
