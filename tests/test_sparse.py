"""Wide sparse rows give what dense ones do."""

import tracemalloc

import jax
import numpy as np
import pytest
from scipy import sparse

import kgpu
from kgpu.selection.study import decisions_of
from tests.support import assert_close

TIGHT = kgpu.SMO(1e-7)


def documents(rows, width=1100, classes=2):
    random = np.random.default_rng(0)
    y, length = np.arange(rows) % classes, random.integers(0, 40, rows)
    row = np.repeat(np.arange(rows), length)
    column = (random.zipf(1.3, len(row)) + 3 * y[row]) % width  # With repeats, which are summed.
    return sparse.coo_array((random.random(len(row)), (row, column)), (rows, width)), y


@pytest.mark.parametrize(
    ("learner", "rows", "classes"),
    [
        (kgpu.SVC(solver=TIGHT), 900, 2),
        (kgpu.SVC(kgpu.Linear(), solver=TIGHT), 90, 3),
        (
            kgpu.SVR(
                kgpu.Exponential(0.3) + 0.5 * kgpu.Polynomial(2, np.linspace(0, 0.1, 1100)), solver=TIGHT
            ),
            90,
            2,
        ),
        (kgpu.GDA(basis=40), 90, 3),
        (kgpu.Calibrated(kgpu.SVC(solver=TIGHT), 3), 90, 3),
    ],
    ids=["svc", "linear", "svr", "gda", "calibrated"],
)
def test_the_same_model(learner, rows, classes):
    X, y = documents(rows, classes=classes)
    model, dense = learner.fit(X, y), learner.fit(X.toarray(), y)
    new = 1.1 * X.tocsc()[:50]
    expected = decisions_of(dense, new)
    assert_close(decisions_of(model, new), expected, atol=1e-4)
    assert_close(decisions_of(model, new.toarray()), expected, atol=1e-4)
    if isinstance(learner.kernel, kgpu.Linear):
        assert sparse.issparse(model.support_vectors)
        assert_close(model.coef, dense.coef, atol=1e-5)


def test_gradients_and_sweeps():
    X, y = documents(90)
    new = X.toarray()[:5].astype(np.float32)

    def loss(gamma, new, rows):
        return (kgpu.SVC(kgpu.RBF(gamma)).fit(rows, y).decision_function(new) ** 2).sum()

    slope = jax.grad(loss, (0, 1))
    for ours, dense in zip(
        jax.jit(lambda *args: slope(*args, X))(0.1, new), slope(0.1, new, X.toarray()), strict=True
    ):
        assert_close(ours, dense, atol=1e-4)
    grid = [{"C": 1}, {"C": 10}, {"kernel": kgpu.Laplacian()}]
    assert_close(
        *(kgpu.sweep(kgpu.SVC(solver=TIGHT), rows, y, grid, cv=3).scores for rows in (X, X.toarray()))
    )


def test_it_is_never_made_dense():
    X, y = documents(2000, 200_000)
    tracemalloc.start()
    score = kgpu.SVC(kgpu.RBF(0.1)).fit(X, y).score(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert score > 0.8
    assert peak < 2000 * 200_000 * 8 / 20


def test_bad_input():
    X, y = documents(90)
    with pytest.raises(ValueError, match="1099 features"):
        kgpu.SVC().fit(X, y).predict(X.tocsr()[:, 1:])
    X.data[3] = np.nan
    with pytest.raises(ValueError, match="X contains NaN"):
        kgpu.SVC().fit(X, y)
