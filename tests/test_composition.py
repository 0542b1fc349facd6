"""`jit`, `vmap`, `grad` and `jvp` in every order give what a loop gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kgpu
from tests.support import assert_close, blobs

TIGHT = kgpu.SMO(tol=1e-10)
(X, y), NEW = blobs(60, classes=3), blobs(9, seed=1)[0]
CS, GAMMAS = jnp.array([0.5, 2.0, 8.0]), jnp.array([0.1, 0.4])
either_way = pytest.mark.parametrize("compiled", [lambda function: function, jax.jit], ids=["eager", "jit"])


def fit(C, gamma, rows=X, labels=y, weight=None):
    return kgpu.SVC(kgpu.RBF(gamma), C, solver=TIGHT).fit(
        rows, labels, sample_weight=weight, classes=range(3)
    )


def loss(C, gamma):
    return jnp.sin(fit(C, gamma).pairwise_decisions(NEW)).sum()


@either_way
def test_a_nested_grid_is_a_stack_of_models(compiled):
    models = compiled(jax.vmap(jax.vmap(fit, (None, 0)), (0, None)))(CS, GAMMAS)
    assert models.info.converged.shape == (3, 2)
    apply = compiled(
        jax.vmap(jax.vmap(lambda model: (model.decision_function(NEW), model.score(X, y), model.margin)))
    )
    loop = [[fit(C, gamma) for gamma in GAMMAS] for C in CS]
    for result, method in zip(
        apply(models),
        (lambda m: m.decision_function(NEW), lambda m: m.score(X, y), lambda m: m.margin),
        strict=True,
    ):
        assert_close(result, [list(map(method, row)) for row in loop], atol=1e-5)


@either_way
def test_whole_data_sets_labels_and_weights(compiled):
    rows, labels = (
        np.stack(part) for part in zip(*(blobs(60, classes=3, seed=seed) for seed in range(3)), strict=True)
    )
    weights = np.random.default_rng(0).integers(3, size=(60, 3)).astype(float)
    decide = lambda *data: fit(2.0, None, *data).decision_function(NEW)  # noqa: E731
    batched = compiled(jax.vmap(decide, (0, 0, 1)))(rows, labels, weights)
    assert_close(batched, [decide(*data) for data in zip(rows, labels, weights.T, strict=True)], atol=1e-4)


@either_way
def test_one_bad_member_spoils_no_other(compiled):
    models = compiled(jax.vmap(fit, (0, None)))(jnp.array([1.0, -1.0, 2.0]), 0.3)
    assert list(models.info.status) == [0, kgpu.Status.INVALID_INPUT, 0]
    assert_close(models.intercept[2], fit(2.0, 0.3).intercept, atol=1e-6)


def test_every_order_of_vmap_and_derivative(x64):
    expected = np.array([jax.grad(loss, (0, 1))(C, 0.4) for C in CS])
    over_C = jax.vmap(jax.grad(loss, (0, 1)), (0, None))
    for result in over_C(CS, 0.4), jax.jit(over_C)(CS, 0.4):
        assert_close(np.transpose(result), expected, rtol=1e-4)
    by_C, by_gamma = jax.grad(lambda *args: jax.vmap(loss, (0, None))(*args).sum(), (0, 1))(CS + 0.0, 0.4)
    assert_close([*by_C, by_gamma], [*expected[:, 0], expected[:, 1].sum()], rtol=1e-4)
    assert_close(jax.jacfwd(loss, (0, 1))(2.0, 0.4), expected[1], rtol=1e-4)


def test_grad_from_outside_jit_scan_and_checkpoint():
    def total(gamma):
        return jax.lax.map(
            jax.checkpoint(lambda C: jax.jit(jax.vmap(loss, (0, None)))(C, gamma)), CS[:, None]
        ).sum()

    assert_close(jax.grad(total)(0.4), sum(jax.grad(loss, 1)(C, 0.4) for C in CS), rtol=1e-4)


def test_a_derivative_tightens_the_fit_even_from_outside_jit():
    gap = jax.jit(lambda C: (C, kgpu.SVC(C=C).fit(X, y).info.gap))
    assert jax.grad(gap, has_aux=True)(5.0)[1] <= 1e-6 < gap(5.0)[1]


def test_second_derivatives():
    slope = jax.grad(lambda point: loss(*point))
    point = np.array([2.0, 0.4])
    with jax.enable_x64(True):
        expected = [np.asarray(slope(point + way) - slope(point - way)) / 2e-4 for way in 1e-4 * np.eye(2)]
    assert_close(jax.hessian(lambda point: loss(*point))(point), expected, rtol=1e-2)
    assert_close(jax.grad(lambda point: slope(point)[1])(point), expected[1], rtol=1e-2)


@either_way
def test_a_model_row_by_row(compiled):
    model = kgpu.Scaled(kgpu.SVC()).fit(X, y == 0)
    one = lambda row: model.decision_function(row[None])[0]  # noqa: E731
    assert_close(compiled(jax.vmap(one))(NEW), model.decision_function(NEW), atol=1e-6)
    with jax.enable_x64(True):
        slopes = [
            np.asarray(model.decision_function(NEW + way) - model.decision_function(NEW - way)) / 2e-6
            for way in 1e-6 * np.eye(4)
        ]
    assert_close(compiled(jax.vmap(jax.grad(one)))(NEW), np.transpose(slopes), atol=1e-5)


def test_outside_jit_nothing_compiles_twice(compilations):
    for scale in 1.0, 3.0:
        compilations.clear()
        jax.vmap(jax.value_and_grad(loss, (0, 1)), (0, None))(CS * scale, 0.2 * scale)
    assert compilations == []


def test_an_empty_batch():
    assert jax.vmap(loss, (0, None))(CS[:0], 0.4).shape == (0,)


def test_a_gradient_lowers_for_cuda_and_exports():
    function = jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (0, None)))
    text = function.trace(CS, 0.4).lower(lowering_platforms=("cuda",)).as_text()
    assert all("HIGHEST" in line for line in text.splitlines() if "dot_general" in line)
    assert "callback" not in text
    model = fit(1.0, 0.4)
    exported = jax.export.export(jax.jit(model.decision_function))(NEW.astype(np.float32))
    assert_close(exported.call(NEW.astype(np.float32)), model.decision_function(NEW), atol=1e-5)
