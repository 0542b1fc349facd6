"""A Gram matrix that the user has computed."""

from typing import Any, Self

import numpy as np

from kgpu.core.arrays import Array, constant, namespace, pad_rows, size_class
from kgpu.core.checks import Checks
from kgpu.core.placement import aligned_view
from kgpu.core.pytree import pytree, static
from kgpu.core.results import Result, as_result
from kgpu.core.seal import in_float64
from kgpu.core.sparse import carried
from kgpu.kernels.algebra import resolve_part
from kgpu.kernels.base import Kernel, Sample, widest

# How far a Gram matrix may be from its transpose, relative to its largest entry. It allows for one that
# was computed in low precision. Within the second limit, it need not be averaged with its transpose.
ASYMMETRY_LIMIT, NEGLIGIBLE_ASYMMETRY = 1e-3, 1e-13
# The first is checked on a grid of about this many rows and columns, and on so many whole rows.
GRID_ROWS, WHOLE_ROWS = 256, 16
# The second is checked on every entry, so many at a time, which stay in the cache.
SLAB_ENTRIES = 1 << 19
# A larger matrix is read where it lies. That saves a copy, but each size is then a program of its own.
MOST_COPIED_ROWS = 4096


@pytree
class Precomputed(Kernel):
    """X is the Gram matrix: training by training rows to fit, new by training rows to predict."""

    def resolve(self, sample: Sample) -> Self:
        raise ValueError("Precomputed cannot be part of another kernel: combine the Gram matrices instead")

    def formula(self, x: Array, z: Array) -> Array:
        raise TypeError("Precomputed has no formula")

    def __call__(self, X: Any, Z: Any = None) -> Result:
        """X itself."""
        return as_result(Checks().matrix("X", X).value, X)

    def diag(self, X: Any) -> Result:
        """The diagonal of X."""
        return as_result(Checks().matrix("X", X).value.diagonal(), X)


@pytree
class Lookup(Kernel):
    """k(i, j) = matrix[i, j], on row numbers: the form in which solvers see a precomputed kernel."""

    values: Array  # the matrix, flattened
    first: int = static()  # where it begins in `values`
    side: int = static()
    is_symmetric: bool = static()  # whether it is known to be

    def __post_init__(self) -> None:
        """The matrix is not copied: no model keeps it."""

    @classmethod
    def of(cls, K: Array) -> Self:
        is_known = isinstance(K, np.ndarray)
        K = K.T if is_known and K.flags.f_contiguous else K
        is_symmetric = is_known and _equals_its_transpose(K)
        if is_known and len(K) > MOST_COPIED_ROWS:
            return cls(*aligned_view(K), len(K), is_symmetric)
        size = size_class(len(K))
        return cls(pad_rows(K, size, size).ravel(), 0, size, is_symmetric)

    def formula(self, x: Array, z: Array) -> Array:
        def entry(row: Array, column: Array) -> Array:
            place = self.first + row.astype(np.int64) * self.side + column
            return widest(self.values.at[place].get(mode="promise_in_bounds", wrap_negative_indices=False))

        # The solvers rely on symmetry.
        return entry(x, z) if self.is_symmetric else (entry(x, z) + entry(z, x)) / 2

    def product(self, vector: Array) -> Array:
        """The matrix times a dense vector. By tiles, each would have a cotangent as large as the matrix."""
        matrix = widest(self.values[self.first : self.first + self.side**2]).reshape(self.side, self.side)
        return (matrix @ vector + vector @ matrix) / 2


def resolve_for_fit(kernel: Any, sample: Sample) -> Kernel:
    """Check a learner's kernel against its training data, and fix its defaults."""
    if not isinstance(kernel, Precomputed):
        return resolve_part(kernel, sample)
    K = sample.X
    if K.shape[0] != K.shape[1]:
        raise ValueError(f"with Precomputed, X must be a square Gram matrix, but has shape {K.shape}")
    is_symmetric = in_float64(_looks_symmetric, carried(constant(K)))
    sample.checks.require(is_symmetric, "with Precomputed, X must be a symmetric Gram matrix")
    return kernel


def _looks_symmetric(K: Array) -> Array:
    fine, coarse = (slice(None, None, max(1, len(K) // rows)) for rows in (GRID_ROWS, WHOLE_ROWS))
    xp, grid, band = namespace(K), K[fine, fine], K[coarse]
    worst = xp.maximum(abs(grid - grid.T).max(), abs(band - K[:, coarse].T).max())
    return worst <= ASYMMETRY_LIMIT * xp.maximum(abs(grid).max(), abs(band).max())


def _equals_its_transpose(K: np.ndarray) -> bool:
    """Whether K v is K' v for a random v. That takes one pass, in the order of memory."""
    probe, step = np.random.default_rng(0).normal(size=len(K)), max(1, SLAB_ENTRIES // len(K))
    right, left = np.zeros(len(K)), np.zeros(len(K))
    with np.errstate(all="ignore"):
        for start in range(0, len(K), step):
            slab = K[start : start + step].astype(np.float64, copy=False)
            right[start : start + step] = slab @ probe
            left += probe[start : start + step] @ slab
        return bool(abs(right - left).max() <= NEGLIGIBLE_ASYMMETRY * abs(right).max())
