"""GDA, kernel PCA and kernel ridge on input whose Gram matrix loses digits, or is not definite."""

import jax
import numpy as np
import pytest
from scipy import sparse
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression

import kgpu
from kgpu.models import spectral
from kgpu.solvers.status import Status
from kgpu.spectral import spectrum
from tests.support import assert_close, assert_gradient, blobs

LINEAR, GIVEN = kgpu.Linear(), kgpu.Precomputed()


def uneven(scale, columns=3):
    """The target follows the second column, and the first is `scale` times larger."""
    random = np.random.default_rng(0)
    X = random.normal(size=(90, columns))
    return X * np.r_[scale, np.ones(columns - 1)], X[:, 1] + 0.1 * random.normal(size=90)


def without_first(X, alpha=0.0):
    """The other columns, less their ridge regression on the first."""
    return X[:, 1:] - np.outer(X[:, 0], X[:, 0] @ X[:, 1:]) / (X[:, 0] @ X[:, 0] + alpha)


def ridge_normal(X, y, fit_intercept=True):
    """For alpha = 1, by eliminating the first column."""
    X, y = X - fit_intercept * X.mean(axis=0), y - fit_intercept * y.mean()
    rest = without_first(X, 1.0)
    w = np.linalg.solve(rest.T @ X[:, 1:] + np.eye(rest.shape[1]), rest.T @ y)
    return np.r_[X[:, 0] @ (y - X[:, 1:] @ w) / (X[:, 0] @ X[:, 0] + 1), w]


@pytest.mark.parametrize("scale", [1e7, 1e15])
@pytest.mark.parametrize(
    ("columns", "options"), [(3, {}), (3, {"fit_intercept": False}), (3, {"basis": 50}), (120, {})], ids=str
)
def test_ridge_beside_a_large_column(scale, columns, options):
    X, y = uneven(scale, columns)
    model = kgpu.KernelRidge(LINEAR, **options).fit(X, y)
    assert_close(model.coef, ridge_normal(X, y, options.get("fit_intercept", True)), rtol=1e-8)
    assert model.score(X, y) > 0.98


def test_two_large_columns_whose_difference_matters():
    X, y = uneven(1e7)
    X[:, 1] += X[:, 0]
    assert kgpu.KernelRidge(LINEAR).fit(X, y).score(X, y) > 0.98


def test_sparse_rows_with_a_large_column():
    X, y = uneven(1e7, 1100)
    X[:, 3:] *= np.random.default_rng(1).random((90, 1097)) < 0.01
    model = kgpu.KernelRidge(LINEAR).fit(sparse.csr_array(X), y)
    assert sparse.issparse(model.support_vectors)
    assert_close(model.coef, ridge_normal(X, y), rtol=1e-8, atol=1e-13)
    X[:, 0] *= 1e5
    assert kgpu.KernelRidge(LINEAR).fit(sparse.csr_array(X), y).score(sparse.csr_array(X), y) > 0.98


@pytest.mark.parametrize("basis", [None, 50])
@pytest.mark.parametrize("scale", [1e7, 1e15])
def test_gda_and_pca_beside_a_large_column(scale, basis):
    (X, y), plain = uneven(scale), uneven(1)[0]
    peer = LinearDiscriminantAnalysis("lsqr").fit(plain, y > 0)
    model = kgpu.GDA(LINEAR, ridge=0, basis=basis).fit(X, y > 0)
    assert_close(model.predict_proba(X), peer.predict_proba(plain), atol=1e-7)
    assert kgpu.GDA(LINEAR, basis=basis).fit(X, y > 0).score(X, y > 0) > 0.93
    expected = np.linalg.svd(without_first(X - X.mean(axis=0)), compute_uv=False) ** 2
    assert_close(kgpu.KernelPCA(LINEAR, basis=basis).fit(X).eigenvalues[1:], expected, rtol=1e-9)


def test_a_large_column_when_traced_and_in_a_sweep():
    X, y = uneven(1e7)
    score = jax.jit(jax.vmap(lambda X: kgpu.KernelRidge(LINEAR).fit(X, y).score(X, y)))
    assert (score(np.stack([X, X * [1, 1, 1e9]])) > 0.98).all()
    assert (kgpu.sweep(kgpu.KernelRidge(LINEAR), X, y, {"alpha": [0, 1]}, cv=3).scores > 0.97).all()


@pytest.mark.parametrize(
    ("columns", "learner"),
    [
        (3, kgpu.GDA(LINEAR, ridge=0)),
        (3, kgpu.KernelPCA(LINEAR, 3)),
        (120, kgpu.KernelRidge(LINEAR)),
        (120, kgpu.KernelRidge(LINEAR, basis=20)),
    ],
    ids=["gda", "pca", "wide", "basis"],
)
def test_gradients_beside_a_large_column(columns, learner):
    X, y = uneven(1e7, columns)
    new = X[:9] * np.random.default_rng(1).uniform(size=(9, columns))

    def loss(rows):
        model = learner.fit(rows, y > 0 if learner.target == "classes" else y)
        values = model.predict(new) if learner.target == "values" else model.transform(new)[:, -1]
        return (values**2).sum()

    assert_gradient(loss, X)


def test_collinear_and_constant_columns_have_no_rank():
    X, y = uneven(1)
    X = np.c_[X[:, 1] + 100, 0.3 * X[:, 1] - 7, np.full(90, 0.1)]
    for rows in X, X.astype(np.float32):
        assert len(kgpu.KernelPCA(LINEAR).fit(rows).eigenvalues) == 1
        assert_close(
            kgpu.KernelRidge(LINEAR, 0).fit(rows, y).coef, LinearRegression().fit(X, y).coef_, atol=1e-5
        )


def test_the_linear_kernel_still_has_its_dual_coefficients():
    X, y = uneven(1)
    model = kgpu.KernelRidge(LINEAR, fit_intercept=False).fit(X, y)
    assert_close(model.dual_coef, np.linalg.solve(X @ X.T + np.eye(90), y), atol=1e-12)
    model = kgpu.KernelRidge(LINEAR, fit_intercept=False, basis=50).fit(X, y)
    assert_close(model.dual_coef @ model.support_vectors, model.coef, atol=1e-12)


@pytest.mark.parametrize("basis", [None, 50])
@pytest.mark.parametrize("make", [kgpu.KernelRidge, kgpu.GDA, kgpu.KernelPCA])
def test_a_column_that_the_kernel_hides_is_reported(make, basis):
    (X, y), learner = uneven(1e7), make(kgpu.Polynomial(2, 1.0), basis=basis)
    with pytest.warns(kgpu.ConvergenceWarning, match="imprecise.*scaling the features"):
        assert learner.fit(X, y > 0).info.status == Status.IMPRECISE
    for scale in 1e-12, 1, 30:
        assert learner.fit(uneven(scale)[0], y > 0).info.converged


def test_an_alpha_that_rounding_swamps():
    X, y = uneven(1e7)
    with pytest.warns(kgpu.ConvergenceWarning, match="imprecise"):
        kgpu.KernelRidge(GIVEN).fit(X @ X.T, y)
    # What lies below rounding here is truly zero.
    assert kgpu.KernelRidge(kgpu.Polynomial(2, 1.0), 1e-14).fit(uneven(1)[0], y).info.converged


@pytest.mark.parametrize("basis", [None, 50])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_float32_gram_matrix_has_the_rank_of_its_rows(dtype, basis):
    (X, y), new = uneven(1), blobs(90, 3)[0]
    K, K_new = ((rows.astype(np.float32) @ X.T.astype(np.float32)).astype(dtype) for rows in (X, new))
    assert len(kgpu.KernelPCA(GIVEN, basis=basis).fit(K).eigenvalues) == 3
    model = kgpu.GDA(GIVEN, ridge=0, basis=basis).fit(K, y > 0)
    peer = LinearDiscriminantAnalysis("lsqr").fit(X, y > 0)
    assert_close(model.predict_proba(K_new), peer.predict_proba(new), atol=1e-4)
    model = kgpu.KernelRidge(GIVEN, 0, basis=basis).fit(K, y)
    assert_close(model.predict(K_new), LinearRegression().fit(X, y).predict(new), atol=1e-5)


def test_a_traced_float32_gram_matrix_and_an_exact_one():
    X = uneven(1)[0]
    eigenvalues = jax.jit(lambda K: kgpu.KernelPCA(GIVEN).fit(K).eigenvalues)
    assert np.count_nonzero(eigenvalues(X @ X.T)) == 3
    # Whole numbers were not rounded, so an eigenvalue far below float32's reach still counts.
    counts = np.c_[np.resize([1000, -1000], 90), np.arange(90) == 0]
    assert np.count_nonzero(eigenvalues((counts @ counts.T).astype(np.float32))) == 2


@pytest.mark.parametrize("is_given", [False, True])
def test_a_basis_for_an_indefinite_kernel(is_given):
    X, y = blobs(90, 2, classes=3)
    K = np.tanh(0.1 * X @ X.T - 1)
    kernel, rows = (GIVEN, K) if is_given else (kgpu.Sigmoid(0.1, -1.0), X)
    centre = np.eye(90) - 1 / 90
    values, vectors = np.linalg.eigh(centre @ K @ centre)
    assert values[0] < -0.1
    assert_close(kgpu.KernelPCA(kernel, 3, 60).fit(rows).eigenvalues, values[:-4:-1], rtol=1e-4)
    expected = y.mean() + vectors * (abs(values) / (abs(values) + 1)) @ vectors.T @ (y - y.mean())
    assert_close(kgpu.KernelRidge(kernel, basis=60).fit(rows, y).predict(rows), expected, atol=1e-4)
    exact, spanned = (kgpu.GDA(kernel, ridge=1e-2, basis=basis).fit(rows, y) for basis in (None, 60))
    assert_close(spanned.predict_proba(rows), exact.predict_proba(rows), atol=1e-3)


@pytest.mark.parametrize(
    "make", [kgpu.KernelRidge, lambda kernel, basis: kgpu.GDA(kernel, None, None, 0.01, basis)]
)
def test_gradients_on_an_indefinite_basis(make):
    X, y = blobs(90, 3, classes=3)

    def loss(arguments):
        model = make(kgpu.Sigmoid(arguments[0], -1.0), basis=12).fit(arguments[1], y)
        return (getattr(model, "predict_proba", model.predict)(X[:9]) ** 2).sum()

    assert_gradient(loss, (0.3, X))


def test_a_traced_matrix_that_proves_indefinite_is_reported():
    X = blobs(90, 2)[0]
    status = jax.jit(lambda K: kgpu.KernelPCA(GIVEN, 3, 40).fit(K).info.status)
    assert (status(np.tanh(X @ X.T)), status(X @ X.T)) == (Status.IMPRECISE, Status.CONVERGED)


def test_a_matrix_too_large_for_a_gpus_eigh(monkeypatch):
    for module in spectral, spectrum:
        monkeypatch.setattr(module, "most_eigh_rows", lambda: 600)
    X, y = blobs(700)  # No other test may share the programs for this size.
    for learner in kgpu.GDA(), kgpu.KernelPCA(), kgpu.KernelRidge(alpha=0):
        with pytest.raises(ValueError, match=r"700 rows needs every eigenvalue.* 600 rows: pass basis="):
            learner.fit(X, y)
    for learner in kgpu.KernelRidge(), kgpu.KernelPCA(n_components=2), kgpu.KernelPCA(basis=50):
        assert learner.fit(X, y).info.converged
