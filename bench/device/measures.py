"""What the workers of `bench device` compute. Without a card they still make a GPU's choices."""

import contextlib
import functools
import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import kgpu
from bench.cases import CASES
from bench.reference import TOL, answer, gap_and_objective
from bench.timing import best_time, timed
from kgpu.core.devices import GPU, choosing
from kgpu.core.pytree import replace
from kgpu.core.threads import count_cores

# The tolerance of a reference's fit.
TIGHT = 1e-6
# A warm call is repeated only while the repeats have taken less than this many seconds.
PATIENCE = 1.0
BATCH = np.geomspace(0.1, 30, 16)

SVMS = {
    "SVC": lambda tol: kgpu.SVC(solver=kgpu.Auto(tol)),
    "ProjectedGradient": lambda tol: kgpu.SVC(solver=kgpu.ProjectedGradient(tol)),
    "NuSVC": lambda tol: kgpu.NuSVC(solver=kgpu.Auto(tol)),
    "SVR": lambda tol: kgpu.SVR(solver=kgpu.Auto(tol)),
    "NuSVR": lambda tol: kgpu.NuSVR(solver=kgpu.Auto(tol)),
    "OneClassSVM": lambda tol: kgpu.OneClassSVM(solver=kgpu.Auto(tol)),
    "Scaled": lambda tol: kgpu.Scaled(kgpu.SVC(solver=kgpu.Auto(tol))),
    "Calibrated": lambda tol: kgpu.Calibrated(kgpu.SVC(solver=kgpu.Auto(tol))),
}
SPECTRAL = {
    "KernelRidge": lambda _: kgpu.KernelRidge(),
    "GDA": lambda _: kgpu.GDA(),
    "KernelPCA": lambda _: kgpu.KernelPCA(n_components=2),
    "KernelRidge, basis": lambda _: kgpu.KernelRidge(kgpu.Linear(), basis=100),
    "KernelPerceptron": lambda _: kgpu.KernelPerceptron(kgpu.RBF(0.5)),
}


class Candidate(NamedTuple):
    """A solver, and the sizes in which it differs from the device's choices."""

    solver: Any = kgpu.Auto()
    sizes: tuple = ()

    @property
    def choices(self):
        return GPU._replace(**dict(self.sizes))


CANDIDATES = {
    **{
        f"ADMM {alone}, {batched}": Candidate(kgpu.ADMM(), (("factored", (alone, batched)),))
        for alone, batched in ((1024, 256), (2048, 512), (4096, 1024))
    },
    **{f"Pallas {block}": Candidate(kgpu.SMO(pallas=True), (("block", block),)) for block in (512, 1024)},
    "SMO": Candidate(kgpu.SMO()),
}


def describe():
    """The default device's platform, and its name."""
    device = jax.devices()[0]
    return device.platform, f"{device.device_kind}, jax {jax.__version__}"


def clock(function, check=None, choices=GPU):
    """Yield the first call's time, the figures of `check(result)`, and the warm time. Return the last."""

    def call():
        return jax.block_until_ready(function())

    with choosing(choices):
        first, result = timed(call)
        yield {"first": first}
        yield from check(result) if check else ()
        del result  # It may fill much of the card.
        yield {"warm": (warm := best_time(call, PATIENCE))}
    return warm


def product(side, dtype):
    with jax.enable_x64(True):
        A = jax.random.normal(jax.random.key(0), (side, side), dtype)
        square = jax.jit(lambda A: jax.lax.dot(A, A, precision="highest"))
        warm = yield from clock(lambda: square(A))
    yield {"note": f"{2 * side**3 / warm / 1e12:.3g} TFLOP/s"}


def bandwidth(entries):
    vector, increment = jnp.zeros(entries, np.float32), jax.jit(lambda vector: vector + 1)
    warm = yield from clock(lambda: increment(vector))
    yield {"note": f"{8 * entries / warm / 1e9:.3g} GB/s, read and written"}


def on_device(work, data):
    """Time `work(X, y)(tol)` with X on the device."""
    X, y, _ = data()
    call = work(jax.device_put(X), y)
    yield from clock(lambda: call(TOL), lambda values: [{"values": np.asarray(values)}])


def in_float64(work, data):
    """The reference for `on_device`."""
    X, y, _ = data()
    with jax.enable_x64(True):
        return np.asarray(work(X.astype(np.float64), y)(TIGHT))


def smooth_values(model, X):
    """A vote between classes would jump where a row is near a boundary."""
    is_vote = model.scheme.pairwise and hasattr(model, "margin")
    return model.pairwise_decisions(X) if is_vote else answer(model, X)


def learner(name, X, y):
    return lambda tol: smooth_values((SVMS | SPECTRAL)[name](tol).fit(X, y), X)


def held_out_loss(C, gamma, tol, X, y):
    model = kgpu.SVC(kgpu.RBF(gamma), C, solver=kgpu.Auto(tol)).fit(X[::2], y[::2])
    return jax.nn.softplus((1 - 2 * y[1::2]) * model.decision_function(X[1::2])).mean()


def batch(is_compiled, X, y):
    losses = jax.vmap(functools.partial(held_out_loss, y=y), (0, None, None, None))
    losses = jax.jit(losses) if is_compiled else losses
    return lambda tol: losses(BATCH, 0.05, tol, X)


def gradient(X, y):
    return lambda tol: jax.grad(held_out_loss, (0, 1))(3.0, 0.05, tol, X, y)


def sweep(X, y):
    grid = {"C": BATCH[::4], "gamma": [0.02, 0.1]}
    return lambda tol: kgpu.sweep(kgpu.SVC(solver=kgpu.Auto(tol)), X, y, grid).scores


def tune(X, y):
    return lambda tol: kgpu.tune(kgpu.SVC(solver=kgpu.Auto(tol)), X, y, cv=2, steps=3).history["loss"]


def note(candidate, X, is_real, outcome):
    text = f"{len(X):,} {'real' if is_real else 'generated'} rows, {outcome}"
    is_idle = getattr(candidate.solver, "pallas", False) and describe()[0] == "cpu"
    return f"{text}, no card, so no Pallas" if is_idle else text


def fit(data, name, candidate):
    """An SVC, checked by its true gap. With the `name` of a large case, that check is on the device.

    Without one it has the default C and gamma, and gives its decision values too.
    """
    X, y, is_real = data()
    C, gamma = (CASES[name].C, CASES[name].gamma if is_real else None) if name else (1.0, None)
    svc, rows = kgpu.SVC(kgpu.RBF(gamma), C, solver=candidate.solver), jax.device_put(X)

    def check(model):
        yield {"note": note(candidate, X, is_real, f"{int(model.info.steps):,} steps")}
        solution = np.asarray(model.support), np.asarray(model.dual_coef), C, float(model.kernel.gamma)
        with jax.enable_x64(True):
            gap = float(gap_and_objective(X.astype(np.float64), y, *solution, jnp if name else np)[0])
        yield {"gap": gap, "right": gap <= 2 * TOL and bool(model.info.converged)}
        if not name:
            yield {"values": np.asarray(smooth_values(model, rows))}

    yield from clock(lambda: svc.fit(rows, y), check, candidate.choices)


def grid_search(data, Cs, gammas, candidate):
    X, y, is_real = data()
    svc, rows = kgpu.SVC(solver=candidate.solver), jax.device_put(X)

    def check(found):
        yield {"note": note(candidate, X, is_real, f"best {found.best_score:.4f}")}
        yield {"right": bool(found.converged.all())}

    yield from clock(lambda: kgpu.sweep(svc, rows, y, {"C": Cs, "gamma": gammas}), check, candidate.choices)


def compile_together(measures, candidates):
    """Compile each measure for each candidate, side by side, by fits of one step."""

    def first_call(measure, candidate):
        hasty = candidate._replace(solver=replace(candidate.solver, max_steps=1))
        with contextlib.closing(measure(hasty)) as figures:
            next(figures)

    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(count_cores()) as pool:
        pairs = zip(*itertools.product(measures, candidates), strict=True)
        yield {"first": timed(lambda: list(pool.map(first_call, *pairs)))[0]}
