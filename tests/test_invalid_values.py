"""Under a transformation a bad value cannot raise, so it must show in every result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kgpu
from kgpu.selection.study import decisions_of
from tests.support import blobs

X, y = blobs(60)
LEARNERS = {
    "SVC": lambda C, kernel: kgpu.SVC(kernel, C),
    "Scaled SVR": lambda C, kernel: kgpu.Scaled(kgpu.SVR(kernel, C)),
    "KernelRidge": lambda C, kernel: kgpu.KernelRidge(kernel, C),
    "GDA": lambda C, kernel: kgpu.GDA(kernel, ridge=C),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_a_bad_value_gives_nan_gradients(name):
    def loss(C, gamma, training, new):
        return decisions_of(LEARNERS[name](C, kgpu.RBF(gamma)).fit(training, y), new).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1, 3)))

    def slopes(*arguments):
        return [part.sum() for part in gradient(*arguments)]

    assert np.isfinite(slopes(1.0, 0.5, X, X)).all()
    for bad in np.nan, np.inf:
        spoilt = np.where(X.max() == X, bad, X)
        assert np.isnan(slopes(1.0, 0.5, spoilt, X)).all()
        assert np.isnan(slopes(1.0, 0.5, X, spoilt)).all()
    assert np.isnan(slopes(-1.0, 0.5, X, X)).all()
    assert np.isnan(slopes(1.0, -0.5, X, X)).all()


@pytest.mark.parametrize(
    "classes",
    [
        np.uint8([0, 255]),
        np.int8([-128, 127]),
        np.int32([-(2**31), 5]),
        np.array([False, True]),
        np.array([0.0, 1.0]),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_an_invalid_row_gets_no_class(classes):
    model = kgpu.SVC().fit(X, classes[y])
    found = jax.jit(model.predict)(np.r_[X[:9], X[:1] * np.nan])
    assert (found[:9] == model.predict(X[:9])).all()
    assert found[9].item() not in classes.tolist()
    assert found.dtype == (np.float32 if classes.dtype.kind in "bf" else classes.dtype)


def test_a_model_without_support_vectors_predicts_under_jit():
    assert (jax.jit(kgpu.SVR().fit(X, np.full(60, 3.0)).predict)(X) == 3).all()


def test_a_score_with_bad_weights_has_a_nan_gradient():
    model = kgpu.SVR().fit(X, y)
    assert jnp.isnan(jax.jit(jax.grad(lambda weight: model.score(X, y, weight)))(-np.ones(60))).all()
