"""Nothing that a caller holds can change a learner or a model, and a forked process never hangs."""

import os
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest

import kgpu
from tests.support import assert_close, blobs

X, y = blobs(120)


def spoil(tree):
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, np.ndarray) and leaf.flags.writeable:
            leaf[...] = 0


@pytest.mark.parametrize("kernel", [kgpu.Linear(), kgpu.RBF(np.full(4, 0.3))], ids=["linear", "rbf"])
def test_what_a_model_shows_cannot_change_it(kernel):
    model, same = (kgpu.SVC(kernel).fit(X, np.arange(120) % 3) for _ in range(2))
    for name in "support_vectors", "dual_coef", "intercept", "coef", "classes":
        if hasattr(model, name):
            array = getattr(model, name)
            array *= 10
    spoil([model.support, model.present, model.kernel])
    assert (model.decision_function(X) == same.decision_function(X)).all()
    assert (model.support == same.support).all()


def bump(params, x, z):
    return jax.numpy.exp(-params["gamma"] * ((x - z) ** 2).sum())


def test_a_kernels_collections_cannot_change_a_model():
    model = kgpu.SVC(kgpu.Custom(bump, {"gamma": 0.3})).fit(X, y)
    model.kernel.params["gamma"] = 30.0
    assert model.kernel.params == {"gamma": 0.3}


@pytest.mark.parametrize(
    "weights", [{0: 1.0, 1: 3.0}, [1.0, 3.0], np.array([1.0, 3.0]), pd.Series([1.0, 3.0])]
)
def test_a_learner_keeps_the_values_that_it_was_given(weights):
    gamma = np.full(4, 0.3)
    learner = kgpu.SVC(kgpu.RBF(gamma), class_weight=weights)
    before = learner.fit(X, y).decision_function(X)
    weights[1], gamma[0] = 100.0, 100.0
    assert (learner.fit(X, y).decision_function(X) == before).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("by", [0, 1], ids=["C", "X"])
def test_a_model_from_a_gradient_owns_its_rows(dtype, by):
    def loss(C, rows):
        model = kgpu.SVC(kgpu.RBF(0.3), C=C).fit(rows, y)
        return model.info.objective, model

    rows = X.astype(dtype)
    model = jax.grad(loss, by, has_aux=True)(1.0, rows)[1]
    rows[:] = 0
    assert_close(model.decision_function(X), loss(1.0, X)[1].decision_function(X), atol=5e-3)


def test_a_pullback_does_not_follow_later_changes_to_the_rows():
    def total(C):
        return kgpu.SVC(kgpu.RBF(0.3), C=C).fit(rows, y).decision_function(rows).sum()

    rows = X.copy()
    expected, pull_back = jax.grad(total)(1.0), jax.vjp(total, 1.0)[1]
    rows[:] = 0
    assert_close(pull_back(np.float32(1))[0], expected, rtol=1e-6)


FORKING = """
import os, signal, numpy as np, kgpu

X = np.random.default_rng(0).normal(size=(1000, 4))
y = X[:, 0] * X[:, 1] > 0

def in_child(work):
    if os.fork() == 0:
        signal.alarm(120)
        try:
            print(work(), flush=True)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

in_child(lambda: kgpu.SVC().fit(X[:120], y[:120]).info.converged)
model, other = (kgpu.SVC(kernel).fit(X[:120], y[:120]) for kernel in (kgpu.RBF(), kgpu.Laplacian()))
expected = model.decision_function(X)
in_child(lambda: abs(model.decision_function(X) - expected).max() < 1e-9)
for work in lambda: kgpu.SVC().fit(X, y), lambda: other.predict(X), lambda: kgpu.RBF()(X):
    in_child(work)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_process_gives_a_result_or_names_the_fork():
    lines = subprocess.run([sys.executable, "-c", FORKING], check=True, capture_output=True, text=True).stdout
    before_jax, predicted, *refusals = lines.splitlines()
    assert before_jax == predicted == "True"
    assert len(refusals) == 3
    assert all("forked" in line and "spawn" in line for line in refusals)
