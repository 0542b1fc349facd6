"""Derivatives through the fit, at default settings and with x64 off, against float64 differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.svm import SVC

import kgpu
from bench.deep import accuracies
from tests.support import assert_close, assert_gradient, blobs, rbf

EXACT = kgpu.SMO(tol=1e-12)
(X, y), NEW = blobs(90, 3, spread=1.7), blobs(40, 3, seed=1)[0]
UNIT, UNIT_NEW = (1 / (1 + np.exp(-rows)) for rows in (X, NEW))
WEIGHT = np.random.default_rng(0).uniform(0.5, 2, 90)
GAMMAS = np.array([0.5, 1.0, 2.0])


def summary(model, rows):
    return jnp.sin(model.pairwise_decisions(rows)).mean()


def check(loss, arguments, **options):
    """`loss` takes the arguments and a solver."""
    assert_gradient(
        lambda each: loss(each, kgpu.SMO()), arguments, reference=lambda each: loss(each, EXACT), **options
    )


def cauchy(params, x, z):
    return 1 / (1 + params["scale"] * jnp.sum((x - z) ** 2))


def layer(weights, rows):
    return jnp.tanh(rows @ weights)


KERNELS = {
    "linear": kgpu.Linear(),
    "rbf": kgpu.RBF(4 * GAMMAS),
    "polynomial": kgpu.Polynomial(3, GAMMAS, 0.7),
    "sigmoid": kgpu.Sigmoid(0.3, -0.6),
    "exponential": kgpu.Exponential(2.0),
    "matern": kgpu.Matern(GAMMAS),
    "multiquadric": kgpu.InverseMultiquadric(0.6),
    "laplacian": kgpu.Laplacian(GAMMAS),
    "chi2": kgpu.ChiSquared(2.0),
    "splines": 0.5 * kgpu.Spline(1) + kgpu.ANOVA(2) + kgpu.BSpline(1) * kgpu.Fourier(2),
    "custom": kgpu.Custom(cauchy, {"scale": 3.0}),
    "warped": kgpu.Warped(kgpu.RBF(2.0), layer, np.random.default_rng(0).normal(size=(3, 4))),
}


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_and_argument(name):
    def loss(arguments, solver):
        kernel, C, rows, weight, new = arguments
        if solver is EXACT:  # One program serves every kernel.
            kernel, rows, new = kgpu.Precomputed(), kernel(rows), kernel(new, rows)
        model = kgpu.SVC(kernel, C, solver=solver).fit(rows, y, sample_weight=weight)
        return summary(model, new) + (model.info.objective / 100 if name == "linear" else 0)

    check(loss, (KERNELS[name], 3.0, UNIT, WEIGHT, UNIT_NEW))


def test_against_differences_of_libsvm():
    def libsvm(arguments):
        return np.sin(
            SVC(C=arguments[0], gamma=arguments[1], tol=1e-9).fit(X, y).decision_function(NEW)
        ).mean()

    loss = lambda each: summary(kgpu.SVC(kgpu.RBF(each[1]), each[0]).fit(X, y), NEW)  # noqa: E731
    assert_gradient(loss, (3.0, 0.5), reference=libsvm, step=1e-3)


@pytest.mark.parametrize(
    ("rows", "classes", "options"),
    [
        (1400, 2, {}),
        (150, 4, {"class_weight": "balanced"}),
        (150, 3, {"multiclass": "ovr", "fit_intercept": False}),
    ],
    ids=["working sets", "ovo", "ovr"],
)
def test_under_jit_with_every_output(rows, classes, options):
    data, labels = blobs(rows, 3, classes, spread=1.5)

    def loss(arguments, solver):
        C, gamma, data, weight = arguments
        model = kgpu.SVC(kgpu.RBF(gamma), C, solver=solver, **options).fit(data, labels, sample_weight=weight)
        parts = (
            jnp.sin(model.decision_function(NEW)),
            model.info.objective / rows,
            model.margin,
            model.intercept,
        )
        return sum(map(jnp.mean, parts)) + (model.dual_coef**2).sum() / rows / 20

    check(loss, (2.0, GAMMAS, data, np.resize(WEIGHT, rows)), transform=jax.jit, step=1e-7)


def test_the_objective_obeys_the_envelope_theorem():
    slopes = jax.grad(lambda C, gamma: kgpu.SVC(kgpu.RBF(gamma), C).fit(X, y).info.objective, (0, 1))(
        3.0, 0.5
    )
    model = kgpu.SVC(kgpu.RBF(0.5), 3.0, solver=EXACT).fit(X, y)
    b, K = model.dual_coef, rbf(model.support_vectors, model.support_vectors, 0.5)
    slack = np.maximum(1 - (2 * y - 1) * model.decision_function(X), 0).sum()
    assert_close(slopes, [slack, -b @ (K * np.log(K) / 0.5) @ b / 2], rtol=1e-4)


def plain(arguments, solver, rows=X, labels=y, new=NEW):
    return summary(kgpu.SVC(kgpu.RBF(arguments[1]), arguments[0], solver=solver).fit(rows, labels), new)


def test_projected_gradient_has_the_same_rule():
    slopes = [jax.grad(plain)((3.0, 0.5), solver) for solver in (kgpu.SMO(), kgpu.ProjectedGradient())]
    assert_close(slopes[1], slopes[0], rtol=1e-4)


def test_a_large_C_and_a_small_gamma():
    check(plain, (1e5, 1e-3), step=1e-5)


def test_data_far_from_the_origin():
    check(functools.partial(plain, rows=X + 1e7, new=NEW + 1e7), (3.0, 0.5))
    apart = 1e6 * (np.arange(90)[:, None] % 2)
    check(functools.partial(plain, rows=X + apart, new=NEW + apart[:40]), (3.0, 0.5))


def test_scaled_and_class_weights():
    def loss(arguments, solver):
        rows, weight, share = arguments
        learner = kgpu.Scaled(kgpu.SVC(kgpu.RBF(0.4), class_weight={1: share}, solver=solver))
        constant = jnp.ones((90, 1), rows.dtype)
        return summary(
            learner.fit(jnp.hstack([rows, constant]), y, sample_weight=weight), np.c_[NEW, np.ones(40)]
        )

    check(loss, (X, WEIGHT, 2.0))


def test_a_precomputed_matrix():
    def loss(gamma, solver):
        K, new = (jnp.exp(gamma * np.log(rbf(rows, X, 1))) for rows in (X, NEW))
        return summary(kgpu.SVC(kgpu.Precomputed(), solver=solver).fit(K, y), new)

    check(loss, 0.5)


def test_a_hard_margin():
    def loss(arguments, solver):
        return summary(
            kgpu.SVC(kgpu.RBF(arguments[0]), np.inf, solver=solver).fit(X, y, sample_weight=arguments[1]), NEW
        )

    check(lambda gamma, solver: loss((gamma, WEIGHT), solver), 3.0)
    assert not jax.grad(loss)((3.0, WEIGHT), kgpu.SMO())[1].any()


@pytest.mark.parametrize(
    "kernel", [kgpu.Exponential, lambda gamma: kgpu.Polynomial(1, gamma)], ids=["cusp", "rank 4"]
)
def test_duplicate_rows_and_singular_blocks(kernel):
    def loss(arguments, solver):
        C, gamma, rows = arguments
        learner = kgpu.SVC(kernel(gamma), C, solver=solver)
        return summary(learner.fit(jnp.tile(rows, (3, 1)), np.tile(y[:30], 3)), NEW)

    # From an even start, projected gradient leaves every copy of a free vector free.
    reference = functools.partial(loss, solver=EXACT)
    assert_gradient(
        functools.partial(loss, solver=kgpu.ProjectedGradient()), (1.0, 0.5, X[:30]), reference=reference
    )


def test_no_free_vector():
    def intercept(C, rows):
        return kgpu.SVC(kgpu.Linear(), C).fit(rows, [0, 1]).intercept

    # b = -C (x2^2 - x1^2) / 2.
    by_C, by_rows = jax.grad(intercept, (0, 1))(0.1, jnp.array([[1.0], [3.0]]))
    assert_close([by_C, *by_rows[:, 0]], [-4, 0.1, -0.3], rtol=1e-5)
    check(plain, (1e-3, 0.5))


def test_zeros_have_their_one_sided_derivatives():
    def loss(gamma, weight, solver):
        return summary(kgpu.SVC(kgpu.RBF(gamma), solver=solver).fit(X, y, sample_weight=weight), NEW)

    start = GAMMAS * [1, 0, 1], WEIGHT * (np.arange(90) >= 30)
    for at, slope in enumerate(jax.grad(loss, (0, 1))(*start, kgpu.SMO())):
        way = start[at] == 0
        with jax.enable_x64(True):
            ends = [
                float(loss(*start[:at], start[at] + step * way, *start[at + 1 :], EXACT))
                for step in (1e-7, 0)
            ]
        assert_close(slope @ way, (ends[0] - ends[1]) / 1e-7, rtol=1e-2)


def test_more_free_vectors_than_the_memory_budget_can_factor():
    rows, labels = blobs(760, 3)
    loss = functools.partial(plain, rows=rows, labels=labels)
    model = kgpu.SVC(kgpu.RBF(8.0), 5.0).fit(rows, labels)
    assert (np.abs(model.dual_coef) < 5).sum() > 512
    slopes = [jax.grad(loss)((5.0, 8.0), kgpu.SMO(memory_mb=size)) for size in (512, 0.1)]
    assert_close(slopes[1], slopes[0], rtol=1e-4)
    check(loss, (5.0, 8.0))


def test_a_gradient_needs_memory_in_proportion_to_the_data():
    rows, features = 100_000, 20

    def loss(C, gamma, X, y):
        model = kgpu.SVC(kgpu.RBF(gamma), C, solver=kgpu.SMO(memory_mb=64)).fit(X, y, classes=[0, 1])
        return model.decision_function(X).sum()

    shapes = jax.ShapeDtypeStruct((rows, features), np.float32), jax.ShapeDtypeStruct((rows,), np.int32)
    program = jax.jit(jax.grad(loss, (0, 1, 2))).lower(1.0, jnp.ones(features), *shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < 64 * 2**20 + 8 * (10 * rows * features)


def test_out_of_steps_for_the_tighter_gap_is_still_converged():
    steps = int(kgpu.SVC(C=30.0).fit(X, y).info.steps)
    fit = lambda C: (C, kgpu.SVC(C=C, solver=kgpu.SMO(max_steps=1.3 * steps)).fit(X, y).info)  # noqa: E731
    info = jax.grad(fit, has_aux=True)(30.0)[1]
    assert info.converged
    assert 1e-6 < info.gap < 1e-3


def test_a_failed_fit_has_a_nan_gradient():
    assert np.isnan(jax.jit(jax.grad(lambda C: kgpu.SVC(C=C).fit(X, y).decision_function(NEW).sum()))(-1.0))
    with pytest.raises(ValueError, match="C must be positive"):
        jax.grad(plain)((-1.0, 0.5), kgpu.SMO())


def test_a_small_network_trained_through_the_fit_beats_rbf():
    plain, deep = accuracies()
    assert deep > plain + 0.1


def test_a_class_weight_of_zero():
    def loss(share, solver):
        learner = kgpu.SVC(kgpu.RBF(0.3), class_weight=[1, 1, share], multiclass="ovr", solver=solver)
        return jnp.sin(learner.fit(X, np.arange(90) % 3).decision_function(NEW)[:, 0]).sum()

    with jax.enable_x64(True):
        expected = float(loss(1e-7, EXACT) - loss(0.0, EXACT)) / 1e-7
    assert_close(jax.grad(loss)(0.0, kgpu.SMO()), expected, rtol=1e-2)


def project(weights, rows):
    return rows @ weights


def test_a_default_gamma_follows_the_data():
    X, y = blobs(120)

    def loss(arguments, tol=1e-3):
        rows, weights = arguments
        kernel = kgpu.Warped(kgpu.RBF(), project, weights)
        return (kgpu.SVC(kernel, solver=kgpu.SMO(tol)).fit(rows, y).decision_function(X) ** 2).sum()

    assert_gradient(loss, (X, np.eye(4) + 0.1), reference=lambda arguments: loss(arguments, 1e-11))


def unit_length(weights, rows):
    features = rows @ weights
    return features / jnp.linalg.norm(features, axis=1, keepdims=True)


def test_a_warp_need_not_be_defined_at_zero():
    X, y = blobs(120)

    def loss(weights, tol=1e-3):
        kernel = kgpu.Warped(kgpu.RBF(), unit_length, weights)
        return (kgpu.SVC(kernel, solver=kgpu.SMO(tol)).fit(X, y).decision_function(X) ** 2).sum()

    assert_gradient(loss, np.eye(4) + 0.1, reference=lambda weights: loss(weights, 1e-11))
