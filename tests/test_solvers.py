"""The solvers themselves: other forms of the dual problem, the projection, memory and the driver."""

import _thread
import concurrent.futures
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from sklearn import svm

import kgpu
from kgpu.core.devices import CPU, GPU, choosing
from kgpu.core.pytree import pytree
from kgpu.core.scope import float64_scope
from kgpu.core.seal import in_float64
from kgpu.kernels import precomputed
from kgpu.models import twins
from kgpu.solvers import driver
from kgpu.solvers.problem import DualProblem, Problems
from kgpu.solvers.projection import project
from tests.support import assert_close, blobs, both_sizes, each_solver, rbf, true_gap


@pytree
class OneProblem(Problems):
    problem: DualProblem
    initial: np.ndarray
    count = 1
    largest = property(lambda self: len(self.initial))
    table_shape = property(lambda self: (len(self.initial), 1))

    def build(self, index, size):
        def pad(leaf):
            return jnp.pad(leaf, (0, size - len(leaf))) if leaf.ndim else leaf

        return jax.tree.map(pad, self.problem), jnp.arange(size)

    def start(self, index, problem, cells, last):
        return jnp.pad(self.initial, (0, len(cells) - len(self.initial)))


def solve(solver, X, problem, initial):
    def run(solver, kernel, X, problems):
        return driver.solve(solver, driver.Family(kernel, X, problems), True, False, False)[:2]

    table, reports = in_float64(run, solver(tol=1e-7), kgpu.RBF(0.3), X, OneProblem(problem, initial))
    assert reports.status == kgpu.Status.CONVERGED
    return table[:, 0], reports


@each_solver
@both_sizes
def test_repeated_rows_give_regression(solver, rows):
    X = blobs(rows // 2)[0]
    target, above = np.sin(X[:, 0]), np.arange(rows) % 2
    row = np.arange(rows, dtype=np.int32) // 2
    b, reports = solve(
        solver,
        X,
        DualProblem(row, target[row] + 0.1 - 0.2 * above, above - 1.0, above + 0.0, np.int32(rows)),
        np.zeros(rows),
    )
    expected = svm.SVR(gamma=0.3, epsilon=0.1, tol=1e-7).fit(X, target).predict(X)
    assert_close(rbf(X, X[row], 0.3) @ b + reports.level, expected, atol=1e-4)


@each_solver
@both_sizes
def test_two_sums_give_the_nu_classifier(solver, rows):
    X, y = blobs(rows)
    problem = DualProblem(
        np.arange(rows, dtype=np.int32), np.zeros(rows), y - 1.0, y + 0.0, np.int32(rows), sums=2, group=y
    )
    b, reports = solve(solver, X, problem, 0.7 * (2.0 * y - 1))
    margin, intercept = (reports.level - reports.last_level) / 2, (reports.level + reports.last_level) / 2
    expected = svm.NuSVC(nu=0.7, gamma=0.3, tol=1e-7).fit(X, y).decision_function(X)
    assert_close((rbf(X, X, 0.3) @ b + intercept) / margin, expected, atol=1e-4)


projected = jax.jit(project)


@pytest.mark.parametrize("device", [CPU, GPU], ids=["by Newton", "by breaks"])
@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.integers(0, 2**32),
    st.sampled_from([1e-6, 1.0, 1e6]),
    st.sampled_from([1e-3, 1.0, np.inf]),
    st.booleans(),
)
def test_the_projection_is_exact(device, seed, scale, C, is_weighted):
    random = np.random.default_rng(seed)
    point, positive = scale * random.normal(size=32).round(1), np.arange(32) < random.integers(2, 31)
    lower, upper = np.where(positive, 0, -C), np.where(positive, C, 0)
    lower[0] = upper[0] = 0
    length, guess = 10 ** (is_weighted * random.uniform(-1, 1, 32)), 10 * scale * random.normal(size=1)
    with float64_scope(), choosing(device):
        found = projected(DualProblem(None, None, lower, upper, None), point, length, np.zeros(1), guess)[0]

    def at(level):
        return np.clip(point - length * level, lower, upper)

    root = brentq(lambda level: at(level).sum(), -1e9, 1e9, xtol=1e-30, maxiter=500)
    assert_close(found, at(root), atol=1e-13 * scale)


@pytest.mark.parametrize("memory_mb", [0.01, 17, 512])
def test_the_row_cache_never_changes_the_answer(memory_mb):
    """No cache, one that must evict, and one that holds everything."""
    X, y = blobs(3000, 200)
    model = kgpu.SVC(kgpu.RBF(0.005), C=10, solver=kgpu.SMO(memory_mb=memory_mb)).fit(X, y)
    assert true_gap(model, rbf(X, X, 0.005), y, 10) <= 2e-3


def test_the_row_cache_is_emptied_between_problems():
    X, y = blobs(2400, 200, classes=4)
    cached, plain = (kgpu.SVC(solver=kgpu.SMO(memory_mb=size)).fit(X, y) for size in (512, 0.01))
    assert_close(cached.pairwise_decisions(X), plain.pairwise_decisions(X), atol=5e-3)


def test_projected_gradient_on_working_sets():
    X, y = blobs(1400, spread=0.3)
    solver = kgpu.ProjectedGradient()
    assert true_gap(kgpu.SVC(kgpu.RBF(0.3), 10, solver=solver).fit(X, y), rbf(X, X, 0.3), y, 10) <= 2e-3
    X[0], y[0] = X[1], 1 - y[1]
    with pytest.warns(kgpu.ConvergenceWarning, match="not separable"):
        assert kgpu.SVC(kgpu.RBF(0.3), np.inf, solver=solver).fit(X, y).info.steps < 500_000


@pytest.mark.parametrize(("C", "scale"), [(1e-3, 1), (1, 1), (1e6, 1), (1, 1e3), (100, [1e-2, 1, 10, 100])])
def test_a_linear_fit_takes_few_steps_at_any_cost(C, scale):
    X, y = blobs(1400, spread=2)
    X, weight = X * scale + 5, np.random.default_rng(0).choice([0, 1, 20], 1400)
    model, centred = kgpu.SVC(kgpu.Linear(), C).fit(X, y, sample_weight=weight), X - X.mean(axis=0)
    assert true_gap(model, centred @ centred.T, y, C * weight) <= 2e-3
    assert model.info.steps < 10_000


@pytest.mark.parametrize("scale", [0, 1e-9])
def test_projected_gradient_keeps_the_sum_on_a_vanishing_kernel(scale):
    X, y = blobs(1400, spread=2)
    model = kgpu.SVC(kgpu.Linear(), solver=kgpu.ProjectedGradient()).fit(scale * X, y)
    assert true_gap(model, scale**2 * X @ X.T, y, 1) <= 2e-3


def test_a_matrix_with_one_asymmetric_row_is_refused():
    X, y = blobs(1400)
    K = rbf(X, X, 0.3)
    K[701, 17:] /= 2
    with pytest.raises(ValueError, match="must be a symmetric Gram matrix"):
        kgpu.SVC(kgpu.Precomputed()).fit(K, y)


def test_a_linear_fit_that_stops_short_is_feasible_and_can_go_on():
    X, y = blobs(1400, spread=2)
    objectives, needed = [], kgpu.SVC(kgpu.Linear(), 100).fit(X, y).info.steps
    for steps in 0, 100, needed - 2:
        with pytest.warns(kgpu.ConvergenceWarning, match="max_steps"):
            early = kgpu.SVC(kgpu.Linear(), 100, solver=kgpu.SMO(max_steps=steps)).fit(X, y)
        assert true_gap(early, X @ X.T, y, 100) > 1e-3
        objectives.append(early.info.objective)
    assert objectives == sorted(objectives)
    assert true_gap(kgpu.SVC(kgpu.Linear(), 100).fit(X, y, init=early), X @ X.T, y, 100) <= 2e-3


@pytest.mark.parametrize("name", ["SVR", "NuSVR"])
def test_linear_regression_on_many_rows(name):
    X = blobs(1400)[0]
    target = X @ [1, -2, 0, 0.5] + np.sin(5 * X[:, 0])
    model = getattr(kgpu, name)(kgpu.Linear(), solver=kgpu.SMO(1e-6)).fit(X, target)
    expected = getattr(svm, name)(kernel="linear", tol=1e-6).fit(X, target)
    assert_close(model.predict(X), expected.predict(X), atol=1e-3)
    assert model.info.steps < 10_000


@pytest.mark.parametrize("layout", ["shifted", "columns", "asymmetric"])
def test_a_large_precomputed_matrix_is_read_in_place(layout, monkeypatch):
    monkeypatch.setattr(precomputed, "MOST_COPIED_ROWS", 1000)
    X, y = blobs(1400)
    K = rbf(X, X, 0.3)
    # Three entries past a cache line, with NaN before and after.
    memory = np.full(K.size + 16, np.nan)
    given = memory[3 + -memory.ctypes.data % 64 // 8 :][: K.size].reshape(K.shape)
    skew = np.zeros_like(K)
    # Off the rows and columns that are sampled.
    skew[1:86:5, 702:780:5] = 0.05 * (layout == "asymmetric")
    given[:] = K + skew - skew.T
    given = given.T if layout == "columns" else given
    assert true_gap(kgpu.SVC(kgpu.Precomputed(), 100).fit(given, y), K, y, 100) <= 2e-3
    assert np.shares_memory(precomputed.Lookup.of(given).values, memory)
    assert precomputed.Lookup.of(given).is_symmetric == (layout != "asymmetric")
    assert (given == (K + skew - skew.T)).all()


def test_memory_follows_the_budget():
    rows, features, solver = 100_000, 200, kgpu.SMO(memory_mb=64)
    X, y = jax.ShapeDtypeStruct((rows, features), np.float32), jax.ShapeDtypeStruct((rows,), np.int32)
    fit = jax.jit(lambda X, y: kgpu.SVC(solver=solver).fit(X, y, classes=[0, 1]).decision_function(X))
    assert fit.lower(X, y).compile().memory_analysis().temp_size_in_bytes < 64 * 2**20 + 8 * (
        4 * rows * features
    )


@both_sizes
def test_other_numbers_and_a_few_more_rows_do_not_compile(rows, compilations):
    X, y = blobs(rows + rows // 20)
    kgpu.SVC(kgpu.RBF(0.5), C=1.0).fit(X[:rows], y[:rows]).predict(X[:rows])
    compilations.clear()
    for C, gamma in (10, None), (np.float32(2**15), 2**-12), (0.01, 10**7):
        kgpu.SVC(kgpu.RBF(gamma), C=C, solver=kgpu.SMO(tol=1e-4)).fit(X, y, sample_weight=y + 1).predict(X)
    assert compilations == []


def test_small_problems_share_the_solver_across_kernels_and_features(compilations):
    kgpu.SVC().fit(*blobs(120))
    compilations.clear()
    X, y = blobs(120, 7)
    for kernel, rows in (kgpu.Polynomial(), X.astype(np.float32)), (kgpu.Precomputed(), X @ X.T):
        assert kgpu.SVC(kernel).fit(rows, y).info.converged
    assert set(compilations) <= {"jit(_tabulate)"}


def test_the_answer_does_not_depend_on_where_the_driver_pauses(monkeypatch):
    X, y = blobs(4000, classes=3)
    whole = kgpu.SVC().fit(X, y)
    monkeypatch.setattr(driver, "FIRST_STRETCH", 1.0)
    monkeypatch.setattr(driver, "STRETCH_SECONDS", 0.0)
    assert_close(kgpu.SVC().fit(X, y).dual_coef, whole.dual_coef)


@pytest.mark.parametrize("classes", [2, 3])
def test_ctrl_c_stops_an_endless_fit(classes):
    X, y = blobs(4000, classes=classes, spread=5)
    kgpu.SVC(kgpu.RBF(0.3)).fit(X, y)
    threads = threading.active_count()
    timer = threading.Timer(0.5, _thread.interrupt_main)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        kgpu.SVC(kgpu.RBF(0.003), C=1e9, solver=kgpu.SMO(max_steps=10**15)).fit(X, y)
    timer.join()
    assert threading.active_count() == threads


def test_fits_from_several_threads():
    sets = [blobs(1400, seed=seed) for seed in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda data: kgpu.SVC(kgpu.RBF(0.3)).fit(*data), sets))
    for model, (X, y) in zip(models, sets, strict=True):
        assert true_gap(model, rbf(X, X, 0.3), y, 1) <= 2e-3


def test_progress_bar(capsys):
    kgpu.SVC().fit(*blobs(120))
    assert capsys.readouterr().err == ""
    kgpu.SVC().fit(*blobs(120), progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("kernel", [kgpu.Precomputed(), kgpu.Warped(kgpu.RBF(), lambda _, X: jnp.sin(X))])
def test_other_kernels_share_programs_too(kernel, compilations):
    for rows in 100, 105:
        compilations.clear()
        X, y = blobs(rows)
        X = X @ X.T if isinstance(kernel, kgpu.Precomputed) else X
        kgpu.SVC(kernel).fit(X, y).predict(X)
    assert compilations == []


@pytest.mark.parametrize(("classes", "C"), [(2, 0.7), (2, np.inf), (3, 0.7)])
def test_repeated_rows_are_merged_and_dealt_out_again(classes, C, monkeypatch):
    random = np.random.default_rng(0)
    X = random.integers(4, size=(3000, 4)).astype(float)
    y = (X.sum(axis=1) + (np.inf > C) * random.normal(size=3000)).astype(int) // 3 % classes
    weight, learner = random.choice([0, 0.3, 1, 7], 3000), kgpu.SVC(kgpu.RBF(0.5), C, solver=kgpu.SMO(1e-6))
    merged = learner.fit(X, y, sample_weight=weight)
    assert learner.fit(X, y, sample_weight=weight, init=merged).info.steps < merged.info.steps / 10
    monkeypatch.setattr(twins, "LEAST_ROWS", np.inf)
    plain = learner.fit(X, y, sample_weight=weight)
    assert_close(merged.pairwise_decisions(X), plain.pairwise_decisions(X), atol=1e-4)
    if classes == 2:
        assert true_gap(merged, rbf(X, X, 0.5), y, np.where(weight > 0, C, 0) * weight) <= 2e-6
    assert merged.info.steps < plain.info.steps


def test_twins_are_dealt_out_within_uneven_bounds():
    pairs = twins.Twins(np.arange(4), np.array([0, 0, 1, 1]), np.array([0, 2]))
    dealt = pairs.deal(np.array([[-0.15], [0], [1.0], [0]]), np.full(4, 0.1), np.full(4, 0.9))
    assert_close(dealt[:, 0], [-0.1, -0.05, 0.9, 0.1], atol=1e-15)
