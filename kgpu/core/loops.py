"""Building blocks for `lax` loops whose shapes are fixed while their work follows the data."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from kgpu.core.arrays import Array, Tree
from kgpu.core.devices import choices


def cut(array: Array, start: Array, size: int) -> Array:
    """`array[start : start + size]`."""
    return lax.dynamic_slice_in_dim(array, start, size, allow_negative_indices=False)


def paste(array: Array, piece: Array, start: Array) -> Array:
    """`array` with `piece` written from row `start`."""
    return lax.dynamic_update_slice_in_dim(array, piece, start, 0, allow_negative_indices=False)


def pick(array: Array, index: Array) -> Array:
    """`array[index]` for one index."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def take(tree: Tree, index: Array) -> Tree:
    """Rows `index` of every leaf. The indices must be in range: nothing checks them."""

    def gather(array: Array) -> Array:
        numbers = lax.GatherDimensionNumbers(tuple(range(1, array.ndim)), (0,), (0,))
        return lax.gather(array, column, numbers, (1, *array.shape[1:]), mode="promise_in_bounds")

    column = lax.expand_dims(index, (1,))
    return jax.tree.map(gather, tree)


def put(array: Array, index: Array, values: Array) -> Array:
    """`array` with `values` at `index`. Indices past the end are dropped."""
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)


def when(condition: Array, action: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`action(state)` if `condition`, else `state`. Unlike `lax.cond`, it copies none of the state."""
    return lax.while_loop(
        lambda carry: carry[0], lambda carry: (False, action(carry[1])), (condition, state)
    )[1]


def select(condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """`jnp.where` for whole trees."""
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, otherwise)


def steps_to_cover(count: Array, step: int) -> Array:
    """ceil(count / step) for a traced count >= 0."""
    return lax.div(count + (step - 1), jnp.asarray(step, count.dtype))


def to_front(marked: Array) -> tuple[Array, Array]:
    """The stable permutation that puts the marked entries first, and their number."""
    position = jnp.arange(len(marked), dtype=jnp.int32)
    seen = jnp.cumsum(marked, dtype=jnp.int32)
    count = seen[-1]
    return put(position, jnp.where(marked, seen - 1, count + position - seen), position), count


def argmax(values: Array) -> Array:
    """The index of the largest float64, to within its last few bits.

    The index rides in the low bits of the value, so one plain integer maximum finds it. That is several
    times faster than `jnp.argmax`, which also fails to lower for float64 when x64 is off.
    """
    mask = (1 << (len(values) - 1).bit_length()) - 1
    bits = lax.bitcast_convert_type(values, jnp.int64)
    ordered = jnp.where(bits < 0, bits ^ (2**63 - 1), bits)
    keys = (ordered & ~mask) | lax.iota(jnp.int64, len(values))
    if choices().lanes == 1:  # On a CPU, XLA vectorises this fold of slices, but not a long reduction.
        width = math.gcd(len(values), 32)
        keys = functools.reduce(lax.max, lax.split(keys, [width] * (len(values) // width)))
    return keys.max() & mask
