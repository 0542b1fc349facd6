"""Seeded properties that hold for any data."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array

import kgpu
from tests.support import assert_close, blobs, rbf, true_gap

quick = settings(derandomize=True, deadline=None, max_examples=25, database=None)
seeds = st.integers(0, 2**31)
TIGHT = kgpu.SMO(tol=1e-9)


@quick
@given(seeds, st.sampled_from([60, 900]), st.integers(-5, 15), st.integers(-15, 3), st.booleans())
def test_optimality_holds_in_float64(seed, rows, log_c, log_gamma, is_raw):
    X, y = blobs(rows, seed=seed)
    X = (X * [1, 10, 100, 3] + 500).round() if is_raw else X
    model = kgpu.SVC(kgpu.RBF(2.0**log_gamma), C=2.0**log_c).fit(X, y)
    assert true_gap(model, rbf(X, X, 2.0**log_gamma), y, 2.0**log_c) <= 2e-3


@quick
@given(seeds, st.integers(-3, 8), st.booleans())
def test_the_solvers_agree(seed, log_c, fit_intercept):
    X, y = blobs(60, seed=seed, classes=3)
    smo, gradient = (
        kgpu.SVC(C=2.0**log_c, fit_intercept=fit_intercept, solver=solver(tol=1e-8)).fit(X, y)
        for solver in (kgpu.SMO, kgpu.ProjectedGradient)
    )
    assert_close(gradient.info.objective, smo.info.objective, rtol=1e-9)
    assert_close(gradient.pairwise_decisions(X), smo.pairwise_decisions(X), atol=1e-5)


@quick
@given(seeds)
def test_row_order_and_label_names_do_not_matter(seed):
    X, y = blobs(60, seed=seed, classes=3)
    order, learner = np.random.default_rng(seed).permutation(60), kgpu.SVC(solver=TIGHT)
    renamed = learner.fit(X[order], np.array(["c", "b", "a"])[y[order]])
    assert_close(renamed.decision_function(X)[:, ::-1], learner.fit(X, y).decision_function(X), atol=1e-5)


@quick
@given(seeds, st.sampled_from([None, "standard", "range"]))
def test_a_weight_is_a_repeated_row(seed, scaling):
    X, y = blobs(50, seed=seed)
    weight, learner = (
        np.random.default_rng(seed).integers(3, size=50),
        kgpu.SVC(class_weight="balanced", solver=TIGHT),
    )
    learner = kgpu.Scaled(learner, scaling) if scaling else learner
    repeated = learner.fit(np.repeat(X, weight, axis=0), np.repeat(y, weight))
    assert_close(
        learner.fit(X, y, sample_weight=weight).decision_function(X), repeated.decision_function(X), atol=1e-5
    )


@quick
@given(seeds, st.sampled_from([kgpu.RBF(0.2), kgpu.Linear()]))
def test_padding_and_storage_do_not_matter(seed, kernel):
    X, y = blobs(60, seed=seed)
    X, learner = X * (np.abs(X) > 0.5), kgpu.SVC(kernel, solver=TIGHT)
    expected = np.asarray(learner.fit(X, y).decision_function(X))
    # Rows without weight make it a problem for working sets, and columns of zeros keep it sparse.
    padded = learner.fit(
        np.resize(X[::-1], (900, 4)), np.resize(y[::-1], 900), sample_weight=np.arange(900) < 60
    )
    wide = csr_array(np.pad(X, ((0, 0), (0, 2000))))
    gram = rbf(X, X, 0.2) if isinstance(kernel, kgpu.RBF) else X @ X.T
    for found in (
        padded.decision_function(X),
        learner.fit(wide, y).decision_function(wide),
        kgpu.SVC(kgpu.Precomputed(), solver=TIGHT).fit(gram, y).decision_function(gram),
    ):
        assert_close(found, expected, atol=1e-5)


@quick
@given(seeds, st.integers(1, 60))
def test_batching_does_not_matter(seed, rows):
    (X, y), Cs = blobs(60, seed=seed, classes=3), np.float32([0.3, 30])
    new = np.resize(X, (3000, 4))

    def fit(C):
        return kgpu.SVC(C=C, solver=TIGHT).fit(X, y)

    together = jax.vmap(lambda C: fit(C).pairwise_decisions(new))(Cs)
    for C, expected in zip(Cs, np.asarray(together), strict=True):
        assert_close(fit(C).pairwise_decisions(new[:rows]), expected[:rows], atol=1e-5)


@quick
@given(seeds, st.lists(st.text(), min_size=3, max_size=3, unique=True), st.sampled_from([kgpu.SVC, kgpu.GDA]))
def test_a_saved_model_comes_back(tmp_path_factory, seed, names, learner):
    (X, y), path = blobs(60, seed=seed, classes=3), tmp_path_factory.getbasetemp() / "model.npz"
    model = learner().fit(X, np.array(names, object)[y])
    kgpu.save(model, path)
    assert_close(kgpu.load(path).decision_function(X), np.asarray(model.decision_function(X)))
    assert list(kgpu.load(path).predict(X)) == list(model.predict(X))
