"""GDA, kernel PCA and kernel ridge."""

import _thread
import threading

import jax
import numpy as np
import pytest
from sklearn import datasets, decomposition, kernel_ridge, linear_model, model_selection
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import kgpu
from kgpu.models import spectral
from kgpu.spectral import spectrum
from kgpu.spectral.lanczos import lanczos
from tests.support import assert_close, assert_gradient, blobs, rbf

IRIS, SPECIES = datasets.load_iris(return_X_y=True)
TRAIN = np.arange(150) % 50 < 25
IRIS, SPECIES = ((IRIS - IRIS.mean(axis=0)) / IRIS.std(axis=0, ddof=1))[TRAIN], SPECIES[TRAIN]
QUADRATIC = kgpu.Polynomial(2, 1)


@pytest.mark.parametrize(
    ("learner", "rank", "inertia", "first"),
    [
        (
            kgpu.GDA(kgpu.RBF(1 / 0.7), cutoff=1e-3, ridge=0),
            71,
            (0.9999999786, 0.9999324954),
            (0.02437062, 0.32354861),
        ),
        (kgpu.GDA(QUADRATIC, cutoff=1e-3, ridge=0), 12, (0.9894103021, 0.7806950139), (3.00579204, 0.326929)),
        (kgpu.GDA(kgpu.Linear(), cutoff=1e-3, ridge=0), 4, (0.9737953337, 0.1899118657), None),
        (kgpu.GDA(QUADRATIC, ridge=1e-3), 14, (0.9874416667, 0.7714309817), (3.18007542, 0.32807898)),
        (
            kgpu.GDA(QUADRATIC, ridge=1e-3, basis=50),
            14,
            (0.9874416667, 0.7714309817),
            (3.18007542, 0.32807898),
        ),
    ],
)
def test_the_iris_table(learner, rank, inertia, first):
    order = np.random.default_rng(0).permutation(75)
    model = learner.fit(IRIS[order], SPECIES[order])
    assert model.rank == rank
    assert_close(model.inertia, inertia, atol=1e-9)
    if first:
        assert_close(abs(model.transform(IRIS[:1])[0]), first, atol=3e-7)


def test_a_basis_stops_when_it_spans_the_data():
    sizes = [
        len(kgpu.GDA(kernel, basis=60).fit(IRIS, SPECIES).support)
        for kernel in (kgpu.Linear(), QUADRATIC, kgpu.RBF())
    ]
    assert sizes == [4, 15, 60]


@pytest.mark.parametrize(
    ("load", "error"), [(datasets.load_wine, 0.042), (datasets.load_breast_cancer, 0.035)]
)
def test_the_default_on_raw_data(load, error):
    X, X_test, y, y_test = model_selection.train_test_split(
        *load(return_X_y=True), test_size=0.4, random_state=0
    )
    assert_close(1 - kgpu.GDA(kgpu.Linear()).fit(X, y).score(X_test, y_test), error, atol=0.01)


@pytest.mark.parametrize("classes", [2, 4])
def test_linear_gda_is_lda(classes):
    X, y = blobs(200, 5, classes)
    X, y = X[(y > 0) | (X[:, 0] > 0)], y[(y > 0) | (X[:, 0] > 0)]
    model, peer = (
        kgpu.GDA(kgpu.Linear(), ridge=0).fit(X + 1e4, y),
        LinearDiscriminantAnalysis("lsqr").fit(X, y),
    )
    assert_close(model.predict_proba(X + 1e4), peer.predict_proba(X), atol=1e-6)
    assert (model.predict(X + 1e4) == peer.predict(X)).all()


@pytest.mark.parametrize("basis", [None, 40])
def test_leave_one_out_picks_what_refitting_would(basis):
    X, y = blobs(40, classes=3)
    K, E = rbf(X, X, 0.1), np.eye(3)[y]
    largest = np.linalg.eigvalsh((np.eye(40) - 1 / 40) @ K @ (np.eye(40) - 1 / 40))[-1]

    def error(ridge, row):
        rest = np.arange(40) != row
        system = np.block(
            [[K[rest][:, rest] + ridge * largest * np.eye(39), np.ones((39, 1))], [np.ones(39), 0]]
        )
        return (
            (np.r_[K[row, rest], 1] @ np.linalg.solve(system, np.r_[E[rest], [[0] * 3]]) - E[row]) ** 2
        ).sum()

    best = min(10 ** np.arange(-12, 0.1, 0.5), key=lambda ridge: sum(error(ridge, row) for row in range(40)))
    assert_close(kgpu.GDA(kgpu.RBF(0.1), basis=basis).fit(X, y).ridge, best, rtol=1e-9)


@pytest.mark.parametrize("kernel", [kgpu.RBF(0.2), QUADRATIC, kgpu.Sigmoid(0.5, 0.2)], ids=type)
def test_the_cholesky_route_gives_the_same(kernel):
    X, y = blobs(600, classes=3)
    quick, exact = (kgpu.GDA(kernel, cutoff=cutoff, ridge=1e-2).fit(X, y) for cutoff in (None, 0))
    assert quick.known_rank is None
    assert_close(quick.transform(X), exact.transform(X), atol=1e-5)
    assert_close(quick.predict_proba(X), exact.predict_proba(X), atol=1e-5)
    assert quick.rank == exact.rank


def test_a_sweep_over_the_ridge_decomposes_once_a_fold(monkeypatch):
    (X, y), sizes, eigh = blobs(120, classes=3), [], spectrum._eigh
    monkeypatch.setattr(spectrum, "_eigh", lambda matrix: sizes.append(len(matrix)) or eigh(matrix))
    result = kgpu.sweep(kgpu.GDA(), X, y, {"ridge": [1e-6, 1e-2, None], "cutoff": [None, 0.1]}, cv=3)
    assert sum(size > 3 for size in sizes) == 3 + 1
    assert_close(
        result.scores[1, 1], kgpu.cross_validate(kgpu.GDA(ridge=1e-2, cutoff=0.1), X, y, cv=3).scores
    )


@pytest.mark.parametrize(
    ("X", "y"),
    [
        ([[2], [2], [7], [7]], [0, 0, 1, 1]),
        blobs(12, 50, 3),
        (np.r_[blobs(20, spread=0.1)[0], [[9] * 4]], np.r_[blobs(20)[1], 2]),
    ],
    ids=["no scatter", "wide", "a class of one"],
)
@pytest.mark.parametrize("ridge", [None, 0])
def test_singular_scatter(X, y, ridge):
    model = kgpu.GDA(kgpu.Linear(), ridge=ridge).fit(X, y)
    assert np.isfinite(model.transform(X)).all()
    assert list(model.predict(X)) == list(y)


def test_constant_data_and_fewer_axes():
    assert_close(
        kgpu.GDA().fit(np.ones((4, 2)), [0, 1, 1, 1]).predict_proba([[1, 1]]), [[0.25, 0.75]], atol=1e-6
    )
    one, both = (kgpu.GDA(n_components=count).fit(IRIS, SPECIES) for count in (1, 2))
    assert_close(one.transform(IRIS), both.transform(IRIS)[:, :1], atol=1e-6)
    with pytest.raises(ValueError, match="at most 2 axes"):
        kgpu.GDA(n_components=3).fit(IRIS, SPECIES)


@pytest.mark.parametrize("basis", [None, 75])
def test_kernel_pca(basis):
    model, peer = (
        kgpu.KernelPCA(kgpu.RBF(0.5), 4, basis).fit(IRIS),
        decomposition.KernelPCA(4, kernel="rbf", gamma=0.5).fit(IRIS),
    )
    assert_close(model.eigenvalues, peer.eigenvalues_, rtol=1e-8)
    assert_close(model.transform(IRIS + 0.1), peer.transform(IRIS + 0.1), atol=1e-5)
    assert kgpu.KernelPCA(QUADRATIC, basis=basis).fit(IRIS).transform(IRIS).shape == (75, 14)


@pytest.mark.parametrize("basis", [None, 75])
def test_kernel_ridge(basis):
    y, weight = np.c_[np.sin(IRIS[:, 0]), SPECIES + 1e3], np.resize([1, 0, 3], 75)
    model = kgpu.KernelRidge(kgpu.RBF(0.5), 0.1, False, basis).fit(IRIS, y[:, 0], sample_weight=weight)
    peer = kernel_ridge.KernelRidge(0.1, kernel="rbf", gamma=0.5).fit(IRIS, y[:, 0], sample_weight=weight)
    assert_close(model.predict(IRIS), peer.predict(IRIS), atol=1e-6)
    for alpha in 2, 0:
        model = kgpu.KernelRidge(kgpu.Linear(), alpha, basis=basis).fit(IRIS + 50, y, sample_weight=weight)
        peer = linear_model.Ridge(alpha).fit(IRIS + 50, y, sample_weight=weight)
        assert_close(np.c_[model.coef, model.intercept], np.c_[peer.coef_, peer.intercept_], atol=1e-7)


def test_a_basis_needs_memory_of_rows_by_basis():
    rows, basis = 100_000, 256
    shapes = jax.ShapeDtypeStruct((rows, 10), np.float32), jax.ShapeDtypeStruct((rows,), np.int32)
    fit = jax.jit(lambda X, y: kgpu.GDA(basis=basis).fit(X, y, classes=range(3)).inertia)
    assert fit.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 6 * 8 * rows * basis
    with pytest.raises(ValueError, match=r"needs about [\d,.]+ GB.*basis="):
        kgpu.GDA().fit(np.zeros((2_000_000, 1)), np.arange(2_000_000) % 2)


def test_gradients_at_tied_eigenvalues():
    """Three classes alike under rotation: the Gram matrix and the inertias both have ties."""
    angles = 2 * np.pi * (np.arange(3)[:, None] / 3 + [0, 0.05, 0.13, 0.2]).ravel()
    X, y = np.c_[np.cos(angles), np.sin(angles)], np.repeat(range(3), 4)

    def loss(arguments):
        gamma, ridge, rows = arguments
        return (
            kgpu.GDA(kgpu.RBF(gamma), ridge=ridge)
            .fit(rows, y)
            .decision_function(0.3 * X[:5] + 0.1)[:, 0]
            .sum()
        )

    assert_gradient(loss, (np.ones(2), 0.1, X))


@pytest.mark.parametrize(
    ("rows", "options"),
    [(60, {"cutoff": 0.02, "ridge": 0}), (60, {"basis": 20}), (540, {"ridge": 0.01, "n_components": 1})],
    ids=["cut", "basis", "cholesky"],
)
def test_gda_gradients_on_each_route(rows, options):
    X, y = blobs(rows, classes=3)

    def loss(arguments):
        model = kgpu.GDA(kgpu.RBF(arguments[0]), **options).fit(arguments[1], y)
        return (
            (model.transform(X[:9]) ** 2).sum() + model.inertia.sum() + model.predict_proba(X[:9])[:, 0].sum()
        )

    assert_gradient(loss, (0.3, X))


@pytest.mark.parametrize(
    "learner", [kgpu.GDA(kgpu.RBF(0.4), ridge=0.01), kgpu.KernelPCA(kgpu.RBF(0.4), 2)], ids=type
)
def test_the_gradient_at_a_weight_of_zero(learner):
    (X, y), way = blobs(60, classes=3), 1.0 * (np.arange(60) == 3)
    loss = lambda weight: (learner.fit(X, y, sample_weight=weight).transform(X[:9]) ** 2).sum()  # noqa: E731
    with jax.enable_x64(True):
        expected = float(loss(1 - way + 1e-6 * way) - loss(1 - way)) / 1e-6
    assert_close(jax.grad(loss)(1 - way)[3], expected, rtol=1e-2)


def test_rounding_in_a_nearly_constant_kernel_has_no_rank():
    assert kgpu.GDA(kgpu.RBF(1e-10)).fit(IRIS, SPECIES).rank == 4


@pytest.mark.parametrize(
    ("is_ring", "gamma"),
    [(False, 0.3), (False, 1e4), (True, 20), (True, 1e-9)],
    ids=["falling", "flat", "tied", "low rank"],
)
def test_a_few_components_of_many_rows(is_ring, gamma):
    X = np.cos(np.arange(600)[:, None] * np.pi / 300 + np.arange(4) * np.pi / 2) if is_ring else blobs(600)[0]
    K = rbf(X, X, gamma)
    centred = K - K.mean(axis=0) - K.mean(axis=1, keepdims=True) + K.mean()
    model = kgpu.KernelPCA(kgpu.RBF(gamma), n_components=3).fit(X)
    values, found = np.linalg.eigvalsh(centred)[:-4:-1], np.asarray(model.transform(X))
    assert_close(model.eigenvalues, values, rtol=1e-9, atol=1e-11)
    assert_close(centred @ found, found * values, atol=1e-4)


@pytest.mark.parametrize(
    "values",
    [
        np.linspace(1, 0, 400),
        np.r_[1, 1, 1, np.linspace(0.9, 0, 397)],
        np.r_[3, 2, 1, np.linspace(-1, -9, 397)],
    ],
    ids=["flat", "repeated", "mostly negative"],
)
def test_lanczos_across_restarts(values):
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(400, 400)))[0]
    matrix = turn * values @ turn.T
    with jax.enable_x64(True):
        found = jax.device_get(lanczos(jax.numpy.asarray(matrix), 3, 3, 133, 1e-5))
    assert found.residual <= 1e-5
    assert_close(found.values, values[:3], atol=1e-6)
    assert_close(found.vectors.T @ found.vectors, np.eye(3), atol=1e-12)
    assert_close(matrix @ found.vectors, found.vectors * found.values, atol=1e-4)


def test_small_components_beside_a_dominant_one():
    X = np.random.default_rng(0).normal(size=(600, 30)) * np.r_[1e5, np.ones(29)]
    model, peer = kgpu.KernelPCA(kgpu.Linear(), 3).fit(X), decomposition.PCA(3, svd_solver="full").fit(X)
    assert_close(model.eigenvalues, peer.singular_values_**2, rtol=1e-5)
    assert_close(np.abs(model.transform(X))[:, 1:], np.abs(peer.transform(X))[:, 1:], atol=1e-2)


def test_a_matrix_with_no_positive_eigenvalue_has_no_components():
    X = blobs(600)[0]
    model = kgpu.KernelPCA(kgpu.Precomputed(), 3).fit(((X[:, None] - X) ** 2).sum(axis=2))
    assert not np.any(model.eigenvalues)


@pytest.mark.parametrize(("features", "gamma"), [(1, 0.5), (3, 0.5), (40, 1e5)])
def test_a_ridge_on_a_matrix_with_few_distinct_eigenvalues(features, gamma):
    random = np.random.default_rng(0)
    X = random.integers(0, 2, (540, features))
    y = X[:, 0] + random.normal(size=540) > 0.5
    by_cholesky, by_eigh = (kgpu.GDA(kgpu.RBF(gamma), ridge=0.1, cutoff=cut).fit(X, y) for cut in (None, 0))
    assert_close(by_cholesky.inertia, by_eigh.inertia, rtol=1e-9)


def test_the_gradient_of_a_few_components_needs_no_others(monkeypatch):
    X, decompose = blobs(640)[0], spectrum._eigh  # No other test may share the programs for this size.
    monkeypatch.setattr(spectrum, "_eigh", lambda matrix: [np.nan * part for part in decompose(matrix)])

    def loss(arguments):
        gamma, rows, weight = arguments
        model = kgpu.KernelPCA(kgpu.RBF(gamma), 2).fit(rows, sample_weight=weight)
        return (model.transform(X[:9]) ** 3).sum() + model.eigenvalues[1] / 100

    assert_gradient(loss, (0.3, X, np.ones(640)))


@jax.jit
def first_two(matrix):
    return spectrum.Spectrum.first(2, matrix, 0.0).leading(matrix, 2)


@pytest.mark.parametrize("next_value", [1.0, 2 - 1e-9, 2.0], ids=["apart", "near", "tied"])
def test_how_a_few_eigenvectors_turn(next_value):
    random, values = np.random.default_rng(0), np.r_[3, 2, next_value, 0.8 ** np.arange(1, 510)]
    turn, change = np.linalg.qr(random.normal(size=(512, 512)))[0], random.normal(size=(512, 512))
    matrix, change = turn * values @ turn.T, change + change.T
    with jax.enable_x64(True):
        (_, vectors), (slopes, turns) = jax.device_get(jax.jvp(first_two, (matrix,), (change,)))
    assert_close(slopes, np.diag(vectors.T @ change @ vectors), atol=1e-9)
    for value, vector, found in zip(values, vectors.T, turns.T, strict=False):
        inverse = np.divide(1, value - values, out=np.zeros(512), where=values != value)
        expected = turn @ (inverse * (turn.T @ change @ vector))
        assert np.linalg.norm(found - expected) <= 1e-4 * np.linalg.norm(expected)


def test_a_long_fit_shows_a_bar_and_gives_way_to_ctrl_c(monkeypatch, capsys):
    (X, y), release, eigh = blobs(120), threading.Event(), spectrum._eigh
    expected = kgpu.GDA().fit(X, y).inertia
    monkeypatch.setattr(spectral, "LONG_ROWS", 0)
    assert_close(kgpu.GDA().fit(X, y, progress=True).inertia, expected)
    assert "100%" in capsys.readouterr().err

    def stuck(matrix):
        _thread.interrupt_main()
        assert release.wait(60)
        return eigh(matrix)

    monkeypatch.setattr(spectrum, "_eigh", stuck)
    with pytest.raises(KeyboardInterrupt):
        kgpu.GDA().fit(X, y)
    release.set()
