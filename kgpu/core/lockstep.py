"""Keeping the members of a batch in step.

Under `vmap`, a branch on a batched value runs every side, and a loop on one copies its state at each turn.
So members that advance together agree on such values first.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree, ceil_div
from kgpu.core.devices import choices
from kgpu.core.loops import put, steps_to_cover, take, to_front, when
from kgpu.core.threads import count_sharers, sharing

# A fit needs about this many times the bytes of its inputs, and these bytes for its smallest block or tile.
MEMBER_COPIES, MEMBER_TILE = 8, 10 << 20
# The bytes of the members that take their turn together: enough work to hide its launches.
# A large batch takes at most so many turns. Fewer would mean more repeats once few members are left.
TURN_BYTES, MOST_TURNS = 1 << 28, 6


def highest(value: Array) -> Array:
    """The greatest of an integer, flag or constant over every `vmap` around this call."""
    return _highest(jnp.asarray(value)) if choices().lanes > 1 else value


@jax.custom_batching.custom_vmap
def _highest(value: Array) -> Array:
    return value


@_highest.def_vmap
def _(size: int, batched: Sequence[bool], value: Array) -> tuple[Array, bool]:
    return _highest(value.max(axis=0) if batched[0] else value), False


def if_due(is_due: Array, action: Callable[..., Tree], state: Tree, *args: Tree, needs: int) -> Tree:
    """`action(state, *args)` if `is_due`, else `state`. `action` captures no tracer.

    Under `vmap` only the members that are due take part, a few at a time. Each `needs` so many bytes.
    """
    if choices().lanes == 1:
        return when(is_due, lambda state: action(state, *args), state)
    leaves, structure = jax.tree.flatten(args)

    def act(state: Tree, leaves: list[Array]) -> Tree:
        return action(state, *jax.tree.unflatten(structure, leaves))

    def batched_over(sizes: tuple[int, ...], axes: list[tuple[bool, ...]]) -> Callable[..., Tree]:
        """For nested batches of these sizes. `axes` says which of them each leaf of `args` has."""

        @jax.custom_batching.custom_vmap
        def run(is_due: Array, state: Tree, leaves: list[Array]) -> Tree:
            if sizes:
                return _in_turns(act, is_due, state, leaves, axes, needs)
            return when(is_due, lambda state: act(state, leaves), state)

        @run.def_vmap
        def _(size: int, batched: list[Tree], is_due: Array, state: Tree, leaves: list[Array]) -> Tree:
            whole = jax.tree.map(
                lambda has, leaf: leaf if has else lax.broadcast(leaf, (size,)), batched[:2], [is_due, state]
            )
            wider = [(has, *others) for has, others in zip(batched[2], axes, strict=True)]
            return batched_over((size, *sizes), wider)(*whole, leaves), jax.tree.map(lambda _: True, state)

        return run

    return batched_over((), [()] * len(leaves))(is_due, state, leaves)


def _in_turns(
    act: Callable[..., Tree],
    is_due: Array,
    states: Tree,
    leaves: list[Array],
    axes: list[tuple[bool, ...]],
    needs: int,
) -> Tree:
    own = {at: has for at, has in enumerate(axes) if any(has)}
    needs += sum(
        leaves[at].dtype.itemsize * math.prod(leaves[at].shape[sum(has) :]) for at, has in own.items()
    )
    order, count = to_front(is_due.ravel())
    width = even_width(is_due.size, max(TURN_BYTES / needs, ceil_div(is_due.size, MOST_TURNS)))

    def take_turn(turn: Array, states: Tree) -> Tree:
        # The last turn is filled up with repeats of its last member, whose results are dropped.
        place = turn * width + jnp.arange(width, dtype=jnp.int32)
        index = jnp.unravel_index(take(order, jnp.minimum(place, count - 1)), is_due.shape)
        targets = jnp.where(place < count, index[0], len(is_due)), *index[1:]
        results = jax.vmap(lambda state, slices: act(state, [*(dict(enumerate(leaves)) | slices).values()]))(
            jax.tree.map(lambda leaf: leaf[index], states),
            {at: leaves[at][tuple(itertools.compress(index, has))] for at, has in own.items()},
        )
        return jax.tree.map(lambda old, new: put(old, targets, new), states, results)

    return lax.fori_loop(np.int32(0), steps_to_cover(count, width), take_turn, states)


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
