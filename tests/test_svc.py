"""SVC beside LIBSVM: weights, many classes, labels and warm starts."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.svm import SVC

import kgpu
from tests.support import assert_close, blobs, both_sizes, coefficients, each_solver, rbf, true_gap

TIGHT = kgpu.SMO(tol=1e-7)
LINE, THIRDS = np.array([[0.0], [1], [5], [6], [10], [11]]), np.array([0, 0, 1, 1, 2, 2])


@each_solver
@both_sizes
def test_two_classes_match_libsvm(x64, solver, rows):
    (X, y), weight = blobs(rows), np.random.default_rng(0).uniform(0.2, 3, rows)
    model = kgpu.SVC(C=4, class_weight={0: 2}, solver=solver(tol=1e-6)).fit(X, y, sample_weight=weight)
    peer = SVC(C=4, gamma=float(model.kernel.gamma), class_weight={0: 2}, tol=1e-6).fit(X, y, weight)
    assert_close(model.decision_function(X), peer.decision_function(X), atol=2e-4)
    assert model.decision_function(X).dtype == np.float64
    assert set(model.support) == set(peer.support_)
    assert_close(model.score(X, y, weight), peer.score(X, y, weight), atol=1e-12)
    assert_close(model.support_vectors, X[model.support])


@each_solver
@pytest.mark.parametrize("rows", [200, 3000])
def test_one_vs_one_matches_libsvm(x64, solver, rows):
    X, y = blobs(rows, classes=5)
    y = np.minimum(y, 3)  # Unequal classes.
    model = kgpu.SVC(class_weight="balanced", solver=solver(tol=1e-7)).fit(X, y)
    peer = SVC(class_weight="balanced", tol=1e-7, break_ties=True).fit(X, y)
    assert_close(model.intercept, peer.intercept_, atol=1e-4)
    assert_close(coefficients(model, rows)[peer.support_], peer.dual_coef_.T, atol=2e-2)
    assert_close(model.decision_function(X), peer.decision_function(X), atol=1e-4)
    assert (model.predict(X) == peer.predict(X)).all()
    peer.set_params(decision_function_shape="ovo", break_ties=False)
    assert_close(model.pairwise_decisions(X), peer.decision_function(X), atol=1e-4)


@both_sizes
def test_one_vs_rest_matches_separate_fits(rows):
    X, y = blobs(rows, classes=3)
    model = kgpu.SVC(multiclass="ovr", solver=TIGHT).fit(X, y)
    expected = [SVC(tol=1e-7).fit(X, y == label).decision_function(X) for label in range(3)]
    assert_close(model.decision_function(X).T, expected, atol=1e-4)


@pytest.mark.parametrize("classes", [2, 4])
def test_linear_and_precomputed_agree(x64, classes):
    (X, y), new = blobs(120, classes=classes), blobs(9, seed=1)[0]
    linear = kgpu.SVC(kgpu.Linear(), solver=TIGHT).fit(X, y)
    given = kgpu.SVC(kgpu.Precomputed(), solver=TIGHT).fit(X @ X.T, y)
    assert_close(given.decision_function(new @ X.T), linear.decision_function(new), atol=1e-5)
    assert_close(linear.coef, SVC(kernel="linear", tol=1e-7).fit(X, y).coef_.squeeze(), atol=1e-4)
    assert not hasattr(given, "coef")


def test_a_large_precomputed_matrix():
    X, y = blobs(1400)
    K = rbf(X, X, 0.3)
    assert true_gap(kgpu.SVC(kgpu.Precomputed()).fit(K, y), K, y, 1) <= 2e-3


@each_solver
@both_sizes
def test_without_intercept(solver, rows):
    X, y = blobs(rows)
    model = kgpu.SVC(kgpu.RBF(0.3), C=5, fit_intercept=False, solver=solver()).fit(X, y)
    assert true_gap(model, rbf(X, X, 0.3), y, 5, fit_intercept=False) <= 2e-3
    assert model.intercept == 0


@pytest.mark.parametrize("options", [{}, {"multiclass": "ovr"}, {"fit_intercept": False}])
def test_a_class_without_weight_never_wins(options):
    model = kgpu.SVC(**options).fit(LINE, THIRDS, sample_weight=[0, 0, 1, 1, 1, 1])
    assert list(model.predict(LINE[2:])) == [1, 1, 2, 2]
    assert 0 not in model.predict(np.linspace(-100, 100, 41)[:, None])


def test_support_counts_rows_without_weight():
    X, y = [[-9], [-8], [-2], [-1], [1], [2]], [0, 0, 0, 0, 1, 1]
    assert list(kgpu.SVC(kgpu.Linear(), C=10).fit(X, y, sample_weight=[0, 0, 1, 1, 1, 1]).support) == [3, 4]


@pytest.mark.parametrize("class_weight", [{1: 100}, [1, 100, 1], pd.Series({1: 100.0})])
def test_a_heavy_class_takes_everything(class_weight):
    model = kgpu.SVC(kgpu.RBF(0.5), C=0.1, class_weight=class_weight).fit(LINE, THIRDS)
    assert list(model.predict(LINE)) == [1] * 6


@pytest.mark.parametrize(
    "names",
    [
        np.array(["b", "<a>", "10"]),
        np.array(["x", "y", "z"], object),
        np.array([2**40, -3, 7]),
        np.array([3.0, 1.0, 2.0]),
        np.array([9, 200, 4], np.uint8),
        np.array([True, False]),
        np.array(["2020-01-03", "2020-01-01", "2020-01-02"], "datetime64[ns]"),
    ],
    ids=lambda names: str(names.dtype),
)
def test_labels_come_back_as_they_went_in(names):
    X, y = blobs(90, classes=len(names), spread=0.05)
    model = kgpu.SVC().fit(X, names[y])
    assert model.predict(X).dtype == names.dtype
    assert (model.predict(X) == names[y]).all()
    assert (model.classes == np.sort(names)).all()
    assert model.score(X, names[y]) == 1


def test_pandas_and_sparse_input():
    X, y = blobs(90)
    X[:, 0], X[:, 1] = X[:, 0].round(), X[:, 1] > 0
    frame = pd.DataFrame(X, columns=list("abcd"), index=np.arange(90)[::-1]).astype({"a": "Int64", "b": bool})
    labels = pd.Series(np.array(["no", "yes"])[y], dtype="category")
    model, expected = kgpu.SVC().fit(frame, labels), kgpu.SVC().fit(X, y).decision_function(X)
    assert_close(model.decision_function(frame), expected, atol=1e-6)
    assert_close(model.decision_function(X), expected, atol=1e-6)
    assert_close(
        kgpu.SVC().fit(scipy.sparse.csr_array(X), labels.to_frame()).decision_function(X), expected, atol=1e-6
    )
    with pytest.raises(ValueError, match="order differs"):
        model.predict(frame[list("bacd")])
    with pytest.raises(ValueError, match=r"missing \['a'\], unexpected \['e'\]"):
        model.predict(frame.rename(columns={"a": "e"}))


def test_tied_votes_follow_the_decision_function():
    X, y = blobs(200, 2, classes=6)
    model, plane = kgpu.SVC(kgpu.Linear()).fit(X, y), np.random.default_rng(0).normal(size=(5000, 2))
    decisions = np.asarray(model.decision_function(plane))
    votes = np.sort(decisions.round(), axis=1)
    assert (votes[:, -1] == votes[:, -2]).any()
    assert (model.predict(plane) == decisions.argmax(axis=1)).all()


@each_solver
@both_sizes
def test_warm_start(solver, rows):
    X, y = blobs(rows)
    K, learner = rbf(X, X, 0.3), lambda C: kgpu.SVC(kgpu.RBF(0.3), C=C, solver=solver())
    cold = learner(3.0).fit(X, y)
    assert learner(3.0).fit(X, y, init=cold).info.steps == 0
    for C in 0.5, 20.0:
        assert true_gap(learner(C).fit(X, y, init=cold), K, y, C) <= 2e-3
    weight, other = np.arange(rows) % 3, np.roll(y, 1)
    assert (
        true_gap(learner(3.0).fit(X, other, sample_weight=weight, init=cold), K, other, 3.0 * weight) <= 2e-3
    )


@each_solver
@both_sizes
def test_a_stopped_fit_says_so_and_resumes(solver, rows):
    X, y = blobs(rows, classes=2)
    with pytest.warns(kgpu.ConvergenceWarning, match="max_steps"):
        short = kgpu.SVC(kgpu.RBF(0.3), solver=solver(max_steps=13)).fit(X, y)
    assert (short.info.status, short.info.steps, short.info.converged) == (kgpu.Status.MAX_STEPS, 13, False)
    assert_close(short.info.gap, true_gap(short, rbf(X, X, 0.3), y, 1), atol=1e-4)
    assert kgpu.SVC(kgpu.RBF(0.3), solver=solver()).fit(X, y, init=short).info.converged


def test_many_support_vectors_and_rows_are_tiled():
    X, y = blobs(9000, spread=30)
    model = kgpu.SVC(C=0.1).fit(X, y)
    assert len(model.support) > 8192
    expected = rbf(X[:2500], model.support_vectors, model.kernel.gamma) @ model.dual_coef + model.intercept
    for count in 1, 300, 2500:
        assert_close(model.decision_function(X[:count]), expected[:count], atol=1e-4)


@both_sizes
@pytest.mark.parametrize("classes", [2, 3])
def test_a_few_rows_are_predicted_as_many_are(rows, classes):
    (X, y), new = blobs(rows, classes=classes), blobs(304, seed=1)[0]
    model = kgpu.SVC().fit(X, y)
    with jax.enable_x64(True):
        few = np.concatenate([model.pairwise_decisions(part) for part in np.split(new, 38)])
        assert_close(few, np.asarray(model.pairwise_decisions(new)), atol=1e-11)


def test_a_model_owns_its_data_and_pickles():
    X, y = blobs(90, classes=3)
    gamma, new = np.full(4, 0.3), X.copy()
    model = kgpu.SVC(kgpu.RBF(gamma)).fit(X, y)
    expected = SVC(gamma=0.3).fit(X, y).decision_function(new)
    X[:], gamma[:] = 0, 9
    assert_close(model.decision_function(new), expected, atol=5e-3)
    assert_close(pickle.loads(pickle.dumps(model)).decision_function(new), model.decision_function(new))
    assert "3 classes" in repr(model)


def test_a_model_without_support_vectors():
    X, y = blobs(120)
    model = kgpu.SVC(solver=kgpu.SMO(tol=3)).fit(X, y)
    assert len(model.support) == 0
    assert_close(model.decision_function(X), np.zeros(120))


@pytest.mark.parametrize("classes", [40, 130])
def test_very_many_classes(classes):
    X, y = blobs(3 * classes, classes=classes)
    expected = SVC(tol=1e-7, decision_function_shape="ovo").fit(X, y).decision_function(X[:20])
    assert_close(kgpu.SVC(solver=TIGHT).fit(X, y).pairwise_decisions(X[:20]), expected, atol=1e-4)


@each_solver
@pytest.mark.parametrize("columns", [4, 2000], ids=["dense", "sparse"])
def test_a_large_linear_fit(solver, columns):
    X, y = blobs(1400)
    rows = X if columns == 4 else scipy.sparse.csr_array(np.pad(X, ((0, 0), (0, columns - 4))))
    assert true_gap(kgpu.SVC(kgpu.Linear(), C=0.1, solver=solver()).fit(rows, y), X @ X.T, y, 0.1) <= 2e-3


def test_tuples_as_labels():
    X, y = blobs(120)
    names = np.fromiter([("a", 1), ("b", 2)], object)
    assert list(kgpu.SVC().fit(X, names[y]).predict(X)) == list(names[kgpu.SVC().fit(X, y).predict(X)])


def test_a_column_may_be_named_nan():
    frame = pd.get_dummies(pd.Series([1.0, 2, None, 1]), dummy_na=True)
    model = kgpu.SVC(C=10).fit(frame, [0, 1, 1, 0])
    assert list(model.predict(frame)) == [0, 1, 1, 0]
    with pytest.raises(ValueError, match="the order differs"):
        model.predict(frame.iloc[:, ::-1])


def test_summaries_are_short():
    X, y = blobs(120)
    deep = kgpu.Warped(kgpu.RBF(np.ones(300)), blobs, {"w": np.ones((20, 20))})
    assert repr(deep) == "Warped(kernel=RBF(gamma=<array of shape (300,)>), fn=blobs, params=<dict of 1>)"
    model = jax.tree.map(lambda leaf: leaf[0], jax.vmap(lambda C: kgpu.SVC(C=C).fit(X, y))(np.ones(1)))
    assert f" {len(model.compact().support)} support vectors" in repr(model)
