"""Data, and references in plain NumPy float64."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import kgpu

both_solvers = pytest.mark.parametrize("solver", [kgpu.SMO, kgpu.ProjectedGradient])
# One size for each of SMO's programs: a single block, and working sets.
both_sizes = pytest.mark.parametrize("rows", [120, 1400])


def blobs(rows, features=4, classes=2, seed=0, spread=1.0):
    random = np.random.default_rng(seed)
    y = random.permutation(rows) % classes
    centres = random.normal(size=(classes, features)) * (4 / features) ** 0.5
    return centres[y] + spread * random.normal(size=(rows, features)), y


def rbf(X, Z, gamma):
    return np.exp(-gamma * cdist(X, Z, "sqeuclidean"))


def coefficients(model, rows):
    b = np.zeros((rows, *model.dual_coef.shape[1:]))
    b[np.asarray(model.support)] = model.dual_coef
    return b


def true_gap(model, K, y, cost, fit_intercept=True):
    """The gap of a two-class model, after checking that its coefficients are feasible."""
    b, sign = coefficients(model, len(y)), np.where(y == model.classes[1], 1.0, -1.0)
    alpha, cost = b * sign, np.broadcast_to(cost, b.shape)
    assert (alpha >= 0).all()
    assert (alpha <= cost * (1 + 1e-13)).all()
    gradient, below = sign - K @ b, alpha < cost * (1 - 1e-13)
    rise, fall = (
        gradient[np.where(sign > 0, below, alpha > 0)],
        gradient[np.where(sign > 0, alpha > 0, below)],
    )
    if not fit_intercept:
        return rise.max(initial=0) - fall.min(initial=0)
    assert abs(b.sum()) <= 1e-11 * alpha.sum()
    return rise.max() - fall.min()


def assert_close(actual, expected, atol=0.0, rtol=0.0):
    np.testing.assert_allclose(np.asarray(actual, float), expected, atol=atol, rtol=rtol, equal_nan=False)
