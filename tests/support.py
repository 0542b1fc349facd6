"""Data, and references in plain NumPy float64."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import kgpu
from kgpu.solvers.status import quietly

each_solver = pytest.mark.parametrize("solver", [kgpu.SMO, kgpu.ADMM, kgpu.ProjectedGradient])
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


def assert_gradient(loss, arguments, *, reference=None, step=1e-6, rtol=1e-2, transform=lambda grad: grad):
    """Check `grad(loss)`, with x64 off, against central differences in float64 along a random direction.

    Each leaf moves alone, and then all together. `reference` is the loss solved tightly.
    """
    leaves, structure = jax.tree.flatten(arguments)
    leaves = [np.asarray(leaf, np.float32) for leaf in leaves]
    slopes = jax.tree.leaves(transform(jax.grad(loss))(structure.unflatten(leaves)))
    random = np.random.default_rng(0)
    ways = [
        random.uniform(0.5, 1.5, leaf.shape) * np.abs(leaf) * np.sign(slope)
        for leaf, slope in zip(leaves, slopes, strict=True)
    ]
    for moving in [*np.eye(len(leaves)), np.ones(len(leaves))][: 1 if len(leaves) == 1 else None]:
        with jax.enable_x64(True), quietly():  # As far as float64 allows is far enough.
            ends = [
                float(
                    (reference or loss)(
                        structure.unflatten(
                            a + sign * m * way for a, m, way in zip(leaves, moving, ways, strict=True)
                        )
                    )
                )
                for sign in (step, -step)
            ]
        slope = sum(
            m * (np.asarray(slope) * way).sum() for m, slope, way in zip(moving, slopes, ways, strict=True)
        )
        assert slope == pytest.approx((ends[0] - ends[1]) / (2 * step), rel=rtol, abs=0), moving
        assert slope != 0
