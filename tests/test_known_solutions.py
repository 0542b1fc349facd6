"""Problems whose exact optima are known."""

import numpy as np
import pytest
from sklearn.datasets import load_iris

import kgpu
from tests.support import assert_close, coefficients, each_solver

SQUARE = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
XOR = np.array([-1, 1, 1, -1])
QUADRATIC = kgpu.Polynomial(2, gamma=1, coef0=1)
PETALS, SPECIES = load_iris().data[:, 2:], load_iris().target
NOT_VIRGINICA = np.where(SPECIES == 2, -1, 1)


def exact(solver, kernel, C=np.inf, **options):
    return kgpu.SVC(kernel, C=C, solver=solver(tol=1e-8), **options)


@each_solver
@pytest.mark.parametrize(
    ("y", "kernel", "X", "alpha", "intercept"),
    [
        ([-1, -1, -1, 1], kgpu.Linear(), SQUARE, [0, 2, 2, 4], -3),
        ([-1, 1, 1, 1], kgpu.Linear(), SQUARE, [4, 2, 2, 0], -1),
        (XOR, kgpu.Polynomial(2, gamma=1, coef0=0), SQUARE, [6, 4, 4, 2], -1),
        (XOR, QUADRATIC, SQUARE, [10 / 3, 8 / 3, 8 / 3, 2], -1),
        (XOR, QUADRATIC, 2 * SQUARE - 1, [1 / 8] * 4, 0),
    ],
)
def test_logic_gates(x64, solver, y, kernel, X, alpha, intercept):
    model = exact(solver, kernel).fit(X, y)
    assert model.dual_coef.dtype == np.float64
    assert_close(coefficients(model, 4) * y, alpha, atol=1e-6)
    assert_close(model.intercept, intercept, atol=1e-6)
    assert_close(model.margin, 2 / np.sqrt(sum(alpha)), atol=1e-6)
    assert list(model.predict(X)) == list(y)


@each_solver
def test_xor_without_intercept(x64, solver):
    model = exact(solver, QUADRATIC, fit_intercept=False).fit(SQUARE, XOR)
    assert_close(model.dual_coef[0], -13 / 3, atol=1e-6)
    assert model.intercept == 0


@each_solver
@pytest.mark.parametrize(
    ("C", "dual", "intercept", "dual_without"),
    [(1, 10.959732353, 14.36508713, 14.432072216), (5, 52.695475729, 15.78121153, 57.830637859)],
)
def test_iris_soft_margin(x64, solver, C, dual, intercept, dual_without):
    model = exact(solver, QUADRATIC, C).fit(PETALS, NOT_VIRGINICA)
    assert_close(model.info.objective, dual, atol=1e-7)
    assert_close(model.intercept, intercept, atol=1e-5)
    without = exact(solver, QUADRATIC, C, fit_intercept=False).fit(PETALS, NOT_VIRGINICA)
    assert_close(without.info.objective, dual_without, atol=1e-7)


@each_solver
def test_iris_hard_margin(x64, solver):
    model = exact(solver, kgpu.Linear()).fit(PETALS, np.where(SPECIES == 0, -1, 1))
    assert_close(model.coef, [22 / 17, 14 / 17], atol=1e-6)
    assert_close(model.intercept, -322 / 85, atol=1e-6)
    assert list(model.support) == [44, 98]


@each_solver
@pytest.mark.parametrize(
    ("kernel", "X", "y"),
    [(kgpu.Linear(), SQUARE, XOR), (QUADRATIC, PETALS, NOT_VIRGINICA), (kgpu.RBF(), PETALS, NOT_VIRGINICA)],
)
def test_not_separable(solver, kernel, X, y):
    with pytest.warns(kgpu.ConvergenceWarning, match="not separable"):
        model = kgpu.SVC(kernel, C=np.inf, solver=solver()).fit(X, y)
    assert model.info.status == kgpu.Status.NOT_SEPARABLE
    assert not model.info.converged


@each_solver
def test_intercept_without_free_vectors(solver):
    assert_close(exact(solver, kgpu.Linear(), 0.1).fit([[1], [3]], [-1, 1]).intercept, -0.4, atol=1e-12)


@each_solver
def test_one_point_with_both_labels(solver):
    model = kgpu.SVC(C=2.0, solver=solver()).fit([[1.0, 2.0]] * 2, [0, 1])
    assert list(model.dual_coef) == [-2, 2]
    assert_close(model.decision_function([[1.0, 2.0]]), [0], atol=1e-12)
