"""The type in which a result reaches the caller."""

import contextvars
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from kgpu.core.arrays import Array, is_traced, is_transforming, untraced
from kgpu.core.fork import is_forked
from kgpu.core.precision import default_float

type Result = jax.Array | np.ndarray

_wants_numpy = contextvars.ContextVar("wants_numpy", default=False)


def on_host(method: Callable[..., Array], *args: Any) -> Array:
    """A model's method, for a caller that will go on in NumPy. A known result need not be a JAX array."""
    token = _wants_numpy.set(True)
    try:
        return method(*args)
    finally:
        _wants_numpy.reset(token)


def is_from_jax(X: Any) -> bool:
    """Whether the caller gave these rows as a JAX array."""
    return isinstance(X, jax.Array) or getattr(X, "is_from_jax", False)


def as_result(array: Array, X: Any) -> Result:
    """`array`, which was computed from the rows X, without compiling anything.

    It is a JAX array of the caller's float type if X is one, under a transformation, and with x64 on.
    Otherwise JAX would round it, so it is NumPy's float64.
    """
    if is_traced(array):
        return array
    is_jax = is_from_jax(X) or is_transforming() or jax.enable_x64.value
    if not is_jax or _wants_numpy.get() or is_forked():
        return np.require(array, np.float64, ["W"])
    with np.errstate(over="ignore"), untraced():
        return jax.device_put(np.array(array, default_float()))
