"""Kernels that are a function of the Euclidean distance r = |x - z|."""

import abc
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.checks import Checks, check_choice
from kgpu.core.pytree import pytree, replace, static
from kgpu.kernels.base import Kernel, Rounding, Sample, fold
from kgpu.kernels.dot import inner_products

# A squared distance below this many roundings of the squared norms is a point's distance to itself.
ZERO_DISTANCE_ULPS = 8


class Points(NamedTuple):
    """Centred and scaled rows, with their squared norms."""

    coordinates: Array
    squared_norm: Array


class RadialKernel(Kernel):
    """k(x, z) = profile(sum_j weight_j (x_j - z_j)^2).

    The weights should make the profile change over distances near one, which `rounding` assumes.
    """

    folds = True

    @property
    @abc.abstractmethod
    def weights(self) -> Array:
        """One weight, or one per feature."""

    @abc.abstractmethod
    def profile(self, squared_distance: Array) -> Array: ...

    @property
    def has_cusp(self) -> bool:
        """Whether the profile is steep at zero, where it takes the square root of any rounding."""
        return False

    @property
    def has_product(self) -> bool:
        return True

    @property
    def tolerates_float32(self) -> bool:
        return not self.has_cusp

    def formula(self, x: Array, z: Array) -> Array:
        return self.profile(
            fold(lambda total, u, v, weight: total + weight * (u - v) ** 2, 0, x, z, self.weights)
        )

    def embed(self, rows: Array, anchors: Array) -> Points:
        coordinates = (rows - anchors.mean(axis=0)) * self.weights**0.5
        return Points(coordinates, (coordinates * coordinates).sum(axis=1))

    def cross(self, A: Points, B: Points) -> Array:
        norms = A.squared_norm[:, None] + B.squared_norm
        squared = norms - 2 * inner_products(A.coordinates, B.coordinates)
        if self.has_cusp:
            noise = ZERO_DISTANCE_ULPS * jnp.finfo(squared.dtype).eps * norms
            return self.profile(jnp.where(squared > noise, squared, 0))
        return self.profile(jnp.maximum(squared, 0))

    def rounding(self, features: Points) -> Rounding:
        return Rounding(self.profile(jnp.zeros_like(features.squared_norm)), 1 + 2 * features.squared_norm)


def _root(squared: Array) -> Array:
    """The square root, with derivative 0 rather than NaN at 0."""
    zero = squared == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squared)))


@pytree
class RBF(RadialKernel):
    """k(x, z) = exp(-gamma r^2). `gamma` may have one entry per feature; None is "scale"."""

    gamma: Any = None

    @classmethod
    def from_sigma(cls, sigma: Any) -> Self:
        """k(x, z) = exp(-r^2 / (2 sigma^2))."""
        sigma = Checks().number("sigma", sigma, sign="positive", features=np.size(sigma))
        return cls(1 / (2 * sigma**2))

    def resolve(self, sample: Sample) -> Self:
        return replace(self, gamma=sample.gamma(self.gamma))

    @property
    def weights(self) -> Array:
        return self.gamma

    def profile(self, squared_distance: Array) -> Array:
        return jnp.exp(-squared_distance)


@pytree
class Exponential(RadialKernel):
    """k(x, z) = exp(-gamma r). `gamma` may have one entry per feature; None is the root of "scale"."""

    gamma: Any = None

    def resolve(self, sample: Sample) -> Self:
        return replace(self, gamma=sample.gamma(self.gamma, power=0.5))

    @property
    def weights(self) -> Array:
        return self.gamma**2

    @property
    def has_cusp(self) -> bool:
        return True

    def profile(self, squared_distance: Array) -> Array:
        return jnp.exp(-_root(squared_distance))


@pytree
class Matern(RadialKernel):
    """With s = sqrt(2 nu gamma) r, k is exp(-s) times 1, 1 + s or 1 + s + s^2/3 for nu = 0.5, 1.5 or 2.5."""

    gamma: Any = None
    nu: float = static(default=1.5)

    def resolve(self, sample: Sample) -> Self:
        check_choice("nu", self.nu, (0.5, 1.5, 2.5))
        return replace(self, gamma=sample.gamma(self.gamma), nu=float(self.nu))

    @property
    def weights(self) -> Array:
        return 2 * self.nu * self.gamma

    @property
    def has_cusp(self) -> bool:
        return self.nu == 0.5

    def profile(self, squared_distance: Array) -> Array:
        s = _root(squared_distance)
        return sum([1, s, squared_distance / 3][: round(self.nu + 0.5)]) * jnp.exp(-s)


@pytree
class InverseMultiquadric(RadialKernel):
    """k(x, z) = 1 / sqrt(r^2 + c^2)."""

    c: Any = 1.0

    def resolve(self, sample: Sample) -> Self:
        return replace(self, c=sample.checks.number("c", self.c, sign="positive"))

    @property
    def weights(self) -> Array:
        return 1 / self.c**2

    def profile(self, squared_distance: Array) -> Array:
        return lax.rsqrt(squared_distance + 1) / self.c
