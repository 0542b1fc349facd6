"""`kgpu.theory` against reference values, and the dual against an independent solver of the primal."""

import math

import jax
import numpy as np
import pytest
from scipy.optimize import LinearConstraint, minimize
from sklearn.datasets import load_iris

import kgpu
from kgpu import theory
from tests.support import assert_close, blobs, rbf

TIGHT = kgpu.SMO(tol=1e-9)
QUADRATIC = kgpu.Polynomial(2, 1.0, 1.0)
GIVEN = kgpu.Precomputed()
SQUARE, AND, XOR = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), [-1, -1, -1, 1], [-1, 1, 1, -1]
PETALS, SPECIES = load_iris().data[:, 2:], load_iris().target
X, Y = blobs(30, features=3, spread=1.5)


def solve(qp):
    H, f, A, b = qp
    result = minimize(
        lambda v: (v @ H @ v / 2 + f @ v, H @ v + f),
        np.zeros(len(f)),
        jac=True,
        method="SLSQP",
        constraints=LinearConstraint(A, ub=b),
        options={"ftol": 1e-12, "maxiter": 500},
    )
    assert (A @ result.x <= b + 1e-7).all()
    return result.x, result.fun


@pytest.fixture(scope="module")
def model():
    return kgpu.SVC(kgpu.RBF(0.3), C=2.0, solver=TIGHT).fit(X, Y)


def test_gram_and_norm_have_all_their_digits(x64):
    assert_close(theory.gram(kgpu.RBF(0.3), X), rbf(X, X, 0.3), atol=1e-14)
    assert_close(theory.norm(QUADRATIC, X), 1 + (X**2).sum(axis=1), rtol=1e-14)
    assert_close(theory.norm(GIVEN, [[4, 1], [1, 9]]), [2, 3])


def test_mercer():
    check = theory.mercer(kgpu.RBF(0.3), X)
    assert check
    assert_close(check.smallest_eigenvalue, np.linalg.eigvalsh(rbf(X, X, 0.3))[0], atol=1e-13)
    assert theory.mercer(QUADRATIC, X)
    assert theory.mercer(GIVEN, np.zeros((2, 2)))
    assert not theory.mercer(kgpu.Sigmoid(2.0, -1.0), X)


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
@pytest.mark.parametrize(
    ("K", "expected"),
    [
        ([[1, 2], [2, 1]], (True, False, False)),
        (1.9 * np.eye(3) - 0.9, (True, False, True)),
        ([[1, 0.5], [0, 1]], (False, True, True)),
    ],
)
def test_mercer_names_the_condition_that_fails(K, expected, unit):
    check = theory.mercer(GIVEN, unit * np.array(K))
    assert not check
    assert (check.symmetric, check.semidefinite, check.cauchy_schwarz) == expected


def test_feature_map_has_the_rank_of_the_kernel():
    features, K = theory.feature_map(QUADRATIC, X), (1 + X @ X.T) ** 2
    assert features.shape == (30, 10)
    assert_close(features @ features.T, K, atol=1e-11)
    assert (np.diff((features**2).sum(axis=0)) < 0).all()
    assert theory.feature_map(GIVEN, K.astype(np.float32)).shape == (30, 10)


def test_quadratic_map():
    x, z = theory.polynomial_map(QUADRATIC, [[1, 2], [3, 4]])
    assert_close(z, [1, 3 * 2**0.5, 4 * 2**0.5, 9, 16, 12 * 2**0.5], rtol=1e-14)
    assert_close(x @ z, 144, rtol=1e-14)


@pytest.mark.parametrize("degree", [0, 1, 3, 6])
@pytest.mark.parametrize("gamma", [None, 0.7, np.array([0.5, 0.0, 2.0])])
@pytest.mark.parametrize("coef0", [0.0, 2.5])
def test_polynomial_map_gives_the_kernel(degree, gamma, coef0):
    features = theory.polynomial_map(kgpu.Polynomial(degree, gamma, coef0), X)
    K = (X * (1 / (3 * X.var()) if gamma is None else gamma) @ X.T + coef0) ** degree
    assert features.shape == (30, math.comb(degree + 2 + (coef0 > 0), degree))
    assert_close(features @ features.T, K, atol=1e-13 * K.max())


@pytest.mark.parametrize(
    ("features", "y", "expected"),
    [
        (SQUARE, AND, [2, 2, -3]),
        (SQUARE, [-1, 1, 1, 1], [2, 2, -1]),
        (theory.polynomial_map(QUADRATIC, 2 * SQUARE - 1), XOR, [0, 0, 0, 0, 0, -(0.5**0.5), 0]),
        (PETALS, SPECIES > 0, [22 / 17, 14 / 17, -322 / 85]),
    ],
)
def test_hard_primal_has_the_known_solution(features, y, expected):
    assert_close(solve(theory.primal_qp(features, y, np.inf))[0], expected, atol=1e-6)


@pytest.mark.parametrize(("fit_intercept", "objective"), [(True, 10.959732353), (False, 14.432072216)])
def test_soft_primal_on_iris(fit_intercept, objective):
    features = theory.polynomial_map(QUADRATIC, PETALS)
    v, least = solve(theory.primal_qp(features, SPECIES < 2, fit_intercept=fit_intercept))
    assert_close(least, objective, rtol=1e-7)
    assert not fit_intercept or v[6] == pytest.approx(14.36508713, abs=1e-4)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("C", [0.7, np.inf])
def test_primal_matches_the_dual(C, fit_intercept):
    y, weight = np.where(Y if np.isfinite(C) else X @ [1, 2, -1] > 0, "b", "a"), np.arange(30) % 4 / 2
    learner = kgpu.SVC(kgpu.Linear(), C=C, fit_intercept=fit_intercept, solver=TIGHT)
    model = learner.fit(X, y, sample_weight=weight)
    v, least = solve(theory.primal_qp(X, y, C, fit_intercept=fit_intercept, sample_weight=weight))
    intercept = [model.intercept] if fit_intercept else []
    slacks = theory.slacks(model, X, y)[weight > 0] if np.isfinite(C) else []
    assert_close(model.info.objective, least, rtol=1e-6)
    assert_close(v, [*model.coef, *intercept, *slacks], atol=1e-5)
    kinds = theory.row_kinds(model, X, y, C, sample_weight=weight)
    assert (kinds[weight == 0] == "outside").all()
    assert ("bound" in kinds) == (np.isfinite(C))


def test_hyperplanes():
    assert_close(theory.class_margins([2, 2], -3, SQUARE, AND), [8**-0.5] * 2, rtol=1e-15)
    assert_close(theory.class_margins([3, 4], -3, SQUARE, AND), [-0.2, 0.8], rtol=1e-15)
    w, b = theory.canonical([6, 8], -10, SQUARE, ["no", "no", "no", "yes"])
    assert_close([*w, b], [3, 4, -5])


def test_rows_meet_the_optimality_conditions(model, x64):
    g = rbf(X, X[model.support], 0.3) @ model.dual_coef + model.intercept
    output, kinds = (2 * Y - 1) * g, theory.row_kinds(model, X, Y, 2.0)
    assert_close(theory.soft_output(model, X), np.clip(g, -1, 1), atol=1e-12)
    assert_close(theory.slacks(model, X, Y), np.maximum(0, 1 - output), atol=1e-12)
    assert_close(theory.slacks(model, X[Y == 1], Y[Y == 1]), np.maximum(0, 1 - g[Y == 1]), atol=1e-12)
    assert output[kinds == "outside"].min() > 1 > output[kinds == "bound"].max()
    assert np.abs(output[kinds == "free"] - 1).max() < 1e-8


def test_model_fitted_under_jit():
    learner = kgpu.SVC(kgpu.RBF(0.3), C=0.7, solver=kgpu.SMO(tol=1e-6))
    traced = jax.jit(lambda learner: learner.fit(X, Y))(learner)
    assert (theory.row_kinds(traced, X, Y, 0.7) == theory.row_kinds(learner.fit(X, Y), X, Y, 0.7)).all()


def test_scaled_model_on_a_data_frame():
    frame = pytest.importorskip("pandas").DataFrame(X * [1, 100, 1e4], columns=list("abc"))
    learner, standard, y = kgpu.SVC(kgpu.RBF(0.3), solver=TIGHT), (X - X.mean(0)) / X.std(0), Y == 1
    scaled, plain = kgpu.Scaled(learner).fit(frame, y), learner.fit(standard, y)
    assert_close(theory.slacks(scaled, frame, y), theory.slacks(plain, standard, y), atol=1e-7)
    assert (theory.row_kinds(scaled, frame, y, 1) == theory.row_kinds(plain, standard, y, 1)).all()
    assert theory.mercer(kgpu.Linear(), frame)
    with pytest.raises(ValueError, match="order differs"):
        theory.soft_output(scaled, frame[list("cba")])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: theory.mercer(np.eye(2), X), "must be a kernel"),
        (lambda m: theory.mercer(GIVEN, X), "square"),
        (lambda m: theory.mercer(QUADRATIC, X * np.nan), "contains NaN"),
        (lambda m: theory.gram(QUADRATIC, X * 1e100), "NaN or infinity"),
        (lambda m: theory.gram(QUADRATIC, np.ones((10**5, 1))), "too large"),
        (lambda m: theory.norm(GIVEN, [[1, 0], [0, -1]]), "negative at row 1"),
        (lambda m: theory.feature_map(GIVEN, [[1, 2], [2, 1]]), "no feature map"),
        (lambda m: theory.polynomial_map(kgpu.RBF(), X), "must be a kgpu.Polynomial"),
        (lambda m: theory.polynomial_map(kgpu.Polynomial(2, 1, -1), X), "coef0 .* non-negative"),
        (lambda m: theory.polynomial_map(kgpu.Polynomial(2.5), X), "degree must be an integer"),
        (lambda m: theory.polynomial_map(kgpu.Polynomial(10**9), np.ones((1, 10**6))), "too large"),
        (lambda m: theory.polynomial_map(QUADRATIC, X * 1e200), "overflows"),
        (lambda m: theory.primal_qp(PETALS, SPECIES), "two classes"),
        (lambda m: theory.primal_qp(X, Y, C=0), "C must be positive"),
        (lambda m: theory.primal_qp(np.ones((10**5, 1)), np.arange(10**5) % 2), "too large"),
        (lambda m: theory.class_margins([1], 0, SQUARE, AND), "one entry per feature"),
        (lambda m: theory.class_margins([0, 0], 1, SQUARE, AND), "all zero"),
        (lambda m: theory.canonical([1, 1], -1.5, SQUARE, XOR), "separates"),
        (lambda m: theory.slacks(kgpu.SVC(), X, Y), "fitted classifier"),
        (lambda m: theory.slacks(m, X, Y + 1), "not in classes"),
        (lambda m: theory.slacks(kgpu.SVC().fit(X, np.arange(30) % 3), X, Y), "two classes"),
        (lambda m: theory.row_kinds(m, X, Y, 1.0), "exceeds C"),
        (lambda m: theory.row_kinds(m, X, 1 - Y, 2.0), "training labels"),
        (lambda m: theory.row_kinds(m, X[:5], Y[:5], 2.0), "training rows"),
        (lambda m: jax.jit(lambda X: theory.soft_output(m, X))(X), "outside jit"),
    ],
)
def test_bad_input(model, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(model)
