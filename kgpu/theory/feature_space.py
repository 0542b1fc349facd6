"""What a Gram matrix says about a kernel's feature space."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kgpu.core.checks import Checks
from kgpu.core.scope import float64_scope
from kgpu.kernels.base import AMPLIFICATION_LIMIT, Kernel
from kgpu.kernels.precomputed import Precomputed
from kgpu.theory.inputs import as_rows, require_known, require_room

# How far a kernel's value may be off in float64, relative to the largest.
KERNEL_ROUNDING = AMPLIFICATION_LIMIT * float(np.finfo(np.float64).eps)


class Mercer(NamedTuple):
    """Mercer's conditions on some rows, each up to rounding. It is true if all of them hold.

    Attributes:
        smallest_eigenvalue: that of (K + K') / 2.
        symmetric: whether k(x, z) = k(z, x).
        semidefinite: whether no eigenvalue is negative.
        cauchy_schwarz: whether k(x, z)^2 <= k(x, x) k(z, z) for every pair.
    """

    smallest_eigenvalue: float
    symmetric: bool
    semidefinite: bool
    cauchy_schwarz: bool

    def __bool__(self) -> bool:
        return self.symmetric and self.semidefinite and self.cauchy_schwarz


def gram(kernel: Kernel, X: Any) -> np.ndarray:
    """K_ij = k(x_i, x_j). With `Precomputed()`, X is K."""
    X = _admit(kernel, X)
    if isinstance(kernel, Precomputed):
        return X.copy()
    require_room("the Gram matrix", len(X) ** 2, "use fewer rows")
    return _evaluate(kernel, X)


def norm(kernel: Kernel, X: Any) -> np.ndarray:
    """|phi(x)| = sqrt(k(x, x)) for each row."""
    X = _admit(kernel, X)
    squared = X.diagonal() if isinstance(kernel, Precomputed) else _evaluate(kernel.diag, X)
    if squared.min() < -KERNEL_ROUNDING * np.abs(squared).max():
        raise ValueError(f"k(x, x) is negative at row {squared.argmin()}, so this kernel has no norm there")
    return np.sqrt(np.maximum(squared, 0))


def mercer(kernel: Kernel, X: Any) -> Mercer:
    """K = K', min eig K >= 0 and K_ij^2 <= K_ii K_jj, on the rows of X.

    A failure proves that the kernel has no feature space. A pass speaks only for these rows.
    """
    K = gram(kernel, X)
    return _verdict(K, np.linalg.eigvalsh(_symmetric_part(K)), _resolution(kernel, X))


def feature_map(kernel: Kernel, X: Any) -> np.ndarray:
    """Phi = V sqrt(L) for K = V L V', so that Phi Phi' = K.

    It has a row for each row of X, and a column for each eigenvalue above rounding, largest first.
    """
    K, resolution = gram(kernel, X), _resolution(kernel, X)
    values, vectors = np.linalg.eigh(_symmetric_part(K))
    if not (verdict := _verdict(K, values, resolution)):
        raise ValueError(f"the kernel has no feature map, since it fails Mercer's conditions on X: {verdict}")
    keep = np.flatnonzero(values > resolution * values[-1])[::-1]
    return vectors[:, keep] * np.sqrt(values[keep])


def _admit(kernel: Kernel, X: Any) -> np.ndarray:
    if not isinstance(kernel, Kernel):
        raise TypeError(
            "kernel must be a kernel such as kgpu.RBF(), or kgpu.Precomputed() for a Gram matrix, "
            f"but is a {type(kernel).__name__}"
        )
    require_known(kernel)
    X = as_rows(X)
    if isinstance(kernel, Precomputed) and X.shape[0] != X.shape[1]:
        raise ValueError(f"with Precomputed, X must be a square Gram matrix, but has shape {X.shape}")
    return X


def _evaluate(function: Callable[[np.ndarray], Any], X: np.ndarray) -> np.ndarray:
    with float64_scope():
        values = np.array(function(X), np.float64)
    Checks().require(np.isfinite(values), "the kernel gives NaN or infinity on X: scale the data")
    return values


def _resolution(kernel: Kernel, X: Any) -> float:
    """n eps: the least eigenvalue that is not rounding, relative to the largest."""
    given = Checks().matrix("X", X).value
    return len(given) * float(np.finfo(given.dtype if isinstance(kernel, Precomputed) else np.float64).eps)


def _symmetric_part(K: np.ndarray) -> np.ndarray:
    return K / 2 + K.T / 2


def _verdict(K: np.ndarray, eigenvalues: np.ndarray, resolution: float) -> Mercer:
    tolerance = max(resolution, KERNEL_ROUNDING)
    unit = K / (np.abs(K).max() or 1)  # So that squares neither overflow nor vanish.
    return Mercer(
        smallest_eigenvalue=float(eigenvalues[0]),
        symmetric=bool(np.abs(unit - unit.T).max() <= tolerance),
        semidefinite=bool(eigenvalues[0] >= -tolerance * np.abs(eigenvalues).max()),
        cauchy_schwarz=bool((unit**2 - np.outer(unit.diagonal(), unit.diagonal())).max() <= 4 * tolerance),
    )
