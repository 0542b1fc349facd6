"""`kgpu.sklearn` against scikit-learn, and on the inputs that break SVM libraries."""

import _thread
import inspect
import pickle
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import kgpu
import kgpu.sklearn as ours
from kgpu.sklearn import GDA, SVC, SVR, KernelPerceptron, NuSVC, OneClassSVM
from tests.support import assert_close, blobs, rbf

pytestmark = [
    pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore:.*prob.*deprecated:FutureWarning"),
]

NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]
X, INDEX = blobs(120, classes=3)
NEW = blobs(30, classes=3)[0] + 0.1
THREE, TWO, VALUES = np.array(["pear", "apple", "fig"])[INDEX], INDEX == 1, np.sin(X[:, 0]) + X[:, 1]
WEIGHT = np.random.default_rng(0).uniform(0.5, 2, 120)
TIGHT = {"tol": 1e-9}


def line(*x):
    """Points on a line, with as many features as X so that they share programs."""
    return np.outer(x, [1.0, 0, 0, 0])


def dense(array):
    return array.toarray() if sparse.issparse(array) else array


def both(name, y, rows=X, weight=None, **params):
    return [getattr(module, name)(**TIGHT, **params).fit(rows, y, weight) for module in (ours, svm)]


def attributes(estimator):
    with warnings.catch_warnings(action="ignore"):
        names = [name for name in dir(estimator) if name.endswith("_") and not name.startswith("_")]
        return {name: getattr(estimator, name) for name in names if hasattr(estimator, name)}


def assert_same(mine, theirs, rows=NEW, atol=1e-4):
    """LIBSVM caches kernel values in float32, which is what limits the agreement."""
    found, expected = attributes(mine), attributes(theirs)
    assert set(found) == set(expected) | {"model_"}
    for method in "predict", "decision_function", "score_samples":
        if hasattr(theirs, method):
            found[method], expected[method] = (getattr(each, method)(rows) for each in (mine, theirs))
    for name, value in expected.items():
        assert type(found[name]) is type(value), name
        assert np.shape(found[name]) == np.shape(value), name
        actual, value = np.asarray(dense(found[name])), np.asarray(dense(value))
        assert actual.dtype == value.dtype, name
        if value.dtype.kind == "f":
            np.testing.assert_allclose(actual, value, atol=atol, rtol=1e-4, err_msg=name)
        elif name != "n_iter_":
            np.testing.assert_array_equal(actual, value, err_msg=name)


@pytest.mark.parametrize("name", NAMES)
def test_signatures_are_scikit_learns(name):
    mine, theirs = getattr(ours, name), getattr(svm, name)
    assert inspect.signature(mine) == inspect.signature(theirs)
    assert list(inspect.signature(mine.fit).parameters) == list(inspect.signature(theirs.fit).parameters)
    assert repr(mine(gamma=2)) == repr(theirs(gamma=2))


@pytest.mark.parametrize(
    ("name", "y", "params"),
    [
        ("SVC", TWO, {}),
        ("SVC", TWO, {"kernel": "linear", "C": 0.1}),
        ("SVC", TWO, {"kernel": "poly", "degree": 2, "coef0": 1.5, "gamma": "auto"}),
        ("SVC", TWO, {"kernel": "sigmoid", "gamma": 0.01, "coef0": -0.5}),
        ("SVC", TWO, {"class_weight": "balanced", "shrinking": False, "cache_size": 10}),
        ("SVC", THREE, {"class_weight": {"fig": 3}}),
        ("SVC", THREE, {"kernel": "linear", "decision_function_shape": "ovo"}),
        ("NuSVC", THREE, {"nu": 0.6, "class_weight": {"fig": 3}, "break_ties": True}),
        ("SVR", VALUES, {"C": 3, "epsilon": 0.2}),
        ("NuSVR", VALUES, {"C": 3, "nu": 0.3}),
        ("OneClassSVM", None, {"nu": 0.2}),
    ],
    ids=lambda value: str(value) if isinstance(value, str | dict) else "",
)
def test_attributes_and_outputs_match(name, y, params):
    assert_same(*both(name, y, **params))
    assert_same(*both(name, y, weight=WEIGHT, **params))
    assert_same(*both(name, y, sparse.csr_array(X), **params), sparse.coo_matrix(NEW))
    frame = pd.DataFrame(X, columns=list("abcd"))
    assert_same(*both(name, y, frame, **params), frame[:30] + 0.1)


def test_libsvm_is_never_called(monkeypatch):
    monkeypatch.setattr("sklearn.svm._base.libsvm", None)
    for estimator, y in (SVC(probability=True), THREE), (SVR(), VALUES), (OneClassSVM(), None):
        estimator.fit(X, y)
        for method in "predict", "decision_function", "score_samples", "predict_log_proba":
            assert not hasattr(estimator, method) or len(getattr(estimator, method)(NEW)) == 30


def test_outputs_have_every_digit(x64):
    fitted = SVC(gamma=0.3).fit(X, TWO)
    decisions = fitted.decision_function(NEW)
    expected = rbf(NEW, fitted.support_vectors_, 0.3) @ fitted.dual_coef_[0] + fitted.intercept_
    assert_close(decisions, expected, atol=1e-12)
    assert decisions.flags.writeable
    assert jnp.zeros(1).dtype == (np.float64 if x64 else np.float32)


def test_sparse_coefficients_store_their_zeros():
    mine, theirs = both("SVC", THREE, sparse.csr_array(X))
    assert (theirs.dual_coef_.data == 0).any()
    for name in "dual_coef_", "_dual_coef_":
        assert_close(getattr(mine, name).data, getattr(theirs, name).data, atol=1e-4)


def test_wide_sparse_rows():
    rows = sparse.random_array((120, 2000), density=0.02, random_state=0, format="csr")
    mine, theirs = both("SVC", TWO, rows, kernel="linear")
    assert_same(mine, theirs, rows[:30])
    assert_close(mine.decision_function(rows[:30].toarray()), theirs.decision_function(rows[:30]), 1e-5)


def test_precomputed_and_callable_kernels():
    gram, linear = X @ X.T, SVC(kernel="linear", **TIGHT)
    mine, theirs = both("SVC", THREE, gram, kernel="precomputed")
    assert_same(mine, theirs, NEW @ X.T)
    assert_close(mine.decision_function(NEW @ X.T), linear.fit(X, THREE).decision_function(NEW), 1e-6)
    for kernel in "precomputed", kgpu.Precomputed():
        scores = cross_val_score(SVC(kernel=kernel, **TIGHT), gram, THREE, error_score="raise")
        assert_close(scores, cross_val_score(linear, X, THREE))

    def by_name(left, right):
        return X[list(map(int, left))] @ X[list(map(int, right))].T

    names = list(map(str, range(120)))
    assert_same(*both("SVC", THREE, names, kernel=by_name), names[:30])
    with pytest.raises(ValueError, match=r"kernel must return a matrix of shape \(120, 120\)"):
        SVC(kernel=lambda left, right: left).fit(X, THREE)


def test_kgpu_kernels():
    estimator = SVC(kernel=kgpu.RBF(0.3), **TIGHT)
    assert_same(clone(estimator).fit(X, TWO), svm.SVC(gamma=0.3, **TIGHT).fit(X, TWO))
    assert SVC(kernel=kgpu.Linear()).fit(X, TWO).coef_.shape == (1, 4)
    gammas = [0.01, 0.3, 10]
    mine = GridSearchCV(estimator, {"kernel__gamma": gammas}).fit(X, TWO)
    theirs = GridSearchCV(svm.SVC(**TIGHT), {"gamma": gammas}).fit(X, TWO)
    assert_close(mine.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    nested = SVC().set_params(kernel__left__gamma=2, kernel=kgpu.RBF() + kgpu.Linear())
    assert nested.kernel.left.gamma == 2
    with pytest.raises(ValueError, match="Invalid parameter 'gama' for kernel"):
        estimator.set_params(kernel__gama=1)


def test_a_search_matches_and_compiles_once(compilations):
    def search(estimator, **options):
        grid = {"svc__C": [0.1, 1, 10.0], "svc__gamma": ["scale", "auto", 1]}
        return GridSearchCV(make_pipeline(StandardScaler(), estimator), grid, **options).fit(X, THREE)

    cross_val_score(SVC(), X, THREE)
    SVC().fit(X, THREE)
    compilations.clear()
    expected = search(svm.SVC(**TIGHT)).cv_results_["mean_test_score"]
    assert_close(search(SVC(**TIGHT)).cv_results_["mean_test_score"], expected)
    assert compilations == []
    assert_close(search(SVC(**TIGHT), n_jobs=2).cv_results_["mean_test_score"], expected)


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], cwd=Path(__file__).parent.parent, capture_output=True
    )


def test_pickles_load_in_another_process(tmp_path):
    fitted = [SVC(probability=True).fit(X, THREE), SVC(kernel="linear").fit(X, TWO), GDA().fit(X, THREE)]
    expected = [each.decision_function(NEW) for each in fitted]
    (tmp_path / "in").write_bytes(pickle.dumps((fitted, NEW)))
    code = (
        "import pickle, sys; fitted, X = pickle.load(open(sys.argv[1], 'rb'));"
        "pickle.dump([each.decision_function(X) for each in fitted], sys.stdout.buffer)"
    )
    for found, value in zip(pickle.loads(python(code, tmp_path / "in").stdout), expected, strict=True):
        assert_close(found, value)
    assert_close(pickle.loads(pickle.dumps(fitted[0])).predict_proba(NEW), fitted[0].predict_proba(NEW))


def test_import_without_scikit_learn_names_the_extra():
    assert b"kgpu[sklearn]" in python("import sys; sys.modules['sklearn'] = None; import kgpu.sklearn").stderr


def test_the_model_inside_keeps_the_labels():
    fitted = SVC(break_ties=True).fit(X, THREE)
    np.testing.assert_array_equal(fitted.model_.predict(NEW), fitted.predict(NEW))


@pytest.mark.parametrize("name", ours.__all__)
def test_the_model_inside_is_saved_with_its_columns(name, tmp_path):
    frame, path = pd.DataFrame(X, columns=list("abcd")), tmp_path / "model.npz"
    fitted = getattr(ours, name)().fit(frame, VALUES if "SVR" in name else X[:, 0] > 0)
    with pytest.raises(TypeError, match="save its model_"):
        kgpu.save(fitted, path)
    kgpu.save(fitted.model_, path)
    loaded, method = kgpu.load(path), "predict" if "SVR" in name else "decision_function"
    assert_close(getattr(loaded, method)(frame), getattr(fitted, method)(frame), atol=1e-3)
    with pytest.raises(ValueError, match="the order differs"):
        loaded.predict(frame[list("abdc")])


@pytest.mark.parametrize(("y", "kernel"), [(TWO, "linear"), (THREE, "rbf")], ids=["two", "three"])
def test_predictions_follow_libsvms_arrays(y, kernel):
    pair = both("SVC", y, kernel=kernel, decision_function_shape="ovo")
    for each in pair:
        each._dual_coef_ = each._dual_coef_ * np.linspace(0, 1, len(each.support_))
        each._intercept_ = each._intercept_ + 0.5
    assert_close(*(each.decision_function(NEW) for each in pair), atol=1e-4)


def assign_fewer_vectors(estimator):
    kept = np.delete(np.arange(len(estimator.support_)), [0, 1])
    estimator.support_ = estimator.support_[kept]
    if estimator.kernel != "precomputed":
        estimator.support_vectors_ = estimator.support_vectors_[kept]
    estimator._dual_coef_ = estimator._dual_coef_[:, kept].copy()  # LIBSVM wants rows that are contiguous.
    estimator._n_support = estimator._n_support - 2 * (np.arange(len(estimator._n_support)) == 0).astype("i4")


ASSIGNMENTS = {
    "vectors": lambda each: setattr(each, "support_vectors_", each.support_vectors_ * 1.5),
    "gamma": lambda each: setattr(each, "_gamma", 2.0),
    "fewer vectors": assign_fewer_vectors,
    "ignored by both": lambda each: setattr(each, "intercept_", each.intercept_ + 1),
}


@pytest.mark.parametrize("assign", ASSIGNMENTS.values(), ids=ASSIGNMENTS)
@pytest.mark.parametrize("form", ["rbf", "linear", "precomputed", "sparse"])
def test_predictions_follow_assigned_attributes(assign, form):
    rows, new = {"precomputed": (X @ X.T, NEW @ X.T), "sparse": (sparse.csr_array(X), NEW)}.get(
        form, (X, NEW)
    )
    kernel = form.replace("sparse", "rbf")
    for y in TWO, THREE:
        pair = both("SVC", y, rows, kernel=kernel, decision_function_shape="ovo", C=0.1)
        for each in pair:
            assign(each)
        assert_close(*(each.decision_function(new) for each in pair), atol=1e-4)


def test_assigned_vectors_of_wide_sparse_rows_and_assigned_sigmoids():
    rows = sparse.random_array((120, 2000), density=0.02, random_state=0, format="csr")
    pair = both("SVR", VALUES, rows)
    for each in pair:
        ASSIGNMENTS["vectors"](each)
    assert_close(*(each.predict(rows[:30]) for each in pair), atol=1e-4)
    mine, theirs = both("SVC", TWO, probability=True)
    mine._probA, mine._probB = theirs._probA, theirs._probB
    assert_close(mine.predict_proba(NEW), theirs.predict_proba(NEW), atol=5e-3)  # Where LIBSVM stops.


def test_edits_that_predictions_would_not_follow_are_refused():
    fitted = SVR().fit(X, VALUES)
    for each in fitted, pickle.loads(pickle.dumps(fitted, 4)):
        for name in "support_vectors_", "dual_coef_", "_intercept_":
            with pytest.raises(ValueError, match="read-only"):
                getattr(each, name)[0] = 0
    fitted.support_vectors_ = fitted.support_vectors_[1:]
    with pytest.raises(ValueError, match="internal representation of SVR was altered"):
        fitted.predict(NEW)
    assert len(fitted.fit(X, VALUES).predict(NEW)) == 30
    with pytest.raises(AttributeError, match="intercept_ of a fitted KernelPerceptron is read-only"):
        KernelPerceptron().fit(X, X[:, 0] > 0).intercept_ = np.ones(1)


def test_a_gamma_beside_a_kgpu_kernel_warns():
    with pytest.warns(UserWarning, match="ignores gamma.*kernel__gamma"):
        SVC(kernel=kgpu.RBF(), gamma=2).fit(X, TWO)


def test_a_linear_fit_differs_from_its_gram_matrixs_only_by_rounding():
    plain, given = SVR(kernel="linear", **TIGHT), SVR(kernel="precomputed", **TIGHT)
    assert_close(plain.fit(X, VALUES).predict(NEW), given.fit(X @ X.T, VALUES).predict(NEW @ X.T), atol=1e-8)


def test_votes():
    """Far from every row only the intercepts vote: in a cycle, and with an exact zero."""
    rows, y = line(*range(0, 1200, 10)), np.repeat([0, 1, 2], [41, 41, 38])
    for break_ties in False, True:
        assert_same(*both("SVC", y, rows, gamma=10, break_ties=break_ties), line(-50, 5000))

    queries = np.random.default_rng(0).normal(size=(1000, 4))
    plain, theirs = both("SVC", INDEX[::-1])
    scores = plain.decision_function(queries)
    is_tied = (scores.round() == 1).all(axis=1)
    assert is_tied.any()
    assert (plain.predict(queries) == theirs.predict(queries)).all()
    assert (plain.predict(queries[is_tied]) == 0).all()
    assert (plain.set_params(break_ties=True).predict(queries) == scores.argmax(axis=1)).all()
    with pytest.raises(ValueError, match="break_ties must be False"):
        plain.set_params(decision_function_shape="ovo").predict(queries)


@pytest.mark.parametrize("y", [TWO, THREE], ids=["two", "three"])
def test_probabilities(y):
    mine, theirs = both("SVC", y, probability=True, random_state=0)
    probabilities = mine.predict_proba(NEW)
    assert np.abs(probabilities - theirs.predict_proba(NEW)).mean() < 0.03  # The folds differ.
    theirs._probA, theirs._probB = mine.probA_, mine.probB_
    assert_close(probabilities, theirs.predict_proba(NEW), atol=5e-3)  # Where LIBSVM's coupling stops.
    light = clone(mine).set_params(C=120).fit(X, y, np.full(120, 1 / 120))
    assert_close(light.predict_proba(NEW), probabilities, atol=1e-6)
    assert_close(probabilities.sum(axis=1), 1, atol=1e-12)
    assert_close(mine.predict_log_proba(NEW), np.log(probabilities))
    assert_close(clone(mine).fit(X, y).predict_proba(NEW), probabilities)
    assert (clone(mine).set_params(random_state=1).fit(X, y).probA_ != mine.probA_).all()


def test_probabilities_must_be_asked_for():
    fitted = SVC().fit(X, TWO)
    assert not hasattr(fitted, "predict_proba")
    with pytest.raises(NotFittedError, match="fitted with probability=False"):
        fitted.set_params(probability=True).predict_proba(NEW)


@pytest.mark.parametrize("seed", range(4))
def test_probabilities_of_tiny_classes(seed):
    order = np.random.default_rng(seed).permutation(6)
    rows, y = line(0, 1, 5, 6, 10, 11)[order], np.array(list("ccaabb"))[order]
    fitted = SVC(probability=True, random_state=seed).fit(rows, y)
    np.testing.assert_array_equal(fitted.classes_[fitted.predict_proba(rows).argmax(axis=1)], y)
    np.testing.assert_array_equal(fitted.predict(rows), y)


def test_probabilities_where_folds_are_impossible():
    rows = line(0, 5, 6)
    assert (np.diff(SVC(probability=True).fit(rows, [0, 1, 1]).predict_proba(rows[:2])[:, 1]) > 0).all()
    at_limit = NuSVC(nu=2 * 41 / 120, probability=True).fit(X, np.arange(120) < 41)
    assert np.isfinite(at_limit.predict_proba(NEW)).all()


def test_iterations():
    steps = SVC(**TIGHT).fit(X, INDEX, INDEX != 2).n_iter_
    assert steps[0] > 10 * steps[1:].max()
    with pytest.warns(ConvergenceWarning, match=r"Solver terminated early \(max_iter=5\).  Consider"):
        stopped = SVC(max_iter=5).fit(X, THREE)
    assert (stopped.n_iter_.tolist(), stopped.fit_status_) == ([5, 5, 5], 1)
    with pytest.warns(ConvergenceWarning) as caught:  # The folds' threads add no warnings of their own.
        SVC(max_iter=5, probability=True).fit(*blobs(3000, classes=3))
    assert sum("Convergence" in each.category.__name__ for each in caught) == 1
    assert SVC(max_iter=10_000).fit(X, THREE).fit_status_ == 0


def test_only_verbose_prints(capsys):
    SVC().fit(X, TWO)
    assert capsys.readouterr() == ("", "")
    SVC(verbose=True).fit(X, TWO)
    assert "100%" in capsys.readouterr().err


def with_entry(value):
    return np.where(np.eye(120, 4), value, X)


BAD_CALLS = {
    "NaN": lambda m: m.SVC().fit(with_entry(np.nan), TWO),
    "inf at predict": lambda m: m.SVC().fit(X, TWO).predict(with_entry(np.inf)),
    "no rows": lambda m: m.SVC().fit(X[:0], TWO[:0]),
    "no rows at predict": lambda m: m.SVC().fit(X, TWO).predict(X[:0]),
    "one class": lambda m: m.SVC().fit(X, np.zeros(120)),
    "lengths": lambda m: m.SVR().fit(X, VALUES[1:]),
    "no y": lambda m: m.SVR().fit(X, None),
    "1-D": lambda m: m.SVC().fit(X[:, 0], TWO),
    "few features": lambda m: m.SVC().fit(X, TWO).predict(X[:, :3]),
    "other columns": lambda m: (
        m.SVC().fit(pd.DataFrame(X, columns=list("abcd")), TWO).predict(pd.DataFrame(X, columns=list("abdc")))
    ),
    "real labels": lambda m: m.SVC().fit(X, VALUES),
    "C": lambda m: m.SVC(C=0).fit(X, TWO),
    "gamma": lambda m: m.SVR(gamma=-1).fit(X, VALUES),
    "kernel": lambda m: m.OneClassSVM(kernel="rfb").fit(X),
    "grid": lambda m: GridSearchCV(m.SVC(), {"gama": [1]}).fit(X, TWO),
    "unfitted": lambda m: m.NuSVR().predict(X),
    "zero weights": lambda m: m.SVR().fit(X, VALUES, 0 * WEIGHT),
    "negative weights": lambda m: m.SVC().fit(X, TWO, -WEIGHT),
    "short weights": lambda m: m.SVC().fit(X, TWO, WEIGHT[1:]),
    "one weighted class": lambda m: m.SVC().fit(X, TWO, TWO),
    "one weighted class, nu": lambda m: m.NuSVC().fit(X, TWO, TWO),
    "class_weight": lambda m: m.SVC(class_weight={"plum": 2}).fit(X, THREE),
    "infeasible": lambda m: m.NuSVC(nu=0.9).fit(X, TWO),
    "not square": lambda m: m.SVC(kernel="precomputed").fit(X, TWO),
    "sparse Gram": lambda m: m.SVC(kernel="precomputed").fit(sparse.eye(120), TWO),
    "sparse after dense": lambda m: m.SVC().fit(X, TWO).predict(sparse.csr_array(X)),
    "coef_": lambda m: m.SVC().fit(X, TWO).coef_,
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_errors_are_scikit_learns(call):
    kinds = ValueError, TypeError, AttributeError
    with pytest.raises(kinds) as theirs:
        call(svm)
    with pytest.raises(kinds) as mine:
        call(ours)
    assert mine.type is theirs.type
    assert str(mine.value).startswith(str(theirs.value).splitlines()[0])


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"largest feasible nu is 0\.2\)"):
        NuSVC(nu=0.9).fit(X[:100], np.arange(100) < 10)
    with pytest.raises(ValueError, match=r"gamma must be one number or one per feature \(4\)"):
        SVC(kernel=kgpu.RBF(np.ones(3))).fit(X, TWO)
    with pytest.raises(ValueError, match=r"not finite.*overflow"):
        SVC(kernel="poly", degree=40, gamma=1).fit(1e6 * X, TWO)


def test_a_failed_fit_leaves_no_model():
    estimator = SVC().fit(X, TWO)
    with pytest.raises(ValueError, match="zero or negative"):
        estimator.fit(X, THREE, 0 * WEIGHT)
    with pytest.raises(NotFittedError):
        estimator.predict(X)


def test_a_hard_margin_that_does_not_exist():
    for estimator, rows in (SVC(kernel="linear", C=np.inf), X), (SVC(C=np.inf), X[np.arange(120) // 2]):
        with pytest.warns(ConvergenceWarning, match="not separable"):
            assert estimator.fit(rows, TWO).fit_status_ == 1


def test_infinite_C():
    assert_same(*both("SVC", TWO, C=np.inf, gamma=2))
    assert_same(*both("SVR", VALUES, C=np.inf, gamma=2))


@pytest.mark.parametrize(
    ("rows", "C", "gamma"),
    [
        (X + 10_000, 10, 0.3),
        (X + np.array([1e7, 0, 0, 0]), 10, 0.3),
        (X + 1e6 * (np.arange(120) % 2)[:, None], 10, 0.3),
        (X, 1e5, 1e-3),
    ],
    ids=["shifted", "one large column", "far clusters", "large C"],
)
def test_data_that_float32_gets_wrong(rows, C, gamma):
    fitted, sign = SVC(C=C, gamma=gamma).fit(rows, TWO), np.where(TWO, 1, -1)
    alpha = np.zeros(120)
    alpha[fitted.support_] = fitted.dual_coef_[0] * sign[fitted.support_]
    decisions = rbf(rows, rows, gamma) @ (alpha * sign) + fitted.intercept_
    assert_close(fitted.decision_function(rows), decisions, atol=1e-6)
    assert (sign * decisions)[alpha < C].min() > 1 - 2e-3
    assert (sign * decisions)[alpha > 0].max() < 1 + 2e-3


def test_large_targets_and_units():
    expected = svm.SVR(**TIGHT).fit(X, VALUES).predict(NEW)
    assert_close(SVR(**TIGHT).fit(X, VALUES + 1e5).predict(NEW) - 1e5, expected, atol=1e-5)
    assert_close(SVR(**TIGHT).fit(100 * X, VALUES).predict(100 * NEW), expected, atol=1e-5)
    assert np.isfinite(SVC().fit(np.full((120, 4), 0.1), TWO).decision_function(NEW)).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, bool, np.float32, jnp.bfloat16])
def test_narrow_types_count_as_floats(dtype):
    rows = (X > 0 if dtype is bool else np.clip(60 * X + 128, 0, 255)).astype(dtype)
    expected = SVC().fit(rows.astype(float), TWO).decision_function(rows.astype(float))
    assert_close(SVC().fit(rows, TWO).decision_function(rows), expected)


def test_weights():
    rows, y = line(0, 1, 5, 6, 10, 11), np.repeat([0, 1, 2], 2)
    for estimator, weight in (SVC(), y > 0), (NuSVC(), y > 0), (SVC(class_weight={0: 0}), None):
        assert estimator.fit(rows, y, weight).predict(rows[2:]).tolist() == [1, 1, 2, 2]
        assert (estimator.n_support_[0], estimator.dual_coef_.shape[0]) == (0, 2)
    assert (SVC(C=0.1, gamma=0.5).fit(rows, y, np.where(y == 1, 100, 1)).predict(rows) == 1).all()

    linear, rows, y = SVC(kernel="linear", C=10), line(-9, -8, -2, -1, 1, 2), [0, 0, 0, 0, 1, 1]
    assert linear.fit(rows, y, [0, 0, 1, 1, 1, 1]).support_.tolist() == [3, 4]
    with pytest.warns(UserWarning, match="sample_weight has negative values"):
        assert linear.fit(rows, y, [1, 1, 1, -1, 1, 1]).support_.tolist() == [2, 4]

    estimator, copies = SVC(gamma=0.3, **TIGHT), 1 + (np.arange(120) < 7)
    expected = estimator.fit(X.repeat(copies, axis=0), TWO.repeat(copies)).decision_function(NEW)
    assert_close(estimator.fit(X, TWO, copies).decision_function(NEW), expected, atol=1e-7)


def test_degenerate_solutions():
    assert_close(SVC(kernel="linear", C=0.1).fit(line(1, 3), [-1, 1]).intercept_, [-0.4], atol=1e-12)
    twins = SVC(kernel="linear", C=2).fit(line(1, 1), [0, 1])
    assert_close(twins.dual_coef_, [[-2, 2]])
    assert_close(twins.decision_function(line(1)), [0])
    assert twins.predict(line(1)) == svm.SVC(kernel="linear", C=2).fit(line(1, 1), [0, 1]).predict(line(1))
    assert_same(*both("SVR", np.full(120, 3.0)))
    rows = blobs(500)[0]
    tiny = OneClassSVM(nu=1e-6).fit(rows)
    assert tiny.decision_function(rows).min() >= -1e-3 * tiny.offset_[0]


def test_folds_of_sorted_rows_and_a_rare_class():
    order = np.argsort(INDEX, stable=True)
    rows, y = X[order], np.where(np.arange(120) == 0, "rare", THREE[order])
    with pytest.warns(UserWarning, match="least populated class"):
        scores = [cross_val_score(each.SVC(**TIGHT), rows, y, error_score="raise") for each in (ours, svm)]
    assert_close(*scores)


@pytest.mark.skipif(sys.platform != "linux", reason="the unit of ru_maxrss varies")
def test_memory_where_the_gram_matrix_would_not_fit():
    """In float32 it would take 14 GB."""
    resource, (rows, y) = pytest.importorskip("resource"), blobs(60_000, spread=0.1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert SVC(cache_size=20).fit(rows, y).score(rows, y) == 1
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**20  # KB


def test_ctrl_c_stops_a_fit():
    SVC(kernel="linear").fit(X, TWO)
    timer = threading.Timer(0.2, _thread.interrupt_main)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        SVC(kernel="linear", C=1e10, max_iter=10**15).fit(X, TWO)
    timer.join()


def test_gda():
    mine, theirs = GDA(kernel="linear", ridge=0).fit(X, THREE), LinearDiscriminantAnalysis(solver="lsqr")
    assert_close(mine.predict_proba(NEW), theirs.fit(X, THREE).predict_proba(NEW), atol=1e-8)
    assert (mine.predict(NEW) == theirs.predict(NEW)).all()
    assert (mine.rank_, mine.ridge_, mine.inertia_.shape) == (4, 0, (2,))
    frame = GDA().set_output(transform="pandas").fit_transform(X, THREE)
    assert list(frame) == ["gda0", "gda1"]
    assert_close(frame, kgpu.GDA().fit(X, THREE).transform(X), atol=1e-6)
    for rows, y in (line(2, 2, 7, 7), [0, 0, 1, 1]), (X[:3], [0, 0, 1]):
        assert GDA().fit(rows, y).predict(rows).tolist() == y


def test_perceptron():
    rows = np.array([[0, 0, 0, 0], [0, 1, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0]])
    fitted = KernelPerceptron(kernel="poly", degree=2, gamma=1, coef0=1).fit(rows, list("abba"))
    assert_close(fitted.dual_coef_, [[-6, 5, 5, -4]])
    assert (fitted.intercept_.tolist(), fitted.n_updates_) == ([0], 20)
    assert fitted.predict(rows).tolist() == list("abba")
    with pytest.warns(ConvergenceWarning, match="max_epochs"):
        fitted.set_params(kernel="linear", max_epochs=5).fit(rows, list("abba"))
    assert_close(fitted.decision_function(NEW), NEW @ fitted.coef_[0] + fitted.intercept_, atol=1e-12)


def test_text_labels_that_numpy_would_merge_stay_apart():
    labels, rows = ["a", "a\0", "b"], np.arange(3.0)[:, None]
    assert kgpu.sklearn.SVC(C=100).fit(rows, labels).predict(rows).tolist() == labels
