"""What holds for every learner."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kgpu
from kgpu.selection.names import matches, with_params
from kgpu.selection.study import decisions_of
from tests.support import assert_close, assert_gradient, blobs

(X, LABELS), NEW = blobs(60, 3, 3, spread=1.3), blobs(12, 3, seed=1)[0]
VALUES = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2
WEIGHT = np.random.default_rng(0).uniform(0.5, 2, 60)
KERNEL = kgpu.RBF(0.5)
# Each learner, and its own numbers.
LEARNERS = {
    "SVR": (kgpu.SVR(KERNEL), {"C": 0.7, "epsilon": 0.15}),
    "NuSVR": (kgpu.NuSVR(KERNEL), {"C": 0.7, "nu": 0.43}),
    "NuSVC": (kgpu.NuSVC(KERNEL), {"nu": 0.53}),
    "OneClassSVM": (kgpu.OneClassSVM(KERNEL), {"nu": 0.43}),
    "KernelRidge": (kgpu.KernelRidge(KERNEL), {"alpha": 0.3}),
    "KernelPCA": (kgpu.KernelPCA(KERNEL, 3), {}),
    "GDA": (kgpu.GDA(KERNEL), {"ridge": 0.05}),
    "Calibrated": (kgpu.Calibrated(kgpu.SVC(KERNEL), 3), {"C": 0.7}),
    "KernelPerceptron": (kgpu.KernelPerceptron(kgpu.RBF(3.0)), {"rate": 0.5}),
}
every_learner = pytest.mark.parametrize("name", LEARNERS)


def setting(name, tol=1e-9, **changes):
    learner, numbers = LEARNERS[name]
    learner = with_params(learner, numbers | changes | ({"tol": tol} if matches(learner, "tol") else {}))
    return learner, VALUES if learner.target == "values" else LABELS


@pytest.mark.parametrize("name", [name for name in LEARNERS if name != "KernelPerceptron"])
def test_gradients(name):
    def loss(arguments, tol=1e-3):
        numbers, rows, weight, values = arguments
        learner, y = setting(name, tol, **numbers)
        model = learner.fit(rows, y if values is None else values, sample_weight=weight)
        return jnp.sin(decisions_of(model, NEW)).mean() + model.info.objective / 50

    values = VALUES if setting(name)[0].target == "values" else None
    assert_gradient(
        loss,
        (LEARNERS[name][1] | {"gamma": 0.5}, X, WEIGHT, values),
        reference=lambda each: loss(each, 1e-12),
    )


@every_learner
def test_jit_and_vmap_with_everything_traced(name):
    learner, y = setting(name)
    rows, weights = X.astype(np.float32), np.stack([WEIGHT, np.arange(60) % 4]).astype(np.float32)
    fit = lambda learner, rows, y, weight: learner.fit(rows, y, sample_weight=weight, classes=range(3))  # noqa: E731
    models = jax.jit(jax.vmap(fit, (None, None, None, 0)))(learner, rows, y, weights)
    expected = [decisions_of(learner.fit(rows, y, sample_weight=weight), NEW) for weight in weights]
    assert models.info.converged.all()
    assert_close(jax.vmap(lambda model: decisions_of(model, NEW))(models), expected, atol=1e-4)
    assert_close(
        decisions_of(jax.tree.map(lambda leaf: leaf[1], models).compact(), NEW), expected[1], atol=1e-4
    )


@every_learner
def test_other_kinds_of_kernel(name):
    def decide(kernel, rows, new):
        learner, y = setting(name, kernel=kernel)
        return decisions_of(learner.fit(rows, y), new)

    kernel = kgpu.Laplacian(2.0) + 0.1 * kgpu.Linear()
    with jax.enable_x64(True):
        K, K_new = np.asarray(kernel(X)), np.asarray(kernel(NEW, X))
    expected = decide(kernel, X, NEW)
    assert_close(decide(kgpu.Precomputed(), K, K_new), expected, atol=1e-4)
    assert_close(jax.jit(decide)(kgpu.Precomputed(), K, K_new), expected, atol=1e-4)


@pytest.mark.parametrize("name", list(LEARNERS)[:7])
def test_a_weight_of_two_is_a_repeated_row(name):
    (learner, y), weight = setting(name, kernel=kgpu.RBF()), np.arange(60) % 3
    repeat = np.repeat(np.arange(60), weight)[::-1]
    weighted, repeated = learner.fit(X, y, sample_weight=weight), learner.fit(X[repeat], y[repeat])
    assert_close(decisions_of(weighted, NEW), decisions_of(repeated, NEW), atol=1e-4)


@pytest.mark.parametrize("name", [name for name in LEARNERS if LEARNERS[name][0].target])
def test_sweep_scores_as_plain_fits_do(name):
    (learner, y), (field, value) = setting(name), next(iter(LEARNERS[name][1].items()))
    result = kgpu.sweep(learner, X, y, {field: [value, value / 2]}, cv=3)
    for scores, each in zip(result.scores, (value, value / 2), strict=True):
        learner = with_params(learner, {field: each})
        fits = [
            learner.fit(X, y, sample_weight=np.bincount(train, minlength=60)) for train, _ in result.folds
        ]
        assert_close(
            scores,
            [model.score(X[test], y[test]) for model, (_, test) in zip(fits, result.folds, strict=True)],
            atol=1e-5,
        )


@pytest.mark.parametrize("name", ["SVR", "NuSVC", "KernelRidge", "GDA", "Calibrated"])
def test_tune_lowers_the_loss(name):
    learner, y = setting(name, 1e-3, gamma=4.0)
    history = kgpu.tune(learner, X, y, steps=4, cv=3).history
    assert history["loss"][-1] < history["loss"][0]


@every_learner
def test_overflow_and_bad_numbers_are_named(name):
    learner, y = setting(name, kernel=kgpu.Polynomial(40, 1e10))
    with pytest.raises(ValueError, match="overflow"):
        learner.fit(X, y)
    for field in LEARNERS[name][1]:
        with pytest.raises(ValueError, match=f"{field} must be"):
            setting(name, **{field: -1.0})[0].fit(X, y)
