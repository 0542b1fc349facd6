"""Float64 arrays for callers who may have `jax_enable_x64` off. `seal.in_float64` computes with them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array, Tree, is_traced, read_only

# From here on, float32 cannot hold even the whole numbers.
FLOAT32_WHOLE = 2.0**24


def default_float() -> np.dtype:
    """The caller's float type: float32, or float64 with x64 on."""
    return np.dtype(np.float64 if jax.enable_x64.value else np.float32)


@jax.tree_util.register_pytree_node_class
class Double:
    """A float64 array that survives `jit` with x64 off, as the leaves `high` and `low` (48 bits in all).

    One made from NumPy keeps the array as it is, and splits it only if it is flattened.
    """

    # Whether it is known to be finite, which for a Gram matrix takes half as long to find as a fit.
    is_checked = False
    # Whether it stands for rows that the caller gave as a JAX array.
    is_from_jax = False

    def __init__(self, value: Array, is_resident: bool = False) -> None:
        self._known = None if is_traced(value) else value if is_resident else read_only(np.asarray(value))
        self.is_from_jax = is_resident
        self._parts: Any = (value, None) if self._known is None else None

    @classmethod
    def split(cls, value: Array, dtype: np.dtype) -> "Double":
        """`value` as leaves of `dtype`."""
        if value.dtype.itemsize <= dtype.itemsize:
            return cls.tree_unflatten(None, (value, None))
        if is_traced(value):
            # A compiler may skip a cast down and back up; it may not skip this.
            rounded = jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=23)
            low = jnp.where(jnp.isfinite(rounded), value - rounded, 0)
            return cls.tree_unflatten(None, (rounded.astype(dtype), low.astype(dtype)))
        with np.errstate(over="ignore", invalid="ignore"):
            high = value.astype(dtype)
            return cls.tree_unflatten(
                None, (high, np.where(np.isfinite(high), value - high, 0).astype(dtype))
            )

    @property
    def is_known(self) -> bool:
        """Whether it holds a NumPy array whole."""
        return self._known is not None

    @property
    def is_resident(self) -> bool:
        """Whether it holds rows that stay on their devices, as a JAX array in place of NumPy's."""
        return isinstance(self._known, jax.Array)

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
        if self._known is None:
            return self._parts, None
        if (dtype := default_float()).itemsize >= self._known.dtype.itemsize:
            return (self._known, None), None
        self._parts = self._parts or self.split(np.asarray(self._known), dtype)._parts
        return self._parts, None

    @classmethod
    def tree_unflatten(cls, _: None, parts: tuple[Array, Array]) -> "Double":
        self = object.__new__(cls)
        self._known, self._parts = None, tuple(parts)
        return self

    def __repr__(self) -> str:
        return f"Double(shape={self.shape})"


def is_double(node: Any) -> bool:
    return isinstance(node, Double)


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating))


def cast(tree: Tree, dtype: Any) -> Tree:
    """`tree` with its float leaves in `dtype`."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)
