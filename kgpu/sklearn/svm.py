"""LIBSVM's attributes on a kgpu model, and the SVMs that have no classes.

Each SVM derives from scikit-learn's, for the signature, parameter checks and tags of the installed version.
Every method that would reach LIBSVM is replaced.
"""

import abc
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn import svm
from sklearn.utils.validation import column_or_1d

from kgpu.core.checks import Checks
from kgpu.core.devices import choices
from kgpu.core.precision import Double
from kgpu.core.pytree import replace
from kgpu.core.seal import in_float64
from kgpu.core.sparse import Sparse, carried
from kgpu.gram.precision import Precision
from kgpu.io.rows import padded
from kgpu.kernels.base import Kernel
from kgpu.kernels.precomputed import Precomputed
from kgpu.models import nu, svr
from kgpu.models.inputs import Data
from kgpu.models.model import linear_terms
from kgpu.models.svm import DualLearner
from kgpu.models.task import fit_known
from kgpu.sklearn.base import KernelEstimator, Training, as_sparse, freeze, normals_of
from kgpu.sklearn.inputs import count_samples
from kgpu.solvers.auto import Auto
from kgpu.solvers.method import Solver
from kgpu.solvers.smo import SMO
from kgpu.solvers.status import Info, Status

# What `SVR` takes for an infinite C: beyond any coefficient that float64 could resolve a tube with.
HARD_TUBE_C = 1e30
# scikit-learn's default suits a CPU. On a GPU it would leave room for only a few problems at once.
DEFAULT_CACHE_SIZE = svm.SVC().cache_size

_ADVICE = "Consider pre-processing your data with StandardScaler or MinMaxScaler."


class SupportVectorMachine(KernelEstimator):
    """An estimator with the fitted attributes of scikit-learn's SVMs, in their layout."""

    # scikit-learn predicts from these, in LIBSVM's signs. Exporters read them, and users set them.
    _copies = ("support_", "support_vectors_", "_dual_coef_", "_intercept_", "_gamma")
    # scikit-learn reports a bad edit of the counts only at predict, so they stay writable.
    _guarded = (*_copies, "_n_support")
    _is_consistent = True

    @abc.abstractmethod
    def _learner(self, kernel: Kernel, solver: Solver) -> DualLearner: ...

    def _solver(self) -> Solver:
        is_cards_default = self.cache_size == DEFAULT_CACHE_SIZE and choices().memory_share is not None
        memory_mb = None if is_cards_default else self.cache_size
        # `max_iter` counts pair steps, as LIBSVM's does.
        return (
            Auto(self.tol, None, memory_mb)
            if self.max_iter == -1
            else SMO(self.tol, self.max_iter, memory_mb)
        )

    def _fit_model(self, kernel: Kernel, training: Training) -> Any:
        learner, checks = self._learner(kernel, self._solver()), Checks()
        data = Data.of(training.matrix, training.target, learner, None, checks)
        task = learner.task(data.weigh(kernel, training.weight, checks), checks)
        model, _, steps = in_float64(fit_known, task, None, bool(self.verbose))
        model.info.report()
        order = self._arrange(model.support, steps.astype(np.int32), training)
        self._set_support(model.support[order], kernel, training)
        self._sparse = sparse.issparse(training.rows)
        coef = model.expansion.coef.value[order].T.copy()
        self.dual_coef_ = _every_entry(coef) if self._sparse else coef
        self.intercept_ = model.offsets.value.copy()
        # As in scikit-learn, the public and private coefficients are one array unless their signs differ.
        self._dual_coef_ = self.dual_coef_ if self._libsvm_sign > 0 else -self.dual_coef_
        self._intercept_, self._is_consistent = self._libsvm_sign * self.intercept_, True
        self.fit_status_ = int(self._complaint(model.info) is not None)
        self.shape_fit_ = training.rows.shape
        if self._function:
            self.shape_fit_ = getattr(self._samples, "shape", (count_samples(self._samples),))
        self._gamma = np.asarray(getattr(model.kernel, "gamma", 0.0))[()]
        self._probA, self._probB = np.empty(0), np.empty(0)
        return model

    def _arrange(self, support: np.ndarray, steps: np.ndarray, training: Training) -> np.ndarray:
        """Count the support vectors and the steps, and return the order to list the former in."""
        self._n_support = np.array([len(support)], np.int32)
        self.n_iter_: Any = steps.item()
        return np.arange(len(support))

    def _complaint(self, info: Info) -> str | None:
        # LIBSVM complains whenever it has used every step, even if the last was enough.
        if 0 <= self.max_iter <= np.max(self.n_iter_):
            return f"Solver terminated early (max_iter={self.max_iter}).  {_ADVICE}"
        if info.status == Status.MAX_STEPS:
            return f"Solver terminated early (after {np.max(self.n_iter_)} iterations).  {_ADVICE}"
        return super()._complaint(info)

    def _new_rows(self, X: Any) -> Any:
        rows, name = super()._new_rows(X), type(self).__name__
        if not self._sparse and sparse.issparse(rows):
            raise ValueError(f"cannot use sparse input in {name!r} trained on dense data")
        if not self._is_consistent or sum(self._n_support.tolist()) != len(self.support_):
            raise ValueError(f"The internal representation of {name} was altered")
        return rows

    @property
    def n_support_(self) -> np.ndarray:
        """The number of support vectors, of each class if there are any."""
        self._fitted_model()
        return self._n_support

    @property
    def coef_(self) -> Any:
        """With the linear kernel, w: a row for each decision function."""
        coef = normals_of(self._fitted_model())
        return freeze(as_sparse(coef)) if self._sparse else coef

    @property
    def _libsvm_sign(self) -> int:
        return 1

    def _assign(self, name: str, value: Any) -> None:
        """Predictions follow at once, or if the arrays differ in size, when the others have been assigned."""
        if sparse.issparse(value):
            value = as_sparse(value).astype(np.float64)
        else:
            value = np.array(value, np.int32 if name in ("support_", "_n_support") else np.float64)[()]
        self.__dict__[name] = value
        self._freeze()
        self._is_consistent = self._sizes_agree()
        if self._is_consistent:
            self.model_: Any = self._from_attributes(self.model_)

    def _sizes_agree(self) -> bool:
        model, count = self.model_, len(self.support_)
        if isinstance(model.kernel, Precomputed):
            has_points = bool(np.isin(self.support_, range(model.features)).all())
        else:
            has_points = self.support_vectors_.shape == (count, model.features)
        return bool(
            has_points
            and self._dual_coef_.shape == (model.scheme.columns, count)
            and self._intercept_.size == model.scheme.problems
            and self._n_support.sum() == count
        )

    def _from_attributes(self, model: Any) -> Any:
        kernel, scheme = model.kernel, model.scheme
        points: Any = self.support_vectors_
        if not np.array_equal(getattr(kernel, "gamma", self._gamma), self._gamma):
            kernel = replace(kernel, gamma=self._gamma)
        if isinstance(kernel, Precomputed):
            points = np.zeros((len(self.support_), 0))
        elif isinstance(model.expansion.points, Sparse):
            points = padded(as_sparse(points))
        else:
            points = _dense(points)
        coef = self._libsvm_sign * _dense(self._dual_coef_).T
        intercept = self._libsvm_sign * self._intercept_.ravel()
        group = np.repeat(np.arange(len(self._n_support), dtype=np.int32) * scheme.pairwise, self._n_support)
        # The fit's bound on rounding says nothing of these numbers.
        exact = np.int32(Precision.EXACT)
        expansion = replace(
            model.expansion,
            kernel=kernel,
            points=carried(points),
            coef=Double(coef),
            group=group,
            dormant=None,
            precision=exact,
            careful=exact,
        )
        terms = linear_terms(kernel, scheme, points, None, coef, group, intercept)
        return replace(model, expansion=expansion, support=self.support_, **terms)


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _every_entry(coef: np.ndarray) -> Any:
    """As CSR with the zeros stored too: in scikit-learn, `data` is the whole of LIBSVM's array."""
    matrix = as_sparse(np.ones(coef.shape))
    matrix.data[:] = coef.ravel()
    return matrix


class _Regressor(SupportVectorMachine):
    def _target(self, y: Any) -> np.ndarray:
        return column_or_1d(y, warn=True).astype(np.float64, copy=False)

    def predict(self, X: Any) -> np.ndarray:
        """Each row's value."""
        return self._evaluate(self._fitted_model().predict, X)


class SVR(_Regressor, svm.SVR):
    """`sklearn.svm.SVR`, solved by `kgpu.SVR`. `kernel` may also be a kgpu kernel."""

    def _learner(self, kernel: Kernel, solver: Solver) -> DualLearner:
        return svr.SVR(kernel, HARD_TUBE_C if np.isinf(self.C) else self.C, self.epsilon, solver)


class NuSVR(_Regressor, svm.NuSVR):
    """`sklearn.svm.NuSVR`, solved by `kgpu.NuSVR`. `kernel` may also be a kgpu kernel."""

    def _learner(self, kernel: Kernel, solver: Solver) -> DualLearner:
        return nu.NuSVR(kernel, self.nu, self.C, solver)


class OneClassSVM(SupportVectorMachine, svm.OneClassSVM):
    """`sklearn.svm.OneClassSVM`, solved by `kgpu.OneClassSVM`. `kernel` may also be a kgpu kernel."""

    def _target(self, y: Any) -> None:
        return None

    def _learner(self, kernel: Kernel, solver: Solver) -> DualLearner:
        return nu.OneClassSVM(kernel, self.nu, solver)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find a region that holds most of the rows of X. `y` is ignored."""
        super().fit(X, None, sample_weight)
        self.offset_ = -self.intercept_
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Positive inside the region, and negative outside."""
        return self._evaluate(self._fitted_model().decision_function, X)

    def predict(self, X: Any) -> np.ndarray:
        """1 inside the region, and -1 outside."""
        return np.where(self.decision_function(X) > 0, 1, -1)
