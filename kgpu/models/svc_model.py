"""A fitted support vector classifier."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from kgpu.core.arrays import Array, is_traced, namespace
from kgpu.core.checks import Checks, check_columns
from kgpu.core.labels import Labels
from kgpu.core.precision import Double, as_result
from kgpu.core.pytree import pytree, replace, static
from kgpu.core.seal import in_float64
from kgpu.kernels.base import Kernel
from kgpu.kernels.custom import Precomputed
from kgpu.models.class_problems import Scheme
from kgpu.models.classifier import Classifier
from kgpu.models.expansion import Expansion, KernelOverflow, map_rows
from kgpu.solvers.status import Info, Status


@pytree
class SVCModel(Classifier):
    """What `SVC.fit` returns.

    It holds one decision function for two classes; otherwise one per class ("ovr"), or one per pair of
    classes in the order (0, 1), (0, 2), ..., (1, 2), ..., positive for the first of the pair ("ovo").

    Attributes:
        support: the support vectors' row numbers in the training data. A model fitted under a
            transformation keeps every row, until `compact` trims it.
        info: how the fit ended.
    """

    expansion: Expansion
    offsets: Double  # the intercepts
    normals: Double | None  # w, with the linear kernel
    support: Array
    squared_norms: Array  # |w|^2, as the solver had it
    present: Array  # which classes had any weight
    info: Info
    labels: Labels = static()
    scheme: Scheme = static()
    features: int = static()
    columns: tuple[Any, ...] | None = static(default=None)

    @property
    def kernel(self) -> Kernel:
        """The kernel, with its defaults fixed."""
        return self.expansion.kernel

    @property
    def support_vectors(self) -> Array:
        """The rows of X at `support`."""
        return self.expansion.points.value

    @property
    def dual_coef(self) -> Array:
        """alpha y of each support vector: a vector for two classes, otherwise a row per support vector.

        "ovr" has a column per class. "ovo" has a column per other class, as in LIBSVM.
        """
        return self._by_function(self.expansion.coef.value)

    @property
    def intercept(self) -> Array:
        """The constant term of each decision function."""
        return self._by_function(self.offsets.value)

    @property
    def margin(self) -> Array:
        """2 / |w| for each decision function."""
        self.require_single()
        expansion, scheme, squared = self.expansion, self.scheme, self.squared_norms
        if self.normals is not None:
            squared = (self.normals.value**2).sum(axis=1)
        elif self.kernel.tolerates_float32 and len(self.support):
            # b'Kb is a small difference of large terms, which the solver's float32 gradient cannot give.
            values = Double(expansion.at_points(_by_problem, scheme))
            squared = in_float64(Scheme.inner_products, scheme, values, expansion.coef, expansion.group)
        xp = namespace(squared)
        with np.errstate(divide="ignore"):
            return self._by_function(2 / xp.sqrt(xp.maximum(squared, 0)))

    @property
    def coef(self) -> Array:
        """With the linear kernel, w: a vector for two classes, otherwise a row per decision function."""
        if self.normals is None:
            raise AttributeError("coef exists only with the Linear kernel; see dual_coef")
        return self.normals.value[..., 0, :] if self.scheme.classes == 2 else self.normals.value

    def decision_function(self, X: Any) -> jax.Array:
        """Shape (rows,) for two classes, positive for `classes[1]`; otherwise (rows, classes).

        One against one gives each class its votes, plus a tie-breaker of less than a third.
        """
        return self._evaluate(X, class_scores)

    def pairwise_decisions(self, X: Any) -> jax.Array:
        """Shape (rows, pairs): the decision values behind the votes of a one-vs-one model."""
        if self.scheme.classes > 2 and not self.scheme.pairwise:
            raise ValueError('pairwise_decisions needs multiclass="ovo"')
        return self._evaluate(X, _unchanged)

    def compact(self) -> Self:
        """The same model without the rows whose coefficients are all zero."""
        if is_traced(self):
            raise ValueError("compact() changes shapes, so call it outside jit, vmap and grad")
        self.require_single()
        keep = np.flatnonzero(self.expansion.coef.value.any(axis=1))
        return replace(self, expansion=self.expansion.subset(keep), support=np.asarray(self.support)[keep])

    def require_single(self) -> None:
        """Refuse a stack of models, such as `jax.vmap` returns."""
        if np.ndim(self.info.code):
            raise ValueError(
                f"this is a stack of models of shape {np.shape(self.info.code)}: call it under jax.vmap, "
                "or pick one with jax.tree.map(lambda leaf: leaf[i], models)"
            )

    def _by_function(self, values: Array) -> Array:
        return values[..., 0][()] if self.scheme.classes == 2 else values

    def _evaluate(self, X: Any, summarise: Callable[[Scheme, Array, Array], Array]) -> jax.Array:
        self.require_single()
        matrix, scheme = Checks().matrix("X", X), self.scheme
        check_columns(X, matrix.shape[1], self.columns, self.features)

        ending, expansion = _Ending(scheme, summarise, self.offsets, self.present), self.expansion
        width = scheme.groups * scheme.columns
        if self.normals is not None:
            result = in_float64(map_rows, matrix, width, _from_normals, self.normals, ending, rowwise=True)
        elif isinstance(self.kernel, Precomputed):
            terms = self.support, expansion.coef, expansion.group
            result = in_float64(map_rows, matrix, width, _from_gram, *terms, ending, rowwise=True)
        else:
            result = expansion.map(matrix, _from_sums, ending)
        if is_traced(matrix):  # A row that is not finite spoils only its own result.
            is_finite = namespace(matrix).isfinite(matrix.value).all(axis=1)
            result = namespace(matrix).where(is_finite, result.T, np.nan).T
        elif not is_traced(result) and not np.isfinite(result).all():
            if self.info.status >= Status.OVERFLOW:
                raise ValueError(f"this model's fit failed: {self.info.status}")
            raise KernelOverflow(
                "the kernel overflows on X: its values are far outside those of the training data"
            )
        return as_result(result)

    def __repr__(self) -> str:
        kind = "" if self.scheme.classes == 2 else ' "ovo"' if self.scheme.pairwise else ' "ovr"'
        return (
            f"SVCModel({self.scheme.classes} classes{kind}, {np.shape(self.support)[-1]} support vectors, "
            f"{type(self.kernel).__name__} kernel, {self.info!r})"
        )


class _Ending(NamedTuple):
    """From each problem's kernel sum to the result."""

    scheme: Scheme
    summarise: Callable[[Scheme, Array, Array], Array]
    offsets: Any
    present: Array

    def __call__(self, values: Array) -> Array:
        return self.summarise(self.scheme, values + self.offsets, self.present)


def _by_problem(sums: Array, scheme: Scheme) -> Array:
    return scheme.by_problem(sums)


def _from_sums(sums: Array, ending: _Ending) -> Array:
    return ending(ending.scheme.by_problem(sums))


def _from_normals(rows: Array, normals: Array, ending: _Ending) -> Array:
    return ending(rows @ normals.T)


def _from_gram(rows: Array, support: Array, coef: Array, group: Array, ending: _Ending) -> Array:
    return ending(ending.scheme.combine(rows[:, support], coef, group))


def _unchanged(scheme: Scheme, decisions: Array, present: Array) -> Array:
    return decisions


def class_scores(scheme: Scheme, decisions: Array, present: Array) -> Array:
    """From each problem's decision values to what `decision_function` gives."""
    if scheme.classes == 2:
        return decisions[:, 0]
    xp = namespace(decisions)
    scores = scheme.votes(decisions, present) if scheme.pairwise else decisions
    # A class without weight must never win.
    return xp.where(present, scores, xp.minimum(scores, scores.min(axis=1, keepdims=True) - 1))
