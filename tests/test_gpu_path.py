"""The GPU's choices, run on the CPU and lowered for CUDA."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

import kgpu
from kgpu.core import devices
from kgpu.core.devices import CPU, GPU, choosing
from kgpu.core.scope import float64_scope
from kgpu.solvers import driver, smo
from kgpu.solvers.pallas import in_one_kernel
from kgpu.solvers.problem import DualProblem
from tests.support import assert_close, blobs, rbf, true_gap

X, Y = blobs(120, classes=3)
TIGHT = kgpu.SMO(1e-7)


@pytest.fixture(autouse=True)
def _as_on_a_gpu():
    with choosing(GPU):
        yield


@pytest.fixture
def plans(monkeypatch):
    """The plan and job of each call of the solvers' loop."""
    seen, advance = [], driver.advance
    monkeypatch.setattr(driver, "advance", lambda *args: seen.append(args[:2]) or advance(*args))
    return seen


@pytest.mark.parametrize(
    ("solver", "rows", "memory_mb", "tallest"),
    [(kgpu.SMO, 5000, None, 32768), (kgpu.SMO, 2500, 20, 1024), (kgpu.ADMM, 2500, 20, 1024)],
)
def test_a_large_fit_keeps_the_promise(plans, solver, rows, memory_mb, tallest):
    X, y = blobs(rows, spread=0.5)
    X = (X + 100).astype(np.float32)
    with choosing(GPU._replace(tile=(tallest, 256))):
        model = kgpu.SVC(kgpu.RBF(0.3), C=300, solver=solver(memory_mb=memory_mb)).fit(jnp.asarray(X), y)
        decisions = model.decision_function(jnp.asarray(X[:600]))
    assert (plans[0][1].gram.matrix is not None) == (memory_mb is None)
    K = rbf(X, X, 0.3)
    assert true_gap(model, K, y, 300) <= 2e-3
    assert_close(decisions, K[:600, model.support] @ model.dual_coef + model.intercept, atol=1e-3)


@pytest.mark.parametrize(
    ("rows", "solver"),
    [(2000, kgpu.SMO(1e-5)), (2000, kgpu.ADMM(1e-5)), (120, kgpu.ProjectedGradient(1e-5))],
    ids=["smo", "admm", "pg"],
)
def test_class_pairs_go_in_lockstep(plans, rows, solver):
    X, y = blobs(rows, classes=5)
    learner = kgpu.SVC(C=5, solver=solver)
    with choosing(GPU._replace(lanes=4)):
        decisions = learner.fit(X, y).pairwise_decisions(X[:50])
    assert plans[0][0].lanes == 4  # Ten pairs, so the last batch has lanes to spare.
    with choosing(CPU):
        assert_close(decisions, learner.fit(X, y).pairwise_decisions(X[:50]), atol=2e-4)


def test_folds_and_grid_points_go_in_lockstep(plans):
    grid = {"nu": [0.2, 0.5, 1.0], "gamma": [0.1, 1]}
    weight = np.where(Y == 0, 0.5, 1)  # nu = 1 is infeasible.
    sweep = functools.partial(kgpu.sweep, kgpu.NuSVC(solver=TIGHT), X, Y, grid, cv=3, sample_weight=weight)
    found = sweep()
    assert plans[0][0][1:] == (2 * 3 * 3, 2)
    with choosing(CPU):
        expected = sweep()
    assert (found.status == expected.status).all()
    np.testing.assert_allclose(found.scores, expected.scores)


def test_vmap_goes_in_lockstep_and_a_bad_member_spoils_no_other(plans):
    X, y = blobs(800)

    def fit(C, gamma):
        return kgpu.SVC(kgpu.RBF(gamma), C=C).fit(X, y)

    Cs, gammas = np.float32([0.5, -1, 1e4]), np.float32([0.01, 0.5])
    models = jax.vmap(jax.vmap(fit, (0, None)), (None, 0))(Cs, gammas)
    assert len(plans) == 1
    assert (models.info.code[:, 1] == kgpu.Status.INVALID_INPUT).all()
    for i, j in np.ndindex(2, 2):
        model = jax.tree.map(lambda leaf, i=i, j=j: leaf[i, 2 * j], models).compact()
        assert model.info.converged
        assert true_gap(model, rbf(X, X, float(gammas[i])), y, float(Cs[2 * j])) <= 2e-3


def test_gradients_are_the_cpus():
    def loss(gamma, X):
        return (kgpu.SVC(kgpu.RBF(gamma)).fit(X, Y).pairwise_decisions(X) ** 2).mean()

    slope = jax.vmap(jax.grad(loss), (0, None))
    found = slope(jnp.array([0.2, 0.7]), jnp.asarray(X))
    with choosing(CPU):
        assert_close(found, slope(jnp.array([0.2, 0.7]), jnp.asarray(X)), rtol=1e-3)


def test_calibration_takes_its_folds_as_a_batch(plans):
    learner = kgpu.Calibrated(kgpu.SVC(kgpu.RBF(0.3), solver=kgpu.Auto(1e-6)), cv=3)
    found = learner.fit(X, Y).predict_proba(X)
    assert [plan.lanes for plan, _ in plans] == [3, 3 * 3]
    with choosing(CPU):
        assert_close(found, learner.fit(X, Y).predict_proba(X), atol=1e-5)


def test_tuning_takes_its_folds_as_a_batch(plans):
    found = kgpu.tune(kgpu.SVC(), X, Y == 0, cv=3, steps=3)
    assert len(plans) < 2 + 3 * 3
    with choosing(CPU):
        expected = kgpu.tune(kgpu.SVC(), X, Y == 0, cv=3, steps=3)
    for name, values in expected.history.items():
        assert_close(found.history[name], values, rtol=1e-3)


@pytest.mark.parametrize(
    "run",
    [
        lambda svm, X, y: kgpu.Calibrated(svm, cv=3).fit(X, y),
        lambda svm, X, y: kgpu.tune(svm, X, y, cv=3, params=["gamma"]),
    ],
    ids=["Calibrated", "tune"],
)
def test_a_fold_that_fails_in_a_batch_names_the_cause(run):
    y = np.arange(len(X)) < 41
    with pytest.raises(ValueError, match="nu is infeasible"):
        run(kgpu.NuSVC(nu=2 * y.mean() - 1e-4), X, y)


def test_the_perceptron_makes_the_same_mistakes():
    X, y = blobs(300, spread=2)
    found = kgpu.KernelPerceptron(kgpu.RBF(2.0)).fit(X, y)
    with choosing(CPU):
        expected = kgpu.KernelPerceptron(kgpu.RBF(2.0)).fit(X, y)
    assert found.info.steps == expected.info.steps > 100
    np.testing.assert_array_equal(found.dual_coef, expected.dual_coef)


def test_rows_on_the_device_are_checked_there():
    with pytest.raises(ValueError, match="X contains NaN at row 3, column 1"):
        kgpu.SVC().fit(jnp.asarray(X).at[3, 1].set(np.nan), Y)


LEARNERS = [
    kgpu.SVC,
    kgpu.NuSVC,
    kgpu.SVR,
    kgpu.NuSVR,
    kgpu.OneClassSVM,
    kgpu.KernelRidge,
    kgpu.KernelPerceptron,
    kgpu.GDA,
    lambda kernel: kgpu.KernelPCA(kernel, n_components=2, basis=20),
    lambda kernel: kgpu.Scaled(kgpu.Calibrated(kgpu.SVC(kernel, solver=kgpu.ProjectedGradient()), cv=2)),
]


def cuda_text(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("make", LEARNERS, ids=lambda make: type(make(kgpu.RBF())).__name__)
def test_every_learner_lowers_with_its_vmap_and_grad(make):
    X, y = blobs(800 if make is kgpu.SVC else 40, 20, classes=3)

    def loss(gamma):
        model = make(kgpu.RBF(gamma)).fit(X, y)
        method = next(name for name in ("transform", "decision_function", "predict") if hasattr(model, name))
        return getattr(model, method)(X).sum()

    text = cuda_text(
        jax.vmap(loss if make is kgpu.KernelPerceptron else jax.value_and_grad(loss)), np.ones(3)
    )
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
    assert "callback" not in text
    assert "xla_cpu" not in text


@pytest.mark.parametrize("kind", ["one sum", "two sums", "tube"])
@pytest.mark.parametrize("x64", [True], indirect=True)  # The interpreter's threads need it on.
def test_the_pallas_kernel_finds_the_same_optimum(kind, x64):
    X, sign = blobs(32)
    sign, block = 2.0 * sign - 1, rbf(X, X, 0.5)
    problem = {
        "one sum": DualProblem(None, None, sign.clip(max=0), sign.clip(min=0), None),
        "two sums": DualProblem(None, None, sign.clip(max=0), sign.clip(min=0), None, 2, np.int32(sign > 0)),
        "tube": DualProblem(None, None, -(sign**2), sign**2, None, tube=np.float64(0.1)),
    }[kind]
    start = 0.3 * sign * (kind == "two sums")

    def solve(loop):
        def one(gradient):
            return loop(block, block.diagonal(), problem, start, gradient, np.float64(1e-9), np.int64(10**5))

        return jax.jit(jax.vmap(one))(np.stack([sign, X[:, 0]]))

    with float64_scope():
        (found, steps), (expected, _) = (
            solve(functools.partial(in_one_kernel, smo.inner_loop, interpret=InterpretGPUParams())),
            solve(smo.in_lax),
        )
    assert_close(found, np.asarray(expected), atol=1e-6)
    assert (np.asarray(steps) < 10**5).all()
    assert np.abs(np.asarray(found) - start).max() > 0.1


def test_the_pallas_option_lowers_for_cuda_and_is_plain_elsewhere():
    def decisions(C, pallas=True):
        return kgpu.SVC(C=C, solver=kgpu.SMO(pallas=pallas)).fit(X, Y).pairwise_decisions(X)

    assert "mosaic_gpu" in cuda_text(jax.vmap(decisions), np.ones(2))
    assert_close(decisions(1.0), np.asarray(decisions(1.0, pallas=False)))


@pytest.mark.parametrize(
    ("capability", "uses_it"), [("7.5", False), ("8.9", False), ("9.0", True), ("10.0", True)]
)
def test_the_pallas_option_is_plain_on_an_older_card(monkeypatch, capability, uses_it):
    client = SimpleNamespace(platform_version="cuda 13000")
    card = SimpleNamespace(platform="gpu", client=client, compute_capability=capability)
    monkeypatch.setattr(devices, "default_device", lambda: card)
    assert kgpu.SMO(pallas=True).stepper.pallas == uses_it


def test_a_batch_follows_the_memory_budget():
    X, y = blobs(760)
    fits = jax.jit(
        jax.vmap(lambda gamma: kgpu.SVC(kgpu.RBF(gamma), solver=kgpu.SMO(memory_mb=64)).fit(X, y).info)
    )
    assert fits.lower(np.ones(100)).compile().memory_analysis().temp_size_in_bytes < 64 * 2**20
