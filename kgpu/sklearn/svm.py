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
from kgpu.kernels.base import Kernel
from kgpu.models import nu, svr
from kgpu.models.inputs import Data
from kgpu.models.model import linear_terms
from kgpu.models.svm import DualLearner
from kgpu.models.task import fit_known
from kgpu.sklearn.base import KernelEstimator, Training, as_sparse, frozen, normals_of
from kgpu.sklearn.inputs import count_samples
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

    @abc.abstractmethod
    def _learner(self, kernel: Kernel, solver: Solver) -> DualLearner: ...

    def _solver(self) -> Solver:
        is_cards_default = self.cache_size == DEFAULT_CACHE_SIZE and choices().memory_share is not None
        memory_mb = None if is_cards_default else self.cache_size
        return SMO(self.tol, None if self.max_iter == -1 else self.max_iter, memory_mb)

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
        if sum(self._n_support.tolist()) != len(self.support_):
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
        coef: Any = normals_of(self._fitted_model())
        if self._sparse:
            coef = as_sparse(coef)
            coef.data.flags.writeable = False
        return coef

    # scikit-learn predicts from the next two, in LIBSVM's signs. Exporters read them, and users set them.

    @property
    def _libsvm_sign(self) -> int:
        return 1

    @property
    def _dual_coef_(self) -> Any:
        coef = self._libsvm_sign * self.model_.expansion.coef.value[self._order].T
        return _every_entry(coef) if self._sparse else frozen(coef)

    @_dual_coef_.setter
    def _dual_coef_(self, value: Any) -> None:
        value = value.toarray() if sparse.issparse(value) else np.asarray(value, np.float64)
        coef = np.empty(self.model_.expansion.coef.shape)
        coef[self._order] = self._libsvm_sign * value.T
        self._rebuild(coef, self.model_.offsets.value)

    @property
    def _intercept_(self) -> np.ndarray:
        return frozen(self._libsvm_sign * self.model_.offsets.value)

    @_intercept_.setter
    def _intercept_(self, value: Any) -> None:
        intercept = self._libsvm_sign * np.asarray(value, np.float64).reshape(self.model_.offsets.shape)
        self._rebuild(self.model_.expansion.coef.value, intercept)

    @property
    def _order(self) -> np.ndarray:
        return np.searchsorted(self.model_.support, self.support_)

    def _rebuild(self, coef: np.ndarray, intercept: np.ndarray) -> None:
        model, expansion = self.model_, self.model_.expansion
        terms = linear_terms(
            model.kernel, model.scheme, expansion.points.value, None, coef, expansion.group, intercept
        )
        self.model_: Any = replace(model, expansion=replace(expansion, coef=Double(coef)), **terms)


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
