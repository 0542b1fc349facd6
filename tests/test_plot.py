"""What the pictures hold, read back from their artists and compared with the models."""

import dataclasses

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import kgpu
import kgpu.sklearn
from kgpu import plot
from kgpu.demo import spirals
from kgpu.plot.values import describe, describe_all

ROWS = 90
X, Y2 = spirals(ROWS, 2, seed=0)
X3, Y3 = spirals(ROWS, 3, seed=0)
X_TEST, Y_TEST = spirals(ROWS, 3, seed=1)
LINE = np.linspace(-2, 2, ROWS)[:, None]
WAVE = np.sin(2 * LINE[:, 0]) + 0.1 * np.random.default_rng(0).normal(size=ROWS)
KERNEL = kgpu.RBF(4.0)
SVC = kgpu.SVC(KERNEL, C=10.0)
# As mathtext the first would fail to parse, and a legend would drop the second.
AWKWARD = ["$\\oops{$", "_hidden"]

pytestmark = pytest.mark.usefixtures("_agg")


@pytest.fixture
def _agg():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def gda():
    return kgpu.GDA(KERNEL).fit(X3, Y3)


@pytest.fixture(scope="module")
def swept():
    grid = {"C": [0.1, 10.0], "gamma": [0.1, 1.0, 10.0], "tol": [1e-3, 0.5]}
    return kgpu.sweep(SVC, X, Y2, grid, cv=3, metric=["accuracy", "roc_auc"])


@pytest.fixture(scope="module")
def tuned():
    frame = pd.DataFrame({AWKWARD[0]: X[:, 0], AWKWARD[1]: X[:, 1]})
    return kgpu.tune(kgpu.SVC(kgpu.RBF(np.array([1.0, 3.0]))), frame, frame[AWKWARD[0]] > 0, steps=4, cv=2)


def drawn(ax, gid):
    return [artist for artist in ax.get_children() if artist.get_gid() == gid]


def points(ax, gid):
    (collection,) = drawn(ax, gid)
    return np.asarray(collection.get_offsets())


def vertices(contours):
    return np.vstack([line for each in contours for line in each.allsegs[0]])


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def ticks(axis):
    return [text.get_text() for text in axis.get_ticklabels()]


def assert_plain(ax, *names):
    ax.figure.draw_without_rendering()
    for name in names:
        texts = [text for text in ax.figure.findobj(Text) if name in text.get_text()]
        assert texts
        assert not any(text.get_parse_math() for text in texts)


def assert_regions_are_predictions(ax, model):
    probes = np.random.default_rng(0).uniform(*np.transpose([ax.get_xlim(), ax.get_ylim()]), (ROWS, 2))
    painted = np.full(ROWS, -1)
    for at in range(len(model.classes)):
        for region in drawn(ax, f"region {at}"):
            loops = [type(path)(loop) for path in region.get_paths() for loop in path.to_polygons()]
            painted[sum(loop.contains_points(probes) for loop in loops) % 2 == 1] = at
    assert (painted == model.predict_index(probes)).mean() > 0.97


def test_two_classes():
    model = SVC.fit(X, Y2)
    ax = plot.boundary(model, X, Y2)
    assert_allclose(model.decision_function(vertices(drawn(ax, "boundary"))), 0, atol=0.01)
    for margin, level in zip(drawn(ax, "margin"), (-1, 1), strict=True):
        assert_allclose(model.decision_function(vertices([margin])), level, atol=0.01)
    assert_array_equal(points(ax, "rows"), X)
    assert_array_equal(points(ax, "support"), X[model.support])
    assert legend(ax) == ["0", "1", "boundary", "margins", f"{len(model.support)} support vectors"]
    assert_regions_are_predictions(ax, model)


@pytest.mark.parametrize(
    "learner",
    [
        SVC,
        kgpu.SVC(KERNEL, multiclass="ovr"),
        kgpu.Calibrated(SVC, cv=2),
        kgpu.KernelPerceptron(kgpu.RBF(50.0)),
    ],
    ids=["ovo", "ovr", "calibrated", "perceptron"],
)
def test_regions_of_many_classes(learner):
    model = learner.fit(X3, Y3)
    ax = plot.boundary(model, X3, Y3)
    assert_regions_are_predictions(ax, model)
    assert_array_equal(points(ax, "support"), X3[model.support])
    assert len(drawn(ax, "margin")) == (0 if isinstance(learner, kgpu.KernelPerceptron) else 3)


def test_a_one_vs_one_margin_is_where_the_closest_pair_is_at_one():
    model = SVC.fit(X3, Y3)
    line = vertices(drawn(plot.boundary(model, X3, Y3), "margin")[1:2])
    against_0, _, against_2 = np.asarray(model.pairwise_decisions(line)).T
    assert_allclose(np.minimum(-against_0, against_2), 1, atol=0.03)


def test_a_class_without_weight_has_no_region():
    model = SVC.fit(X3, Y3, sample_weight=Y3 != 1)
    ax = plot.boundary(model, X3, Y3)
    assert_regions_are_predictions(ax, model)
    assert not drawn(ax, "region 1")
    assert len(drawn(ax, "margin")) == 2


def test_gda_has_regions_and_no_rings(gda):
    ax = plot.boundary(gda, X3, Y3)
    assert_regions_are_predictions(ax, gda)
    assert legend(ax) == ["0", "1", "2", "boundary"]


@pytest.mark.parametrize("is_scaled_outside", [True, False])
def test_wrapped_models_are_drawn_in_the_users_units_and_words(is_scaled_outside):
    inner = kgpu.SVC(kgpu.RBF(1.0), C=10.0)
    learner = (
        kgpu.Scaled(kgpu.Calibrated(inner, cv=2))
        if is_scaled_outside
        else kgpu.Calibrated(kgpu.Scaled(inner), cv=2)
    )
    frame, labels = (
        pd.DataFrame(X * [1e-3, 1e3] + [0, 1e9], columns=AWKWARD),
        np.array(["$5 to $6", "_b"])[Y2],
    )
    model = learner.fit(frame, labels)
    ax = plot.boundary(model, frame, labels)
    assert_regions_are_predictions(ax, model)
    assert_allclose(points(ax, "support"), frame.to_numpy()[model.support], rtol=1e-11)
    assert [ax.get_xlabel(), ax.get_ylabel(), *legend(ax)[:2]] == [*AWKWARD, "$5 to $6", "_b"]
    assert_plain(ax, *AWKWARD, "$5 to $6")
    with pytest.raises(ValueError, match="the order differs"):
        plot.boundary(model, frame[AWKWARD[::-1]], labels)


def test_other_rows_keep_the_rings_and_the_colours():
    model = SVC.fit(X3, Y3)
    whole, last = plot.boundary(model, X3, Y3), Y_TEST == 2
    ax = plot.boundary(model, sparse.csr_array(X_TEST[last]), Y_TEST[last])
    assert_array_equal(points(ax, "support"), X3[model.support])
    assert_array_equal(
        drawn(ax, "rows")[0].get_facecolors()[0], drawn(whole, "rows")[0].get_facecolors()[Y3.argmax()]
    )


def test_options_and_given_axes(x64):
    ax = Figure().add_subplot()
    options = {"limits": [(2, 3), (4, 6)], "support": False, "legend": False}
    assert plot.boundary(SVC.fit(X, Y2), X, ax=ax, **options) is ax
    assert (ax.get_xlim(), ax.get_ylim(), ax.get_legend()) == ((2, 3), (4, 6), None)
    assert not drawn(ax, "support")
    assert not plt.get_fignums()


def test_a_stack_is_refused_and_its_members_ring_only_their_support():
    models = jax.vmap(lambda C: kgpu.SVC(KERNEL, C=C).fit(X, Y2))(np.array([1.0, 10.0]))
    with pytest.raises(ValueError, match="stack of models"):
        plot.boundary(models, X, Y2)
    ax = plot.boundary(jax.tree.map(lambda leaf: leaf[1], models), X, Y2)
    assert_allclose(points(ax, "support"), X[SVC.fit(X, Y2).support], rtol=1e-6)


def test_one_class():
    model = kgpu.OneClassSVM(KERNEL, nu=0.2).fit(X)
    ax = plot.boundary(model, X)
    assert_regions_are_predictions(ax, model)
    assert legend(ax)[:3] == ["outside", "inside", "boundary"]
    is_blue = (drawn(ax, "rows")[0].get_facecolors() == to_rgba(plot.style.PALETTE[0])).all(axis=1)
    assert_array_equal(is_blue, model.predict(X) == 1)


@pytest.mark.parametrize("cuts", [[0], [-0.5, 0.5]], ids=["two", "three"])
def test_classes_on_a_line(cuts):
    labels = np.digitize(LINE[:, 0], cuts)
    ax = plot.boundary(SVC.fit(LINE, labels), LINE, labels)
    starts = [drawn(ax, f"region {at + 1}")[0].get_window_extent().p0 for at in range(len(cuts))]
    assert_allclose(ax.transData.inverted().transform(starts)[:, 0], cuts, atol=0.05)


def test_regression_has_its_tube():
    model = kgpu.Scaled(kgpu.SVR(KERNEL, epsilon=0.15)).fit(LINE, WAVE)
    ax = plot.boundary(model, LINE, pd.Series(WAVE, name=AWKWARD[0]))
    x, height = drawn(ax, "tube")[0].get_paths()[0].vertices.T
    assert_allclose(np.abs(height - model.predict(x[:, None])), 0.15, atol=1e-4)
    assert_allclose(points(ax, "support"), np.c_[LINE, WAVE][model.support], atol=1e-12)
    assert_plain(ax, AWKWARD[0])

    # Without the targets, the rings go on the side of the tube where the targets were.
    x, height = points(plot.boundary(model, LINE), "support").T
    curve = model.predict(x[:, None])
    assert_allclose(height - curve, 0.15 * np.sign(WAVE[model.support] - curve), atol=1e-4)


def test_a_model_from_libsvm_has_no_tube(tmp_path):
    kgpu.save_libsvm(kgpu.SVR(KERNEL).fit(LINE, WAVE), tmp_path / "model")
    model = kgpu.load_libsvm(tmp_path / "model")
    ax = plot.boundary(model, LINE, WAVE)
    x, height = points(ax, "support").T
    assert_allclose(height, model.predict(x[:, None]))
    assert not drawn(ax, "tube")


def test_ridge_with_two_targets_and_a_surface():
    targets = pd.DataFrame({AWKWARD[0]: WAVE, AWKWARD[1]: -WAVE})
    model = kgpu.KernelRidge(KERNEL).fit(LINE, targets)
    ax = plot.boundary(model, LINE, targets)
    assert legend(ax) == AWKWARD
    x, height = drawn(ax, "prediction")[1].get_data()
    assert_allclose(height, model.predict(x[:, None])[:, 1])
    with pytest.raises(ValueError, match="y has 1 columns, but the model predicts 2"):
        plot.boundary(model, LINE, WAVE)

    model = kgpu.SVR(KERNEL).fit(X, X[:, 0])
    ax = plot.boundary(model, X, X[:, 0], limits=[(-0.5, 0.5), (0, 0.2)], resolution=2)
    corners = [[-0.5, 0], [0.5, 0], [-0.5, 0.2], [0.5, 0.2]]
    assert_allclose(drawn(ax, "prediction")[0].get_array().ravel(), model.predict(corners))


def test_boundary_refuses():
    model, wide = SVC.fit(X, Y2), np.c_[X, X]
    for error, message, arguments, options in [
        (ValueError, "one or two features, but the model was fitted on 4", (SVC.fit(wide, Y2), wide), {}),
        (ValueError, "X has 4 features", (model, wide), {}),
        (ValueError, "differ in length", (model, X, Y2[1:]), {}),
        (ValueError, "labels such as 'a'", (model, X, np.array(["a", "b"])[Y2]), {}),
        (ValueError, "limits must be", (model, X), {"limits": (0, 1)}),
        (TypeError, "one matplotlib Axes", (model, X), {"ax": Figure().subplots(2)}),
        (TypeError, "fit returns, but is a SVC", (SVC, X), {}),
    ]:
        with pytest.raises(error, match=message):
            plot.boundary(*arguments, **options)
    assert not plt.get_fignums()


def test_projection(gda):
    ax = plot.projection(gda, X3, Y3, X_TEST, Y_TEST, components=(1, 0))
    assert_allclose(points(ax, "training"), gda.transform(X3)[:, ::-1])
    assert_allclose(points(ax, "test"), gda.transform(X_TEST)[:, ::-1])
    palette = np.array([to_rgba(colour) for colour in plot.style.PALETTE])
    assert_array_equal(drawn(ax, "training")[0].get_edgecolors(), palette[Y3])
    assert_array_equal(drawn(ax, "test")[0].get_facecolors(), palette[Y_TEST])
    assert ax.get_xlabel() == f"axis 1 (inertia {gda.inertia[1]:.4f})"
    assert legend(ax) == ["0", "1", "2", "training", "test"]


def test_a_single_axis_has_a_lane_for_each_class():
    labels = np.array([*AWKWARD, "c"])[Y3]
    model = kgpu.Scaled(kgpu.GDA(KERNEL)).fit(X3, labels)
    ax = plot.projection(model, X3, labels, X_TEST, components=1)
    along, lane = points(ax, "training").T
    assert_allclose(along, model.transform(X3)[:, 1], atol=1e-6)
    assert_array_equal(lane.round(), Y3)
    assert_array_equal(points(ax, "test")[:, 1].round(), 3)
    assert ticks(ax.yaxis) == [*AWKWARD, "c", "unlabelled"]
    assert_plain(ax, *AWKWARD)


def test_kernel_pca_takes_real_values():
    model = kgpu.KernelPCA(KERNEL, 2).fit(X3)
    ax = plot.projection(model, X3, X3[:, 0])
    assert_allclose(points(ax, "training"), model.transform(X3))
    assert_allclose(ax.figure.axes[1].get_ylim(), (X3[:, 0].min(), X3[:, 0].max()))
    with pytest.raises(TypeError, match="use projection"):
        plot.boundary(model, X3)


def test_projection_refuses(gda):
    for message, options in [
        ("has axes 0 to 1", {"components": (0, 2)}),
        ("one or two integers", {"components": (0, 1, 1)}),
        ("X_test has 1 features", {"X_test": LINE}),
        ("without X_test", {"y_test": Y3}),
    ]:
        with pytest.raises(ValueError, match=message):
            plot.projection(gda, X3, Y3, **options)
    with pytest.raises(TypeError, match="GDA or KernelPCA"):
        plot.projection(SVC.fit(X, Y2), X, Y2)


def cells(ax, gid):
    return [(round(patch.get_y() + 0.5), round(patch.get_x() + 0.5)) for patch in drawn(ax, gid)]


def test_sweep_shows_the_best_over_hidden_entries(swept):
    means, best = swept.scores.mean(axis=-1), np.unravel_index(swept.best_index, (2, 3, 2))
    ax = plot.sweep(swept)
    assert_allclose(ax.images[0].get_array(), means.max(axis=2))
    assert cells(ax, "best") == [best[:2]]
    assert (ax.get_ylabel(), ticks(ax.yaxis)) == ("C", ["0.1", "10"])
    assert (ax.get_xlabel(), ticks(ax.xaxis)) == ("gamma", ["0.1", "1", "10"])
    assert "the best over tol" in ax.get_title()
    assert_allclose(plot.sweep(swept, params=("tol", "C")).images[0].get_array(), means.max(axis=1).T)
    assert_allclose(plot.sweep(swept, params="gamma").images[0].get_array(), [means.max(axis=(0, 2))])
    other = plot.sweep(swept, metric="roc_auc").images[0].get_array()
    assert other[best[:2]] == swept.metrics["roc_auc"][best].mean()
    for options in {"params": "nu"}, {"params": ("C", "C")}, {"metric": "f1"}:
        with pytest.raises(ValueError, match="must be one"):
            plot.sweep(swept, **options)


def test_sweep_marks_what_failed(swept):
    status, scores = swept.status.copy(), swept.scores.copy()
    status[0, 0, :, 1] = status[0, 1, 0] = kgpu.Status.MAX_STEPS
    status[0, 2], scores[0, 2], scores[0, 1, 0] = kgpu.Status.OVERFLOW, np.nan, 1.0
    ax = plot.sweep(dataclasses.replace(swept, status=status, metrics={"accuracy": scores}))
    assert cells(ax, "unconverged") == [(0, 0), (0, 2)]
    assert ax.images[0].get_array()[0, 1] == scores[0, 1, 1].mean()  # The one that converged.
    assert ax.texts[2].get_text() == "none"


def test_sweep_of_candidates():
    labels = np.array(AWKWARD)[Y2]
    candidates = [{"C": 0.1}, {"kernel": kgpu.RBF(10.0)}, {"class_weight": {AWKWARD[0]: 2.0}}]
    result = kgpu.sweep(SVC, X, labels, candidates, cv=3)
    ax = plot.sweep(result)
    assert_allclose(ax.images[0].get_array()[:, 0], result.scores.mean(axis=-1))
    assert ticks(ax.yaxis) == ["C=0.1", "kernel=RBF(gamma=10)", f"class_weight={{{AWKWARD[0]}: 2}}"]
    assert cells(ax, "best") == [(result.best_index, 0)]
    assert_plain(ax, AWKWARD[0])


def test_values_get_short_and_distinct_names():
    assert describe(2 * (kgpu.Polynomial(2) + kgpu.Linear())) == "2 * (Polynomial(degree=2) + Linear())"
    assert describe(np.arange(9.0)) == "[0, 1, 2, 3, …]"
    assert describe_all([1.0, 1.0001, 2048.0, np.inf, None]) == ["1", "1.0001", "2048", "inf", "None"]
    assert describe_all([1, 1, 2]) == ["1 #0", "1 #1", "2"]


def test_history(tuned):
    ax = plot.history(tuned)
    _, parameters, bars, score = ax.figure.axes
    assert_array_equal(drawn(ax, "loss")[0].get_ydata(), tuned.history["loss"])
    assert_array_equal(drawn(score, "score")[0].get_ydata(), tuned.history["score"])
    assert drawn(ax, "best")[0].get_xdata()[0] == tuned.best_step
    order = np.argsort(-tuned.params["gamma"])
    assert legend(parameters) == ["C", *(f"gamma: {AWKWARD[at]}" for at in order)]
    assert_array_equal(parameters.lines[1].get_ydata(), tuned.history["gamma"][:, order[0]])
    assert_allclose([bar.get_width() for bar in bars.patches], tuned.params["gamma"][order])
    assert ticks(bars.yaxis) == [AWKWARD[at] for at in order]
    assert_plain(ax, *AWKWARD)

    given = Figure().add_subplot()
    assert plot.history(tuned, "C", ax=given) is given
    assert_array_equal(given.lines[0].get_ydata(), tuned.history["C"])
    with pytest.raises(ValueError, match="show must be one of"):
        plot.history(tuned, "nu")


def test_relevance_needs_a_gamma_for_each_feature(tuned, swept):
    assert len(plot.relevance(tuned.model, most=1).patches) == 1
    with pytest.raises(ValueError, match="a gamma for each feature"):
        plot.relevance(swept.best_model)
    for draw, wrong in (plot.history, swept), (plot.sweep, tuned):
        with pytest.raises(TypeError, match="result must be"):
            draw(wrong)


def test_scikit_learn_estimators():
    frame = pd.DataFrame(X3, columns=AWKWARD)
    fitted = kgpu.sklearn.SVC(gamma=4.0, C=10.0, decision_function_shape="ovo").fit(frame, Y3)
    ax = plot.boundary(fitted, X3, Y3)
    assert [ax.get_xlabel(), ax.get_ylabel()] == AWKWARD
    assert_allclose(points(ax, "support"), X3[np.sort(fitted.support_)], atol=1e-6)
    expected = plot.boundary(SVC.fit(X3, Y3), X3, Y3)
    assert_allclose(*(vertices(drawn(each, "boundary")).mean(axis=0) for each in (ax, expected)), atol=1e-2)

    gda = kgpu.sklearn.GDA(gamma=4.0).fit(X3, Y3)
    assert_allclose(points(plot.projection(gda, X3, Y3), "training"), gda.transform(X3), atol=1e-4)

    search = GridSearchCV(fitted, {})
    search.best_estimator_ = fitted
    for other, advice in (make_pipeline(fitted), "its last step"), (search, "its best_estimator_"):
        with pytest.raises(TypeError, match=advice):
            plot.boundary(other, X3)
