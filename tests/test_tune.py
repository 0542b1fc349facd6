import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import kgpu
from tests.support import assert_close, blobs

X, y = blobs(120)


def test_it_finds_the_features_that_matter():
    rows = np.random.default_rng(0).normal(size=(1300, 12))
    labels = np.where(rows[:, 0] * rows[:, 1] > 0, "same", "opposite")
    learner = kgpu.SVC(kgpu.RBF(np.full(12, 1 / 12)))
    tuned = kgpu.tune(learner, rows[:300], labels[:300])
    assert tuned.params["gamma"][:2].min() > 5 * tuned.params["gamma"][2:].max()
    assert (
        tuned.model.score(rows[300:], labels[300:])
        > 0.93
        > 0.8
        > learner.fit(rows[:300], labels[:300]).score(rows[300:], labels[300:])
    )
    assert tuned.history["gamma"].shape == (30, 12)
    assert tuned.history["loss"].argmin() == tuned.best_step
    assert tuned.history["C"][tuned.best_step] == tuned.learner.C


def test_the_pull_holds_gammas_together():
    learner = kgpu.SVC(kgpu.RBF(np.full(4, 0.2)))
    held, free = (
        np.log(kgpu.tune(learner, X, y, pull=pull, steps=12).history["gamma"][-1]).std() for pull in (100, 0)
    )
    assert held < free / 3


def test_a_step_follows_the_gradient_in_the_logarithm():
    def loss(labels, decisions):
        return (decisions - 2 * labels + 1) ** 2

    def held_out(C, gamma):
        decisions = kgpu.cross_validate(
            kgpu.SVC(kgpu.RBF(gamma), C, solver=kgpu.SMO(1e-10)), X, y, cv=3
        ).decisions
        return loss(y, decisions).mean()

    tuned = kgpu.tune(kgpu.SVC(C=2), X, y, loss=loss, optimizer=optax.sgd(1.0), steps=2, cv=3)
    start = np.array([2, 1 / (4 * X.var())])
    with jax.enable_x64(True):
        slope = [
            (held_out(*start * np.exp(way)) - held_out(*start / np.exp(way))) / 2e-6
            for way in 1e-6 * np.eye(2)
        ]
    visited = np.log([tuned.history["C"], tuned.history["gamma"]])
    assert_close(visited[:, 0], np.log(start), atol=1e-6)
    assert_close(visited[:, 0] - visited[:, 1], slope, rtol=1e-2)


def test_each_step_starts_from_the_last(monkeypatch):
    fit, steps = kgpu.SVC.fit, []

    def counted(*args, **options):
        steps.append((model := fit(*args, **options)).info.steps)
        return model

    monkeypatch.setattr(kgpu.SVC, "fit", counted)
    kgpu.tune(kgpu.SVC(C=10), X, y, optimizer=optax.sgd(1e-3), steps=2, cv=3)
    assert sum(steps[3:]) < 0.7 * sum(steps[:3])


def test_a_line_search_and_chosen_names():
    tuned = kgpu.tune(
        kgpu.SVC(kgpu.RBF(5.0), C=2), X, y, params=["gamma"], optimizer=optax.lbfgs(), steps=4, cv=3
    )
    assert tuned.learner.C == 2
    assert tuned.history["loss"][-1] < 0.8 * tuned.history["loss"][0]


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_many_classes_and_scaling(multiclass):
    rows, labels = blobs(120, classes=3, spread=0.6)
    tuned = kgpu.tune(
        kgpu.Scaled(kgpu.SVC(kgpu.RBF(8.0), multiclass=multiclass)), 1000 * rows, labels, steps=15, cv=3
    )
    assert tuned.history["score"][tuned.best_step] > tuned.history["score"][0] + 0.1


def layer(params, rows):
    return jnp.tanh(rows @ params["weights"] + params["bias"])[:, params["keep"]]


def test_every_parameter_of_a_composite_kernel():
    params = {
        "weights": np.random.default_rng(0).normal(size=(4, 3)),
        "bias": np.zeros(3),
        "keep": np.arange(2),
    }
    tuned = kgpu.tune(
        kgpu.SVC(2 * kgpu.Warped(kgpu.RBF(), layer, params) + kgpu.Polynomial(2)), X, y, steps=3, cv=3
    )
    assert set(tuned.params) == {"C", "weight", "kernel.gamma", "params", "right.gamma", "coef0"}
    assert (tuned.history["params"]["bias"][-1, :2] != 0).all()
    assert tuned.learner.kernel.right.degree == 2


def test_it_retreats_from_a_step_that_fails():
    tuned = kgpu.tune(kgpu.SVC(), X, y, params="gamma", optimizer=optax.sign_sgd(1e3), steps=3, cv=3)
    assert np.isfinite(tuned.history["loss"]).all()
    assert tuned.model.info.converged


@pytest.mark.parametrize(
    ("learner", "options", "message"),
    [
        (kgpu.SVC(), {"params": ["c"]}, "did you mean 'C'"),
        (kgpu.SVC(kgpu.Polynomial()), {"params": ["degree"]}, "cannot tune 'kernel.degree'"),
        (kgpu.SVC(kgpu.RBF(0)), {"params": ["gamma"]}, "cannot tune"),
        (kgpu.SVC(), {"steps": 0}, "steps must be"),
        (kgpu.SVC(), {"loss": lambda y, decisions: decisions[:2]}, "loss must return"),
        (kgpu.SVC(), {"loss": lambda y, decisions: jnp.log(decisions)}, "not finite"),
    ],
)
def test_bad_input(learner, options, message):
    with pytest.raises(ValueError, match=message):
        kgpu.tune(learner, X, y, cv=3, **options)


def test_a_gamma_that_is_not_tuned_stays_each_fold_s_own():
    rows, cv = X * np.r_[300, np.ones(119)][:, None], [(np.arange(1, 80), np.arange(80, 120))]
    tuned = kgpu.tune(
        kgpu.SVC(C=jnp.array(2)), rows, y, params="C", steps=2, cv=cv, optimizer=optax.adafactor(0.1)
    )
    assert tuned.history["score"][0] == kgpu.cross_validate(kgpu.SVC(C=2), rows, y, cv=cv).scores[0]
    assert tuned.learner.kernel.gamma is None


@pytest.mark.parametrize(
    "optimizer", [optax.lookahead(optax.adam(0.1), 2, 0.5), optax.contrib.sophia(0.1), optax.adam, "adam"]
)
def test_an_optimizer_that_needs_more_than_a_gradient_is_refused_by_name(optimizer):
    with pytest.raises(TypeError, match=r"optimizer must .*optax\.adam"):
        kgpu.tune(kgpu.SVC(), *blobs(120), optimizer=optimizer, steps=2)
