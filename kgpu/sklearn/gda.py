"""Generalised discriminant analysis as a classifier and a transformer."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin

from kgpu.kernels.base import Kernel
from kgpu.models import gda
from kgpu.sklearn.base import KERNEL_CONSTRAINTS, KernelClassifier, Training


class GDA(ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, KernelClassifier):
    """`kgpu.GDA`, with its kernel named as in `SVC`.

    Attributes:
        inertia_: between-class over total scatter, on each axis.
        ridge_: the ridge that was used.
        support_, support_vectors_: the rows that the model keeps.
    """

    _parameter_constraints = KERNEL_CONSTRAINTS

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        n_components: int | None = None,
        cutoff: float | None = None,
        ridge: float | None = None,
        basis: int | None = None,
    ) -> None:
        self.kernel, self.degree, self.gamma, self.coef0 = kernel, degree, gamma, coef0
        self.n_components, self.cutoff, self.ridge, self.basis = n_components, cutoff, ridge, basis

    def _fit_model(self, kernel: Kernel, training: Training) -> Any:
        learner = gda.GDA(kernel, self.n_components, self.cutoff, self.ridge, self.basis)
        model = learner.fit(training.matrix, training.target, sample_weight=training.weight)
        self._set_support(model.support, kernel, training)
        self.inertia_, self.ridge_ = np.array(model.inertia), float(model.ridge)
        self._n_features_out = len(self.inertia_)
        return self._labelled(model)

    @property
    def rank_(self) -> int:
        """How many eigenvalues were kept."""
        return self._fitted_model().rank

    def transform(self, X: Any) -> np.ndarray:
        """Shape (rows, axes): the projection on the discriminant axes."""
        return self._evaluate(self._fitted_model().transform, X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Shape (rows, classes), from Fisher's rule, at the temperature that fits held-out rows."""
        return self._evaluate(self._fitted_model().predict_proba, X)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))
