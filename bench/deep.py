"""A deep kernel on a task made to need one: the class is the XOR of two directions hidden among 20."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import kgpu

FEATURES, HIDDEN, LATENT = 20, 8, 4


def network(params, X):
    return jnp.tanh(X @ params["first"]) @ params["second"]


def accuracies(rows=1000, steps=100, seed=0):
    """On new rows: the best plain RBF of a grid, and a network inside `Warped` trained through the fit."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows + 2000, FEATURES))
    y = (X @ np.linalg.qr(random.normal(size=(FEATURES, 2)))[0]).prod(axis=1) > 0
    (X, X_test), (y, y_test) = np.split(X, [rows]), np.split(y, [rows])
    plain = kgpu.sweep(
        kgpu.SVC(), X, y, {"C": 4.0 ** np.arange(-1, 5), "gamma": 4.0 ** np.arange(-5, 1)}
    ).best_model

    def learner(params):
        return kgpu.SVC(kgpu.Warped(kgpu.RBF(0.5), network, params))

    def loss(params, train, test):
        decisions = learner(params).fit(X[train], y[train]).decision_function(X[test])
        return jax.nn.softplus(np.where(y[test], -2, 2) * decisions).mean()

    params = {
        "first": 0.07 * random.normal(size=(FEATURES, HIDDEN)),
        "second": random.normal(size=(HIDDEN, LATENT)) / HIDDEN**0.5,
    }
    optimizer = optax.adamw(0.02, weight_decay=0.3)
    state = optimizer.init(params)
    for _ in range(steps):
        updates, state = optimizer.update(
            jax.grad(loss)(params, *np.split(random.permutation(rows), 2)), state, params
        )
        params = optax.apply_updates(params, updates)
    return plain.score(X_test, y_test), learner(params).fit(X, y).score(X_test, y_test)
