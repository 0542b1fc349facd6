"""Everything that depends on the device, in one run: its rates, and each learner's answers and times.

Each part has a process of its own, so that a failure loses only that part. Answers are checked against a
tight float64 fit on the CPU, or by their true gap. On a CPU it makes a GPU's choices, at small sizes.
"""

import functools
import json
import subprocess
import sys
import time
import traceback
from pathlib import Path

import numpy as np

from bench import sweeps
from bench.cases import CASES, generated
from bench.worker import timed

OUT = Path("device.json")
# All parts together, and any one of them.
SECONDS, PART_SECONDS = 580, 150
# How far decision values may be from float64's, relative to the largest; gradients; a fold's score, in rows.
VALUES, GRADIENTS, ROWS = 5e-3, 1e-2, 3
# Stand-ins of the same shape for the large cases, where the data folder lacks them: rows, features, classes.
LARGE = {"a9a": (32_561, 123, 2), "mnist": (60_000, 784, 10), "codrna-all": (331_152, 8, 2)}
# Without an accelerator, there are this many times fewer rows.
SHRINK = 32


def is_cpu():
    import jax

    return jax.default_backend() == "cpu"


def clock(function):
    """The first call's time, the best of two more, and the result."""
    import jax

    (first, result), *again = (timed(lambda: jax.block_until_ready(function())) for _ in range(3))
    return {"first": first, "warm": min(seconds for seconds, _ in again)}, result


def against_float64(function, X, limit, scale=None):
    """Time `function(X, tol)` with X on the device, and compare it with a tight fit on the CPU."""
    import jax

    from kgpu.core.devices import CPU, choosing

    on_device = jax.device_put(X)
    times, found = clock(lambda: function(on_device, 1e-3))
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(True), choosing(CPU):
        expected = np.asarray(function(X.astype(np.float64), 1e-6))
    error = np.abs(np.asarray(found) - expected).max() / (scale or np.abs(expected).max())
    return times | {"error": float(error), "right": bool(error <= limit)}


def medium(classes):
    X, y = generated(4000 // (SHRINK if is_cpu() else 1), 20, classes, 0.8)(None)
    return X.astype(np.float32), y


def rates(folder):
    import jax

    side, entries = (512, 1 << 22) if is_cpu() else (8192, 1 << 29)

    def product(dtype):
        with jax.enable_x64(True):
            A = jax.random.normal(jax.random.key(0), (side, side), dtype)
            times = clock(functools.partial(jax.jit(lambda A: jax.lax.dot(A, A, precision="highest")), A))[0]
        return times | {"note": f"{2 * side**3 / times['warm'] / 1e12:.3g} TFLOP/s"}

    def copy():
        vector = jax.random.normal(jax.random.key(0), (entries,))
        times = clock(functools.partial(jax.jit(lambda vector: vector + 1), vector))[0]
        return times | {"note": f"{8 * entries / times['warm'] / 1e9:.3g} GB/s, read and written"}

    yield "device", lambda: {"note": f"{jax.devices()[0].device_kind}, jax {jax.__version__}"}
    yield "float32 product", functools.partial(product, np.float32)
    yield "float64 product", functools.partial(product, np.float64)
    yield "bandwidth", copy


def learners(is_spectral, folder):
    import kgpu
    from kgpu.selection.study import decisions_of

    X, y = medium(3)
    svms = {
        "SVC": lambda tol: kgpu.SVC(solver=kgpu.SMO(tol)),
        "ProjectedGradient": lambda tol: kgpu.SVC(solver=kgpu.ProjectedGradient(tol)),
        "NuSVC": lambda tol: kgpu.NuSVC(solver=kgpu.SMO(tol)),
        "SVR": lambda tol: kgpu.SVR(solver=kgpu.SMO(tol)),
        "NuSVR": lambda tol: kgpu.NuSVR(solver=kgpu.SMO(tol)),
        "OneClassSVM": lambda tol: kgpu.OneClassSVM(solver=kgpu.SMO(tol)),
        "Scaled": lambda tol: kgpu.Scaled(kgpu.SVC(solver=kgpu.SMO(tol))),
        "Calibrated": lambda tol: kgpu.Calibrated(kgpu.SVC(solver=kgpu.SMO(tol))),
    }
    spectral = {
        "KernelPerceptron": lambda _: kgpu.KernelPerceptron(kgpu.RBF(0.5)),
        "KernelRidge": lambda _: kgpu.KernelRidge(),
        "GDA": lambda _: kgpu.GDA(),
        "KernelPCA": lambda _: kgpu.KernelPCA(n_components=2),
        "KernelRidge, basis": lambda _: kgpu.KernelRidge(kgpu.Linear(), basis=100),
    }

    def values(make, X, tol):
        model = make(tol).fit(X, y)
        smooth = model.pairwise_decisions if model.scheme.pairwise and hasattr(model, "margin") else None
        found = smooth(X) if smooth else decisions_of(model, X)
        return abs(found) if isinstance(model, kgpu.PCAModel) else found  # An axis has either sign.

    for name, make in (spectral if is_spectral else svms).items():
        yield name, functools.partial(against_float64, functools.partial(values, make), X, VALUES)


def transforms(folder):
    import jax

    import kgpu

    (X, y), Cs = medium(2), np.geomspace(0.1, 30, 16)

    def loss(C, gamma, X, tol):
        model = kgpu.SVC(kgpu.RBF(gamma), C, solver=kgpu.SMO(tol)).fit(X[::2], y[::2])
        return jax.nn.softplus((1 - 2 * y[1::2]) * model.decision_function(X[1::2])).mean()

    def sweep(X, tol):
        return kgpu.sweep(kgpu.SVC(solver=kgpu.SMO(tol)), X, y, {"C": Cs[::4], "gamma": [0.02, 0.1]}).scores

    def tune(X, tol):
        return kgpu.tune(kgpu.SVC(solver=kgpu.SMO(tol)), X, y, cv=2, steps=3).history["loss"]

    batch, slope = jax.vmap(loss, (0, None, None, None)), jax.grad(loss, (0, 1))
    compiled = jax.jit(batch)
    yield "vmap, 16 C", lambda: against_float64(lambda X, tol: batch(Cs, 0.05, X, tol), X, VALUES)
    yield "jit(vmap)", lambda: against_float64(lambda X, tol: compiled(Cs, 0.05, X, tol), X, VALUES)
    yield "grad", lambda: against_float64(lambda X, tol: slope(3.0, 0.05, X, tol), X, GRADIENTS)
    yield "sweep, 4 x 2 x 5", lambda: against_float64(sweep, X, ROWS, scale=5 / len(X))
    yield "tune, 3 steps", lambda: against_float64(tune, X, GRADIENTS)


def true_gap(X, y, model, C):
    import jax.numpy as jnp

    from bench.reference import gap_and_objective
    from kgpu.core.scope import float64_scope

    with float64_scope():
        return gap_and_objective(X, y, model.support, model.dual_coef, C, model.kernel.gamma, jnp)[0]


def large(pallas, folder):
    import jax

    import kgpu

    def fit(name):
        case, (rows, *shape) = CASES[name], LARGE[name]
        try:
            (X, y), gamma, note = case.load(folder or ""), case.gamma, ""
        except FileNotFoundError:
            (X, y), gamma, note = generated(rows, *shape, 0.6)(None), None, "generated stand-in; "
        X, y = (part[:: SHRINK if is_cpu() else 1] for part in (X.astype(np.float32), y))
        learner = kgpu.SVC(kgpu.RBF(gamma), case.C, solver=kgpu.SMO(pallas=pallas))
        times, model = clock(functools.partial(learner.fit, jax.device_put(X), y))
        gap = float(true_gap(X.astype(np.float64), y, model, case.C))
        note += f"{len(X):,} rows, {model.info.steps:,} steps"
        return times | {"error": gap, "right": gap <= 2e-3, "note": note}

    def sweep():
        X, y, grid = spambase(folder)
        learner, axes = kgpu.SVC(solver=kgpu.SMO(pallas=pallas)), {"C": grid.Cs, "gamma": grid.gammas}
        times, found = clock(functools.partial(kgpu.sweep, learner, jax.device_put(X), y, axes))
        return times | {"right": bool(found.converged.all()), "note": f"best {found.best_score:.4f}"}

    yield from ((name, functools.partial(fit, name)) for name in LARGE)
    yield "spambase grid", sweep


def spambase(folder):
    grid = sweeps.GRIDS["spambase"]
    try:
        X, y = grid.load(folder or "")
    except FileNotFoundError:
        X, y = generated(4601, 57, 2, 0.8)(None)
    return *(part[:: SHRINK if is_cpu() else 1] for part in (X.astype(np.float32), y)), grid


def torchkm(folder):
    from kgpu.core.folds import make_folds

    def sweep():
        X, y, grid = spambase(folder)
        seconds, scores = timed(sweeps.with_torchkm(grid, X, y, make_folds(sweeps.FOLDS, X, y, y, None, 0)))
        return {"first": seconds, "note": f"best {scores.max():.4f}"}

    yield "spambase grid", sweep


PARTS = {
    "rates": rates,
    "large": functools.partial(large, False),
    "svms": functools.partial(learners, False),
    "spectral": functools.partial(learners, True),
    "transforms": transforms,
    "pallas": functools.partial(large, True),
    "torchkm": torchkm,
}


def measure(part, folder):
    """Print a line of JSON for each row."""
    from kgpu.core.devices import GPU, choosing

    with choosing(GPU):
        for name, work in PARTS[part](folder):
            try:
                row = work()
            except Exception as error:
                traceback.print_exc()
                row = {"right": False, "note": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
            print(json.dumps({"part": part, "name": name} | row), flush=True)


def run(names, folder, peers):
    rows, end = [], time.monotonic() + SECONDS
    print("| part | case | first, s | warm, s | error | right | note |\n|---|---|--:|--:|--:|---|---|")
    for part in (name for name in names if name != "torchkm" or name in peers):
        command, limit = (
            [sys.executable, "-m", "bench.device", part, str(folder or "")],
            end - time.monotonic(),
        )
        try:
            done = subprocess.run(command, stdout=subprocess.PIPE, timeout=max(min(limit, PART_SECONDS), 0))
            output, failure = done.stdout, done.returncode and f"exit status {done.returncode}"
        except subprocess.TimeoutExpired as late:
            output, failure = late.stdout or b"", "out of time"
        found = [json.loads(line) for line in output.splitlines() if line.startswith(b"{")]
        for row in found + [{"part": part, "name": "the rest", "right": False, "note": failure}] * bool(
            failure
        ):
            numbers = (f"{row[key]:.3g}" if key in row else "" for key in ("first", "warm", "error"))
            verdict = {True: "yes", False: "NO", None: ""}[row.get("right")]
            print(
                "|", " | ".join([part, row["name"], *numbers, verdict, row.get("note", "")]), "|", flush=True
            )
            rows.append(row)
        OUT.write_text(json.dumps(rows, indent=1))
    return all(row.get("right", True) for row in rows)


if __name__ == "__main__":
    measure(*sys.argv[1:])
