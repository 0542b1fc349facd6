"""Checks of a solution in plain NumPy float64, apart from every library under test."""

import numpy as np

# Every library's default tolerance on the gap.
TOL = 1e-3


def answer(model, X):
    """Values that two right models share, up to scale. A principal axis has either sign."""
    method = next(name for name in ("decision_function", "predict", "transform") if hasattr(model, name))
    values = getattr(model, method)(X)
    return abs(values) if method == "transform" else values


def rbf_product(X, points, coef, gamma, xp):
    """exp(-gamma |x - p|^2) @ coef for each row x."""
    centre = points.mean(axis=0)
    points, entries = xp.asarray(points - centre), 2**21 if xp is np else 2**26
    norms, parts = (points**2).sum(axis=1), []
    for rows in np.array_split(X, 1 + len(X) * len(points) // entries):
        rows = xp.asarray(rows - centre)
        squared = (rows**2).sum(axis=1)[:, None] + norms - 2 * rows @ points.T
        parts.append(xp.exp(-gamma * xp.maximum(squared, 0)) @ coef)
    return np.concatenate(parts)


def binary_problems(y, support, coef):
    """Each two-class problem's rows, signs and coefficients, from LIBSVM's layout (support by columns)."""
    classes, label = np.unique(y, return_inverse=True)
    table = np.zeros((len(y), len(classes) - 1))
    table[support] = np.reshape(coef, (len(support), -1))
    for first, second in zip(*np.triu_indices(len(classes), 1), strict=True):
        rows = np.flatnonzero((label == first) | (label == second))
        is_first = label[rows] == first
        sign = np.where(is_first, 1.0, -1.0) * (-1 if len(classes) == 2 else 1)
        yield rows, sign, table[rows, np.where(is_first, second - 1, first)]


def gap_and_objective(X, y, support, coef, C, gamma, xp=np):
    """The largest true gap of the two-class problems, and the sum of their dual objectives.

    With `jax.numpy` as `xp`, the products are on the device.
    """
    gap = objective = 0.0
    for rows, sign, b in binary_problems(y, support, coef):
        gradient = sign - rbf_product(X[rows], X[rows[b != 0]], b[b != 0], gamma, xp)
        can_rise, can_fall = b < np.maximum(sign * C, 0), b > np.minimum(sign * C, 0)
        gap = max(gap, gradient[can_rise].max() - gradient[can_fall].min())
        objective += b @ (sign + gradient) / 2
    return gap, objective
