"""The table of `bench launches`. Each row is counted in a process of its own."""

__lazy_modules__ = ["sklearn.model_selection"]

import importlib.util

import numpy as np
from sklearn.model_selection import StratifiedKFold

import kgpu
from bench import sweeps
from bench.cases import GENERATED, HEADLINE, LARGE
from bench.launches import model
from bench.launches.cards import CARDS, as_on, capacity
from bench.launches.record import recording, total_cost
from bench.solvers import SOLVERS
from bench.worker import Worker, WorkerError
from kgpu.core.devices import budget_of
from kgpu.core.host_memory import host_capacity

FITS = HEADLINE | {"codrna-all": LARGE["codrna-all"]} | GENERATED
GRIDS = {f"{name}-grid": sweeps.GRIDS[name] for name in ("spambase", "spambase-part")}
# So that the plugin looks for no card, and leaves alone one that is there.
ENVIRONMENT = {"JAX_PLATFORMS": "cpu"}


def require_plugin():
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise SystemExit('this needs JAX\'s CUDA plugin, though no card: pip install -e ".[cross-compile]"')


def fit(name, folder, solver):
    """Whether a case converges."""
    if grid := GRIDS.get(name):
        X, y = grid.load(folder)
        values = {"C": grid.Cs, "gamma": grid.gammas}
        folds = list(StratifiedKFold(sweeps.FOLDS, shuffle=True, random_state=0).split(X, y))
        return kgpu.sweep(kgpu.SVC(solver=SOLVERS[solver]), X, y, values, cv=folds).converged
    case = FITS[name]
    return (
        kgpu.SVC(kgpu.RBF(case.gamma), case.C, solver=SOLVERS[solver]).fit(*case.load(folder)).info.converged
    )


def count(name, folder, solver, card):
    """A case's cost, its memory budget, and whether it converged."""
    with as_on(card, min(capacity(card), host_capacity())), recording() as programs:
        converged = bool(np.all(fit(name, folder, solver)))
        return total_cost(programs, card), budget_of(None), converged


def run(names, folder, peers, cards=tuple(CARDS), solver="default"):
    require_plugin()
    print(f"Solver: {solver}. The budget is the card's default, or less if this machine has less memory.\n")
    print(
        "| case | card | budget, GB | calls | launches | in libraries | waits | Pallas steps | GB moved "
        "| GFLOP: float32 | float64 | modelled ms: launches | waits | kernels | in all |"
    )
    print("|---|---|" + "--:|" * 13, flush=True)
    is_right = True
    for name in names:
        for card in cards:
            try:
                with Worker(environment=ENVIRONMENT) as worker:
                    cost, budget, converged = worker.call(count, name, folder, solver, card)
            except WorkerError as error:
                converged, cells = False, [f"FAILED: {error}"]
            else:
                cells = _cells(cost, budget)
                cells[-1] += "" if converged else " NOT CONVERGED"
            is_right &= converged
            print(f"| {' | '.join([name, card, *cells])} |", flush=True)
    print(f"\n{model.assumptions(cards)}")
    return is_right


def _cells(cost, budget):
    counts = cost.calls, cost.launches, cost.library_launches, cost.waits, cost.pallas_steps
    return [
        f"{budget / 1e9:.1f}",
        *(f"{each:,.0f}" for each in counts),
        *(f"{each / 1e9:,.2f}" for each in (cost.bytes, cost.float32, cost.float64)),
        *(f"{1e3 * each:,.1f}" for each in (*cost.seconds, sum(cost.seconds))),
    ]
