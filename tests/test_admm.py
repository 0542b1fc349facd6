"""What is ADMM's own: few steps, the pair steps behind it, growing blocks, and the choice by device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import svm

import kgpu
from kgpu.core.devices import CPU, GPU, choosing
from kgpu.core.lockstep import TURN_BYTES, if_due
from kgpu.solvers import admm, driver
from kgpu.solvers.status import quietly
from kgpu.solvers.working_set import method
from tests.support import assert_close, blobs, coefficients, rbf, true_gap


@pytest.fixture
def methods(monkeypatch):
    """The method of each call of the solvers' loop."""
    seen, advance = [], driver.advance
    monkeypatch.setattr(driver, "advance", lambda *args: seen.append(args[0].method) or advance(*args))
    return seen


@pytest.mark.parametrize(("rows", "C", "gamma"), [(400, 1e3, 0.1), (1400, 100, 0.5), (400, 1e6, 1e-3)])
def test_it_takes_far_fewer_steps_than_smo(rows, C, gamma):
    X, y = blobs(rows, spread=2)
    wide, pairs = (kgpu.SVC(kgpu.RBF(gamma), C, solver=each).fit(X, y) for each in (kgpu.ADMM(), kgpu.SMO()))
    assert true_gap(wide, rbf(X, X, gamma), y, C) <= 2e-3
    assert wide.info.objective == pytest.approx(pairs.info.objective, rel=1e-6)
    assert 15 * wide.info.steps < pairs.info.steps


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_its_steps_do_not_depend_on_the_units_of_y(scale):
    X = blobs(400)[0]

    def steps(unit):
        solver = kgpu.ADMM(1e-3 * max(unit, 1))
        return (
            kgpu.SVR(C=100 * unit, epsilon=0.05 * unit, solver=solver)
            .fit(X, unit * np.sin(X[:, 0]) / 2)
            .info.steps
        )

    assert abs(steps(scale) - steps(1.0)) <= admm.ITERATIONS


@pytest.mark.parametrize("max_steps", [0, 7, 55])
def test_max_steps_counts_iterations_and_the_model_is_feasible(max_steps):
    X, y = blobs(400, spread=2)
    with pytest.warns(kgpu.ConvergenceWarning):
        model = kgpu.SVC(kgpu.RBF(0.1), 1e3, solver=kgpu.ADMM(max_steps=max_steps)).fit(X, y)
    assert model.info.steps == max_steps
    assert true_gap(model, rbf(X, X, 0.1), y, 1e3) == pytest.approx(float(model.info.gap))


def test_float32_is_given_up_before_it_misleads_wide_steps():
    X = np.random.default_rng(0).normal(size=(1000, 3))
    y = np.sin(X[:, 0]) + X[:, 1] + 0.1 * np.random.default_rng(1).normal(size=1000)
    with choosing(GPU._replace(factored=(256, 256))):
        model = kgpu.SVR(kgpu.RBF(1e-3), C=1e5, solver=kgpu.ADMM(max_steps=200_000)).fit(X, y)
    b, errors = coefficients(model, len(y)), np.abs(y - model.predict(X))
    squared_norm = b @ rbf(X, X, 1e-3) @ b
    primal = squared_norm / 2 + 1e5 * np.maximum(errors - 0.1, 0).sum()
    assert y @ b - 0.1 * np.abs(b).sum() - squared_norm / 2 == pytest.approx(primal, rel=1e-3)


@pytest.mark.parametrize("kernel", [kgpu.RBF(1.0), kgpu.Linear()], ids=["rbf", "linear"])
@pytest.mark.parametrize("solver", [kgpu.ADMM, kgpu.SMO])
@pytest.mark.parametrize("rows", [2, 120])
def test_one_point_with_both_labels_is_not_separable(kernel, solver, rows):
    with quietly():
        model = kgpu.SVC(kernel, C=np.inf, solver=solver(max_steps=10**5)).fit(
            np.ones((rows, 1)), np.arange(rows) % 2
        )
    assert model.info.status == kgpu.Status.NOT_SEPARABLE


def test_a_block_with_no_factor_goes_to_pair_steps():
    X, y = blobs(400)
    K = np.tanh(X @ X.T - 1)
    assert np.linalg.eigvalsh(K)[0] < -10
    model = kgpu.SVC(kgpu.Precomputed(), C=10, solver=kgpu.ADMM()).fit(K, y)
    assert true_gap(model, K, y, 10) <= 2e-3


def test_an_indefinite_kernel_gets_the_optimum_that_smo_finds():
    X, y = blobs(400)
    wide, pairs = (kgpu.SVC(kgpu.Sigmoid(1, -1), solver=each).fit(X, y) for each in (kgpu.ADMM(), kgpu.SMO()))
    assert_close(wide.decision_function(X), pairs.decision_function(X), atol=1e-9)


@pytest.mark.parametrize(("device", "classes"), [(CPU, 2), (GPU, 3)], ids=["alone", "in lockstep"])
def test_blocks_grow_with_the_free_vectors(methods, monkeypatch, device, classes):
    monkeypatch.setattr(method, "GROWTH_WORK", 80 * 256)
    monkeypatch.setattr(method, "SUPPORT_WORK", 0)
    X, y = blobs(600 * classes, 6, classes, spread=3)
    with choosing(device._replace(factored=(256, 256), unroll=1)):
        model = kgpu.SVC(kgpu.RBF(0.1), 100, solver=kgpu.ADMM(1e-5)).fit(X, y)
    assert (methods[0].shapes.block, methods[-1].shapes.block) == (256, 1024)
    expected = svm.SVC(gamma=0.1, C=100, tol=1e-6).fit(X, y)
    assert_close(model.decision_function(X), expected.decision_function(X), atol=1e-4)


def test_blocks_stay_within_the_memory_budget(methods):
    X, y = blobs(1400)
    kgpu.SVC(solver=kgpu.ADMM(memory_mb=4)).fit(X, y)
    assert methods[0].shapes.widest == 256


@pytest.mark.parametrize(("device", "solver"), [(CPU, kgpu.SMO()), (GPU, kgpu.ADMM())], ids=["cpu", "gpu"])
def test_the_default_solver_suits_the_device(device, solver):
    X, y = blobs(120)
    with choosing(device):
        default, named = kgpu.SVC().fit(X, y), kgpu.SVC(solver=solver).fit(X, y)
        found = kgpu.sweep(kgpu.SVC(C=100), X, y, {"tol": [3.0, 1e-8]}, cv=2)
    assert default.info.steps == named.info.steps
    assert (default.dual_coef == named.dual_coef).all()
    assert (found.support[0] == 0).all()  # The first gap is 2.
    assert (found.support[1] > 0).all()


@pytest.mark.parametrize("share", [0, 0.2, 1])
def test_only_members_that_are_due_take_part(share):
    is_due, states = np.random.default_rng(0).random((3, 7)) < share, np.arange(21.0).reshape(3, 7)

    def member(is_due, state, step):
        return if_due(is_due, jnp.add, state, step, needs=TURN_BYTES // 5)

    with choosing(GPU):
        found = jax.vmap(jax.vmap(member, (0, 0, None)))(is_due, states, np.array([100.0, 200, 300]))
    assert_close(found, states + is_due * np.array([[100], [200], [300]]))
