import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import pairwise
from sklearn.svm import SVC

import kgpu
from kgpu.core.pytree import pytree
from tests.support import assert_close, blobs, rbf, true_gap

x, z = [[0.2, 0.5, 0.9]], [[0.7, 0.5, 0.1]]
X, Z = np.random.default_rng(0).random((30, 3)), np.random.default_rng(1).random((7, 3))
GAMMAS = np.array([0.5, 2.0, 3.0])


def cauchy(scale, x, z):
    return 1 / (1 + scale * jnp.sum((x - z) ** 2))


def layer(weights, X):
    return jnp.tanh(X @ weights)


WEIGHTS = np.random.default_rng(2).normal(size=(3, 5))
VALUES = [
    (kgpu.Linear(), 0.48),
    (kgpu.Polynomial(3, 1), 3.241792),
    (kgpu.RBF.from_sigma(0.5), 0.168638147269),
    (kgpu.Exponential(2), 0.151556584849),
    (kgpu.Sigmoid(2, -1), -0.0399786803112),
    (kgpu.InverseMultiquadric(2), 0.452215631646),
    (kgpu.Spline(1), 1.62931034259),
    (kgpu.Spline(2), 1.68126740975),
    (kgpu.Spline(3), 1.6979252182),
    (kgpu.BSpline(0), 0.1),
    (kgpu.BSpline(1), 19.504 / 64),
    (kgpu.BSpline(2), 127008.8292 / 287496),
    (kgpu.Fourier(2), 44.7828873407 / 125),
    (kgpu.ANOVA(1), 1.53866666667),
    (kgpu.ANOVA(2), 1.62510988889),
    (kgpu.ANOVA(7), 1.62931034259),  # With every interaction it is the spline kernel.
]
REFERENCES = {
    "rbf": (kgpu.RBF(GAMMAS), lambda A, B: rbf(A * GAMMAS**0.5, B * GAMMAS**0.5, 1)),
    "exponential": (kgpu.Exponential(GAMMAS), lambda A, B: np.exp(-cdist(A * GAMMAS, B * GAMMAS))),
    "laplacian": (kgpu.Laplacian(GAMMAS), lambda A, B: pairwise.laplacian_kernel(A * GAMMAS, B * GAMMAS, 1)),
    "chi2": (kgpu.ChiSquared(0.7), lambda A, B: pairwise.chi2_kernel(A, B, gamma=0.7)),
    "matern1": (kgpu.Matern(4, 0.5), Matern(0.5, nu=0.5)),
    "matern3": (kgpu.Matern(GAMMAS), Matern(GAMMAS**-0.5, nu=1.5)),
    "matern5": (kgpu.Matern(4, 2.5), Matern(0.5, nu=2.5)),
    "polynomial": (kgpu.Polynomial(2, GAMMAS, 0.5), lambda A, B: (A * GAMMAS @ B.T + 0.5) ** 2),
    "sum": (kgpu.RBF(2) + np.float64(0.5) * kgpu.Linear(), lambda A, B: rbf(A, B, 2) + 0.5 * A @ B.T),
    "product": (
        kgpu.Laplacian(1) * kgpu.Linear() * 3,
        lambda A, B: 3 * np.exp(-cdist(A, B, "cityblock")) * (A @ B.T),
    ),
    "custom": (kgpu.Custom(cauchy, 2.0), lambda A, B: 1 / (1 + 2 * cdist(A, B, "sqeuclidean"))),
    "warped": (
        kgpu.Warped(kgpu.RBF(1), layer, WEIGHTS),
        lambda A, B: rbf(np.tanh(A @ WEIGHTS), np.tanh(B @ WEIGHTS), 1),
    ),
}
references = pytest.mark.parametrize(("kernel", "reference"), REFERENCES.values(), ids=REFERENCES)


@pytest.mark.parametrize(("kernel", "value"), VALUES, ids=lambda each: type(each).__name__)
def test_known_values(x64, kernel, value):
    result = kernel(x, z)
    assert result.dtype == np.float64
    assert_close(result, [[value]], rtol=1e-9 if x64 else 1e-7)


@references
def test_against_references(x64, kernel, reference):
    rtol = 1e-11 if x64 else 1e-7
    assert_close(kernel(X, Z), reference(X, Z), rtol=rtol)
    assert_close(kernel(X), reference(X, X), rtol=rtol)
    assert_close(kernel.diag(X), np.diag(reference(X, X)), rtol=rtol)


@references
def test_a_kernel_is_a_pytree_with_derivatives(kernel, reference):
    kernel = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), kernel)
    rows = np.concatenate([X[:5], X[:1]])  # A duplicate puts a cusp off the diagonal too.
    total, (by_kernel, by_rows) = jax.jit(jax.value_and_grad(lambda k, A: k(A).sum(), (0, 1)))(kernel, rows)
    assert_close(total, reference(rows, rows).sum(), rtol=1e-5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(by_kernel))
    assert np.isfinite(by_rows).all()
    step = np.zeros_like(rows)
    step[2, 1] = 1e-6
    difference = reference(rows + step, rows + step).sum() - reference(rows - step, rows - step).sum()
    assert_close(by_rows[2, 1], difference / 2e-6, rtol=1e-3, atol=1e-4)


@references
@pytest.mark.parametrize("rows", [100, 900])
def test_fit_matches_libsvm_on_the_same_matrix(kernel, reference, rows):
    X, y = blobs(rows, 3)
    X = (X - X.min()) / np.ptp(X)
    model, K = kgpu.SVC(kernel, C=3).fit(X, y), reference(X, X)
    assert true_gap(model, K, y, 3) <= 2e-3
    peer = SVC(kernel="precomputed", C=3, tol=1e-6).fit(K, y)
    assert_close(model.decision_function(Z), peer.decision_function(reference(Z, X)), atol=2e-2)


@pytest.mark.parametrize(
    "kernel",
    [
        kgpu.Spline(),
        kgpu.BSpline(),
        kgpu.Fourier(),
        kgpu.ANOVA(),
        kgpu.InverseMultiquadric(),
        kgpu.Sigmoid(1, -1),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_fit_with_the_remaining_kernels(kernel):
    X, y = blobs(100, 3)
    model = kgpu.Scaled(kgpu.SVC(kernel), "range").fit(X, y)
    assert true_gap(model, np.asarray(kernel(model.scale(X)), float), y, 1) <= 2e-3


def test_vmap_over_a_parameter():
    stack = jax.vmap(lambda gamma: kgpu.RBF(gamma)(X, Z))(jnp.asarray(GAMMAS))
    assert_close(stack, [rbf(X, Z, gamma) for gamma in GAMMAS], rtol=1e-6)


def test_default_gammas_follow_the_variance():
    data, y = blobs(60, 3)
    weight = np.arange(60) % 3
    scale = 1 / (3 * np.repeat(data, weight, axis=0).var())
    for kernel, gamma in (
        (kgpu.RBF(), scale),
        (kgpu.Exponential(), scale**0.5),
        (kgpu.Laplacian(), (scale / 3) ** 0.5),
    ):
        assert_close(kgpu.SVC(kernel).fit(data, y, sample_weight=weight).kernel.gamma, gamma, rtol=1e-12)
    warped = kgpu.SVC(kgpu.Warped(kgpu.RBF(), layer, WEIGHTS)).fit(data, y).kernel
    assert_close(warped.kernel.gamma, 1 / (5 * np.tanh(data @ WEIGHTS).var()), rtol=1e-12)


def test_a_default_gamma_that_float32_loses_is_invalid_under_jit():
    data, y = blobs(60, 8)
    info = jax.jit(lambda rows: kgpu.SVC().fit(rows, y).info)(1e19 * data / data.std())
    assert info.code == kgpu.Status.INVALID_INPUT


def test_far_apart_clusters_keep_their_digits():
    rows = np.concatenate([X + 1e8, X - 1e8])
    assert_close(kgpu.RBF(1.0)(rows), rbf(rows, rows, 1.0), atol=1e-6)


@pytest.mark.parametrize("apart", [0, 30, 1e4, 1e9, 1e200])
@pytest.mark.parametrize("gamma", [0.3, np.array([0, 0.1, 30.0])], ids=["one", "each"])
def test_a_few_rows_in_numpy_keep_their_digits(apart, gamma):
    rows, points = (blobs(300, 3, seed=seed)[0] for seed in (0, 1))
    rows[::2, 1] += apart
    points[::3, 1] += apart
    with np.errstate(all="ignore"):
        expected = np.exp(-(gamma * (rows[:, None] - points) ** 2).sum(axis=2))
        assert_close(kgpu.RBF(gamma).in_numpy(points)(rows), expected, atol=1e-13)


@pytest.mark.parametrize("degree", [0, 2, 3])
def test_a_polynomial_in_numpy_keeps_its_sign(degree):
    rows = blobs(20)[0]
    expected = (0.5 * rows @ rows.T - 1) ** degree
    assert_close(kgpu.Polynomial(degree, 0.5, -1.0).in_numpy(rows)(rows), expected, rtol=1e-12)


def test_a_few_rows_keep_an_exact_tie():
    model = kgpu.KernelPerceptron(kgpu.RBF(0.6)).fit([[0.0], [2.0], [12.0], [15.0]], [0, 1, 0, 1])
    assert abs(model.decision_function([[1.0]])) < 1e-30


def test_a_few_rows_follow_a_subclass():
    @pytree
    class Doubled(kgpu.RBF):
        def formula(self, x, z):
            return 2 * super().formula(x, z)

    rows, y = blobs(120)
    model = kgpu.SVC(Doubled(0.5)).fit(rows, y)
    expected = 2 * rbf(rows[:3], model.support_vectors, 0.5) @ model.dual_coef + model.intercept
    assert_close(model.decision_function(rows[:3]), expected, atol=1e-5)


def test_a_large_formula_is_evaluated_in_batches():
    rows = np.random.default_rng(0).random((300, 40))
    assert_close(kgpu.Custom(cauchy, 2.0)(rows), 1 / (1 + 2 * cdist(rows, rows, "sqeuclidean")), rtol=1e-6)


def test_negative_inputs_are_named():
    data, y = blobs(40, 3)
    with pytest.warns(UserWarning, match="negative values.*Spline"):
        kgpu.Spline()(data)
    for kernel in kgpu.ChiSquared(), kgpu.Spline(), kgpu.ANOVA():
        with pytest.raises(ValueError, match="negative values"):
            kgpu.SVC(kernel).fit(data, y)


def test_derivatives_in_any_order_with_jit():
    squared = cdist(X, X, "sqeuclidean")
    total = jax.jit(lambda gamma: sum([kgpu.RBF(gamma)])(X).sum())
    assert_close(jax.grad(total)(2.0), (-squared * np.exp(-2 * squared)).sum(), rtol=1e-4)
    assert_close(jax.hessian(total)(2.0), (squared**2 * np.exp(-2 * squared)).sum(), rtol=1e-4)

    def warped(scale):
        return kgpu.Warped(kgpu.RBF(), lambda scale, X: scale * X, scale)(X).sum()

    # The default gamma undoes any scale. Held at its value, it would leave a slope of -409.
    assert_close([jax.grad(warped)(1.0), jax.grad(jax.jit(warped))(1.0)], [0, 0], atol=1e-3)
