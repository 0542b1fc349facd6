"""Rows that are *resident*: on an accelerator, or shared out among devices, where a fit leaves them.

Only rows are ever shared out. Vectors with an entry per row are small, and every device has them whole.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.lib.stride_tricks import as_strided

from kgpu.core.arrays import Array, Tree, is_traced, pad_rows, size_class, untraced
from kgpu.core.devices import choices, is_supported
from kgpu.core.loops import take
from kgpu.core.threads import spread

AXIS = "rows"
# Rows fetched from resident data at a time. Every device holds that many for a moment.
FETCHED_ROWS = 4096
# An array up to this size is sooner passed to each call than placed once.
PASSED_ENTRIES = 1 << 14
# XLA's CPU client takes an array without a copy if its address is a multiple of this.
ALIGNMENT = 64


def is_resident(value: Any) -> bool:
    if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
        return False
    stays = not value.is_fully_replicated or choices().keeps_data
    return stays and is_supported(next(iter(value.sharding.device_set)))


def settled(X: jax.Array) -> jax.Array:
    """Resident rows in one of two layouts: whole on one device, or in equal shares along `AXIS`."""
    if X.is_fully_replicated:
        return X.addressable_data(0)
    owners: dict[int, list[jax.Device]] = {}
    for device, index in X.sharding.devices_indices_map(X.shape).items():
        owners.setdefault(index[0].start or 0, []).append(device)
    devices = [device for _, each in sorted(owners.items()) for device in each]
    devices = devices[:: 1 if len(X) % len(devices) == 0 else len(devices) // len(owners)]
    return jax.device_put(X, by_rows(Mesh(np.array(devices), (AXIS,))))


def mesh_of(X: Array) -> Mesh | None:
    """The devices that share settled rows, if several do."""
    return X.sharding.mesh if is_resident(X) and not X.is_fully_replicated else None


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def everywhere(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def placed(tree: Tree, mesh: Mesh | None) -> Tree:
    """`tree` on the default device, or whole on every device of the mesh. Shared rows stay as they are."""
    if mesh is None:
        return jax.tree.map(
            lambda leaf: jax.device_put(leaf) if np.size(leaf) > PASSED_ENTRIES else leaf, tree
        )
    return jax.tree.map(
        lambda leaf: leaf if mesh_of(leaf) else jax.device_put(np.asarray(leaf), everywhere(mesh)), tree
    )


def aligned_view(array: np.ndarray) -> tuple[np.ndarray, int]:
    """`array` flattened, in a form that a CPU device takes without a copy, and where it begins in that.

    The view starts with the array's first cache line. What comes before the array there must be ignored.
    """
    flat = np.require(array, requirements=("C", "A")).ravel()
    first = flat.ctypes.data % ALIGNMENT // flat.itemsize
    line = as_strided(flat, (first + 1,), (-flat.itemsize,), writeable=False)[first:]
    return as_strided(line, (first + len(flat),), flat.strides, writeable=False), first


def replicated(tree: Tree, mesh: Mesh | None) -> Tree:
    """In a program: `tree`, whole on every device of the mesh."""
    return tree if mesh is None else lax.with_sharding_constraint(tree, everywhere(mesh))


def unsharded(value: Array) -> Array:
    """A traced array whose type says that it is sharded, whole on each device."""
    sharding = jax.typeof(value).sharding
    return jax.reshard(value, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else value


def home(X: Array) -> ModuleType:
    """The module whose functions leave `X` where it is."""
    return jnp if isinstance(X, jax.Array) else np


def to_host(value: Any) -> np.ndarray:
    """`np.asarray`, also of an array that other hosts have parts of. Then all of them must call this."""
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        with untraced():
            value = jax.device_put(value, everywhere(value.sharding.mesh))  # type: ignore[attr-defined]
    return np.asarray(value)


def fetch(X: Array, index: Array) -> Array:
    """`X[index]`. From resident rows it is a NumPy array, made by a program for the size class of `index`."""
    if not is_resident(X) or not isinstance(index, np.ndarray):
        return (jnp.asarray(X) if isinstance(X, np.ndarray) and is_traced(index) else X)[index]
    size, pieces = min(size_class(len(index)), FETCHED_ROWS), [np.zeros((0, *X.shape[1:]), X.dtype)]
    with untraced():
        for start in range(0, len(index), size):
            part = index[start : start + size].astype(np.int32)
            pieces.append(np.asarray(_take(mesh_of(X), X, pad_rows(part, size)))[: len(part)])
    return np.concatenate(pieces)


@jax.jit(static_argnums=0)
def _take(mesh: Mesh | None, X: Array, index: Array) -> Array:
    return replicated(take(X, index), mesh)


def window(X: Array, start: int, height: int) -> Array:
    """`height` rows from `start`. Past the end they are only padding."""
    if isinstance(X, jax.Array):
        return _take(None, X, np.minimum(np.arange(start, start + height, dtype=np.int32), len(X) - 1))
    return pad_rows(X[start : start + height], height)


def by_share(function: Callable[[jax.Array], jax.Array], X: jax.Array) -> jax.Array:
    """A function of rows, run by each device on its own. The result is shared out as X is."""
    shards, mesh = X.addressable_shards, mesh_of(X)

    def own(at: int) -> jax.Array:
        with jax.default_device(shards[at].device), untraced():
            return jax.device_put(function(shards[at].data))

    parts = spread(own, len(shards), len(shards))
    return parts[0] if mesh is None else joined(parts, mesh)


def joined(parts: list[jax.Array], mesh: Mesh) -> jax.Array:
    """One array from this host's shares. Across hosts it is whole on each, so that NumPy can read it."""
    shape = mesh.size * len(parts[0]), *parts[0].shape[1:]
    with untraced():
        whole = jax.make_array_from_single_device_arrays(shape, by_rows(mesh), parts)
        return whole if whole.is_fully_addressable else jax.device_put(whole, everywhere(mesh))
