"""Checked input, as float64 NumPy arrays."""

from typing import Any

import numpy as np

from kgpu.core.arrays import is_traced
from kgpu.core.checks import Checks
from kgpu.core.labels import encode

# Entries that a dense result may have (2 GiB): the size of a lesson against a machine that swaps.
MOST_ENTRIES = 1 << 28


def require_known(*values: Any) -> None:
    """Refuse traced values, which NumPy cannot take."""
    if is_traced(values):
        raise TypeError("kgpu.theory computes with NumPy, so call it outside jit, vmap and grad")


def require_room(name: str, entries: float, advice: str) -> None:
    """Refuse a result that is too large, before any of it is made."""
    if entries > MOST_ENTRIES:
        raise ValueError(f"{name} is too large, with more than {MOST_ENTRIES:,} entries: {advice}")


def as_rows(X: Any) -> np.ndarray:
    """X as a finite matrix."""
    require_known(X)
    return np.asarray(Checks().matrix("X", X).value, np.float64)


def as_signs(y: Any, rows: int, classes: Any = None) -> np.ndarray:
    """+1 for the later of two sorted classes, and -1 for the earlier."""
    require_known(y)
    labels, index = encode(y, classes, rows, Checks())
    if len(labels) != 2:
        raise ValueError(f"y must hold two classes, but has {len(labels)}")
    return 2.0 * index - 1


def as_costs(C: Any, sample_weight: Any, rows: int) -> np.ndarray:
    """C x weight for each row. A row without weight costs nothing, even at C = inf."""
    require_known(C, sample_weight)
    checks = Checks()
    C, weight = checks.number("C", C, sign="positive", infinite=True), checks.weights(sample_weight, rows)
    return np.where(weight > 0, C, 0) * weight
