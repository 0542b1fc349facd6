"""What every kernel offers."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree, constant, is_traced, namespace
from kgpu.core.checks import Checks, is_rounded
from kgpu.core.devices import choices
from kgpu.core.fork import refuse_if_forked
from kgpu.core.placement import is_resident
from kgpu.core.precision import Double, cast
from kgpu.core.pytree import own_fields
from kgpu.core.results import Result, as_result
from kgpu.core.seal import in_float64
from kgpu.core.sparse import Sparse, carried

# Entries of rows x rows x features that a vmapped formula may hold at once: memory against loop overhead.
FORMULA_ENTRIES = 1 << 21
# A formula that folds holds them only for a derivative, and may take this many times more.
FOLDED_ENTRIES = 16
# Rows whose mean stands in for the centre of the data. More would barely shorten the centred rows.
ANCHORS = 64
# Above this amplification of rounding, even a float64 product loses digits that a large C needs.
AMPLIFICATION_LIMIT = 1e6
# Up to this many features, a small problem skips the matrix product: the formula is as fast to run and
# quicker to compile.
FEW_FEATURES = 16
# How far below zero, relative to the largest entry, scaling may leave what should be zero.
ROUNDED_ZERO = 1e-9


class Rounding(NamedTuple):
    """Per row: a product gives k(x, z) to about eps * amplification(x) * sqrt(size(x) * size(z))."""

    size: Array
    amplification: Array


class Sample(NamedTuple):
    """The rows that a kernel is checked against and takes its default scale from."""

    X: Array
    weight: Array
    checks: Checks
    is_training: bool = False

    def gamma(self, gamma: Any, power: float = 1.0, divisor: float = 1.0) -> Array:
        """`gamma`, checked. None is (s / divisor)^power, with s = 1 / (features x variance)."""
        if gamma is None or (isinstance(gamma, str) and gamma == "scale"):
            variance = in_float64(_variance, carried(self.X), self.weight)
            xp = namespace(variance)
            with np.errstate(over="ignore"):
                gamma = (divisor * xp.where(variance > 0, self.X.shape[1] * variance, 1)) ** -power
            self.checks.require(
                xp.isfinite(variance) & (gamma > 0), "the variance of X overflows: scale the data"
            )
        return self.checks.number("gamma", gamma, sign="non-negative", features=self.X.shape[1])

    def is_non_negative(self) -> Array:
        """Whether no row that counts has a negative entry."""
        return in_float64(_is_non_negative, carried(constant(self.X)), constant(self.weight))


def _is_non_negative(X: Array, weight: Array) -> Array:
    return ((X.min(axis=1) >= -ROUNDED_ZERO * X.max()) | (weight == 0)).all()


def _variance(X: Array, weight: Array) -> Array:
    """The weighted variance of all entries."""
    share = weight / weight.sum()
    if isinstance(X, Sparse):  # Mostly zeros, so the mean is small and nothing cancels.
        return share @ (X.values**2).sum(axis=1) / X.width - (share @ X.values.sum(axis=1) / X.width) ** 2
    # Deviations from a real entry make constant data exactly zero. Slabs keep the copies in cache.
    if is_resident(X):  # Compiled, so that no copy of X is made.
        return np.asarray(_compiled_variance(X, weight))
    origin = (X[:, 0] * (namespace(X).cumsum(share > 0) == 1) * (share > 0)).sum(dtype=np.float64)
    step = len(X) if is_traced(X) else max(1, FORMULA_ENTRIES // 32 // X.shape[1])
    slabs = [slice(start, start + step) for start in range(0, len(X), step)]
    with np.errstate(over="ignore", invalid="ignore"):
        mean = origin + sum(share[at] @ (X[at] - origin).mean(axis=1) for at in slabs)
        return sum(share[at] @ ((X[at] - mean) ** 2).mean(axis=1) for at in slabs)


_compiled_variance = jax.jit(_variance)


class Kernel(abc.ABC):
    """A kernel: `kernel(X, Z)` is the cross Gram matrix, `kernel(X)` the square one.

    A subclass needs only `formula`. Data go through `warp` once, giving *rows*; a kernel whose formula
    hides a matrix product also turns rows into *features* with `embed`, and multiplies those in `cross`.
    """

    # `numpy_scalar * kernel` must reach `__rmul__`.
    __array_ufunc__ = None
    # Whether the formula goes through the coordinates with `fold`.
    folds: ClassVar[bool] = False
    # Whether `in_numpy` works, which it does for a family's kernel whose profile goes by `namespace`.
    has_numpy: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.has_numpy = vars(cls).get("has_numpy", False)  # A subclass may have another formula.

    def __post_init__(self) -> None:
        own_fields(self)

    @abc.abstractmethod
    def formula(self, x: Tree, z: Tree) -> Array:
        """k(x, z) for two single rows."""

    def resolve(self, sample: Sample) -> Self:
        """This kernel with its parameters checked, converted to arrays, and defaults fixed from `sample`."""
        return self

    @property
    def interval(self) -> tuple[float, float]:
        """The range of inputs that suits the kernel: the target of `Scaled(..., "range")`."""
        return (-1.0, 1.0)

    @property
    def has_product(self) -> bool:
        """Whether `cross` is faster than the vmapped formula."""
        return False

    @property
    def tolerates_float32(self) -> bool:
        """Whether `rounding` can be trusted to bound the error of `cross` in float32."""
        return False

    @property
    def takes_sparse(self) -> bool:
        """Whether its rows may be `Sparse`."""
        return False

    @property
    def is_indefinite(self) -> bool:
        """Whether it is known to be. Then a fit has many optima, and where it starts matters."""
        return False

    def warp(self, X: Array) -> Tree:
        """The rows that the formula sees."""
        return X

    def embed(self, rows: Tree, anchors: Tree) -> Tree:
        """The features of `rows`. `anchors` are a few typical rows, the same for both sides of `cross`."""
        return rows

    def cross(self, A: Tree, B: Tree) -> Array:
        """The Gram matrix of two sets of features."""
        return self.pairwise(A, B)

    def in_numpy(self, Z: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """From a few rows to their values against Z, without JAX's cost for each call. See `has_numpy`."""
        raise NotImplementedError

    def rounding(self, features: Tree) -> Rounding:
        """The sizes that decide how far rounding moves the result of `cross`."""
        size = jnp.abs(jax.vmap(self.formula)(features, features))
        return Rounding(size, jnp.ones_like(size))

    def pairwise(self, A: Tree, B: Tree) -> Array:
        """The Gram matrix of two sets of rows, straight from the formula."""

        def against_all(x: Tree) -> Array:
            return jax.vmap(lambda z: self.formula(x, z))(B)

        per_row = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(B))
        entries = FORMULA_ENTRIES * (FOLDED_ENTRIES if self.folds else 1)
        batch = 1 << max(entries // per_row, 1).bit_length() - 1
        if batch >= len(jax.tree.leaves(A)[0]):
            return jax.vmap(against_all)(A)
        return lax.map(jax.checkpoint(against_all), A, batch_size=batch)

    def __call__(self, X: Any, Z: Any = None) -> Result:
        """The Gram matrix k(X[i], Z[j]). A `gamma` of None takes its value from Z, or without that from X.

        So `kernel(new, training)` goes with `kernel(training)`.
        """
        checks = Checks()
        kernel, columns = self._admit(*(("X", X) if Z is None else ("Z", Z)), checks)
        if Z is not None and is_rounded(X):
            X = resolution.if_resolved(X, resolution.bears_rounding(kernel, columns))
        rows = columns if Z is None else checks.matrix("X", X, isinstance(columns, Sparse), empty=True)
        if rows.shape[1] != columns.shape[1]:
            raise ValueError(f"X has {rows.shape[1]} features, but Z has {columns.shape[1]}")
        if not rows.shape[0]:
            return as_result(np.zeros((0, columns.shape[0])), X)
        return checks.or_nan(as_result(in_float64(gram_matrix, kernel, rows, columns), X))

    def diag(self, X: Any) -> Result:
        """The diagonal k(X[i], X[i])."""
        checks = Checks()
        return checks.or_nan(as_result(in_float64(_diagonal, *self._admit("X", X, checks)), X))

    def _admit(self, name: str, X: Any, checks: Checks) -> tuple[Self, Double]:
        refuse_if_forked()
        rows = checks.matrix(name, X, None if self.takes_sparse else False)
        if rows.shape[0] > 1:
            checks.resolved(name, X, rows.value)
        return self.resolve(Sample(rows.value, np.ones(rows.shape[0]), checks)), rows

    def __radd__(self, other: Any) -> "Kernel":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # For the built-in `sum`.

    def __add__(self, other: "Kernel") -> "Kernel":
        return algebra.Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: Any) -> "Kernel":
        return algebra.Product(self, other) if isinstance(other, Kernel) else algebra.Multiple(other, self)

    __rmul__ = __mul__


def fold(step: Callable[..., Tree], start: Tree, x: Array, *others: Array) -> Tree:
    """Apply `total = step(total, x_j, *others_j)` for each coordinate j. A scalar counts for every j.

    Under `vmap` this runs several times faster than a reduction over the coordinates, and holds only the
    totals. A kernel whose formula uses it should set `folds`.
    """
    vectors = (x, *(jnp.broadcast_to(other, x.shape) for other in others))
    start = jax.tree.map(lambda total: jnp.asarray(total, x.dtype), start)
    return lax.scan(
        lambda total, entries: (step(total, *entries), None), start, vectors, unroll=choices().coordinates
    )[0]


def anchor_index(count: int) -> np.ndarray:
    """`ANCHORS` row numbers spread over `count` rows."""
    return (np.arange(ANCHORS) * count // ANCHORS).astype(np.int32)


def widest(tree: Tree) -> Tree:
    """`tree` in float64."""
    return cast(tree, jnp.float64)


def root_of_weights(weights: Array) -> Array:
    """The square root. At zero it is tiny instead, so that products of two have the right derivative."""
    return namespace(weights).where(weights == 0, weights + 1e-200, weights) ** 0.5


@jax.jit
def gram_matrix(kernel: Kernel, X: Array, Z: Array) -> Array:
    """k(X[i], Z[j]) for a resolved kernel. Call this inside `in_float64`."""
    rows, others = kernel.warp(widest(X)), kernel.warp(widest(Z))
    if not kernel.has_product:
        return kernel.pairwise(rows, others)
    anchors = jax.tree.map(lambda leaf: lax.stop_gradient(leaf[anchor_index(len(X))]), rows)
    A, B = kernel.embed(rows, anchors), kernel.embed(others, anchors)
    delicate = kernel.rounding(A).amplification.max() > AMPLIFICATION_LIMIT
    return lax.cond(
        delicate, jax.checkpoint(lambda: kernel.pairwise(rows, others)), lambda: kernel.cross(A, B)
    )


@jax.jit
def _diagonal(kernel: Kernel, X: Array) -> Array:
    rows = kernel.warp(widest(X))
    return jax.vmap(kernel.formula)(rows, rows)


# Last, because these modules build on this one.
from kgpu.kernels import algebra, resolution  # noqa: E402
