"""Rows of flags, pixels and counts, which the solvers compare as small integers."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import kgpu
from kgpu.core.scope import float64_scope
from kgpu.gram.lattice import Lattice
from tests.support import assert_close, blobs, rbf, true_gap

pytestmark = pytest.mark.optimised

SMOOTH, Y = blobs(1400, 130, spread=0.7)
PIXELS = np.rint((SMOOTH * 60 + 100).clip(0, 255))
DATA = {
    "flags": (SMOOTH > 0.5, "words", True),
    "two far values": (np.where(SMOOTH > 0.5, 1e4 + 0.3, 1e4), "words", True),
    "pixels": (PIXELS / 255, "levels", True),
    "float32 pixels": (PIXELS.astype(np.float32) / 255, "levels", False),
    "counts": (np.rint(SMOOTH**2), "levels", True),
}


def find(X, kernel=None):
    return Lattice.find(kernel or kgpu.RBF(1.0), X.astype(np.promote_types(X.dtype, np.float32)))


@pytest.mark.parametrize("name", DATA)
def test_the_promise_holds(name):
    X, form, is_exact = DATA[name]
    lattice, squared = find(X), cdist(X[:50].astype(float), X.astype(float), "sqeuclidean")
    assert getattr(lattice.codes, form) is not None
    assert lattice.is_exact == is_exact
    with float64_scope():
        counted = np.asarray(lattice.codes.distances(lattice.codes))[:50, : len(X)]
    assert_close(counted * lattice.squared_unit, squared, rtol=1e-10 if is_exact else 1e-6)

    gamma = 0.01 / squared.mean()  # So flat that float32 alone fails.
    model, K = kgpu.SVC(kgpu.RBF(gamma), C=2.0**15).fit(X, Y), rbf(X.astype(float), X.astype(float), gamma)
    assert true_gap(model, K, Y, 2.0**15) <= 2e-3
    assert_close(
        model.decision_function(X), K[:, model.support] @ model.dual_coef + model.intercept, atol=1e-3
    )


@pytest.mark.parametrize("stray", [0.5, 1 + 1e-4, 300, -300])
def test_one_stray_entry_rules_it_out(stray):
    for X in DATA["flags"][0].astype(float), DATA["counts"][0].copy():
        X[-1, -1] = stray
        assert find(X) is None


def test_other_kernels():
    X = DATA["flags"][0].astype(float)
    assert all(
        find(X, kernel) is None for kernel in (kgpu.RBF(np.ones(130)), kgpu.Linear(), kgpu.Exponential(1.0))
    )
    model = kgpu.SVC(kgpu.InverseMultiquadric(3.0), C=30).fit(X, Y)
    assert true_gap(model, (cdist(X, X, "sqeuclidean") + 9) ** -0.5, Y, 30) <= 2e-3


def test_a_sweep_scores_as_it_does_off_the_lattice():
    X, grid = DATA["flags"][0].astype(float), {"C": [1, 10], "gamma": [0.01]}
    shifted = X + np.linspace(0, 0.7, X.shape[1])
    found, expected = (
        kgpu.sweep(kgpu.SVC(solver=kgpu.SMO(1e-7)), rows, Y, grid, cv=2) for rows in (X, shifted)
    )
    assert_close(found.scores, expected.scores)
