"""Kernels made of others: sums, products and multiples."""

import abc
from typing import Any, Self

from kgpu.core.arrays import Array, Tree
from kgpu.core.pytree import pytree, replace
from kgpu.kernels.base import Kernel, Rounding, Sample


def resolve_part(kernel: Any, sample: Sample) -> Kernel:
    """Resolve a kernel that is part of another."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a kernel such as kgpu.RBF(), but is {kernel!r}")
    return kernel.resolve(sample)


@pytree
class _Pair(Kernel):
    """Two kernels joined entry by entry. Rows and features are pairs, one half for each."""

    left: Kernel
    right: Kernel

    @abc.abstractmethod
    def join(self, left: Array, right: Array) -> Array: ...

    def formula(self, x: Tree, z: Tree) -> Array:
        return self.join(self.left.formula(x[0], z[0]), self.right.formula(x[1], z[1]))

    def resolve(self, sample: Sample) -> Self:
        return replace(self, left=resolve_part(self.left, sample), right=resolve_part(self.right, sample))

    @property
    def interval(self) -> tuple[float, float]:
        (a, b), (c, d) = self.left.interval, self.right.interval
        return max(a, c), min(b, d)

    @property
    def has_product(self) -> bool:
        return self.left.has_product or self.right.has_product

    @property
    def tolerates_float32(self) -> bool:
        return self.left.tolerates_float32 and self.right.tolerates_float32

    @property
    def is_indefinite(self) -> bool:
        return self.left.is_indefinite or self.right.is_indefinite

    @property
    def takes_sparse(self) -> bool:
        return self.left.takes_sparse and self.right.takes_sparse

    def warp(self, X: Array) -> Tree:
        return self.left.warp(X), self.right.warp(X)

    def embed(self, rows: Tree, anchors: Tree) -> Tree:
        return self.left.embed(rows[0], anchors[0]), self.right.embed(rows[1], anchors[1])

    def cross(self, A: Tree, B: Tree) -> Array:
        return self.join(self.left.cross(A[0], B[0]), self.right.cross(A[1], B[1]))

    def rounding(self, features: Tree) -> Rounding:
        left, right = self.left.rounding(features[0]), self.right.rounding(features[1])
        return Rounding(self.join(left.size, right.size), left.amplification + right.amplification)


@pytree
class Sum(_Pair):
    """k(x, z) = left(x, z) + right(x, z). Written `left + right`."""

    def join(self, left: Array, right: Array) -> Array:
        return left + right


@pytree
class Product(_Pair):
    """k(x, z) = left(x, z) right(x, z). Written `left * right`."""

    def join(self, left: Array, right: Array) -> Array:
        return left * right


class Wrapper(Kernel):
    """A kernel that hands its rows and features to the one inside it."""

    kernel: Kernel

    @property
    def interval(self) -> tuple[float, float]:
        return self.kernel.interval

    @property
    def has_product(self) -> bool:
        return self.kernel.has_product

    @property
    def tolerates_float32(self) -> bool:
        return self.kernel.tolerates_float32

    @property
    def is_indefinite(self) -> bool:
        return self.kernel.is_indefinite

    def embed(self, rows: Tree, anchors: Tree) -> Tree:
        return self.kernel.embed(rows, anchors)


@pytree
class Multiple(Wrapper):
    """k(x, z) = weight kernel(x, z). Written `weight * kernel`."""

    weight: Any
    kernel: Kernel

    def formula(self, x: Tree, z: Tree) -> Array:
        return self.weight * self.kernel.formula(x, z)

    def resolve(self, sample: Sample) -> Self:
        weight = sample.checks.number("a kernel's weight", self.weight, sign="non-negative")
        return replace(self, weight=weight, kernel=resolve_part(self.kernel, sample))

    @property
    def takes_sparse(self) -> bool:
        return self.kernel.takes_sparse

    def warp(self, X: Array) -> Tree:
        return self.kernel.warp(X)

    def cross(self, A: Tree, B: Tree) -> Array:
        return self.weight * self.kernel.cross(A, B)

    def rounding(self, features: Tree) -> Rounding:
        inner = self.kernel.rounding(features)
        return inner._replace(size=self.weight * inner.size)
