"""Keeping the members of a batch in step.

Under `vmap`, a branch on a batched value runs every side, and a loop on one copies its state at each turn.
So members that advance together agree on such values first.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree, ceil_div
from kgpu.core.devices import choices
from kgpu.core.loops import put, steps_to_cover, take, to_front
from kgpu.core.threads import count_sharers, sharing

# A fit needs about this many times the bytes of its inputs, and these bytes for its smallest block or tile.
MEMBER_COPIES, MEMBER_TILE = 8, 10 << 20


def highest(value: Array) -> Array:
    """The greatest of an integer, flag or constant over every `vmap` around this call."""
    return _highest(jnp.asarray(value)) if choices().lanes > 1 else value


@jax.custom_batching.custom_vmap
def _highest(value: Array) -> Array:
    return value


@_highest.def_vmap
def _(size: int, batched: Sequence[bool], value: Array) -> tuple[Array, bool]:
    return _highest(value.max(axis=0) if batched[0] else value), False


def if_due(is_due: Array, action: Callable[..., Tree], state: Tree, *args: Tree, width: int) -> Tree:
    """`action(state, *args)`, which is wanted only if `is_due`. Otherwise the result may be `state`.

    Under `vmap` only the members that are due take part, `width` at a time. `action` captures no tracer.
    """

    @jax.custom_batching.custom_vmap
    def for_one(is_due: Array, state: Tree, args: Tree) -> Tree:
        return action(state, *args)

    @jax.custom_batching.custom_vmap
    def for_many(is_due: Array, states: Tree, args: Tree) -> Tree:
        if len(is_due) <= width:
            return jax.vmap(action)(states, *args)
        (order, count), each = to_front(is_due), even_width(len(is_due), width)

        def visit(turn: Array, states: Tree) -> Tree:
            place = turn * each + jnp.arange(each, dtype=jnp.int32)
            members = take(order, jnp.minimum(place, count - 1))
            results = jax.vmap(action)(*take((states, *args), members))
            targets = jnp.where(place < count, members, len(is_due))
            return jax.tree.map(lambda old, new: put(old, targets, new), states, results)

        return lax.fori_loop(np.int32(0), steps_to_cover(count, each), visit, states)

    @for_one.def_vmap
    def _(size: int, batched: Sequence[Tree], *operands: Tree) -> tuple[Tree, Tree]:
        states = for_many(*_batched(size, batched, operands))
        return states, jax.tree.map(lambda _: True, states)

    @for_many.def_vmap
    def _(size: int, batched: Sequence[Tree], *operands: Tree) -> tuple[Tree, Tree]:
        states = for_many(
            *jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), _batched(size, batched, operands))
        )
        states = jax.tree.map(lambda leaf: leaf.reshape(size, -1, *leaf.shape[1:]), states)
        return states, jax.tree.map(lambda _: True, states)

    return for_one(is_due, state, args) if choices().lanes > 1 else action(state, *args)


def _batched(size: int, batched: Sequence[Tree], operands: Sequence[Tree]) -> Tree:
    return jax.tree.map(
        lambda is_so, leaf: leaf if is_so else lax.broadcast(leaf, (size,)), tuple(batched), tuple(operands)
    )


def even_width(count: int, most: float) -> int:
    """The least width that covers `count` members in as few batches as `most` at a time would."""
    return ceil_div(count, ceil_div(count, max(1, int(min(most, count)))))


def room_for_fits(budget: float, input_bytes: float) -> float:
    """How many fits can advance together."""
    return min(choices().lanes, budget / (MEMBER_COPIES * input_bytes + MEMBER_TILE)) / count_sharers()


def in_lockstep(function: Callable[[Tree], Tree], members: Tree, room: float) -> Tree:
    """`vmap(function)(members)`, on at most `room` at a time."""
    count = len(jax.tree.leaves(members)[0])
    width = even_width(count, room)
    # The last batch is filled up with repeats, so that one piece of code serves all.
    index = np.minimum(np.arange(ceil_div(count, width) * width), count - 1).reshape(-1, width)
    with sharing(width):
        results = lax.map(jax.vmap(function), jax.tree.map(lambda leaf: leaf[index], members))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:count], results)
