"""Float64 arithmetic for callers who may have `jax_enable_x64` off.

Float64 exists only inside `in_float64`. Whatever crosses that border under a transformation has the
caller's float type, and arrays that need more digits cross it as a `Double`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array, Tree, is_traced, namespace


def default_float() -> np.dtype:
    """The caller's float type: float32, or float64 with x64 on."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


@jax.tree_util.register_pytree_node_class
class Double:
    """A float64 array that survives `jit` with x64 off, as the leaves `high` and `low` (48 bits in all).

    One made from NumPy keeps the array as it is, and splits it only if it is flattened.
    """

    def __init__(self, value: Array, dtype: np.dtype) -> None:
        self._dtype = dtype
        self._known = None if is_traced(value) else np.asarray(value)
        if self._known is None:
            self._parts = self._split(value)

    @functools.cached_property
    def _parts(self) -> tuple[Array, Array]:
        with np.errstate(over="ignore", invalid="ignore"):
            return self._split(self._known)

    def _split(self, value: Array) -> tuple[Array, Array]:
        if value.dtype.itemsize <= self._dtype.itemsize:
            return value, None
        if is_traced(value):
            # A compiler may skip a cast down and back up; it may not skip this.
            rounded = jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=23)
            low = jnp.where(jnp.isfinite(rounded), value - rounded, 0)
            return rounded.astype(self._dtype), low.astype(self._dtype)
        high = value.astype(self._dtype)
        return high, np.where(np.isfinite(high), value - high, 0).astype(self._dtype)

    @property
    def is_known(self) -> bool:
        """Whether it holds a NumPy array whole."""
        return self._known is not None

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self._parts[0] if self._known is None else self._known)

    @property
    def value(self) -> Array:
        """The array: NumPy where it is known, and in the caller's float type where it is traced."""
        if self._known is not None:
            return self._known
        return self._parts[0] if is_traced(self._parts) else self.joined()

    def joined(self) -> Array:
        """The array with all its digits. Where it is traced, call this only inside `in_float64`."""
        if self._known is not None:
            return self._known
        high, low = self._parts if is_traced(self._parts) else jax.device_get(self._parts)
        return high if low is None else high.astype(np.float64) + low

    def tree_flatten(self) -> tuple[tuple[Array, Array], None]:
        return self._parts, None

    @classmethod
    def tree_unflatten(cls, _: None, parts: tuple[Array, Array]) -> "Double":
        self = object.__new__(cls)
        self._known, self._parts = None, tuple(parts)
        return self

    def __repr__(self) -> str:
        return f"Double(shape={self.shape})"


def _is_double(node: Any) -> bool:
    return isinstance(node, Double)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating))


def cast(tree: Tree, dtype: Any) -> Tree:
    """`tree` with its float leaves in `dtype`."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if _is_float(leaf) else leaf, tree)


@contextlib.contextmanager
def float64_scope() -> Iterator[None]:
    """In this thread: allow float64, give every product its full precision (no TF32), and lift the strict
    modes that a user may have chosen for their own code."""
    with (
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
    ):
        yield


def in_float64(function: Callable[..., Tree], *args: Tree) -> Tree:
    """Call `function` where float64 is allowed.

    Float leaves arrive as float64. A `Double` arrives as one array with all its digits, which is float32
    if that is all it had. With known arguments the call runs at once, on NumPy arrays, even inside `jit`.
    With traced ones the float results come back in the caller's type, but for those wrapped in a `Double`,
    and `vmap` runs the calls in sequence, so that none waits for the slowest. For derivatives, see
    `precisely`.
    """
    if not is_traced(args):
        with float64_scope(), jax.core.eval_context():
            return function(*jax.tree.map(_widen, args, is_leaf=_is_double))

    dtype = default_float()

    def carry(leaf: Any) -> Any:
        known_float = _is_float(leaf) and not is_traced(leaf)
        return Double(np.asarray(leaf, np.float64), dtype) if known_float else leaf

    @jax.custom_jvp
    @jax.custom_batching.sequential_vmap
    def sealed(*args: Tree) -> Tree:
        with float64_scope():
            result = function(*jax.tree.map(_widen, args, is_leaf=_is_double))
            return jax.tree.map(lambda leaf: _narrow(leaf, dtype), result)

    @sealed.defjvp
    def refuse(primals: Tree, tangents: Tree) -> Tree:
        raise NotImplementedError("kgpu differentiates kernels, but not fits or predictions")

    return sealed(*jax.tree.map(carry, args, is_leaf=_is_double))


def _widen(leaf: Any) -> Array:
    if _is_double(leaf):
        leaf = leaf.joined()
    elif _is_float(leaf):
        leaf = namespace(leaf).asarray(leaf, np.float64)
    if is_traced(leaf) or (isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)):
        return leaf
    # JAX remembers by identity how it has converted an array, which may have been with x64 off.
    return np.asarray(leaf).view()


def _narrow(leaf: Array, dtype: np.dtype) -> Array:
    leaf = jnp.asarray(leaf)
    return leaf.astype(jnp.int32) if leaf.dtype == jnp.int64 else cast(leaf, dtype)


def precisely(function: Callable[..., Array], *args: Tree) -> Array:
    """`in_float64(function, *args)` with derivatives, which are taken in the caller's float type."""
    if not is_traced(args):
        return as_result(in_float64(function, *args))
    leaves, structure = jax.tree.flatten(args, is_leaf=lambda node: _is_double(node) and node.is_known)
    moving = [index for index, leaf in enumerate(leaves) if is_traced(leaf)]

    def assemble(values: tuple[Array, ...]) -> Tree:
        merged = dict(enumerate(leaves)) | dict(zip(moving, values, strict=True))
        return jax.tree.unflatten(structure, merged.values())

    def plain(*values: Array) -> Array:
        def to_array(leaf: Any) -> Array:
            leaf = leaf.value if _is_double(leaf) else leaf
            return leaf if is_traced(leaf) or not _is_float(leaf) else np.array(leaf, default_float())

        with jax.default_matmul_precision("highest"):
            return function(*jax.tree.map(to_array, assemble(values), is_leaf=_is_double))

    @jax.custom_jvp
    def call(*values: Array) -> Array:
        return as_result(in_float64(function, *assemble(values)))

    call.defjvp(lambda values, tangents: (call(*values), jax.jvp(plain, values, tangents)[1]))
    return call(*(leaves[index] for index in moving))


def as_result(array: Array) -> jax.Array:
    """`array` as a JAX array of the caller's float type, without compiling anything."""
    if is_traced(array):
        return array
    with np.errstate(over="ignore"), jax.core.eval_context():
        return jax.device_put(np.asarray(array, default_float()))
