"""Kernels that are a sum or product over coordinates, with no matrix product inside."""

import math
import warnings
from typing import Any, Self

import jax
import jax.numpy as jnp

from kgpu.core.arrays import Array, is_traced
from kgpu.core.checks import check_integer
from kgpu.core.pytree import pytree, replace, static
from kgpu.kernels.base import Kernel, Sample, fold


class CoordinateKernel(Kernel):
    """A kernel whose formula is a `fold` over the coordinates."""

    folds = True


@pytree
class Laplacian(CoordinateKernel):
    """k(x, z) = exp(-sum_j gamma_j |x_j - z_j|). A `gamma` of None is sqrt("scale" / features)."""

    gamma: Any = None

    def resolve(self, sample: Sample) -> Self:
        return replace(self, gamma=sample.gamma(self.gamma, power=0.5, divisor=sample.X.shape[1]))

    def formula(self, x: Array, z: Array) -> Array:
        return jnp.exp(
            -fold(lambda total, u, v, gamma: total + gamma * _magnitude(u - v), 0, x, z, self.gamma)
        )


@pytree
class ChiSquared(CoordinateKernel):
    """k(x, z) = exp(-sum_j gamma_j (x_j - z_j)^2 / (x_j + z_j)), for inputs >= 0."""

    gamma: Any = 1.0

    def resolve(self, sample: Sample) -> Self:
        sample.checks.require(
            sample.is_non_negative(),
            'X has negative values, which ChiSquared does not allow: try Scaled(learner, "range")',
        )
        gamma = sample.checks.number("gamma", self.gamma, sign="non-negative", features=sample.X.shape[1])
        return replace(self, gamma=gamma)

    @property
    def interval(self) -> tuple[float, float]:
        return (0.0, 1.0)

    def formula(self, x: Array, z: Array) -> Array:
        def add(total: Array, u: Array, v: Array, gamma: Array) -> Array:
            # Magnitudes keep the value in [0, 1] for new rows that fall a little below the training range.
            both = jnp.abs(u) + jnp.abs(v)
            return total + gamma * (u - v) ** 2 / jnp.where(both > 0, both, 1)

        return jnp.exp(-fold(add, 0, x, z, self.gamma))


class _SplineKernel(CoordinateKernel):
    """A kernel made of splines with knots all over [0, inf)."""

    order: int

    def resolve(self, sample: Sample) -> Self:
        check_integer("order", self.order, 1)
        message = (
            f"X has negative values, but {type(self).__name__} is positive semi-definite only for "
            'inputs >= 0: try Scaled(learner, "range")'
        )
        if sample.is_training:
            sample.checks.require(sample.is_non_negative(), message)
        elif not is_traced(allowed := sample.is_non_negative()) and not allowed:
            warnings.warn(message, stacklevel=4)  # The values are still those of the formula.
        return self

    @property
    def interval(self) -> tuple[float, float]:
        return (0.0, 1.0)


@pytree
class Spline(_SplineKernel):
    """k(x, z) = prod_j S(x_j, z_j), for inputs >= 0.

    S(u, v) = sum_{k=0..order} (uv)^k + the integral over s in [0, min(u, v)] of ((u - s)(v - s))^order.
    """

    order: int = static(default=1)

    def formula(self, x: Array, z: Array) -> Array:
        return fold(lambda total, u, v: total * (1 + _spline_terms(u, v, self.order)), 1, x, z)


@pytree
class ANOVA(_SplineKernel):
    """k(x, z) = sum_{k=0..order} e_k(g), for inputs >= 0.

    e_k is the elementary symmetric polynomial, and g_j is the first-order spline of coordinate j, less 1.
    """

    order: int = static(default=2)

    def formula(self, x: Array, z: Array) -> Array:
        # The recurrence adds only non-negative terms; Newton's identities would cancel.
        def extend(sums: list[Array], u: Array, v: Array) -> list[Array]:
            g = _spline_terms(u, v, 1)
            return [total + g * lower for total, lower in zip(sums, [1, *sums], strict=False)]

        return 1 + sum(fold(extend, [0] * min(self.order, len(x)), x, z))


@pytree
class BSpline(CoordinateKernel):
    """k(x, z) = prod_j B(x_j - z_j) / B(0), with B the centred B-spline of degree 2 order + 1."""

    order: int = static(default=1)

    def resolve(self, sample: Sample) -> Self:
        check_integer("order", self.order, 0)
        return self

    def formula(self, x: Array, z: Array) -> Array:
        p = int(self.order)
        # Only the terms of the near half of the support: the full sum cancels badly.
        terms = [((-1) ** k * math.comb(2 * p + 2, k), p + 1 - k) for k in range(p + 1)]
        peak = sum(factor * reach ** (2 * p + 1) for factor, reach in terms)

        def multiply(total: Array, u: Array, v: Array) -> Array:
            apart = _magnitude(u - v)
            return total * sum(
                factor / peak * jnp.maximum(reach - apart, 0) ** (2 * p + 1) for factor, reach in terms
            )

        return fold(multiply, 1, x, z)


@pytree
class Fourier(CoordinateKernel):
    """k(x, z) = prod_j (1 + 2 sum_{k=1..order} cos k(x_j - z_j)) / (2 order + 1)."""

    order: int = static(default=2)

    def resolve(self, sample: Sample) -> Self:
        check_integer("order", self.order, 1)
        return self

    @property
    def interval(self) -> tuple[float, float]:
        return (-math.pi / 2, math.pi / 2)

    def formula(self, x: Array, z: Array) -> Array:
        def multiply(total: Array, cos_u: Array, cos_v: Array, sin_u: Array, sin_v: Array) -> Array:
            first = cos_u * cos_v + sin_u * sin_v
            waves = [1, first]
            for _ in range(self.order - 1):
                waves.append(2 * first * waves[-1] - waves[-2])
            return total * (2 * sum(waves) - 1) / (2 * self.order + 1)

        # By the angle sum and Chebyshev's recurrence, cosines are taken per row, not per pair of rows.
        return fold(multiply, 1, jnp.cos(x), jnp.cos(z), jnp.sin(x), jnp.sin(z))


@jax.custom_jvp
def _magnitude(t: Array) -> Array:
    """|t|, with derivative 0 at 0."""
    return jnp.abs(t)


_magnitude.defjvps(lambda change, _, t: change * jnp.sign(t))


def _spline_terms(u: Array, v: Array, order: int) -> Array:
    """S(u, v) - 1."""
    order, least, apart = int(order), jnp.minimum(u, v), _magnitude(u - v)
    powers = sum((u * v) ** k for k in range(1, order + 1))
    return powers + sum(
        math.comb(order, k) / (order + k + 1) * least ** (order + k + 1) * apart ** (order - k)
        for k in range(order + 1)
    )
