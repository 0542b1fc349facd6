"""Kernels from the user's own functions."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array, Tree, constant, is_traced, namespace, pad_with_last, size_class
from kgpu.core.checks import Checks
from kgpu.core.placement import is_resident, to_host
from kgpu.core.pytree import pytree, replace, static
from kgpu.core.seal import in_float64
from kgpu.core.sparse import carried
from kgpu.kernels.algebra import Wrapper, resolve_part
from kgpu.kernels.base import Kernel, Rounding, Sample, widest

# How far a row's features may move with its company, relative to the largest. It allows for short floats.
ROW_TOLERANCE = 1e-2


@pytree
class Custom(Kernel):
    """k(x, z) = fn(params, x, z), for a JAX function of two single rows.

    `params` is any pytree of arrays. Anything that is traced must be in it, not captured by `fn`.
    """

    fn: Callable[[Any, Array, Array], Array] = static()
    params: Any = None

    def resolve(self, sample: Sample) -> Self:
        return replace(self, params=_checked_params(self.fn, self.params, sample.checks))

    def formula(self, x: Array, z: Array) -> Array:
        value = jnp.asarray(self.fn(self.params, x, z), x.dtype)
        if value.ndim:
            raise ValueError(f"fn must return one number for two rows, but returned shape {value.shape}")
        return value


@pytree
class Warped(Wrapper):
    """k(X, Z) = kernel(fn(params, X), fn(params, Z)): a deep kernel.

    `fn` maps a matrix of rows to a matrix of features, and must treat each row on its own.
    """

    kernel: Kernel
    fn: Callable[[Any, Array], Array] = static()
    params: Any = None

    def resolve(self, sample: Sample) -> Self:
        owned = _checked_params(self.fn, self.params, sample.checks)
        params, X = constant((owned, sample.X))
        features = self._features(params, X)
        sample.checks.require(namespace(features).isfinite(features), "fn of Warped gives NaN or infinity")
        if isinstance(features, np.ndarray) and isinstance(X, np.ndarray):
            alone = self._features(params, np.broadcast_to(X[-1], X.shape))[0]
            sample.checks.require(
                abs(alone - features[-1]) <= ROW_TOLERANCE * abs(features).max(),
                "fn of Warped must treat each row on its own, but a row's features depend on the other rows "
                "or on its place: keep any statistics of the data in params, and turn off dropout",
            )
        if is_traced(owned, sample.X) and _takes_defaults(self.kernel):  # They have derivatives too.
            features = self._features(owned, sample.X)
        return replace(self, params=owned, kernel=resolve_part(self.kernel, sample._replace(X=features)))

    def _features(self, params: Tree, X: Array) -> Array:
        padded = carried(X if is_resident(X) else pad_with_last(X, size_class(len(X))))
        features = in_float64(_apply, self.fn, params, padded)
        return (features if is_traced(features) else to_host(features))[: len(X)]

    def formula(self, x: Tree, z: Tree) -> Array:
        return self.kernel.formula(x, z)

    def warp(self, X: Array) -> Tree:
        return self.kernel.warp(_apply(self.fn, self.params, X))

    def cross(self, A: Tree, B: Tree) -> Array:
        return self.kernel.cross(A, B)

    def rounding(self, features: Tree) -> Rounding:
        return self.kernel.rounding(features)


@jax.jit(static_argnums=0)
def _apply(fn: Callable[[Any, Array], Array], params: Any, X: Array) -> Array:
    X = widest(X)
    features = jnp.asarray(fn(params, X), X.dtype)
    if features.ndim != 2 or len(features) != len(X):
        raise ValueError(
            f"fn of Warped must return a 2-D array, a row for each row, but gave {features.shape}"
        )
    return features


def _takes_defaults(kernel: Any) -> bool:
    """Whether a parameter is left to be taken from the data."""
    return isinstance(kernel, Kernel) and any(
        value is None or isinstance(value, str) or _takes_defaults(value) for value in vars(kernel).values()
    )


def _checked_params(fn: Any, params: Any, checks: Checks) -> Tree:
    """`params`, with its NumPy arrays copied so that a model does not change when they do."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, but is {fn!r}")
    for leaf in jax.tree.leaves(params):
        if not (hasattr(leaf, "dtype") or isinstance(leaf, int | float)):
            raise TypeError(f"params must hold only numbers and arrays, but holds {leaf!r}")
        if isinstance(leaf, float) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)):
            checks.require(~namespace(leaf).isnan(leaf), "params contains NaN")
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, params)
