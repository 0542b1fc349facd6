"""Where each row stands in a fitted two-class SVM."""

from typing import Any

import numpy as np

from kgpu.core.checks import Checks
from kgpu.core.scope import float64_scope
from kgpu.theory.inputs import as_costs, as_signs, require_known

# How near alpha must be to C, relatively, to count as bound. A fit under `jit` may have had C in float32.
BOUND_TOLERANCE = 1e-6


def soft_output(model: Any, X: Any) -> np.ndarray:
    """clip(g(x), -1, 1) for each row: the class outside the margin, and a ramp across it."""
    return np.clip(_decisions(model, X), -1, 1)


def slacks(model: Any, X: Any, y: Any) -> np.ndarray:
    """xi = max(0, 1 - y g(x)) for each row. Above 1, the row is misclassified."""
    decisions = _decisions(model, X)
    return np.maximum(0, 1 - as_signs(y, len(decisions), model.classes) * decisions)


def row_kinds(model: Any, X: Any, y: Any, C: Any, *, sample_weight: Any = None) -> np.ndarray:
    """For each training row: "outside" if alpha = 0, "free" if 0 < alpha < C, and "bound" if alpha = C.

    X, y, C and `sample_weight` must be those of the fit, with any class weights multiplied into the last.
    """
    rows, checks = len(_decisions(model, X)), Checks()
    if not hasattr(model, "dual_coef"):
        raise TypeError(f"model must be an SVM, with a dual_coef, but is a {type(model).__name__}")
    sign, cost = as_signs(y, rows, model.classes), as_costs(C, sample_weight, rows)
    support, alpha = np.asarray(model.support), np.zeros(rows)
    checks.require(support < rows, "X must be the training rows, but the model was fitted on more")
    alpha[support] = sign[support] * np.asarray(model.dual_coef)
    checks.require(alpha >= 0, "y must be the training labels, but it contradicts the model's dual_coef")
    checks.require(
        alpha <= cost * (1 + BOUND_TOLERANCE),
        "some alpha exceeds C x sample_weight: pass those of the fit, with class weights in sample_weight",
    )
    return np.select([alpha == 0, alpha < cost * (1 - BOUND_TOLERANCE)], ["outside", "free"], "bound")


def _decisions(model: Any, X: Any) -> np.ndarray:
    if not (hasattr(model, "decision_function") and hasattr(model, "classes")):
        raise TypeError(
            f"model must be a fitted classifier, as from kgpu.SVC().fit(X, y), not a {type(model).__name__}"
        )
    require_known(model, X)
    if len(model.classes) != 2:
        raise ValueError(f"model must have two classes, but has {len(model.classes)}")
    with float64_scope():
        return np.asarray(model.decision_function(X), np.float64)
