"""`bench compile`: whether the main programs compile for each card. Nothing is run."""

import functools

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

import kgpu
from bench.launches.cards import CARDS, HOPPER, as_on, capacity, compile_for
from bench.launches.fits import ENVIRONMENT, require_plugin
from bench.launches.hlo import parse
from bench.launches.work import routine_of
from bench.solvers import SOLVERS
from bench.timing import timed
from bench.worker import Worker, WorkerError

METHODS = ("ADMM", "SMO", "Pallas")
FEATURES = 64


def fitted(solver, X, C):
    return kgpu.SVC(kgpu.RBF(0.1), C, solver=SOLVERS[solver]).fit(X, np.arange(len(X)) % 2)


def fit(solver, X, Cs):
    return fitted(solver, X, Cs[0])


def batch(solver, X, Cs):
    return jax.vmap(lambda C: fitted(solver, X, C).intercept)(Cs)


def gradient(solver, X, Cs):
    return jax.grad(lambda C: fitted(solver, X, C).decision_function(X[:100]).sum())(Cs[0])


def predict(solver, X, Cs):
    rows = np.random.default_rng(0).normal(size=(600, FEATURES))
    return kgpu.SVC().fit(rows, np.arange(len(rows)) % 3).predict(X)


# Each program, and its rows.
PROGRAMS = {
    "fit": (fit, 100_000),
    "batch": (batch, 4000),
    "gradient": (gradient, 4000),
    "predict": (predict, 100_000),
}


def build(name, solver, card):
    function, rows = PROGRAMS[name]
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((rows, FEATURES), (8,))]
    with as_on(card, capacity(card)):
        jaxpr = jax.make_jaxpr(lambda X, Cs: function(solver, X, Cs))(*shapes)
        text = compile_for(card, jaxpr_as_fun(jaxpr), shapes)
    routines = {routine_of(each) for computation in parse(text)[1].values() for each in computation.values()}
    if solver == "Pallas" and name != "predict" and card in HOPPER and "pallas" not in routines:
        raise RuntimeError("the program has no Pallas kernel")


def solver_for(name, card):
    """A Latin square: any two of a program, a solver and a card meet once, in a third of the time for all."""
    if name == "predict":
        return "default"
    return METHODS[([*PROGRAMS].index(name) + [*CARDS].index(card)) % len(METHODS)]


def run(names, folder, peers, cards=tuple(CARDS), solver=None):
    require_plugin()
    print("| program | solver | card | compiles |\n|---|---|---|---|", flush=True)
    is_right = True
    with Worker(environment=ENVIRONMENT) as worker:
        for name in names:
            for card in cards:
                method = solver or solver_for(name, card)
                try:
                    seconds, _ = timed(functools.partial(worker.call, build, name, method, card))
                    outcome = f"in {seconds:.0f} s"
                except WorkerError as error:
                    is_right, outcome = False, f"FAILED: {error}"
                print(f"| {name} | {method} | {card} | {outcome} |", flush=True)
    return is_right
