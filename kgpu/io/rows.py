"""Sparse rows from a file, in a model's own form."""

__lazy_modules__ = ["scipy.sparse"]

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from kgpu.core.sparse import Sparse

# A model pads its rows to the longest, so a small file could ask for any amount of memory. The padded rows
# may have this many times the entries that are stored, or the allowance if that is more.
MOST_PADDING, ALLOWANCE = 1000, 1 << 26


def csr(values: np.ndarray, indices: np.ndarray, starts: np.ndarray, width: int) -> Any:
    return csr_array((values, indices, starts), (len(starts) - 1, width))


def check_padding(matrix: Any, length: int) -> None:
    """Refuse to hold these rows with `length` entries each, if that is out of all proportion."""
    rows = matrix.shape[0]
    if rows * length > max(MOST_PADDING * matrix.nnz, ALLOWANCE):
        raise ValueError(
            f"its sparse rows are too uneven: {rows:,} rows with {matrix.nnz:,} entries in all "
            f"would be padded to {length:,} each"
        )


def padded(matrix: Any) -> Sparse:
    """A CSR matrix, which may have no rows."""
    check_padding(matrix, int(np.diff(matrix.indptr).max(initial=0)))
    return Sparse.of(matrix) if matrix.shape[0] else Sparse.of(type(matrix)((1, matrix.shape[1])))[:0]
