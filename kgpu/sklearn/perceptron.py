"""The kernel perceptron as a classifier."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin

from kgpu.kernels.base import Kernel
from kgpu.models import perceptron
from kgpu.sklearn.base import KERNEL_CONSTRAINTS, KernelClassifier, Training, normals_of


class KernelPerceptron(ClassifierMixin, KernelClassifier):
    """`kgpu.KernelPerceptron`, with its kernel named as in `SVC`.

    Attributes:
        support_, support_vectors_: the rows that were ever wrong.
        dual_coef_, intercept_: a row, and an entry, for each class; for two classes, only the second's.
        n_updates_: the number of mistakes that were mended.
    """

    _parameter_constraints = KERNEL_CONSTRAINTS

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        rate: float = 0.5,
        max_epochs: int = 1000,
    ) -> None:
        self.kernel, self.degree, self.gamma, self.coef0 = kernel, degree, gamma, coef0
        self.rate, self.max_epochs = rate, max_epochs

    def _fit_model(self, kernel: Kernel, training: Training) -> Any:
        learner = perceptron.KernelPerceptron(kernel, self.rate, self.max_epochs)
        model = learner.fit(training.matrix, training.target, sample_weight=training.weight, progress=False)
        self._set_support(model.support, kernel, training)
        self.dual_coef_, self.intercept_ = model.expansion.coef.value.T.copy(), model.offsets.value.copy()
        self.n_updates_ = int(model.info.steps)
        return self._labelled(model)

    @property
    def coef_(self) -> np.ndarray:
        """With the linear kernel, w: a row for each row of `dual_coef_`."""
        return normals_of(self._fitted_model())
