import jax
import numpy as np
import pytest

import kgpu
from tests.support import assert_close, blobs, coefficients, rbf


def row_by_row(K, sign, epochs, rate=0.5):
    b, updates = np.zeros(len(K)), 0
    for row in list(range(len(K))) * epochs:
        error = sign[row] - (1 if K[row] @ b + b.sum() > 0 else -1)
        b[row], updates = b[row] + rate * error, updates + (error != 0)
    return b, updates


@pytest.mark.parametrize(("low", "expected", "updates"), [(-1, [-1, 1, 1, -1], 4), (0, [-6, 5, 5, -4], 20)])
def test_xor(low, expected, updates):
    X = [[low, low], [low, 1], [1, low], [1, 1]]
    model = kgpu.KernelPerceptron(kgpu.Polynomial(2, 1)).fit(X, [-1, 1, 1, -1])
    assert (list(model.dual_coef), model.intercept, model.info.steps) == (expected, 0, updates)
    assert model.info.converged


@pytest.mark.parametrize(("rows", "classes"), [(100, 2), (1300, 2), (300, 3)])
def test_it_makes_the_same_mistakes_as_a_plain_loop(rows, classes):
    X, y = blobs(rows, classes=classes, spread=2)
    with pytest.warns(kgpu.ConvergenceWarning, match="max_epochs"):
        model = kgpu.KernelPerceptron(kgpu.RBF(0.3), 0.25, max_epochs=3).fit(X, y)
    K = rbf(X, X, 0.3)
    b, updates = zip(
        *(row_by_row(K, np.where(y == each, 1, -1), 3, 0.25) for each in range(classes == 2, classes)),
        strict=True,
    )
    assert_close(coefficients(model, rows).reshape(rows, -1), np.transpose(b))
    assert model.info.steps == sum(updates)
    assert_close(model.decision_function(X).reshape(rows, -1), (K + 1) @ np.transpose(b), atol=1e-5)


def test_it_separates_what_can_be_and_carries_on_from_init():
    X, y = blobs(200, classes=3)
    model = kgpu.KernelPerceptron(kgpu.RBF(2)).fit(X, y)
    assert model.score(X, y) == 1
    assert kgpu.KernelPerceptron(kgpu.RBF(2)).fit(X, y, init=model).info.steps == 0
    with pytest.raises(NotImplementedError, match="no derivative"):
        jax.grad(lambda gamma: kgpu.KernelPerceptron(kgpu.RBF(gamma)).fit(X, y).decision_function(X).sum())(
            2.0
        )
