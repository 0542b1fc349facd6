"""Kernels that are a function of the dot product."""

import abc
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, namespace
from kgpu.core.checks import check_integer
from kgpu.core.pytree import pytree, replace, static
from kgpu.core.sparse import Sparse, entries, sparse_products
from kgpu.kernels.base import Kernel, Rounding, Sample, root_of_weights


def inner_products(A: Array, B: Array) -> Array:
    """A B', at the full precision of the type."""
    if isinstance(A, Sparse):
        return sparse_products(A, B)
    if isinstance(A, np.ndarray) and isinstance(B, np.ndarray):
        return A @ B.T
    return lax.dot_general(A, B, (((1,), (1,)), ((), ())), precision=lax.Precision.HIGHEST)


class DotProductKernel(Kernel):
    """k(x, z) = profile(sum_j weight_j x_j z_j)."""

    @property
    @abc.abstractmethod
    def weights(self) -> Array:
        """One weight, or one per feature."""

    @abc.abstractmethod
    def profile(self, product: Array) -> Array: ...

    @abc.abstractmethod
    def rounding_at(self, squared_norm: Array) -> Rounding: ...

    @property
    def has_product(self) -> bool:
        return True

    @property
    def tolerates_float32(self) -> bool:
        return True

    @property
    def takes_sparse(self) -> bool:
        return True

    def formula(self, x: Array, z: Array) -> Array:
        if isinstance(x, Sparse):
            return self.profile(((x * self.weights).values * z.at(x.index)).sum())
        return self.profile(jnp.dot(self.weights * x, z, precision=lax.Precision.HIGHEST))

    def embed(self, rows: Array, anchors: Array) -> Array:
        return rows * root_of_weights(self.weights)

    def cross(self, A: Array, B: Array) -> Array:
        return self.profile(inner_products(A, B))

    def in_numpy(self, Z: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        columns = Z.astype(np.float64, copy=False).T
        return lambda X: self.profile((X * self.weights) @ columns)

    def rounding(self, features: Array) -> Rounding:
        return self.rounding_at((entries(features) ** 2).sum(axis=1))


@pytree
class Linear(DotProductKernel):
    """k(x, z) = x.z."""

    @property
    def weights(self) -> Array:
        return 1.0

    def profile(self, product: Array) -> Array:
        return product

    def rounding_at(self, squared_norm: Array) -> Rounding:
        return Rounding(squared_norm, jnp.ones_like(squared_norm))


class _AffineKernel(DotProductKernel):
    """A function of gamma x.z + coef0."""

    gamma: Any
    coef0: Any

    @property
    def weights(self) -> Array:
        return self.gamma

    def resolve_affine(self, sample: Sample) -> Self:
        return replace(self, gamma=sample.gamma(self.gamma), coef0=sample.checks.number("coef0", self.coef0))


@pytree
class Polynomial(_AffineKernel):
    """k(x, z) = (gamma x.z + coef0)^degree. `gamma` may have one entry per feature; None is "scale"."""

    degree: int = static(default=3)
    gamma: Any = None
    coef0: Any = 1.0

    has_numpy = True

    def resolve(self, sample: Sample) -> Self:
        check_integer("degree", self.degree, 0)
        return self.resolve_affine(sample)

    def profile(self, product: Array) -> Array:
        base, degree = product + self.coef0, int(self.degree)
        if isinstance(base, np.ndarray):  # NumPy takes fifty times as long over a negative base.
            return np.copysign(abs(base) ** degree, base if degree % 2 else 1)
        return base**degree

    def rounding_at(self, squared_norm: Array) -> Rounding:
        size = lax.integer_pow(squared_norm + jnp.abs(self.coef0), int(self.degree))
        return Rounding(size, jnp.full_like(size, max(self.degree, 1)))


@pytree
class Sigmoid(_AffineKernel):
    """k(x, z) = tanh(gamma x.z + coef0). It is indefinite: a fit ends at a local optimum."""

    gamma: Any = None
    coef0: Any = 0.0

    has_numpy = True

    def resolve(self, sample: Sample) -> Self:
        return self.resolve_affine(sample)

    @property
    def is_indefinite(self) -> bool:
        return True

    def profile(self, product: Array) -> Array:
        return namespace(product).tanh(product + self.coef0)

    def rounding_at(self, squared_norm: Array) -> Rounding:
        # XLA's float32 tanh is itself good to only a few ulp.
        return Rounding(2 + squared_norm + jnp.abs(self.coef0), jnp.ones_like(squared_norm))
