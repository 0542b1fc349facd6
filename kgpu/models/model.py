"""What every fitted model shares: an expansion, and the way from new rows to its values."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from kgpu.core.arrays import Array, Tree, constant, copied, is_traced, namespace, read_only
from kgpu.core.checks import Checks, check_columns, is_rounded
from kgpu.core.derivatives import is_only_batched, with_scaled_tangents
from kgpu.core.placement import by_share
from kgpu.core.precision import Double
from kgpu.core.pytree import pytree, replace, snapshot, static
from kgpu.core.results import Result, as_result
from kgpu.core.seal import in_float64
from kgpu.core.sparse import Sparse, carried, entries
from kgpu.kernels.base import Kernel
from kgpu.kernels.dot import Linear
from kgpu.kernels.precomputed import Precomputed
from kgpu.kernels.resolution import if_resolved
from kgpu.models.class_problems import Scheme
from kgpu.models.expansion import Expansion, KernelOverflow, map_rows
from kgpu.models.inputs import Weighed
from kgpu.solvers.status import Info, Status

# The scheme of a model whose functions are simply the columns of its coefficients.
PLAIN = Scheme(2, pairwise=False)


@pytree
class Model:
    """Functions f(x) = k(x, points) @ coef + intercept.

    Attributes:
        support: the points' row numbers in the training data. A model fitted under a transformation keeps
            points whose coefficients are zero, until `compact` trims it.
        info: how the fit ended.
    """

    expansion: Expansion
    offsets: Double  # the intercepts
    normals: Double | None  # w, with the linear kernel
    support: Array
    info: Info
    scheme: Scheme = static()
    features: int = static()
    columns: tuple[Any, ...] | None = static()

    def __post_init__(self) -> None:
        fields = vars(self)
        fields |= {name: read_only(value) for name, value in fields.items() if isinstance(value, np.ndarray)}

    @property
    def kernel(self) -> Kernel:
        """The kernel, with its defaults fixed."""
        return jax.tree.map(snapshot, self.expansion.kernel)

    @property
    def support_vectors(self) -> Array:
        """The rows of X at `support`."""
        points = self.expansion.points.value
        return points.to_scipy() if isinstance(points, Sparse) else copied(points)

    def compact(self) -> Self:
        """The same model without the rows whose coefficients are all zero."""
        if is_traced(self):
            raise ValueError("compact() changes shapes, so call it outside jit, vmap and grad")
        self.require_single()
        keep = np.flatnonzero(self.expansion.coef.value.any(axis=1))
        return replace(self, expansion=self.expansion.subset(keep), support=np.asarray(self.support)[keep])

    def require_single(self) -> None:
        """Refuse a stack of models, such as `jax.vmap` returns, and one that float32 has spoilt."""
        self.expansion.require_intact()
        if np.ndim(self.info.code):
            raise ValueError(
                f"this is a stack of models of shape {np.shape(self.info.code)}: call it under jax.vmap, "
                "or pick one with jax.tree.map(lambda leaf: leaf[i], models)"
            )

    def _evaluate(self, X: Any, summarise: Callable[..., Array], *args: Tree) -> Result:
        """`summarise(values, *args)` in float64, where the values have a column for each function."""
        self.require_single()
        matrix = Checks().matrix(
            "X", self._resolved(X), isinstance(self.expansion.points, Sparse), empty=True
        )
        check_columns(X, matrix.shape[1], self.columns, self.features)
        if not matrix.shape[0]:
            ending = _Ending(self.scheme, summarise, self.offsets, args)
            return as_result(in_float64(_from_no_rows, ending), X)
        if getattr(matrix, "is_resident", False) and not is_traced(self, args):

            def on_device(rows: Array) -> Array:
                return as_result(self._evaluate_checked(Double(rows, True), summarise, args), X)

            return by_share(on_device, matrix.value)
        return as_result(self._evaluate_checked(matrix, summarise, args), X)

    def _resolved(self, X: Any) -> Any:
        """X, unless JAX has rounded away digits that the kernel would see."""
        return if_resolved(X, self.expansion.bears_rounding) if is_rounded(X) else X

    @property
    def _failure(self) -> Array:
        """A factor that is NaN if the fit gave no model."""
        xp = namespace(self.info.code)
        return xp.where(xp.asarray(self.info.code) < int(Status.OVERFLOW), 1.0, np.nan)

    def _evaluate_checked(self, matrix: Double, summarise: Callable[..., Array], args: Tree) -> Array:
        scheme = self.scheme
        ending, expansion = _Ending(scheme, summarise, self.offsets, args), self.expansion
        width = scheme.groups * expansion.coef.shape[1]
        if is_traced(matrix) and not is_only_batched(matrix):  # A failed fit has no points to carry a NaN.
            matrix = with_scaled_tangents(matrix, self._failure)
        if self.normals is not None:
            result = in_float64(map_rows, matrix, width, _from_normals, self.normals, ending, rowwise=True)
        elif isinstance(expansion.kernel, Precomputed):
            terms = self.support, expansion.coef, expansion.group
            result = in_float64(map_rows, matrix, width, _from_gram, *terms, ending, rowwise=True)
        else:
            result = expansion.map(matrix, _from_sums, ending)
        if is_traced(matrix):  # A row that is not finite spoils only its own result.
            is_finite = namespace(matrix).isfinite(entries(matrix.value)).all(axis=1)
            result = (result.T * namespace(matrix).where(is_finite, 1.0, np.nan)).T
        elif not is_traced(result) and not np.isfinite(result).all():
            if self.info.status >= Status.OVERFLOW:
                raise ValueError(f"this model's fit failed: {self.info.status}")
            raise KernelOverflow(
                "the kernel overflows on X: its values are far outside those of the training data"
            )
        return result

    def _describe(self) -> str:
        if is_traced(self) or np.ndim(self.info.code):
            return f"{np.shape(self.support)[-1]} rows"
        return f"{self.expansion.coef.value.any(axis=1).sum()} support vectors"

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self._describe()}, {type(self.kernel).__name__} kernel, {self.info!r})"
        )


@pytree
class DualModel(Model):
    """A model that shows its coefficients. Where it has one function, they lose that axis."""

    @property
    def dual_coef(self) -> Array:
        """Each support vector's coefficient (alpha y, for an SVM): a vector, or a row for each.

        "ovr" has a column per class. "ovo" has a column per other class, as in LIBSVM.
        """
        return self._by_function(self.expansion.coef.value)

    @property
    def intercept(self) -> Array:
        """The constant term of each function."""
        return self._by_function(self.offsets.value)

    @property
    def coef(self) -> Array:
        """With the linear kernel, w: a vector, or a row for each function."""
        if self.normals is None:
            raise AttributeError(
                "coef exists only with the Linear kernel (and under jit, dense X); see dual_coef"
            )
        return copied(self.normals.value[..., 0, :] if self._is_single_function else self.normals.value)

    @property
    def _is_single_function(self) -> bool:
        return self.scheme.classes == 2

    def _by_function(self, values: Array) -> Array:
        return copied(values[..., 0][()] if self._is_single_function else values)


def origin_for(kernel: Kernel, X: Array, weight: Array, has_intercept: bool) -> Array:
    """What to subtract from the rows before a fit, or None.

    A linear model with an intercept does not depend on the origin, but its rounding does.
    """
    return (
        constant(weight @ X / weight.sum())
        if isinstance(kernel, Linear) and has_intercept and not isinstance(X, Sparse)
        else None
    )


def model_fields(
    data: Weighed,
    scheme: Scheme,
    origin: Array,
    support: Array,
    expansion: Expansion,
    intercept: Array,
    info: Info,
) -> dict[str, Any]:
    """The fields of a `Model`, for an expansion whose points and coefficients are still plain arrays."""
    points, coef = expansion.points, expansion.coef
    return linear_terms(data.kernel, scheme, points, origin, coef, expansion.group, intercept) | {
        "expansion": replace(expansion, points=carried(points), coef=Double(coef)),
        "support": support,
        "info": info,
        "scheme": scheme,
        "features": data.X.shape[1],
        "columns": data.columns,
    }


def linear_terms(
    kernel: Kernel, scheme: Scheme, points: Array, origin: Array, coef: Array, group: Array, intercept: Array
) -> dict[str, Any]:
    """A model's `normals` and `offsets`, given the intercepts of a fit about `origin`."""
    if not isinstance(kernel, Linear) or (isinstance(points, Sparse) and is_traced(coef)):
        return {"normals": None, "offsets": Double(intercept)}
    origin = 0.0 if origin is None else origin
    rows = points.to_scipy() if isinstance(points, Sparse) else points - origin
    normals = scheme.combine(rows.T, coef, group).T
    return {"normals": Double(normals), "offsets": Double(intercept - (normals * origin).sum(axis=1))}


def points_of(kernel: Kernel, X: Any) -> Any:
    """The rows as a model keeps them. A precomputed kernel needs only their numbers."""
    return np.zeros((X.shape[0], 0), np.float32) if isinstance(kernel, Precomputed) else X


def unchanged(values: Array) -> Array:
    return values


class _Ending(NamedTuple):
    """From each function's kernel sum to the result."""

    scheme: Scheme
    summarise: Callable[..., Array]
    offsets: Any
    args: Tree

    def __call__(self, values: Array) -> Array:
        values = namespace(values).asarray(values)
        return self.summarise(values + self.offsets, *self.args)


def _from_no_rows(ending: _Ending) -> Array:
    return ending(0 * ending.offsets[None])[:0]


def _from_sums(sums: Array, ending: _Ending) -> Array:
    return ending(ending.scheme.by_problem(sums))


def _from_normals(rows: Array, normals: Array, ending: _Ending) -> Array:
    if isinstance(rows, Sparse) and is_traced(rows, normals):
        return ending(jax.lax.map(lambda normal: (rows * normal).values.sum(axis=1), normals).T)
    return ending((rows.to_scipy() if isinstance(rows, Sparse) else rows) @ normals.T)


def _from_gram(rows: Array, support: Array, coef: Array, group: Array, ending: _Ending) -> Array:
    return ending(ending.scheme.combine(rows[:, support], coef, group))
