"""The SVM's primal problem, in the form that a general QP solver takes."""

from typing import Any, NamedTuple

import numpy as np

from kgpu.core.checks import check_choice
from kgpu.theory.inputs import as_costs, as_rows, as_signs, require_room


class QP(NamedTuple):
    """Minimise v'Hv / 2 + f'v, subject to Av <= b."""

    H: np.ndarray
    f: np.ndarray
    A: np.ndarray
    b: np.ndarray


def primal_qp(X: Any, y: Any, C: Any = 1.0, *, fit_intercept: bool = True, sample_weight: Any = None) -> QP:
    """Minimise |w|^2 / 2 + C sum_i weight_i xi_i, subject to y_i (w.x_i + b) >= 1 - xi_i and xi >= 0.

    The variables are v = (w, b, xi), without b if `fit_intercept` is False and without xi if C is `inf`.
    A has the margin constraints first, then those on xi. Rows of weight 0 are left out.
    For a kernel, pass `feature_map(kernel, X)` as X.
    """
    check_choice("fit_intercept", fit_intercept, (True, False))
    X = as_rows(X)
    sign, cost = as_signs(y, len(X)), as_costs(C, sample_weight, len(X))
    X, sign, cost = X[cost > 0], sign[cost > 0], cost[cost > 0]
    (rows, features), soft = X.shape, np.flatnonzero(np.isfinite(cost))
    first_slack = features + int(fit_intercept)
    variables, constraints = first_slack + len(soft), rows + len(soft)
    require_room("the primal QP", (variables + constraints) * variables, "use fewer rows or features")

    H, f = np.zeros((variables, variables)), np.zeros(variables)
    A, b = np.zeros((constraints, variables)), np.zeros(constraints)
    np.fill_diagonal(H[:features, :features], 1)
    f[first_slack:] = cost[soft]
    A[:rows, :features], A[:rows, features:first_slack] = -sign[:, None] * X, -sign[:, None]
    A[soft, first_slack + np.arange(len(soft))] = -1
    np.fill_diagonal(A[rows:, first_slack:], -1)
    b[:rows] = -1
    return QP(H, f, A, b)
