"""SVR, the nu forms and the one-class model, against LIBSVM."""

import jax
import numpy as np
import pytest
from sklearn import svm

import kgpu
from tests.support import assert_close, blobs, both_sizes, coefficients, each_solver, rbf


def wavy(rows):
    X = blobs(rows)[0]
    return X, np.sin(X[:, 0]) + 0.2 * np.random.default_rng(0).normal(size=rows)


@each_solver
@both_sizes
@pytest.mark.parametrize(
    ("name", "options"), [("SVR", {"C": 3, "epsilon": 0.2}), ("NuSVR", {"C": 3, "nu": 0.4})]
)
def test_regressors(solver, rows, name, options):
    (X, y), weight = wavy(rows // 2 * 2), np.resize([1, 2, 0.5], rows)
    rows = rows // 2 if name == "NuSVR" else rows
    X, y, weight = X[:rows], y[:rows], weight[:rows]
    model = getattr(kgpu, name)(kgpu.RBF(0.3), solver=solver(tol=1e-6), **options).fit(
        X, y, sample_weight=weight
    )
    peer = getattr(svm, name)(gamma=0.3, tol=1e-7, **options).fit(X, y, sample_weight=weight)
    assert_close(model.predict(X), peer.predict(X), atol=1e-4)
    assert_close(model.score(X, y, weight), peer.score(X, y, weight), atol=1e-5)
    assert_close(model.intercept, peer.intercept_[0], atol=1e-4)
    is_free = np.abs(model.dual_coef) < 3 * weight[model.support] - 1e-9
    assert_close(np.abs(model.predict(X) - y)[model.support[is_free]], model.epsilon, atol=1e-5)


@both_sizes
@pytest.mark.parametrize("classes", [2, 3])
def test_nu_classifier(rows, classes):
    (X, y), weight = blobs(rows, classes=classes), np.resize([1, 2, 0.5, 1], rows)
    model = kgpu.NuSVC(kgpu.RBF(0.3), 0.6, solver=kgpu.SMO(1e-7)).fit(X, y, sample_weight=weight)
    peer = svm.NuSVC(gamma=0.3, nu=0.6, tol=1e-7, decision_function_shape="ovo").fit(
        X, y, sample_weight=weight
    )
    assert_close(model.pairwise_decisions(X), peer.decision_function(X).reshape(rows, -1), atol=2e-4)


@each_solver
@both_sizes
def test_one_class(solver, rows):
    X = blobs(rows)[0]
    model = kgpu.OneClassSVM(kgpu.RBF(0.3), 0.2, solver(tol=1e-6)).fit(X)
    peer = svm.OneClassSVM(gamma=0.3, nu=0.2, tol=1e-7).fit(X)
    assert_close(model.decision_function(X), peer.decision_function(X), atol=1e-4)
    assert (model.predict(2 * X) == peer.predict(2 * X)).all()
    assert_close(model.dual_coef.sum(), 0.2 * rows, rtol=1e-12)


def test_the_sinc_values(x64):
    X = np.linspace(-10, 10, 51)[:, None]
    y, kernel = np.sinc(X[:, 0] / np.pi), kgpu.RBF.from_sigma(2)
    model = kgpu.SVR(kernel, 10, 0.1, kgpu.SMO(1e-10)).fit(X, y)
    assert_close([model.info.objective, model.intercept], [0.411393181, 0.136624152], atol=1e-8)
    assert_close(model.predict([[0]]), 0.9, atol=1e-7)
    assert_close(
        kgpu.KernelRidge(kernel, 0.05, fit_intercept=False).fit(X, y).predict([[0]]), 0.990676113, atol=1e-7
    )


@pytest.mark.parametrize("C", [1, 3e3])
def test_targets_near_1e5_keep_the_promise(C):
    X, y = wavy(1400)
    model = kgpu.SVR(kgpu.RBF(0.01), C).fit(X, y + 1e5)
    b = coefficients(model, 1400)
    residual = y + 1e5 - rbf(X, X, 0.01) @ b
    rise, fall = residual - np.where(b >= 0, 0.1, -0.1), residual - np.where(b > 0, 0.1, -0.1)
    assert rise[b < C].max() - fall[b > -C].min() <= 2e-3
    assert abs(b.sum()) < 1e-11 * np.abs(b).sum()


@pytest.mark.parametrize("learner", [kgpu.SVR(), kgpu.NuSVR(), kgpu.KernelRidge()], ids=type)
def test_a_constant_target(learner):
    X = blobs(60)[0]
    model = learner.fit(X, np.full(60, 3))
    assert_close(model.predict(X), 3, atol=1e-6)
    assert model.score(X, np.full(60, 3)) == 1


def test_a_tiny_nu():
    X = blobs(500)[0]
    model = kgpu.OneClassSVM(nu=1e-6).fit(X)
    assert model.decision_function(X).min() >= 0.001 * model.intercept


def test_the_largest_nu():
    X, y = blobs(100, spread=2)[0], np.arange(100) < 10
    with pytest.raises(ValueError, match=r"largest feasible nu is 0\.2$"):
        kgpu.NuSVC(nu=0.9).fit(X, y)
    with pytest.raises(ValueError, match="at most 1"):
        kgpu.OneClassSVM(nu=1.5).fit(X)
    assert np.isfinite(kgpu.NuSVC(kgpu.RBF(2), 0.2).fit(X, y).decision_function(X)).all()
    assert len(kgpu.OneClassSVM(nu=1).fit(X).support) == 100
    result = kgpu.sweep(kgpu.NuSVC(kgpu.RBF(2)), X, y, {"nu": [0.9, 0.1]})
    assert list(result.converged.all(axis=1)) == [False, True]


def test_a_nu_too_small_for_the_overlap_says_so():
    with pytest.warns(kgpu.ConvergenceWarning, match="larger nu"):
        model = kgpu.NuSVC(kgpu.Linear(), 0.02).fit(*blobs(120, spread=3))
    assert np.isfinite(model.coef).all()


@pytest.mark.parametrize("learner", [kgpu.SVR, kgpu.NuSVR, kgpu.OneClassSVM])
def test_repeated_rows_and_warm_starts(learner):
    X = blobs(2500, 2)[0].round()
    y, learner = np.abs(X[:, 0]) + np.arange(2500) % 2, learner(solver=kgpu.SMO(1e-7))
    rows, index, counts = np.unique(np.c_[X, y], axis=0, return_index=True, return_counts=True)
    model, weighted = learner.fit(X, y), learner.fit(rows[:, :2], y[index], sample_weight=counts)
    method = "decision_function" if learner.target is None else "predict"
    assert_close(getattr(model, method)(X), getattr(weighted, method)(X), atol=2e-4)
    assert learner.fit(X, y, init=model).info.steps <= model.info.steps / 4


def test_a_warm_start_into_a_tube_that_holds_every_row():
    X, y = wavy(60)
    for C in 0.3, 1, 3, 10:
        wide = kgpu.SVR(C=C, epsilon=10).fit(X, y, init=kgpu.SVR(C=C).fit(X, y))
        assert_close(wide.intercept, (y.min() + y.max()) / 2, atol=1e-9)


@pytest.mark.parametrize("scale", [1, 0.7, 1.3])
@pytest.mark.parametrize("rows", [120, 1000])
def test_one_class_rows_on_the_boundary_are_inside_in_any_batch(scale, rows):
    X = scale * np.random.default_rng(0).integers(2, size=(rows, 3))
    model = kgpu.OneClassSVM(nu=0.05).fit(X)
    together = model.predict(X)
    assert (together == -1).mean() <= 0.05
    assert (together == np.concatenate([model.predict(row[None]) for row in X])).all()
    assert (together == jax.jit(model.predict)(X)).all()


@pytest.mark.parametrize("nu", [0.01, 0.1, 0.5])
def test_at_most_a_share_nu_of_the_rows_is_outside(nu):
    for seed in range(5):
        X = blobs(1000, 3, seed=seed)[0]
        assert (kgpu.OneClassSVM(kgpu.RBF(2.0), nu).fit(X).predict(X) == -1).mean() <= nu
