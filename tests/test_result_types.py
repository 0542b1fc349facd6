"""Results keep their digits, and rows that have lost theirs are noticed."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import sklearn.svm
from scipy.sparse import csr_array
from sklearn.metrics import r2_score

import kgpu
from tests.support import assert_close, blobs, rbf

EPOCH = 1.7e9
X, y = blobs(120)
TIMES = EPOCH + 10 * X[:, 0]
REGRESSORS = [
    kgpu.SVR(C=100.0),
    kgpu.NuSVR(C=100.0),
    kgpu.KernelRidge(alpha=1e-3),
    kgpu.Scaled(kgpu.SVR(C=100.0)),
]


@pytest.mark.parametrize("learner", REGRESSORS, ids=lambda learner: type(learner).__name__)
def test_an_offset_in_y_only_shifts_the_predictions(learner):
    model, plain = learner.fit(X, TIMES), learner.fit(X, TIMES - EPOCH)
    for rows in X, X.astype(np.float32), X.tolist(), pd.DataFrame(X), jnp.asarray(X):
        assert_close(model.predict(rows) - EPOCH, plain.predict(X), atol=1e-2)
    expected = r2_score(TIMES, model.predict(X))
    assert expected > 0.999
    assert model.score(X, TIMES) == pytest.approx(expected, abs=1e-8)
    assert jax.jit(lambda rows: model.score(rows, TIMES))(X) == pytest.approx(expected, abs=1e-5)


def test_predictions_that_float32_would_flatten_are_refused_under_jit():
    with pytest.raises(ValueError, match="too far from zero for float32"):
        jax.jit(kgpu.SVR(C=100.0).fit(X, TIMES).predict)(X)
    years = kgpu.SVR(C=1e8).fit(X, EPOCH + 1e7 * X[:, 0])
    assert_close(jax.jit(years.predict)(X), years.predict(X), rtol=1e-6)


def test_svr_on_timestamps_matches_libsvm():
    expected = sklearn.svm.SVR(C=100).fit(X, TIMES - EPOCH).predict(X)
    assert_close(kgpu.SVR(C=100.0).fit(X, TIMES).predict(X) - EPOCH, expected, atol=1e-2)


def test_selection_ignores_an_offset_in_y():
    learner = kgpu.SVR(C=100.0)
    shifted, plain = (kgpu.cross_validate(learner, X, target) for target in (TIMES, TIMES - EPOCH))
    assert_close(shifted.scores, plain.scores, atol=1e-4)
    assert_close(shifted.predictions - EPOCH, plain.predictions, atol=1e-2)
    shifted, plain = (kgpu.tune(learner, X, target, steps=3, cv=2) for target in (TIMES, TIMES - EPOCH))
    for name in "loss", "score", "gamma":
        assert_close(shifted.history[name], plain.history[name], rtol=1e-3)


@pytest.mark.parametrize("learner", [kgpu.SVR, kgpu.NuSVR])
def test_small_targets_are_fitted_as_closely_as_large_ones(learner):
    options = {"epsilon": 1e-7} if learner is kgpu.SVR else {}
    assert learner(C=1e-4, **options).fit(X, 1e-5 * X[:, 0]).score(X, 1e-5 * X[:, 0]) > 0.999


@pytest.fixture(scope="module")
def methods():
    svc, gda = kgpu.SVC().fit(X, y), kgpu.GDA().fit(X, y)
    scaled = kgpu.Scaled(kgpu.Calibrated(kgpu.SVC())).fit(X, y)
    return [
        svc.decision_function,
        svc.pairwise_decisions,
        gda.transform,
        gda.predict_proba,
        scaled.predict_proba,
        scaled.scale,
        kgpu.SVR().fit(X, X[:, 0]).predict,
        kgpu.SVC(kgpu.Linear()).fit(X, y).decision_function,
        lambda rows: kgpu.RBF()(rows, X),
    ]


def test_host_rows_give_float64_and_jax_rows_give_jax_arrays(methods, x64):
    for method in methods:
        found, on_device = method(X), method(jnp.asarray(X))
        assert isinstance(found, jax.Array if x64 else np.ndarray)
        assert found.dtype == np.float64
        assert isinstance(on_device, jax.Array)
        assert on_device.dtype == jnp.zeros(()).dtype


def test_no_rows_give_an_empty_result(methods):
    three = kgpu.SVC().fit(X, np.array(["a", "b", "c"])[np.arange(len(X)) % 3])
    for method in *methods, three.predict, three.predict_index, three.pairwise_decisions:
        expected = method(X[:1])[:0]
        for rows in X[:0], pd.DataFrame(X).iloc[:0], csr_array(X[:0]):
            found = method(rows)
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    for method in methods:
        assert jax.eval_shape(method, X[:0]).shape == method(X[:0]).shape
    assert kgpu.SVC(kgpu.Precomputed()).fit(X @ X.T, y).predict(np.zeros((0, len(X)))).shape == (0,)
    with pytest.raises(ValueError, match="3 features"):
        three.predict(X[:0, :3])
    for model in three, kgpu.SVR().fit(X, y):
        with pytest.raises(ValueError, match="no rows"):
            model.score(X[:0], y[:0])


def test_a_default_gamma_comes_from_the_training_rows():
    assert_close(kgpu.RBF()(X[:5], X), rbf(X[:5], X, 1 / (4 * X.var())), atol=1e-14)


OFFSET = [kgpu.SVC(), kgpu.SVC(kgpu.Linear()), kgpu.Scaled(kgpu.SVC()), kgpu.Calibrated(kgpu.SVC())]


@pytest.mark.parametrize("learner", OFFSET, ids=["rbf", "linear", "scaled", "calibrated"])
def test_rows_that_jax_has_rounded_too_far_are_refused(learner):
    rows = X + EPOCH
    model = learner.fit(rows, y)
    for call in jax.jit(model.predict), lambda rows: model.predict(jnp.asarray(rows)):
        with pytest.raises(ValueError, match=r"rounded X to float32.*close over it"):
            call(rows)
    assert (jax.jit(lambda model, rows: model.predict_index(rows))(model, rows) == -1).all()
    assert (jax.jit(lambda model: model.predict(rows))(model) == model.predict(rows)).all()


@pytest.mark.parametrize(
    "learner", [kgpu.KernelRidge(), kgpu.Scaled(kgpu.KernelRidge())], ids=["plain", "scaled"]
)
def test_each_member_of_a_stack_knows_its_own_offset(learner):
    rows = X + np.array([0, 1e3, EPOCH])[:, None, None]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(learner.fit(each, y) for each in rows))
    found = jax.vmap(lambda model, rows: model.predict(rows))(stack, rows)
    assert_close(found[1], found[0], atol=1e-2)
    assert np.isnan(found[2]).all()


def test_a_kernel_refuses_rows_that_jax_has_rounded_too_far():
    with pytest.raises(ValueError, match="rounded X to float32"):
        jax.jit(lambda rows: kgpu.RBF(1.0)(rows, X + EPOCH))(X + EPOCH)


def test_rounding_that_the_kernel_cannot_see_is_allowed():
    ignored = np.c_[X[:, :3], X[:, 3] + EPOCH]
    exact = np.round(3 * X) + 1e7  # Whole numbers, which float32 holds.
    for kernel, rows in (kgpu.RBF([1, 1, 1, 0]), ignored), (kgpu.RBF(), exact), (kgpu.RBF(), X + 1e4):
        model = kgpu.SVC(kernel).fit(rows, y)
        assert_close(jax.jit(model.decision_function)(rows), model.decision_function(rows), atol=1e-2)


@pytest.mark.parametrize("learner", [kgpu.SVR(), kgpu.Scaled(kgpu.SVR())], ids=["plain", "scaled"])
def test_training_data_that_jax_has_rounded_flat_are_refused(learner):
    status = jax.jit(lambda X, y: learner.fit(X, y).info.code)
    assert status(X * 1e6 + EPOCH, X[:, 0]) == kgpu.Status.CONVERGED
    for name, data in ("X", (X + EPOCH, X[:, 0])), ("y", (X, TIMES)):
        assert status(*data) == kgpu.Status.INVALID_INPUT
        with pytest.raises(ValueError, match=f"{name} has a column too far from zero"):
            learner.fit(*map(jnp.asarray, data))
