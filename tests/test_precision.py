"""`converged` means a true float64 gap of at most twice tol, on data that float32 gets wrong."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import kgpu
import kgpu.sklearn
from tests.support import assert_close, blobs, both_sizes, coefficients, each_solver, rbf, true_gap

pytestmark = pytest.mark.optimised

HARD = {
    "shifted": (lambda X: X + 10_000, 10, 0.3),
    "one large column": (lambda X: X + np.array([1e7, 0, 0, 0]), 10, 0.3),
    "far clusters": (lambda X: X + 300 * (np.arange(len(X)) % 2)[:, None], 10, 0.3),
    "very far clusters": (lambda X: X + 1e8 * (np.arange(len(X)) % 2)[:, None], 10, 0.3),
    "outlier": (lambda X: np.concatenate([X[:1] * 1e30, X[1:]]), 10, 0.3),
    "large C": (lambda X: X, 1e5, 1e-3),
    "mixed units": (lambda X: X * [1, 30, 0.1, 100], 2**11, 2**-9),
}


@both_sizes
@pytest.mark.parametrize("case", HARD)
def test_the_promise_holds(x64, case, rows):
    (change, C, gamma), (X, y) = HARD[case], blobs(rows)
    X = change(X)
    model, K = kgpu.SVC(kgpu.RBF(gamma), C=C).fit(X, y), rbf(X, X, gamma)
    assert true_gap(model, K, y, C) <= 2e-3
    expected = K @ coefficients(model, rows) + model.intercept
    assert_close(model.decision_function(X), expected, atol=1e-3)


@both_sizes
def test_the_promise_survives_jit(rows):
    X, y = blobs(rows)
    X = X + 3000 * (np.arange(rows) % 2)[:, None]
    model = jax.jit(lambda C: kgpu.SVC(kgpu.RBF(2**-7), C=C).fit(X, y))(2.0**15)
    K = rbf(X, X, 2**-7)
    assert model.info.converged
    assert true_gap(model, K, y, 2**15) <= 2e-3
    expected = K @ coefficients(model, rows) + model.intercept
    assert_close(jax.jit(lambda model: model.decision_function(X))(model), expected, atol=1e-3)


@pytest.mark.parametrize("tol", [1e-2, 1e-5, 1e-9])
def test_any_tolerance_is_met(tol):
    X, y = blobs(1400)
    model = kgpu.SVC(kgpu.RBF(0.3), C=10, solver=kgpu.SMO(tol)).fit(X, y)
    assert true_gap(model, rbf(X, X, 0.3), y, 10) <= 2 * tol


@both_sizes
def test_a_tolerance_beyond_float64_is_not_claimed(rows):
    with pytest.warns(kgpu.ConvergenceWarning, match="float64 cannot resolve"):
        model = kgpu.SVC(solver=kgpu.SMO(1e-18)).fit(*blobs(rows))
    assert model.info.gap < 1e-10


@both_sizes
def test_linear_fit_ignores_the_origin(rows):
    X, y = blobs(rows)
    learner, shift = kgpu.SVC(kgpu.Linear(), solver=kgpu.SMO(1e-6)), np.array([1e7, -1e4, 0, 3])
    assert_close(
        learner.fit(X + shift, y).decision_function(X + shift),
        learner.fit(X, y).decision_function(X),
        atol=1e-4,
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, bool, np.float16, jnp.bfloat16])
def test_narrow_types_count_as_floats(dtype):
    X, y = blobs(120)
    X = (X > 0 if dtype is bool else np.clip(60 * X + 128, 0, 255)).astype(dtype)
    expected = kgpu.SVC().fit(X.astype(float), y).decision_function(X.astype(float))
    assert_close(kgpu.SVC().fit(X, y).decision_function(X), expected, atol=1e-6)


@pytest.mark.parametrize(
    "kernel", [kgpu.RBF(), kgpu.Exponential(), kgpu.Laplacian(), kgpu.Polynomial()], ids=repr
)
def test_default_gamma_ignores_units(kernel):
    (X, y), learner = blobs(120), kgpu.SVC(kernel, solver=kgpu.SMO(1e-7))
    for unit in 100, 1e-30:
        assert_close(
            learner.fit(unit * X, y).decision_function(unit * X),
            learner.fit(X, y).decision_function(X),
            atol=1e-5,
        )
    constant = learner.fit(np.full((120, 4), 0.1), y)
    assert np.isfinite(constant.decision_function(X)).all()


def awkward_problems():
    random = np.random.default_rng(0)
    X, y = random.uniform(1, 8, (40, 3)), random.integers(2, size=40)
    yield (
        np.array([[0, 3e5], [1, 3e5]]),
        np.array([0, 1]),
        kgpu.Polynomial(2, 0.5, 0),
        1,
        lambda X: (X @ X.T / 2) ** 2,
    )
    yield X, y, kgpu.Polynomial(7, 1000, 0), 1, lambda X: (1000 * X @ X.T) ** 7
    yield 1000 * X, y, kgpu.Linear(), 30, lambda X: X @ X.T


every_awkward_problem = pytest.mark.parametrize(
    ("X", "y", "kernel", "C", "gram"), list(awkward_problems()), ids=["two rows", "degree 7", "linear"]
)


@each_solver
@every_awkward_problem
def test_problems_that_hang_libsvm_end_and_tell_the_truth(solver, X, y, kernel, C, gram):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = kgpu.SVC(kernel, C=C, solver=solver()).fit(X, y)
    assert np.isfinite(model.decision_function(X)).all()
    if model.info.converged:
        assert true_gap(model, gram(X.astype(np.longdouble)), y, C) <= 2e-3
    else:
        assert "scaling" in str(caught[0].message)


@every_awkward_problem
def test_so_they_do_in_an_estimator(X, y, kernel, C, gram):
    named = {"kernel": "linear"} if isinstance(kernel, kgpu.Linear) else {"kernel": "poly", **vars(kernel)}
    with warnings.catch_warnings(record=True, action="always") as caught:
        estimator = kgpu.sklearn.SVC(C=C, **named).fit(X, y)
    assert estimator.fit_status_ == len(caught) == (not estimator.model_.info.converged)
    assert all("scal" in str(each.message).lower() for each in caught)
    assert caught or estimator.score(X, y) == 1


@both_sizes
def test_overlapping_classes_have_no_hard_margin(rows):
    with pytest.warns(kgpu.ConvergenceWarning, match="not separable"):
        model = kgpu.SVC(kgpu.Linear(), C=np.inf).fit(*blobs(rows, spread=2))
    assert model.info.steps < 5e6


def test_a_large_hard_margin_problem():
    X, y = blobs(1400, spread=0.2)
    assert true_gap(kgpu.SVC(kgpu.RBF(0.3), C=np.inf).fit(X, y), rbf(X, X, 0.3), y, np.inf) <= 2e-3


@each_solver
@both_sizes
def test_overflow_is_named(solver, rows):
    X, y = blobs(rows)
    with pytest.raises(ValueError, match="overflow"):
        kgpu.SVC(kgpu.Polynomial(40, 1.0), solver=solver()).fit(1e5 * X, y)


def test_new_rows_may_be_far_larger_than_the_training_rows():
    X, y = blobs(1400)
    model = kgpu.SVC().fit(X, y)
    assert_close(model.decision_function(X[:3] * 1e38), [model.intercept] * 3, atol=1e-6)
    with pytest.raises(ValueError, match="overflows"):
        kgpu.SVC(kgpu.Polynomial()).fit(X[:99], y[:99]).predict(X[:3] * 1e200)


def test_global_settings_are_left_alone(x64):
    X, y = blobs(120)
    kgpu.SVC().fit(X, y).predict(X)
    assert jax.config.jax_enable_x64 == x64
    assert jax.config.jax_default_matmul_precision is None


@both_sizes
@pytest.mark.parametrize(("jitter", "apart"), [(1e-3, 400), (1e-7, 1), (0, 1)])
def test_close_rows_at_a_cusp(rows, jitter, apart):
    random = np.random.default_rng(0)
    X = apart * random.normal(size=(rows // 4, 20)).repeat(4, axis=0) + jitter * random.normal(
        size=(rows, 20)
    )
    y, K = random.integers(2, size=rows), np.exp(-cdist(X, X))
    model = kgpu.SVC(kgpu.Exponential(1.0), C=2**15).fit(X, y)
    assert true_gap(model, K, y, 2**15) <= 2e-3
    assert_close(model.decision_function(X), K @ coefficients(model, rows) + model.intercept, atol=1e-3)


@both_sizes
@pytest.mark.parametrize(("gamma", "C"), [(2**-11, 2**15), (0.3, 10)])
def test_margin_and_objective(rows, gamma, C):
    X, y = blobs(rows)
    model = kgpu.SVC(kgpu.RBF(gamma), C=C).fit(X, y)
    b = coefficients(model, rows)
    squared_norm = b @ rbf(X, X, gamma) @ b
    assert_close(model.margin, 2 / squared_norm**0.5, rtol=1e-5)
    assert_close(jax.jit(lambda model: model.margin)(model), model.margin, rtol=1e-3)
    assert_close(model.info.objective, abs(b).sum() - squared_norm / 2, rtol=2e-5)


def test_margins_of_many_classes():
    X, y = blobs(1800, classes=3)
    learner = kgpu.SVC(kgpu.RBF(0.3), solver=kgpu.SMO(1e-6))
    pairs = [learner.fit(X[y != other], y[y != other]).margin for other in (2, 1, 0)]
    assert_close(learner.fit(X, y).margin, pairs, rtol=1e-4)


@each_solver
@both_sizes
def test_an_indefinite_kernel_has_no_hard_margin(solver, rows):
    X, y = blobs(rows)
    with pytest.warns(kgpu.ConvergenceWarning, match="finite C"):
        model = kgpu.SVC(kgpu.Sigmoid(1.0, -1.0), C=np.inf, solver=solver()).fit(X, y)
    assert np.isfinite(model.dual_coef).all()


def test_strict_jax_modes():
    X, y = blobs(1400, classes=3)
    expected = kgpu.SVC().fit(X, y).predict(X)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
    ):
        assert (kgpu.SVC().fit(X, y).predict(X) == expected).all()
