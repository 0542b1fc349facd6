"""Kernels that are a function of the Euclidean distance r = |x - z|."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, namespace
from kgpu.core.checks import Checks, check_choice
from kgpu.core.lockstep import highest
from kgpu.core.pytree import pytree, replace, static
from kgpu.core.sparse import Sparse, entries
from kgpu.kernels.base import (
    AMPLIFICATION_LIMIT,
    FEW_FEATURES,
    Kernel,
    Rounding,
    Sample,
    fold,
    root_of_weights,
)
from kgpu.kernels.dot import inner_products

# At a cusp, a product will not do for distinct rows whose squared distance is below this fraction of their
# squared norms. A larger value means less error, and more tiles that must subtract instead.
CLOSE = 1e-6
# In NumPy, subtract pairs of few features whose rounding a product would amplify more than this, and hold
# about so many differences at a time.
NUMPY_AMPLIFICATION, NUMPY_DIFFERENCES = 100, 1 << 14


class Points(NamedTuple):
    """Centred and scaled rows, with their squared norms. A kernel with a cusp keeps the last two as well."""

    coordinates: Array
    squared_norm: Array
    rows: Array = None
    fingerprint: Array = None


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

    @property
    def takes_sparse(self) -> bool:
        return True

    def formula(self, x: Array, z: Array) -> Array:
        if isinstance(x, Sparse):
            in_x, in_z_only = (
                jnp.where(x.values != 0, x.values - z.at(x.index), 0),
                jnp.where(x.at(z.index) == 0, z.values, 0),
            )
            return self.profile(
                (x.spread(self.weights) * in_x**2).sum() + (z.spread(self.weights) * in_z_only**2).sum()
            )
        return self.profile(
            fold(lambda total, u, v, weight: total + weight * (u - v) ** 2, 0, x, z, self.weights)
        )

    def embed(self, rows: Array, anchors: Array) -> Points:
        coordinates = (rows if isinstance(rows, Sparse) else rows - anchors.mean(axis=0)) * root_of_weights(
            self.weights
        )
        extras = (rows, _fingerprint(rows)) if self.has_cusp else ()
        return Points(coordinates, (entries(coordinates) ** 2).sum(axis=1), *extras)

    def cross(self, A: Points, B: Points) -> Array:
        squared, norms = _squared_distances(A, B)
        if not self.has_cusp:
            return self.profile(squared)
        is_close = squared <= CLOSE * norms
        is_same = is_close & (A.fingerprint[:, None] == B.fingerprint)
        return lax.cond(
            highest((is_close & ~is_same).any()),
            jax.checkpoint(lambda: self.pairwise(A.rows, B.rows)),
            lambda: self.profile(jnp.where(is_same, 0, squared)),
        )

    def in_numpy(self, Z: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        features, centre = Z.shape[1], Z.sum(axis=0, dtype=np.float64, keepdims=True) / max(len(Z), 1)
        points, step = self.embed(Z, centre), max(1, NUMPY_DIFFERENCES // features)
        weights = np.broadcast_to(self.weights, features)
        limit = NUMPY_AMPLIFICATION if features <= FEW_FEATURES else AMPLIFICATION_LIMIT

        def by_subtraction(A: np.ndarray, B: np.ndarray) -> np.ndarray:
            return (A - B) ** 2 @ weights

        def values(X: np.ndarray) -> np.ndarray:
            if len(X) * len(Z) <= step:  # This is as quick, and keeps exact ties.
                return self.profile(by_subtraction(X[:, None], Z))
            squared, norms = _squared_distances(self.embed(X, centre), points)
            if not norms.max(initial=0) <= limit:
                doubtful = np.flatnonzero(~(norms / (1 + squared) <= limit))
                for start in range(0, len(doubtful), step):
                    row, column = np.divmod(doubtful[start : start + step], len(Z))
                    squared[row, column] = by_subtraction(X[row], Z[column])
            return self.profile(squared)

        return values

    def rounding(self, features: Points) -> Rounding:
        norm = features.squared_norm
        amplification = jnp.sqrt(lax.stop_gradient(norm) / CLOSE) if self.has_cusp else 2 * norm
        return Rounding(self.profile(jnp.zeros_like(norm)), 1 + amplification)


def _squared_distances(A: Points, B: Points) -> tuple[Array, Array]:
    """By a product; and each pair's sum of squared norms, to which the rounding is in proportion."""
    norms = A.squared_norm[:, None] + B.squared_norm
    return namespace(norms).maximum(norms - 2 * inner_products(A.coordinates, B.coordinates), 0), norms


def _fingerprint(rows: Array) -> Array:
    """A hash of each row's bits, which tells a row's copies from its near neighbours."""
    if isinstance(rows, Sparse):
        odd = (rows.index.astype(np.uint64) + 1) ** 3 * np.uint64(0x9E3779B97F4A7C15) | 1
        return (lax.bitcast_convert_type(lax.stop_gradient(rows.values), np.uint64) * odd).sum(axis=1)
    kind = np.dtype(f"u{rows.dtype.itemsize}")
    odd = np.random.default_rng(0).integers(np.iinfo(kind).max, size=rows.shape[1], dtype=kind) | 1
    return (lax.bitcast_convert_type(lax.stop_gradient(rows), kind) * odd).sum(axis=1, dtype=kind)


def _root(squared: Array) -> Array:
    """The square root, with derivative 0 rather than NaN at 0."""
    zero = squared == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squared)))


@pytree
class RBF(RadialKernel):
    """k(x, z) = exp(-gamma r^2). `gamma` may have one entry per feature; None is "scale"."""

    gamma: Any = None

    has_numpy = True

    @classmethod
    def from_sigma(cls, sigma: Any) -> Self:
        """k(x, z) = exp(-r^2 / (2 sigma^2))."""
        sigma = Checks().number("sigma", sigma, sign="positive", features=np.size(sigma))
        return cls(1 / (2 * sigma * abs(sigma)))  # A traced sigma < 0 must fail the check on gamma.

    def resolve(self, sample: Sample) -> Self:
        return replace(self, gamma=sample.gamma(self.gamma))

    @property
    def weights(self) -> Array:
        return self.gamma

    def profile(self, squared_distance: Array) -> Array:
        return namespace(squared_distance).exp(-squared_distance)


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
