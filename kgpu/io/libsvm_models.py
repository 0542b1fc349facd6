"""The models that `load_libsvm` gives. They follow LIBSVM where it differs: in X's width, and in ties."""

__lazy_modules__ = ["scipy.sparse"]

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from kgpu.core.arrays import Array, Tree, is_traced, namespace, scatter_rows
from kgpu.core.checks import Checks
from kgpu.core.precision import Double
from kgpu.core.pytree import pytree, replace, static
from kgpu.core.results import Result, is_from_jax
from kgpu.core.seal import in_float64
from kgpu.core.sparse import Sparse
from kgpu.io.rows import csr
from kgpu.models.class_problems import Scheme
from kgpu.models.model import DualModel
from kgpu.models.nu import OneClassModel
from kgpu.models.svc_model import SVCModel
from kgpu.models.svr import SVRModel

# What a decision of exactly zero becomes where LIBSVM gives it to the other class. Float32 can hold it.
NUDGE = 1e-30
# How far the class that LIBSVM picks among tied ones is put ahead. Float32 can see it beside any vote count.
LEAD = 1e-2


@pytree
class LibsvmModel(DualModel):
    """A file does not say how many features there are: `features` is only the last that it mentions.

    The points have a column for each feature in `used`, and a last one of zeros. There a new row gets the
    length of all its other features, which leaves every dot product and distance as it was. So any width of
    X will do, and a feature's number costs no memory.
    """

    used: Array
    zero_based: bool = static()  # whether the file calls column 0 of X feature 0

    @property
    def support_vectors(self) -> Array:
        """The rows of the file, with `features` columns: a SciPy matrix if they are wide and sparse."""
        rows = csr_array(super().support_vectors)
        rows = csr(rows.data, np.asarray(self.used)[rows.indices], rows.indptr, self.features)
        return rows if Sparse.suits(rows) else rows.toarray()

    @property
    def coef(self) -> Array:
        """With the linear kernel, w: a vector, or a row for each function."""
        return scatter_rows(self.features, self.used, super().coef.T[:-1]).T

    def _evaluate(self, X: Any, summarise: Callable[..., Array], *args: Tree) -> Result:
        self.require_single()
        is_sparse = hasattr(X, "tocsr") and not is_traced(self.used)
        matrix = Checks().matrix("X", self._resolved(X), is_sparse, empty=True)
        if isinstance(matrix, Sparse):  # As in LIBSVM's data files, it may end at its last entry.
            rows = _narrow_sparse(matrix.to_scipy(), np.asarray(self.used))
        elif is_sparse:  # It has no rows.
            rows = np.zeros((0, len(self.used) + 1))
        elif matrix.shape[1] < self.features:
            raise ValueError(
                f"X has {matrix.shape[1]} features (columns), but the model uses at least {self.features}"
            )
        else:
            rows = in_float64(_narrow, matrix, self.used, rowwise=True)
            rows.is_from_jax = is_from_jax(X)
        return DualModel._evaluate(replace(self, features=len(self.used) + 1), rows, summarise, *args)


def _narrow(X: Array, used: Array) -> Double:
    xp = namespace(X, used)
    X = xp.asarray(X, np.float64)
    squared = X**2 @ (1 - scatter_rows(X.shape[1], used, xp.ones(len(used))))
    rest = xp.where(squared == 0, 0, xp.sqrt(xp.where(squared == 0, 1, squared)))  # No NaN derivative at 0.
    return Double(xp.concatenate([X[:, used], rest[:, None]], axis=1))


def _narrow_sparse(X: Any, used: np.ndarray) -> Any:
    place = np.searchsorted(used, X.indices)
    is_used = np.append(used, np.int32(-1))[place] == X.indices
    rows = csr(
        np.where(is_used, X.data, X.data**2), np.where(is_used, place, len(used)), X.indptr, len(used) + 1
    )
    rows.sum_duplicates()
    is_rest = rows.indices == len(used)
    rows.data[is_rest] **= 0.5
    return rows


@pytree
class LibsvmSVCModel(LibsvmModel, SVCModel):
    """A classifier from a LIBSVM file. Of classes with equal votes, the first in the file wins."""

    places: Array  # of each class, in the file

    def decision_function(self, X: Any) -> Result:
        """As for any `SVCModel`, but where votes tie, LIBSVM's choice is raised to be the largest."""
        return self._evaluate(X, _scores, self.scheme, self.places)

    def pairwise_decisions(self, X: Any) -> Result:
        """As for any `SVCModel`. A single class has no pairs."""
        return self._evaluate(X, _no_columns) if len(self.labels) == 1 else super().pairwise_decisions(X)


def _no_columns(decisions: Array) -> Array:
    return decisions[:, :0]


def _scores(decisions: Array, scheme: Scheme, places: Array) -> Array:
    if scheme.classes == 1:
        return decisions
    xp = namespace(decisions, places)
    positive, negative = scheme.pairs if scheme.pairwise else scheme.pairs[::-1]
    decisions = decisions + NUDGE * ((decisions == 0) & (places[positive] > places[negative]))
    if not scheme.pairwise:
        return decisions[:, 0]
    scores = scheme.votes(decisions, np.ones(scheme.classes, bool))
    wins = np.arange(scheme.classes) == (xp.round(scores) * scheme.classes - places).argmax(axis=1)[:, None]
    rival = xp.where(wins, -np.inf, scores).max(axis=1, keepdims=True)
    return xp.where(wins, xp.maximum(scores, rival + LEAD), scores)


@pytree
class LibsvmOneClassModel(LibsvmModel, OneClassModel):
    """A one-class model from a LIBSVM file."""


@pytree
class LibsvmSVRModel(LibsvmModel, SVRModel):
    """A regressor from a LIBSVM file. The file does not hold `epsilon`, which is NaN."""
