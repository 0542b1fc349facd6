"""Fits and models under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kgpu
from tests.support import assert_close, blobs, both_sizes, each_solver

TIGHT = kgpu.SMO(tol=1e-6)


@each_solver
@pytest.mark.parametrize(("rows", "classes"), [(120, 2), (900, 3)])
def test_everything_traced(x64, solver, rows, classes):
    X, y = blobs(rows, classes=classes)
    X, weight = X.astype(np.float32), 1.0 + np.arange(rows) % 2
    learner = kgpu.SVC(C=3, class_weight="balanced", solver=solver(tol=1e-6))
    traced = jax.jit(lambda learner, X, y, w: learner.fit(X, y, sample_weight=w, classes=range(classes)))(
        learner, X, y, weight
    )
    plain = learner.fit(X, y, sample_weight=weight)
    assert traced.info.converged
    assert len(traced.support) == rows
    assert list(traced.compact().support) == list(plain.support)
    assert_close(traced.compact().decision_function(X), plain.decision_function(X), atol=1e-4)
    labels, score = jax.jit(lambda model, X, y: (model.predict(X), model.score(X, y)))(traced, X, y)
    assert (labels == plain.predict(X)).all()
    assert_close(score, plain.score(X, y), atol=1e-6)


@pytest.mark.parametrize(
    "learner",
    [
        kgpu.SVC(kgpu.Linear(), solver=TIGHT),
        kgpu.SVC(kgpu.Precomputed(), solver=TIGHT),
        kgpu.SVC(
            kgpu.Warped(kgpu.RBF(), lambda scale, X: jnp.sin(scale * X), 0.5) + kgpu.Laplacian(), solver=TIGHT
        ),
        kgpu.SVC(multiclass="ovr", fit_intercept=False, class_weight={1: 2.0}, solver=TIGHT),
        kgpu.Scaled(kgpu.SVC(solver=TIGHT)),
    ],
    ids=["linear", "precomputed", "warped", "ovr", "scaled"],
)
def test_other_learners_under_jit(learner):
    X, y = blobs(90, classes=3)
    X = X @ X.T if isinstance(learner.kernel, kgpu.Precomputed) else X
    traced = jax.jit(lambda learner, X: learner.fit(X, y).decision_function(X))(learner, X)
    assert_close(traced, learner.fit(X, y).decision_function(X), atol=2e-4)


def test_a_stack_of_models():
    (X, y), Cs = blobs(120), jnp.array([0.5, 2.0, 8.0])
    models = jax.vmap(lambda C: kgpu.SVC(C=C, solver=TIGHT).fit(X, y))(Cs)
    assert models.info.converged.all()
    expected = [kgpu.SVC(C=C, solver=TIGHT).fit(X, y).decision_function(X) for C in Cs]
    assert_close(jax.vmap(lambda model: model.decision_function(X))(models), expected, atol=1e-5)
    assert_close(jax.tree.map(lambda leaf: leaf[1], models).decision_function(X), expected[1], atol=1e-5)
    with pytest.raises(ValueError, match="stack of models"):
        models.predict(X)


def test_a_fit_on_constants_inside_jit():
    X, y = blobs(120)
    decisions = jax.jit(lambda new: kgpu.SVC().fit(X, y).decision_function(new))(X)
    assert_close(decisions, kgpu.SVC().fit(X, y).decision_function(X), atol=1e-5)


def test_warm_start_under_jit():
    X, y = blobs(120, classes=3)
    steps = jax.jit(lambda init: kgpu.SVC().fit(X, y, init=init).info.steps)(kgpu.SVC().fit(X, y))
    assert steps == 0


def test_text_labels_under_jit():
    X, y = blobs(120)
    model = jax.jit(lambda C: kgpu.SVC(C=C).fit(X, np.array(["a", "b"])[y]))(1.0)
    assert (model.classes[jax.jit(model.predict_index)(X)] == model.predict(X)).all()
    with pytest.raises(TypeError, match="predict_index"):
        jax.jit(model.predict)(X)
    with pytest.raises(ValueError, match="classes="):
        jax.jit(lambda y: kgpu.SVC().fit(X, y))(y)


@jax.jit
def fit_and_apply(X, y, C, gamma, weight):
    model = kgpu.SVC(kgpu.RBF(gamma), C=C).fit(X, y, sample_weight=weight, classes=[0, 1])
    return model.info, model.decision_function(X), model.predict_index(X)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("X", lambda X: np.where(X.max() == X, np.nan, X)),
        ("y", lambda y: y + 1),
        ("y", lambda y: 0 * y),
        ("C", lambda C: -C),
        ("gamma", lambda gamma: -gamma),
        ("weight", lambda weight: 0 * weight),
    ],
)
def test_bad_traced_input_gives_a_status_and_nan(name, spoil):
    X, y = blobs(120)
    arguments = {"X": X, "y": y, "C": 1.0, "gamma": 0.5, "weight": np.ones(120)}
    info, decisions, index = fit_and_apply(**arguments | {name: spoil(arguments[name])})
    assert info.status == kgpu.Status.INVALID_INPUT
    assert np.isnan(decisions).all()
    assert (index == -1).all()


@each_solver
@both_sizes
def test_it_lowers_for_cuda_with_full_precision_products(solver, rows):
    X, y = blobs(rows, 200, classes=3)
    fit = jax.jit(lambda X, y: kgpu.SVC(solver=solver()).fit(X, y, classes=range(3)).decision_function(X))
    text = fit.trace(X, y).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
    assert "callback" not in text
    assert "xla_cpu" not in text


def test_a_bad_row_or_fit_never_looks_like_a_class():
    X, y = blobs(120)
    model, rows = kgpu.SVC().fit(X, y), X[:3] * [[1], [np.inf], [np.nan]]
    assert list(np.isnan(jax.jit(model.decision_function)(rows))) == [False, True, True]
    assert list(np.isin(jax.jit(model.predict)(rows), model.classes)) == [True, False, False]
    failed = jax.jit(lambda sigma: kgpu.SVC(kgpu.RBF.from_sigma(sigma)).fit(X, y))(-1.0)
    with pytest.raises(ValueError, match="fit failed: invalid input"):
        failed.predict(X)
    assert np.isnan(jax.jit(lambda gamma: kgpu.RBF(gamma)(X))(-1.0)).all()


def test_a_gradient_with_jit_disabled():
    X, y = blobs(120)
    slope = jax.grad(lambda C: kgpu.SVC(C=C).fit(X, y).decision_function(X).sum())
    with jax.disable_jit():
        found = slope(2.0)
    assert_close(found, slope(2.0), rtol=1e-6)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize(
    ("learner", "scale", "part"),
    [
        (kgpu.SVC(), 1e21, "kernel's parameters"),
        (kgpu.KernelRidge(), 1e-21, "kernel's parameters"),
        (
            kgpu.KernelRidge(kgpu.RBF(np.array([1e-42, 1, 1, 1]))),
            np.array([1e21, 1, 1, 1]),
            "kernel's parameters",
        ),
        (kgpu.SVC(kgpu.Polynomial(3, 1.0, 1e14), C=1e-42), 1e7, "coefficients"),
    ],
)
def test_a_model_that_float32_would_spoil_is_refused_as_an_argument(learner, scale, part):
    X, y = blobs(60)
    X = (scale * X).astype(np.float32)
    model, name = learner.fit(X, y), "decision_function" if isinstance(learner, kgpu.SVC) else "predict"

    def values(model, rows):
        return getattr(model, name)(rows)

    for spoilt in (
        lambda: jax.jit(values)(model, X),
        lambda: values(jax.jit(lambda model: model)(model), X),
        lambda: jax.device_put(model).compact(),
    ):
        with pytest.raises(ValueError, match=f"cannot hold its {part}: close over"):
            spoilt()
    assert_close(jax.jit(lambda rows: values(model, rows))(X), values(model, X), atol=1e-4)


def test_x64_carries_any_model_but_mends_none():
    X, y = blobs(60)
    rows = np.stack([X, 1e23 * X])
    models = [kgpu.KernelRidge().fit(each, y) for each in rows]
    spoilt = jax.device_put(models[1])
    with jax.enable_x64(True):
        stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
        found = jax.vmap(lambda model, rows: model.predict(rows))(stack, rows)
        assert_close(found[1], models[0].predict(X), atol=1e-9)
        with pytest.raises(ValueError, match="cannot hold"):
            spoilt.predict(rows[1])


def test_each_output_of_a_model_must_survive_float32():
    X, y = blobs(60)
    model = kgpu.KernelRidge().fit(X, np.stack([y, 1e-42 * y], axis=1))
    with pytest.raises(ValueError, match="cannot hold its coefficients"):
        jax.jit(lambda model: model.predict(X))(model)
