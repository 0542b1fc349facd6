"""Array helpers that run in NumPy where values are known and in JAX where they are traced.

Outside a transformation every `jax.numpy` call is a compilation of its own, so light work on the way in
and out is written against `namespace(...)` and costs none.
"""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from kgpu.core.memory import paged_zeros

# A NumPy array, a JAX array or a tracer: their stubs share no useful supertype.
type Array = Any
type Tree = Any

with jax.core.eval_context():
    _NO_TRANSFORMATION = get_opaque_trace_state()


def is_transforming() -> bool:
    """Whether this call is inside `jit`, `vmap` or `grad`."""
    return get_opaque_trace_state() != _NO_TRANSFORMATION


def is_traced(*trees: Tree) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap` or `grad`."""
    return bool(tracers(trees))


def tracers(tree: Tree) -> list[Array]:
    """The leaves that are being traced."""
    if not is_transforming():  # This is much quicker than looking.
        return []
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=_is_whole) if isinstance(leaf, jax.core.Tracer)]


def _is_whole(node: Any) -> bool:
    """Whether this is a known `Double`, which flattening would split."""
    return getattr(node, "is_known", False)


class Scopes:
    """Several context managers as one, at a fraction of the cost of an `ExitStack`."""

    def __init__(self, *scopes: Any) -> None:
        self._scopes = scopes

    def __enter__(self) -> None:
        for scope in self._scopes:
            scope.__enter__()

    def __exit__(self, *details: Any) -> None:
        for scope in reversed(self._scopes):
            scope.__exit__(None, None, None)


def untraced() -> Any:
    """Here JAX computes on known values at once, even inside `jit`, and heeds no mesh of the user's."""
    return jax.core.eval_context() if jax.sharding.get_abstract_mesh().empty else _without_mesh()


@contextlib.contextmanager
def _without_mesh() -> Iterator[None]:
    with jax.core.eval_context(), jax.set_mesh(None):
        yield


def is_key(leaf: Any) -> bool:
    """Whether this is an array of random keys, which NumPy cannot hold."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def namespace(*trees: Tree) -> ModuleType:
    """`jax.numpy` if anything is traced, else `numpy`."""
    return jnp if is_traced(*trees) else np


def constant(tree: Tree) -> Tree:
    """`tree`, hidden from differentiation. Under `grad` alone, that leaves NumPy arrays."""

    if not is_transforming():
        return tree

    def stop(leaf: Any) -> Any:
        if not isinstance(leaf, jax.core.Tracer):
            return leaf
        leaf = jax.lax.stop_gradient(leaf)
        return leaf if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf)

    return jax.tree.map(stop, tree, is_leaf=_is_whole)


def read_only(array: np.ndarray) -> np.ndarray:
    """A view through which `array` cannot be changed."""
    view = array.view()
    view.flags.writeable = False
    return view


def copied(array: Array) -> Array:
    """An array that the caller may change, with no effect on this one."""
    return array.copy() if isinstance(array, np.ndarray) else array


def ceil_div(count: Array, step: int) -> Array:
    """How many steps cover `count`."""
    return (count + (step - 1)) // step


def power_of_two(most: float) -> int:
    """The largest that is at most `most`."""
    return 1 << int(most).bit_length() - 1


def size_class(count: int) -> int:
    """The padded size for `count` rows. Inputs of one class share their compiled programs.

    There are two classes to an octave up to 4,096 and four above: 32, 64, 96, 128, 192, 256, 384, ...
    """
    octave = 1 << max(count - 1, 1).bit_length()
    step = max(32, octave // (4 if octave <= 4096 else 8))
    return ceil_div(max(count, 1), step) * step


def pad_rows(array: Array, *sizes: int) -> Array:
    """`array`, or each leaf of a tree, with zeros added to give its leading axes these sizes."""
    if not hasattr(array, "dtype"):
        return jax.tree.map(lambda leaf: pad_rows(leaf, *sizes), array)
    shape = (*sizes, *array.shape[len(sizes) :])
    if isinstance(array, jax.Array):
        return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
    padded = paged_zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def pad_with_last(rows: Tree, size: int) -> Tree:
    """`rows`, with the last repeated to make `size`. On zeros, a user's function may have NaN derivatives."""
    return jax.tree.map(
        lambda leaf: (jnp if isinstance(leaf, jax.Array) else np).pad(
            leaf, [(0, size - len(leaf))] + [(0, 0)] * (leaf.ndim - 1), mode="edge"
        ),
        rows,
    )


def scatter_rows(size: int, index: Array, values: Array) -> Array:
    """`size` rows of zeros with `values` at `index`. Those past the end are dropped; others are distinct."""
    shape = (size, *values.shape[1:])
    if is_traced(index, values):
        return jnp.zeros(shape, values.dtype).at[index].set(values, mode="drop", unique_indices=True)
    result, inside = np.zeros(shape, values.dtype), index < size
    result[index[inside]] = values[inside]
    return result


def count_values(index: Array, length: int, weights: Array = None) -> Array:
    """How often (or with what total weight) each of 0..length-1 occurs."""
    if is_traced(index, weights):
        return jnp.bincount(index, weights, length=length)
    return np.bincount(index, weights, minlength=length)
