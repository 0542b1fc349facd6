"""What every estimator shares: the way from scikit-learn's call to a kgpu model, and back."""

import abc
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn import get_config, svm
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from kgpu.core.checks import Checks
from kgpu.core.labels import Labels, label_array
from kgpu.core.precision import Double
from kgpu.core.pytree import replace
from kgpu.core.results import on_host
from kgpu.core.scope import float64_scope
from kgpu.kernels.base import Kernel
from kgpu.kernels.precomputed import Precomputed
from kgpu.sklearn import inputs
from kgpu.solvers.status import Info, quietly

# What scikit-learn allows for the parameters that name a kernel.
KERNEL_CONSTRAINTS = {
    name: svm.SVC._parameter_constraints[name] for name in ("kernel", "degree", "gamma", "coef0")
}


class Training(NamedTuple):
    """The checked arguments of `fit`."""

    rows: Any  # a float64 array, or CSR: X, or a callable kernel's Gram matrix
    matrix: Any  # the same, in kgpu's form
    target: Any  # class indices, values, or None
    weight: np.ndarray


class KernelEstimator(BaseEstimator, abc.ABC):
    """An estimator with the parameters `kernel`, `degree`, `gamma` and `coef0`.

    Attributes:
        model_: the kgpu model that makes the predictions.
    """

    _wording: ClassVar[Mapping[str, str]] = inputs.WORDING
    # The attributes that copy `model_`'s numbers. An edit in place could not reach it, so they are read-only.
    _copies: ClassVar[tuple[str, ...]] = ("support_", "support_vectors_", "dual_coef_", "intercept_")
    _guarded: ClassVar[tuple[str, ...]] = _copies  # those that go through `_assign`
    _function: Any  # a callable kernel, or None
    _samples: Any  # the X that it was fitted on

    @abc.abstractmethod
    def _target(self, y: Any) -> Any:
        """What the learner takes for `y`."""

    @abc.abstractmethod
    def _fit_model(self, kernel: Kernel, training: Training) -> Any:
        """Return the model, and set the fitted attributes."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows of X, or with `kernel="precomputed"` to their Gram matrix."""
        if not get_config()["skip_parameter_validation"]:
            self._validate_params()
        self.__dict__.pop("model_", None)  # A fit that fails must not leave an old model with new classes.
        rows, y = self._admit(X, y)
        target, weight = self._target(y), inputs.weights_for(sample_weight, rows.shape)
        with float64_scope(), quietly(), inputs.reworded(self._wording):
            matrix = self._matrix(rows)
            kernel = inputs.kernel_for(self.kernel, self.gamma, self.degree, self.coef0, matrix)
            model = self._fit_model(kernel, Training(rows, matrix, target, weight))
        self._freeze()
        names = vars(self).get("feature_names_in_")
        self.model_ = model if names is None else replace(model, columns=tuple(names))
        if complaint := self._complaint(self.model_.info):
            warnings.warn(complaint, ConvergenceWarning, stacklevel=2)
        return self

    def _admit(self, X: Any, y: Any) -> tuple[Any, Any]:
        self._function, self._samples = (self.kernel, X) if inputs.is_function(self.kernel) else (None, None)
        if self._function:  # Its samples may be anything, such as strings.
            check_consistent_length(X, y)
            for name in ("n_features_in_", "feature_names_in_"):
                self.__dict__.pop(name, None)
            return inputs.gram_of(self._function, X, X), y
        if sparse.issparse(X) and inputs.is_precomputed(self.kernel):
            raise TypeError("Sparse precomputed kernels are not supported.")
        checked = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64, order="C")
        rows, y = (checked, None) if y is None else checked
        if inputs.is_precomputed(self.kernel) and rows.shape[0] != rows.shape[1]:
            raise ValueError(
                "Precomputed matrix must be a square matrix. Input is a {}x{} matrix.".format(*rows.shape)
            )
        return rows, y

    def _matrix(self, rows: Any) -> Any:
        if self._function or sparse.issparse(rows):
            return Checks().matrix("X", rows, sparse=None)
        matrix = Double(rows)
        matrix.is_checked = True  # By scikit-learn.
        return matrix

    def _complaint(self, info: Info) -> str | None:
        """The warning that a fit deserves, if any."""
        return None if info.converged else f"Solver terminated early: {info.status}."

    def _set_support(self, support: np.ndarray, kernel: Kernel, training: Training) -> None:
        self.support_ = np.asarray(support, np.int32)
        if isinstance(kernel, Precomputed):
            self.support_vectors_ = np.empty((0, 0))
        else:
            vectors = training.rows[self.support_]
            self.support_vectors_ = as_sparse(vectors) if sparse.issparse(vectors) else vectors

    def _freeze(self) -> None:
        for name in self._copies:
            freeze(vars(self).get(name))

    def _assign(self, name: str, value: Any) -> None:
        """Set one of `_guarded` on a fitted estimator."""
        raise AttributeError(f"{name} of a fitted {type(self).__name__} is read-only: predictions use model_")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._guarded and self.__sklearn_is_fitted__():
            self._assign(name, value)
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._freeze()

    def _fitted_model(self) -> Any:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self.model_

    def _new_rows(self, X: Any) -> Any:
        if self._function:
            return inputs.gram_of(self._function, X, self._samples)
        if (  # Checking one row takes scikit-learn about as long as predicting it.
            type(X) is np.ndarray
            and X.dtype == np.float64
            and X.shape[1:] == (self.n_features_in_,)
            and len(X)
            and "feature_names_in_" not in vars(self)
            and np.isfinite(X).all()
        ):
            return X
        return validate_data(self, X, reset=False, accept_sparse="csr", dtype=np.float64, order="C")

    def _evaluate(self, method: Callable[[Any], Any], X: Any) -> np.ndarray:
        """What a model's method gives for X, with all of float64's digits."""
        rows = self._new_rows(X)
        with float64_scope():
            return np.array(on_host(method, rows))

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. A name such as `kernel__gamma` reaches a field of a kgpu kernel."""
        is_ours = isinstance(params.get("kernel", self.kernel), Kernel)
        nested = {name: value for name, value in params.items() if is_ours and name.startswith("kernel__")}
        super().set_params(**{name: value for name, value in params.items() if name not in nested})
        for name, value in nested.items():
            self.kernel: Any = inputs.with_field(self.kernel, name.removeprefix("kernel__"), value)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = inputs.is_precomputed(self.kernel)
        tags.input_tags.sparse = not tags.input_tags.pairwise
        return tags


class KernelClassifier(KernelEstimator):
    """An estimator whose model is fitted on class indices."""

    def _admit(self, X: Any, y: Any) -> tuple[Any, Any]:
        is_text = isinstance(y, list | tuple) and all(isinstance(label, str) for label in y)
        return super()._admit(X, label_array(y) if is_text else y)

    def _target(self, y: Any) -> np.ndarray:
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        classes, index = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"The number of classes has to be greater than one; got {len(classes)} class")
        self.classes_ = classes
        return index

    def _labelled(self, model: Any) -> Any:
        """The model with the user's labels in place of the indices."""
        return replace(model, labels=Labels(tuple(self.classes_.tolist()), self.classes_.dtype))

    def decision_function(self, X: Any) -> np.ndarray:
        """Shape (rows,) for two classes, positive for `classes_[1]`; otherwise (rows, classes)."""
        return self._evaluate(self._fitted_model().decision_function, X)

    def predict(self, X: Any) -> np.ndarray:
        """Each row's class."""
        index = self._evaluate(self._fitted_model().predict_index, X)
        return self.classes_[index]


def as_sparse(matrix: Any) -> Any:
    """`matrix` as CSR, of the kind that scikit-learn is set to return."""
    is_array = get_config()["sparse_interface"] == "sparray"
    return (sparse.csr_array if is_array else sparse.csr_matrix)(matrix)


def normals_of(model: Any) -> np.ndarray:
    """`coef_`: a row for each decision function. It is read-only, since predictions would not follow it."""
    if model.normals is None:
        raise AttributeError("coef_ is only available when using a linear kernel")
    return freeze(np.array(model.normals.value, order="C"))


def freeze(value: Any) -> Any:
    """Make an array, or a CSR matrix's entries, read-only."""
    if sparse.issparse(value):
        value.sum_duplicates()  # SciPy would do this in place, later.
        freeze(value.data)
    elif isinstance(value, np.ndarray):
        value.flags.writeable = False
    return value
