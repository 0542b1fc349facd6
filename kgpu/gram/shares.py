"""Products with the Gram matrix of rows that several devices share. Each computes the values of its own."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from kgpu.core.arrays import Array, Tree
from kgpu.core.loops import put, take, to_front
from kgpu.core.placement import AXIS


def by_owner(
    mesh: Mesh, function: Callable[..., Array], shared: Tree, rows: Array, wanted: Array, *args: Tree
) -> Array:
    """A value for each of `rows` that is `wanted`, and zero for the others.

    Each device calls `function(share, places, most, *args)`. It gets its share of the `shared` arrays, and
    the places in it of its own wanted rows, followed by padding. `most` is the most that any device has.
    """

    def on_device(share: Tree, rows: Array, wanted: Array, *args: Tree) -> Array:
        place, is_own = _locate(share, rows)
        order, count = to_front(wanted & is_own)
        part = function(share, take(place, order), lax.pmax(count, AXIS), *args)
        return lax.psum(put(part, order, jnp.where(jnp.arange(len(rows)) < count, part, 0)), AXIS)

    whole = PartitionSpec()
    specs = PartitionSpec(AXIS), *[whole] * (2 + len(args))
    spread = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
    return spread(shared, rows, wanted, *args)


def from_owners(share: Tree, rows: Array) -> Tree:
    """Within `by_owner`: these rows, wherever they are. Every device must ask for them together."""
    place, is_own = _locate(share, rows)
    return lax.psum(jax.tree.map(lambda leaf: jnp.where(is_own, leaf.T, 0).T, take(share, place)), AXIS)


def _locate(share: Tree, rows: Array) -> tuple[Array, Array]:
    """Where rows are in this device's share, and which of them are in it at all."""
    size = len(jax.tree.leaves(share)[0])
    place = rows - lax.axis_index(AXIS) * size
    return place.clip(0, size - 1), (place >= 0) & (place < size)
