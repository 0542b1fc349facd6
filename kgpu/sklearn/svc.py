"""The support vector classifiers."""

import functools
import warnings
from typing import Any

import numpy as np
from sklearn import svm
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state, compute_class_weight
from sklearn.utils.metaestimators import available_if

from kgpu.core.folds import deal_rows
from kgpu.core.precision import Double
from kgpu.core.pytree import replace
from kgpu.kernels.base import Kernel
from kgpu.models import nu, svc
from kgpu.models.calibrated import Calibrated, CalibratedModel
from kgpu.models.svc_model import class_scores
from kgpu.models.svm import DualLearner
from kgpu.sklearn.base import KernelClassifier, Training
from kgpu.sklearn.inputs import INFEASIBLE, NO_WEIGHT, ONE_CLASS, WORDING
from kgpu.sklearn.svm import SupportVectorMachine
from kgpu.solvers.method import Solver

# The folds behind `predict_proba`, as in LIBSVM.
FOLDS = 5

# The default of `probability`. Any other value warns.
_UNSET = "deprecated"


class _Classifier(SupportVectorMachine, KernelClassifier):
    def _target(self, y: Any) -> np.ndarray:
        index = super()._target(y)
        if self.class_weight is None:
            self.class_weight_ = np.ones(len(self.classes_))
        else:
            labels = self.classes_[index]
            self.class_weight_ = compute_class_weight(self.class_weight, classes=self.classes_, y=labels)
        return index

    def _fit_model(self, kernel: Kernel, training: Training) -> Any:
        if self.probability != _UNSET:
            warnings.warn(
                "The `probability` parameter was deprecated in scikit-learn 1.9, and will go when that drops "
                f"it. Use `CalibratedClassifierCV({type(self).__name__}(), ensemble=False)` instead.",
                FutureWarning,
                stacklevel=3,
            )
        # scikit-learn draws a seed for every fit, so later draws from the same generator stay as they were.
        seed = check_random_state(self.random_state).randint(np.iinfo(np.int32).max)
        model, self._calibrated = super()._fit_model(kernel, training), None
        if self._wants_probability():
            self._calibrated = self._calibrate(self._learner(kernel, self._solver()), model, training, seed)
            self._probA = -self._calibrated.slopes.value
            self._probB = -self._libsvm_sign * self._calibrated.levels.value
        return self._labelled(model)

    def _calibrate(self, learner: DualLearner, model: Any, training: Training, seed: int) -> CalibratedModel:
        def on(folds: list[tuple[np.ndarray, np.ndarray]]) -> CalibratedModel:
            return Calibrated(learner, folds).calibrate(
                model, training.matrix, training.target, training.weight
            )

        rows = np.flatnonzero(training.weight)
        label = training.target[rows]
        alone = rows[np.bincount(label)[label] == 1]  # No fold can do without the only row of a class.
        tests = [rows[test] for test in deal_rows(label, min(FOLDS, len(rows)), seed)]
        try:
            return on([(np.union1d(np.setdiff1d(rows, test), alone), test) for test in tests])
        except ValueError as error:
            if INFEASIBLE not in str(error):
                raise
            # A nu this close to its limit leaves the fit too little freedom to flatter its own rows.
            return on([(rows, rows)])

    def _arrange(self, support: np.ndarray, steps: np.ndarray, training: Training) -> np.ndarray:
        label = training.target[support]
        self._n_support = np.bincount(label, minlength=len(self.classes_)).astype(np.int32)
        self.n_iter_ = steps
        return np.argsort(label, stable=True)

    @property
    def _libsvm_sign(self) -> int:
        return -1 if len(self.classes_) == 2 else 1

    def decision_function(self, X: Any) -> np.ndarray:
        """Shape (rows,) for two classes. Otherwise a column for each class ("ovr") or each pair ("ovo")."""
        model = self._fitted_model()
        by_pair = self.decision_function_shape == "ovo" and len(self.classes_) > 2
        return self._evaluate(
            model.pairwise_decisions if by_pair else functools.partial(_decisions, model), X
        )

    def predict(self, X: Any) -> np.ndarray:
        """The class with most votes. A tie goes to the first, or with `break_ties` to the surest."""
        model = self._fitted_model()
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        scores = self._evaluate(
            functools.partial(_decisions, model) if self.break_ties else model.decision_function, X
        )
        if scores.ndim == 1:  # LIBSVM gives an exact zero to the second class.
            return self.classes_[(scores >= 0).astype(np.intp)]
        return self.classes_[(scores if self.break_ties else scores.round()).argmax(axis=1)]

    def _wants_probability(self) -> bool:
        return self.probability not in (False, _UNSET)

    def _offers_probability(self) -> bool:
        if not self._wants_probability():
            raise AttributeError("predict_proba is not available when probability=False")
        return True

    @available_if(_offers_probability)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Shape (rows, classes), from Platt's sigmoids. Near a boundary it may disagree with `predict`."""
        model = self._fitted_model()
        if self._calibrated is None:
            raise NotFittedError("predict_proba is not available when fitted with probability=False")
        slopes, levels = -np.asarray(self._probA), -self._libsvm_sign * np.asarray(self._probB)
        calibrated = replace(self._calibrated, model=model, slopes=Double(slopes), levels=Double(levels))
        return self._evaluate(calibrated.predict_proba, X)

    @available_if(_offers_probability)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))


class SVC(_Classifier, svm.SVC):
    """`sklearn.svm.SVC`, solved by `kgpu.SVC`. `kernel` may also be a kgpu kernel."""

    def _learner(self, kernel: Kernel, solver: Solver) -> DualLearner:
        return svc.SVC(
            kernel, self.C, None if self.class_weight is None else self.class_weight_, solver=solver
        )


class NuSVC(_Classifier, svm.NuSVC):
    """`sklearn.svm.NuSVC`, solved by `kgpu.NuSVC`. `kernel` may also be a kgpu kernel.

    As in scikit-learn, `class_weight` has no effect on the fit.
    """

    # scikit-learn blames nu for negative weights, but not for zeros. Both are zeros by the time of the error.
    _wording = WORDING | {
        ONE_CLASS: WORDING[INFEASIBLE],
        NO_WEIGHT: f"{WORDING[NO_WEIGHT]} The {WORDING[INFEASIBLE]}.",
    }

    def _learner(self, kernel: Kernel, solver: Solver) -> DualLearner:
        return nu.NuSVC(kernel, self.nu, solver=solver)


def _decisions(model: Any, X: Any) -> Any:
    """`decision_function`, but a pair's exact zero is a vote for its first class, as in scikit-learn."""
    if not model.scheme.pairwise:
        return model.decision_function(X)
    return model._evaluate(X, _scores_favouring_first, model.scheme, model.present)


def _scores_favouring_first(decisions: np.ndarray, scheme: Any, present: np.ndarray) -> np.ndarray:
    return class_scores(decisions + (decisions == 0) * np.finfo(np.float64).tiny, scheme, present)
