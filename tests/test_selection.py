"""`cross_validate` and `sweep`, against scikit-learn on the same folds."""

import _thread
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics, model_selection
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import kgpu
from kgpu.core.folds import make_folds
from kgpu.models.learner import Request
from kgpu.selection import trials
from tests.support import assert_close, blobs, rbf, true_gap

pytestmark = pytest.mark.optimised

X, y = blobs(150, spread=1.5)
TIGHT = kgpu.SMO(tol=1e-7)
SPLITTER = model_selection.StratifiedKFold(3, shuffle=True, random_state=0)


@pytest.fixture
def dirty_buffers(monkeypatch):
    """The solver's uncleared buffers hold NaN. This lists their shapes."""
    shapes = []

    def dirty(shape, dtype):
        shapes.append(shape)
        return np.full(shape, np.nan, dtype)

    monkeypatch.setattr("kgpu.solvers.loop.uncleared", dirty)
    monkeypatch.setattr("kgpu.solvers.loop.HOST_ZEROS", 1 << 16)
    return shapes


@pytest.mark.parametrize(
    ("rows", "features", "classes", "solver"),
    [
        (150, 4, 2, kgpu.SMO()),
        (150, 4, 3, kgpu.ProjectedGradient()),
        (1300, 4, 3, kgpu.SMO()),
        (1300, 4, 2, kgpu.SMO(memory_mb=8)),
        (1300, 200, 2, kgpu.SMO(memory_mb=24)),
    ],
    ids=["one block", "projected gradient", "stored", "working sets", "cached"],
)
def test_scores_are_those_of_grid_search(rows, features, classes, solver):
    X, y = blobs(rows, features, classes)
    grid = {"gamma": np.array([0.02, 2]) / features, "C": [30, 0.1, 1, 300]}
    result = kgpu.sweep(kgpu.SVC(solver=solver), X, y, grid, cv=SPLITTER)
    found = model_selection.GridSearchCV(SVC(break_ties=True), grid, cv=SPLITTER).fit(X, y).cv_results_
    expected = np.stack([found[f"split{fold}_test_score"].reshape(4, 2).T for fold in range(3)], axis=-1)
    assert result.converged.all()
    assert_close(result.scores, expected, atol=1.01 / (rows // 3))
    assert result.best_score == result.scores.mean(axis=-1).max()
    assert_close(
        result.best_model.pairwise_decisions(X),
        result.best_learner.fit(X, y).pairwise_decisions(X),
        atol=2e-2,
    )


@pytest.mark.parametrize(
    ("features", "memory_mb"), [(4, 512), (4, 4), (200, 10)], ids=["stored", "working sets", "cached"]
)
def test_every_fit_of_a_chain_keeps_the_promise(features, memory_mb, dirty_buffers):
    (X, y), gamma = blobs(1300, features), 0.01 / features
    weights = [1.0 * (np.arange(1300) % 3 != fold) for fold in range(2)]
    learners = [
        kgpu.SVC(kgpu.RBF(gamma), C, solver=kgpu.SMO(memory_mb=memory_mb)) for C in 8.0 ** np.arange(-2, 7)
    ]
    requests = [Request(learner, weight) for weight in weights for learner in learners]
    K = rbf(X, X, gamma)
    for (learner, weight), (model, *_) in zip(requests, kgpu.SVC.fit_each(requests, X, y), strict=True):
        assert model.info.converged
        assert true_gap(model, K, y, learner.C * weight) <= 2e-3
    assert bool(dirty_buffers) == (memory_mb > 4)


@pytest.mark.parametrize(
    ("learner", "name", "values"),
    [
        (kgpu.NuSVC(solver=TIGHT), "nu", [0.4, 0.6]),
        (kgpu.NuSVR(solver=TIGHT), "C", [0.1, 1]),
        (kgpu.SVC(solver=kgpu.ProjectedGradient(tol=1e-6)), "C", [0.1, 1]),
    ],
)
def test_a_chain_reads_no_row_before_it_is_stored(learner, name, values, dirty_buffers):
    X, y = blobs(1300)
    model = (result := kgpu.sweep(learner, X, y, {name: values}, cv=2)).best_model
    assert dirty_buffers
    assert result.converged.all()
    assert_close(model.info.objective, result.best_learner.fit(X, y).info.objective, rtol=1e-6)


def test_debug_nans_sees_no_uncleared_buffer(dirty_buffers):
    with jax.debug_nans(True):
        assert kgpu.cross_validate(kgpu.SVC(), *blobs(1300), cv=2).converged.all()
    assert not dirty_buffers


@pytest.mark.parametrize("scaled", [False, True])
def test_nothing_leaks_from_held_out_rows(scaled):
    rows, folds = X.copy(), list(SPLITTER.split(X, y))
    rows[folds[0][1][0]] *= 1000
    learner, peer = kgpu.SVC(solver=TIGHT), SVC(tol=1e-7)
    learner, peer = (
        (kgpu.Scaled(learner), make_pipeline(StandardScaler(), peer)) if scaled else (learner, peer)
    )
    expected = model_selection.cross_val_predict(peer, rows, y, cv=folds, method="decision_function")
    assert_close(kgpu.cross_validate(learner, rows, y, cv=folds).decisions, expected, atol=1e-4)
    scores = kgpu.sweep(learner, rows, y, {"C": [0.3, 1.0]}, cv=folds, metric="roc_auc").scores
    assert_close(scores[1], [metrics.roc_auc_score(y[test], expected[test]) for _, test in folds], atol=2e-3)


@pytest.mark.parametrize("names", [(0, 1), (1, 2), (False, True)])
def test_weighted_metrics(names):
    labels, weight = np.array(names)[y], np.random.default_rng(0).integers(4, size=150)
    rows = X.round()  # So that decisions tie.
    reference = {
        "accuracy": metrics.accuracy_score,
        "balanced_accuracy": metrics.balanced_accuracy_score,
        "f1": metrics.f1_score,
        "f1_macro": lambda *args, **options: metrics.f1_score(*args, average="macro", **options),
        "roc_auc": metrics.roc_auc_score,
        "average_precision": metrics.average_precision_score,
    }
    result = kgpu.cross_validate(
        kgpu.SVC(), rows, labels, sample_weight=weight, metric=[*reference, metrics.hinge_loss]
    )
    for fold, (_, test) in enumerate(result.folds):
        for name, function in (reference | {"hinge_loss": metrics.hinge_loss}).items():
            given = (
                result.decisions
                if name in ("roc_auc", "average_precision", "hinge_loss")
                else result.predictions
            )
            given = -given if (name, names[0]) == ("average_precision", 1) else given
            expected = function(labels[test], given[test], sample_weight=weight[test])
            assert_close(result.metrics[name][fold], expected, atol=1e-6)


def test_a_weight_of_two_is_a_repeated_row():
    weight, folds = 1 + np.arange(150) % 2, np.arange(150) % 3
    repeat = np.repeat(np.arange(150), weight)
    scores = [
        kgpu.cross_validate(
            kgpu.SVC(solver=TIGHT),
            X[at],
            y[at],
            sample_weight=w,
            cv=model_selection.PredefinedSplit(folds[at]),
        ).scores
        for at, w in ((slice(None), weight), (repeat, None))
    ]
    assert_close(*scores, atol=1e-12)


def test_folds_are_shuffled_stratified_and_seeded():
    order = np.argsort(y)
    first, again, other = (
        kgpu.cross_validate(kgpu.SVC(), X[order], y[order], seed=seed) for seed in (0, 0, 1)
    )
    assert all(y[order][test].sum() == 15 == len(test) / 2 for _, test in first.folds)
    assert (first.decisions == again.decisions).all()
    assert (first.decisions != other.decisions).any()


def test_groups_stay_together():
    groups = np.random.default_rng(0).choice(list("abcdefghijkl"), 150)
    for cv in 4, model_selection.GroupKFold(4):
        result = kgpu.cross_validate(kgpu.SVC(), X, y, cv=cv, groups=groups)
        assert all(
            len(test) > 20 and not set(groups[train]) & set(groups[test]) for train, test in result.folds
        )


def test_a_class_with_fewer_rows_than_folds():
    labels = np.where(np.arange(150) == 0, "rare", np.array(["a", "b"])[y])
    result = kgpu.cross_validate(kgpu.SVC(), X, labels)
    assert result.decisions.shape == (150, 3)
    assert result.predictions[0] != "rare"
    assert_close(result.scores.mean(), (result.predictions == labels).mean(), atol=1e-12)


def test_precomputed_inside_folds():
    grid = {"C": [0.1, 1]}
    linear, given = (
        kgpu.sweep(kgpu.SVC(kernel, solver=TIGHT), rows, y, grid)
        for kernel, rows in ((kgpu.Linear(), X), (kgpu.Precomputed(), X @ X.T))
    )
    assert (linear.scores == given.scores).all()


def test_candidates_kernels_and_a_table():
    frame = pd.DataFrame(X, columns=list("abcd"), index=np.arange(150)[::-1])
    grid = [
        {"gamma": 0.1, "kernel": kgpu.Polynomial(), "degree": np.int64(2)},
        {"kernel": kgpu.Linear(), "C": 3},
        {},
    ]
    result = kgpu.sweep(
        kgpu.Scaled(kgpu.SVC()), frame, pd.Series(y, frame.index), grid, metric=["roc_auc", "accuracy"]
    )
    expected = kgpu.cross_validate(
        kgpu.Scaled(kgpu.SVC(kgpu.Polynomial(2, 0.1))), X, y, metric="roc_auc"
    ).scores
    assert result.scores.shape == result.converged.shape == (3, 5)
    assert_close(result.scores[0], expected, atol=1e-12)
    table = pd.DataFrame(result.table())
    assert {"kernel", "C", "roc_auc", "accuracy", "converged"} <= set(table)
    assert table["roc_auc"].max() == pytest.approx(table["roc_auc"][result.best_index]) == result.best_score
    with pytest.raises(ValueError, match="order differs"):
        result.best_model.predict(frame[list("dcba")])


def test_ties_go_to_fewer_support_vectors():
    rows, labels = blobs(150, spread=0.1)
    result = kgpu.sweep(kgpu.SVC(), rows, labels, {"C": jnp.array([0.125, 64, 0.25])})
    assert (result.scores == 1).all()
    assert result.best_params == {"C": 64.0}


def test_hard_and_failing_points_spoil_no_other(monkeypatch):
    monkeypatch.setattr(kgpu.SMO, "default_steps", lambda self, variables: 20_000)
    good = [{"C": 0.5}, {"C": 2.0}]
    bad = [{"C": 1e12}, {"C": np.inf}, {"kernel": kgpu.Polynomial(40, 1e10)}]
    result, alone = (kgpu.sweep(kgpu.SVC(kgpu.Linear()), X, y, grid) for grid in (bad + good, good))
    assert list(result.converged.all(axis=1)) == [False, False, False, True, True]
    assert np.isnan(result.scores[2]).all()
    assert (result.scores[3:] == alone.scores).all()
    assert result.best_params == alone.best_params
    with pytest.warns(kgpu.ConvergenceWarning):
        assert kgpu.sweep(kgpu.SVC(kgpu.Linear()), X, y, bad[::2]).best_params == {"C": 1e12}
    with pytest.raises(ValueError, match=r"no candidate.*overflow"):
        kgpu.sweep(kgpu.SVC(), X, y, bad[2:])


def test_a_slow_point_is_finished_after_the_rest(monkeypatch):
    expected = kgpu.sweep(kgpu.SVC(solver=TIGHT), X, y, {"C": [1, 100]}).scores
    monkeypatch.setattr(trials, "FIRST_TRY", 1e-5)
    result = kgpu.sweep(kgpu.SVC(solver=TIGHT), X, y, {"C": [1, 100]})
    assert result.converged.all()
    assert (result.scores == expected).all()


def test_a_grid_too_large_for_the_budget_is_split():
    grid = {"C": np.geomspace(0.1, 10, 7)}
    whole, split = (
        kgpu.sweep(kgpu.SVC(kgpu.RBF(0.3), solver=kgpu.SMO(1e-7, memory_mb=size)), X, y, grid)
        for size in (512, 0.25)
    )
    assert (whole.scores == split.scores).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"gama": [1]}}, "no hyperparameter 'gama': did you mean 'gamma'"),
        ({"grid": {"C": 1}}, r"grid\['C'\] must be a list"),
        ({"grid": {"C": []}}, r"grid\['C'\] must be a list"),
        ({"grid": {"C": [1, -1]}}, "C must be positive"),
        ({"grid": {"gamma": [1, -1]}}, "gamma must be non-negative"),
        ({"grid": [{"C": [1, 2]}]}, "C must be one value"),
        ({"grid": []}, "grid must be"),
        ({"grid": [{"kernel": kgpu.RBF() + kgpu.RBF(), "gamma": 1}]}, "ambiguous.*kernel.left.gamma"),
        ({"metric": metrics.get_scorer("accuracy")}, "not a scorer"),
        ({"metric": lambda model, rows, truth: 0}, r"not a scorer.*takes \(model, rows, truth\)"),
        ({"metric": "r2"}, "metric must be 'accuracy'"),
        ({"metric": "roc_auc", "cv": 100}, "both classes in every fold"),
        ({"metric": "f1", "y": np.arange(150) % 3}, "needs two classes"),
        ({"cv": 1}, "cv must be an integer of at least 2"),
        ({"cv": 151}, "only 150 rows"),
        ({"cv": [([0, 1], [150])]}, "test rows of fold 0"),
        ({"cv": model_selection.KFold(2), "y": np.sort(y)}, "only one class"),
        ({"groups": y[:9]}, "X and groups differ in length"),
        ({"groups": y}, "only 2 groups"),
        ({"sample_weight": -np.ones(150)}, "negative"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        kgpu.sweep(kgpu.SVC(), **{"X": X, "y": y, "grid": {"C": [1]}} | options)


def test_r2_of_one_row_is_refused():
    with pytest.raises(ValueError, match="'r2' needs two rows"):
        kgpu.sweep(kgpu.SVR(), X, X[:, 0], {"C": [1, 2]}, cv=model_selection.LeaveOneOut())


def test_a_splitter_gets_groups_by_keyword():
    class Splitter:
        def split(self, X, y=None, *, groups=None):
            return model_selection.LeaveOneGroupOut().split(X, y, groups)

    groups = np.arange(150) % 3
    folds = make_folds(Splitter(), X, y, y, groups, 0)
    assert [set(groups[fold.test]) for fold in folds] == [{0}, {1}, {2}]


def test_what_cannot_be_answered_says_so():
    result = kgpu.cross_validate(kgpu.SVC(), X, y, cv=model_selection.ShuffleSplit(2, random_state=0))
    with pytest.raises(ValueError, match="exactly once"):
        _ = result.predictions
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda C: kgpu.cross_validate(kgpu.SVC(C=C), X, y))(1.0)


def test_progress_and_ctrl_c(capsys):
    endless = kgpu.SVC(kgpu.Linear(), solver=kgpu.SMO(max_steps=10**15))
    kgpu.sweep(endless, X, y, {"C": [0.1, 1]}, progress=True)
    assert "100%" in capsys.readouterr().err
    threads, timer = threading.active_count(), threading.Timer(0.5, _thread.interrupt_main)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        kgpu.sweep(endless, X, y, {"C": [0.1, 1e12]})
    timer.join()
    assert threading.active_count() == threads


def test_an_indefinite_kernel_scores_the_same_in_any_grid():
    learner, Cs = kgpu.SVC(kgpu.Sigmoid(1.0)), [1, 10, 100]
    alone = [kgpu.sweep(learner, X, y, {"C": [C, C]}).scores[0] for C in Cs]
    assert (kgpu.sweep(learner, X, y, {"C": Cs}).scores == alone).all()
