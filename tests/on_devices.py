"""Checks that need four devices: `python -m tests.on_devices`, or with `ADDRESS RANK` as one of two hosts."""

import sys

import jax
import numpy as np

import kgpu
from kgpu.solvers import driver
from tests.support import assert_close, blobs, rbf, true_gap

hosts = 2 if sys.argv[1:] else 1
jax.config.update("jax_num_cpu_devices", 4 // hosts)
jax.config.update("jax_disable_most_optimizations", True)
if hosts > 1:
    jax.distributed.initialize(sys.argv[1], hosts, int(sys.argv[2]), cluster_detection_method="deactivate")
mesh = jax.make_mesh((4,), ("data",))


def shared(array):
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def fit_and_watch(learner, X, y):
    """The model, and the bytes that one device needs for the solver's program."""
    calls, advance = [], driver.advance

    def watch(*args):
        calls.append(jax.jit(advance.__wrapped__, static_argnums=0).lower(*args) if not calls else None)
        return advance(*args)

    driver.advance = watch
    model = learner.fit(X, y)
    driver.advance = advance
    program = calls[0].compile()
    assert "all-gather" not in program.as_text()
    return model, program.memory_analysis().argument_size_in_bytes


def check_one_large_fit():
    X, y = blobs(3000, 400, spread=0.3)
    X, learner = X.astype(np.float32), kgpu.SVC(C=3)
    # Sorted by class, so that the devices have unlike shares.
    X, y = X[np.argsort(y)], np.sort(y)
    model, held = fit_and_watch(learner, shared(X), shared(y.astype(np.int32)))
    # A quarter of the rows, twice: as they are, and centred.
    assert held < 0.7 * X.nbytes
    alone = learner.fit(X, y)
    assert_close(model.kernel.gamma, alone.kernel.gamma, rtol=1e-12)
    assert true_gap(model, rbf(X, X, model.kernel.gamma), y, 3) <= 2e-3
    assert_close(model.info.objective, alone.info.objective, rtol=1e-5)
    decisions = model.decision_function(shared(X[::25]))
    assert_close(decisions, alone.decision_function(X[::25]), atol=3e-3)
    assert (model.predict(shared(X[::25])) == alone.predict(X[::25])).all()
    if hosts == 1:
        assert [shard.data.shape for shard in decisions.addressable_shards] == [(30,)] * 4


def check_a_sweep(X, y):
    grid = {"C": [0.1, 1, 10], "gamma": [0.1, 1]}
    alone, found = (
        kgpu.sweep(kgpu.SVC(solver=kgpu.SMO(1e-7)), X, y, grid, cv=2, mesh=each) for each in (None, mesh)
    )
    assert_close(found.scores, alone.scores)
    assert (found.support == alone.support).all()
    assert found.best_params == alone.best_params


def check_other_ways_in(X, y):
    learner = kgpu.Scaled(kgpu.SVC(kgpu.Linear(), solver=kgpu.SMO(1e-7)))
    expected = learner.fit(X, y).decision_function(X)
    with jax.set_mesh(mesh):
        assert_close(learner.fit(shared(X), y).decision_function(shared(X)), expected, atol=1e-4)
        traced = jax.jit(lambda X, y: learner.fit(X, y, classes=[0, 1]).decision_function(X))
        assert_close(traced(shared(X), shared(y.astype(np.int32))), expected, atol=1e-4)


def check_batches_and_gradients_across_devices(X, y):
    def loss(C, rows):
        return (kgpu.SVC(kgpu.RBF(0.3), C).fit(X, y).decision_function(rows) ** 2).mean()

    def averaged(C, rows):
        return jax.lax.pmean(loss(C, rows), "data")

    mapped = jax.shard_map(averaged, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    with jax.set_mesh(mesh):
        found = jax.jit(jax.grad(mapped))(2.0, shared(X[:8]))
    assert_close(found, jax.grad(loss)(2.0, X[:8]), rtol=1e-3)
    Cs = np.array([0.5, 1, 2, 4], np.float32)
    assert_close(jax.vmap(lambda C: loss(C, X))(shared(Cs)), [loss(C, X) for C in Cs], rtol=1e-5)


check_one_large_fit()
X, y = blobs(120)
check_a_sweep(X, y)
if hosts == 1:
    check_other_ways_in(X.astype(np.float32), y)
    check_batches_and_gradients_across_devices(X.astype(np.float32), y)
print("all right")
