"""What GDA learns from leaving rows out: its ridge, and how sure to be."""

import jax
import numpy as np
import pytest
from scipy import optimize, special
from sklearn import datasets, metrics

import kgpu
from tests.support import assert_close, assert_gradient, blobs, rbf

(X, Y), NEW = blobs(60, classes=3, spread=1.3), blobs(60, classes=3, seed=1)[0]
KERNEL = kgpu.RBF(0.3)


def held_out_errors(weight, ridge, targets):
    """By refitting without each row. The ridge is a share of the largest eigenvalue with all the rows."""
    K, root = rbf(X, X, 0.3), np.sqrt(weight)
    centre = np.eye(60) - weight / weight.sum()
    shift = ridge * np.linalg.eigvalsh(root[:, None] * (centre @ K @ centre.T) * root)[-1]

    def error(row):
        rest = (weight > 0) & (np.arange(60) != row)
        ones = np.ones(rest.sum())
        system = np.block([[K[rest][:, rest] + np.diag(shift / weight[rest]), ones[:, None]], [ones, 0]])
        right = np.pad(targets[rest], ((0, 1), (0, 0)))
        return targets[row] - np.r_[K[row, rest], 1] @ np.linalg.solve(system, right)

    return np.array([error(row) for row in range(60)])


@pytest.mark.parametrize("basis", [None, 64])
def test_a_bootstrap_sample_holds_out_all_copies_of_a_row(basis):
    drawn = np.random.default_rng(0).integers(0, 60, 60)
    weight = np.bincount(drawn, minlength=60)
    best = min(
        10 ** np.arange(-12, 0.1, 0.5),
        key=lambda ridge: weight @ (held_out_errors(weight, ridge, np.eye(3)[Y]) ** 2).sum(axis=1),
    )
    learner = kgpu.GDA(KERNEL, basis=basis)
    weighted, repeated = learner.fit(X, Y, sample_weight=weight), learner.fit(X[drawn], Y[drawn])
    assert_close([weighted.ridge, repeated.ridge], best, rtol=1e-9)
    assert_close(weighted.predict_proba(NEW), repeated.predict_proba(NEW), atol=1e-7)


def test_the_scale_of_the_weights_has_no_say():
    plain, twice = kgpu.GDA(KERNEL).fit(X, Y), np.tile(np.arange(60), 2)
    models = [kgpu.GDA(KERNEL).fit(X, Y, sample_weight=np.full(60, each)) for each in (2, 5, 1 / 60, 1e-9)]
    for model in [*models, kgpu.GDA(KERNEL).fit(X[twice], Y[twice])]:
        assert model.ridge == plain.ridge
        assert_close(model.predict_proba(NEW), plain.predict_proba(NEW), atol=1e-7)
    fit = jax.jit(lambda K: kgpu.GDA(kgpu.Precomputed()).fit(K, Y[twice]).ridge)
    assert_close(fit(rbf(X[twice], X[twice], 0.3)), plain.ridge, rtol=1e-6)


@pytest.mark.parametrize("noise", [0, 0.15])
def test_discrete_rows_are_not_taken_for_copies(noise):
    """No pattern of flags tells the parity of another, but each is seen many times."""
    random = np.random.default_rng(0)
    flags = random.integers(0, 2, (380, 3))
    parity = flags.sum(axis=1) % 2
    model = kgpu.GDA().fit(flags, parity ^ (random.random(380) < noise))
    assert_close(model.predict_proba(flags)[np.arange(380), parity].mean(), 1 - noise, atol=0.05)


def test_the_temperature_fits_what_refitting_would_give():
    y = Y > 0
    errors = held_out_errors(np.ones(60), 1e-3, 1.0 * y[:, None])[:, 0]
    model = kgpu.GDA(KERNEL, ridge=1e-3).fit(X, y)
    # With two classes, the log odds are an affine function of the regression on y.
    centre = np.eye(60) - 1 / 60
    K = centre @ rbf(X, X, 0.3) @ centre
    fitted = y.mean() + K @ np.linalg.solve(K + 1e-3 * np.linalg.eigvalsh(K)[-1] * np.eye(60), centre @ y)
    margins = (2 * y - 1) * np.polyval(np.polyfit(fitted, model.decision_function(X), 1), y - errors)
    narrow = 1 / np.mean(1 / abs(margins))
    best = optimize.brentq(
        lambda t: 2 * narrow / (1 + t * narrow) - 1 / t - margins @ special.expit(-t * margins), 0.1, 10
    )
    assert_close(best, 1, atol=1e-6)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (380, {}),
        (380, {"ridge": 0}),
        (380, {"ridge": 0, "cutoff": 1e-3}),
        (380, {"basis": 200}),
        (380, {"n_components": 4}),
        (540, {"ridge": 1e-6}),
    ],
    ids=str,
)
def test_probabilities_are_about_as_sure_as_new_rows_allow(rows, options):
    images, digit = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(digit))
    train, test = order[:rows], order[rows:]
    model = kgpu.GDA(**options).fit(images[train], digit[train])
    scores = np.asarray(model.decision_function(images[test]))
    losses = [
        metrics.log_loss(digit[test], special.softmax(t * scores, axis=1)) for t in np.geomspace(0.01, 10, 40)
    ]
    chances = np.asarray(model.predict_proba(images[test]))
    assert metrics.log_loss(digit[test], chances) < 1.25 * min(losses)
    assert (model.predict(images[test]) == chances.argmax(axis=1)).all()


def test_a_class_far_from_the_others_does_not_flatten_their_probabilities():
    rows = np.c_[X, Y == 0]
    learner = kgpu.GDA(kgpu.Linear(), ridge=1e-9)
    chances = np.asarray(learner.fit(rows, Y).predict_proba(rows))
    assert chances[Y == 0, 0].min() > 0.999
    peer = learner.fit(X, Y, sample_weight=Y > 0).predict_proba(X)
    assert_close(chances[Y > 0], peer[Y > 0], atol=0.15)


@pytest.mark.parametrize("basis", [None, 20])
def test_the_temperature_follows_the_weights_and_the_rows(basis):
    def loss(arguments):
        gamma, ridge, rows, weight = arguments
        model = kgpu.GDA(kgpu.RBF(gamma), ridge=ridge, basis=basis).fit(rows, Y, sample_weight=weight)
        return (model.decision_function(NEW) ** 2).mean()

    assert_gradient(loss, (0.3, 1e-2, X, np.linspace(0.5, 2, 60)), rtol=1e-4)


@pytest.mark.parametrize("kernel", [KERNEL, kgpu.Linear()], ids=type)
def test_the_temperature_at_a_weight_of_zero(kernel):
    way = 1.0 * (np.arange(60) == 3)

    def loss(weight):
        return (kgpu.GDA(kernel, ridge=0.01).fit(X, Y, sample_weight=weight).predict_proba(NEW) ** 2).sum()

    expected = (loss(1 - way + 1e-6 * way) - loss(1 - way)) / 1e-6
    assert_close(jax.grad(loss)(1 - way)[3], expected, rtol=1e-3)


def test_rounding_does_not_choose_among_ridges_that_all_interpolate():
    rows, y = blobs(60, 40, classes=3, spread=0.05)
    ridges = {
        float(kgpu.GDA(kgpu.RBF(1.0)).fit(np.roll(rows, by, 0), np.roll(y, by)).ridge) for by in range(6)
    }
    assert len(ridges) == 1
    assert ridges.pop() > 1e-9
