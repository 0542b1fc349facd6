"""Which kind of `Space` suits a kernel and its data, and how each is built."""

import enum
from typing import Any

import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array, constant, is_traced
from kgpu.core.compile import program
from kgpu.core.devices import device_memory
from kgpu.core.placement import fetch, to_host
from kgpu.core.pytree import replace
from kgpu.core.sparse import Sparse
from kgpu.gram.operator import Gram
from kgpu.kernels.base import Kernel, root_of_weights
from kgpu.kernels.dot import Linear
from kgpu.kernels.precomputed import Precomputed
from kgpu.kernels.radial import RBF
from kgpu.spectral.basis import select
from kgpu.spectral.indefinite import OVERSAMPLING, project
from kgpu.spectral.rounding import column_signals, sample_of
from kgpu.spectral.space import Limits, Space, Spanned, Whole
from kgpu.spectral.spectrum import EPS

# What stands in for a weight of zero that is differentiated, relative to the largest.
LEAST_WEIGHT = 1e-12
# Square matrices, matrices of rows by basis vectors, and copies of dense rows, that a fit holds at once.
SQUARES, SLABS, COPIES = 5, 2, 4
# Up to this many columns, or one for this many rows, they are decomposed as quickly as their Gram matrix.
FEW_COLUMNS, ROWS_PER_COLUMN = 64, 8
# Where the columns' ranges differ by this factor, a Gram matrix has lost half the digits of the least.
UNEVEN = 1e4
# A negative eigenvalue of this share of the largest is not rounding, even that of float32.
NEGATIVE = 1e-5


class Route(enum.Enum):
    EXACT = enum.auto()
    PIVOTED = enum.auto()
    INDEFINITE = enum.auto()
    PRIMAL = enum.auto()

    @classmethod
    def of(cls, kernel: Kernel, X: Array, rows: np.ndarray, basis: int | None, is_centred: bool) -> "Route":
        """For a fit of these rows. Where X is traced, only its shape has a say."""
        kernel, X = constant((kernel, X))
        if isinstance(kernel, Linear):
            width = X.shape[1]
            most = min(max(FEW_COLUMNS, len(rows) // ROWS_PER_COLUMN), len(rows), basis or width)
            if (width <= most and not isinstance(X, Sparse)) or (
                cls.PRIMAL.bytes(len(rows), width, basis) <= device_memory() and _is_uneven(X, is_centred)
            ):
                return cls.PRIMAL
        if basis is None:
            return cls.EXACT
        return cls.INDEFINITE if _is_indefinite(kernel, X, rows) else cls.PIVOTED

    def side(self, rows: int, width: int, basis: int | None) -> int:
        """Of the space's matrix."""
        return min(rows, basis or rows, width if self is Route.PRIMAL else rows)

    def bytes(self, rows: int, width: int, basis: int | None) -> int:
        """About what a fit holds at once."""
        side = self.side(rows, width, basis)
        extra = {
            Route.EXACT: 0,
            Route.PIVOTED: SLABS * side * rows,
            Route.INDEFINITE: (SLABS + 1) * side * rows + (OVERSAMPLING * side) ** 2,
            Route.PRIMAL: COPIES * width * rows,
        }
        return 8 * (SQUARES * side**2 + extra[self])


def _is_uneven(X: Any, is_centred: bool) -> bool:
    if is_traced(X):
        return False
    if isinstance(X, Sparse):
        matrix = X.to_scipy()
        low, high = matrix.min(axis=0).toarray(), matrix.max(axis=0).toarray()
    else:
        low, high = (to_host(end).astype(np.float64) for end in (X.min(axis=0), X.max(axis=0)))
    with np.errstate(over="ignore"):
        span = high - low
    size = span if is_centred and not isinstance(X, Sparse) else np.maximum(high, -low)
    return bool(size.max() / UNEVEN > span.min(where=span > 0, initial=np.inf))


def _is_indefinite(kernel: Kernel, X: Array, rows: np.ndarray) -> bool:
    """Whether the kernel says so, or a few of the rows show it."""
    if kernel.is_indefinite or isinstance(kernel, Linear | RBF) or is_traced(kernel, X):
        return kernel.is_indefinite
    index = sample_of(rows)
    sample = fetch(X, index)
    K = np.asarray(sample[:, index] if isinstance(kernel, Precomputed) else kernel(sample), np.float64)
    values = np.linalg.eigvalsh(np.where(np.isfinite(K).all(), K, 0))
    return bool(values[0] < -NEGATIVE * values[-1])


@program(static_argnums=(0, 1, 2))
def make_space(
    route: Route,
    is_centred: bool,
    basis: int,
    gram: Gram,
    rows: Array,
    weight: Array,
    weight_moves: Array,
    unit: Array,
    probes: Array,
) -> tuple[Space, Array, Array]:
    """The space of these rows; whether it is finite (if not, its matrix is zero); and `Gram.careful`.

    `unit` is that of the kernel values' rounding. A precomputed kernel has no `probes`.
    """
    gram, root, share = gram.surveyed(), root_of_weights(weight), is_centred * weight / weight.sum()
    if probes is None:  # Any eigenvalue might be a column's, but most are not.
        signals = jnp.array([0, jnp.inf])
    else:
        signals = constant(weight.sum()) * column_signals(constant(gram.kernel), probes)
    zero = np.float64(0)
    space: Space
    if route is Route.EXACT:
        # Eigenvectors are too coarse to carry a derivative through the root of a zero.
        root = root_of_weights(weight + constant(weight_moves * (weight == 0) * LEAST_WEIGHT * weight.max()))
        K = gram.block(rows, gram.careful)
        mean = K @ share
        matrix = root[:, None] * (K - (mean[:, None] + mean) + mean @ share) * root
        space = Whole(
            matrix,
            root,
            mean,
            Limits(_noise(constant(K), constant(weight), unit), zero, signals, zero),
            share,
        )
    elif route is Route.PIVOTED:
        found = select(gram, rows, weight, basis, unit)
        mean = found.features @ share
        features = (found.features - mean[:, None]) * root
        limits = Limits(zero, found.missed, signals, found.negative)
        space = Spanned(
            features @ features.T, root, mean, limits, features, found.factor, found.rows, found.is_used
        )
    else:
        space = project(gram, rows, weight, root, share, basis, unit, signals)
    is_finite = jnp.isfinite(space.mean.sum() + jnp.trace(space.matrix) + gram.errors(rows).reach.sum())
    return replace(space, matrix=jnp.where(is_finite, space.matrix, 0)), is_finite, gram.careful


def _noise(K: Array, weight: Array, unit: Array) -> Array:
    """Four units of float64 on the trace; or if K came rounded, one of its units on its Frobenius norm."""
    diagonal = weight * jnp.abs(jnp.diagonal(K))
    # The second term is for a few rows, whose errors of several units do not average out.
    rounded = jnp.sqrt(weight @ (K**2 * weight).sum(axis=1)) + 8 * diagonal.max()
    return jnp.where(unit > EPS, unit * rounded, 4 * EPS * diagonal.sum())
