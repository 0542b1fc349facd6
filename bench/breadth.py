"""Every learner, kernel family and interface at three sizes, beside the fastest peer, on generated data.

`learners`, `kernels` and `interfaces` each vary one thing about a plain RBF `SVC`. `svms-ROWS` and
`others-ROWS` cross them, and the largest takes hours. A peer stands in for `vmap` with a loop, and
for `grad` with two more fits. `race` says how slow peers are spared some of that.
"""

__lazy_modules__ = ["scipy.spatial.distance", "sklearn.metrics.pairwise", "sklearn.model_selection"]

import contextlib
import importlib
import itertools
import warnings
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import laplacian_kernel
from sklearn.model_selection import GridSearchCV

from bench.cases import generated
from bench.libraries import MODULES, fastest_input, load
from bench.reference import answer
from bench.timing import best_time, timed
from bench.worker import Worker

SIZES = (200, 5000, 50_000)
# Methods that hold the whole matrix stop here, and so does the perceptron.
MOST_ROWS = 5000
FEATURES, QUERIES, BATCH = 12, 100, 4
LEARNERS = (
    "SVC",
    "NuSVC",
    "SVR",
    "NuSVR",
    "OneClassSVM",
    "KernelRidge",
    "KernelPCA",
    "GDA",
    "KernelPerceptron",
)
KERNELS = ("rbf", "linear", "poly", "sigmoid", "laplacian")
INTERFACES = ("plain", "jit", "vmap", "grad", "sweep", "sklearn")
# The least correlation between two libraries' answers that counts as agreement.
LEAST_AGREEMENT = 0.999
# A peer is slow if its plain fit takes this many seconds.
SLOW = 2.0
# How many of a peer's plain fits stand in for an interface.
FITS = {"jit": 1, "sklearn": 1, "grad": 3}


class Cell(NamedTuple):
    rows: int
    learner: str = "SVC"
    kernel: str = "rbf"
    interface: str = "plain"
    classes: int = 2
    rare: bool = False  # 1% positives
    C: float = 1.0
    gamma: float = 1 / FEATURES
    solver: str = "SMO"

    def __str__(self):
        changed = [name for name in self._fields[4:] if getattr(self, name) != self._field_defaults[name]]
        return ", ".join([*self[1:4], *(f"{name}={getattr(self, name)}" for name in changed)])

    @property
    def exists(self):
        is_spectral = self.learner in ("KernelRidge", "KernelPCA", "GDA")
        is_bounded = is_spectral or self.kernel == "laplacian" or self.learner == "KernelPerceptron"
        lacks = {
            "grad": self.learner == "KernelPerceptron",
            "sweep": self.learner in ("OneClassSVM", "KernelPCA"),
            "sklearn": self.learner in ("KernelRidge", "KernelPCA"),
        }
        return not lacks.get(self.interface) and (self.rows <= MOST_ROWS or not is_bounded)

    def data(self):
        X, y = generated(self.rows, FEATURES, 100 if self.rare else self.classes, 0.5)(None)
        if self.learner in ("SVR", "NuSVR", "KernelRidge"):
            return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + np.random.default_rng(0).normal(
                size=len(X)
            ) / 10
        if self.kernel == "precomputed":
            return np.exp(-self.gamma * cdist(X, X, "sqeuclidean")), y
        # About the origin, the one-class problem of the linear kernel has w = 0.
        X = X + 3 if (self.learner, self.kernel) == ("OneClassSVM", "linear") else X
        return X, (y == y[0]).astype(int) if self.rare else y

    def rows_at(self, X, gamma):
        """The linear kernel has no gamma, so the rows take its place."""
        return X * (gamma / self.gamma) ** 0.5 if self.kernel == "linear" else X

    def options(self):
        return {
            "SVC": {"C": self.C},
            "NuSVC": {"nu": 0.6 if self.kernel == "linear" else 0.3},
            "OneClassSVM": {"nu": 0.1},
            "KernelPCA": {"n_components": 2},
        }.get(self.learner, {})


def cells(sizes=SIZES, **choices):
    return [
        Cell(rows, **dict(zip(choices, values, strict=True)))
        for values in itertools.product(*choices.values())
        for rows in sizes
    ]


GROUPS = {
    "learners": cells(learner=LEARNERS),
    "kernels": cells(kernel=KERNELS[1:]),
    "interfaces": cells(interface=INTERFACES[1:]),
    "special": [
        *cells(SIZES[:2], interface=["one row", "one row, sklearn", "GridSearchCV"]),
        *cells(SIZES[1:], classes=[100]),
        *cells(SIZES[1:], rare=[True]),
        *cells(SIZES[:2], C=[1e5]),
        *cells(SIZES[:2], gamma=[100.0]),
        *cells(solver=["ProjectedGradient"]),
        *cells(SIZES[1:2], kernel=["linear"], C=[100.0]),
        *cells(SIZES[:2], kernel=["precomputed"], interface=["plain", "sklearn"]),
    ],
}
USUAL = [*GROUPS]
GROUPS |= {
    f"{family}-{rows}": cells([rows], learner=learners, kernel=KERNELS, interface=INTERFACES)
    for family, learners in {"svms": LEARNERS[:5], "others": LEARNERS[5:]}.items()
    for rows in SIZES
}


def ours(cell, X, y):
    jax, kgpu = importlib.import_module("jax"), load("kgpu")

    def learner(gamma):
        kernel = {
            "rbf": kgpu.RBF(gamma),
            "linear": kgpu.Linear(),
            "poly": kgpu.Polynomial(3, gamma, 1.0),
            "sigmoid": kgpu.Sigmoid(gamma / 10),
            "laplacian": kgpu.Laplacian(gamma),
            "precomputed": kgpu.Precomputed(),
        }[cell.kernel]
        options = cell.options() | ({} if cell.solver == "SMO" else {"solver": getattr(kgpu, cell.solver)()})
        options |= {"fit_intercept": False} if cell.learner == "KernelRidge" else {}
        return getattr(kgpu, cell.learner)(kernel, **options)

    def values(gamma):
        return answer(learner(gamma).fit(cell.rows_at(X, gamma), y), X[:QUERIES])

    gammas = cell.gamma * 0.5 ** np.arange(BATCH)
    if "sklearn" in cell.interface or cell.interface == "GridSearchCV":
        return theirs(cell, X, y, kgpu.sklearn)
    if cell.interface == "one row":
        model = learner(cell.gamma).fit(X, y)
        return lambda: [model.predict(X[at : at + 1])[0] for at in range(QUERIES)]
    compiled, slope = (
        jax.jit(values),
        jax.grad(lambda gamma: ((each := values(gamma)).sum(), each), has_aux=True),
    )
    return {
        "plain": lambda: values(cell.gamma),
        "jit": lambda: compiled(cell.gamma),
        "vmap": lambda: jax.vmap(values)(gammas)[0],
        "grad": lambda: jax.block_until_ready(slope(cell.gamma))[1],
        "sweep": lambda: answer(
            kgpu.sweep(learner(cell.gamma), X, y, grid(cell), cv=folds(X)).best_model, X[:QUERIES]
        ),
    }[cell.interface]


def grid(cell):
    if (cell.learner, cell.kernel) == ("NuSVC", "linear"):  # A smaller nu has w = 0 on these data.
        return {"nu": [0.5, 0.6, 0.7, 0.8]}
    name = {"SVC": "C", "SVR": "C", "NuSVR": "C", "NuSVC": "nu", "KernelRidge": "alpha", "GDA": "ridge"}
    return {name.get(cell.learner, "rate"): [0.03, 0.1, 0.3, 0.6]}


def folds(X):
    return [(np.flatnonzero(np.arange(len(X)) % 3 != at), np.arange(at, len(X), 3)) for at in range(3)]


def theirs(cell, X, y, module):
    """The same work by the estimators of `module`."""

    def estimator(gamma):
        if module.__name__ == "LinearSVC":
            return module(C=cell.C, loss="hinge", max_iter=100_000, tol=1e-3)
        options = {"kernel": cell.kernel, "gamma": gamma / (10 if cell.kernel == "sigmoid" else 1)}
        options["coef0"] = float(cell.kernel == "poly")
        if cell.kernel == "laplacian" and cell.learner not in ("KernelRidge", "KernelPCA"):
            options["kernel"] = lambda X, Z: laplacian_kernel(X, Z, gamma)
        return getattr(module, cell.learner)(**options, **cell.options())

    def values(gamma):
        return answer(estimator(gamma).fit(cell.rows_at(X, float(gamma)), y), X[:QUERIES])

    if "one row" in cell.interface:
        model = estimator(cell.gamma).fit(X, y)
        return lambda: [model.predict(X[at : at + 1])[0] for at in range(QUERIES)]
    if cell.interface in ("sweep", "GridSearchCV"):
        jobs = -1 if cell.interface == "sweep" and cell.rows > SIZES[0] else None
        search = GridSearchCV(estimator(cell.gamma), grid(cell), cv=folds(X), n_jobs=jobs)
        return lambda: answer(search.fit(X, y).best_estimator_, X[:QUERIES])
    factors = {"vmap": 0.5 ** np.arange(BATCH), "grad": [1, 0.99, 1.01]}.get(cell.interface, [1])
    return lambda: [values(cell.gamma * factor) for factor in factors][0]  # noqa: RUF015


def rivals(cell, peers):
    """By name: the peer that has this cell's learner, and the module that it is in."""
    homes = {
        "KernelRidge": "kernel_ridge",
        "KernelPCA": "decomposition",
        "GDA": None,
        "KernelPerceptron": None,
    }
    found, home = {}, homes.get(cell.learner, "svm")
    if "sklearn" in peers and home and (cell.learner, cell.kernel) != ("KernelPCA", "laplacian"):
        found["sklearn"] = "sklearn", f"sklearn.{home}"
        if (cell.learner, cell.kernel) == ("SVC", "linear"):
            found["LinearSVC"] = found["sklearn"]
    if "onedal" in peers and home == "svm" and cell.learner != "OneClassSVM" and cell.kernel in KERNELS[:4]:
        found["onedal"] = "onedal", MODULES["onedal"]
    return found


def measure(name, home, cell, X, y):
    """In a peer's process: its seconds and its answer."""
    warnings.simplefilter("ignore")
    module = importlib.import_module(home)
    call = theirs(cell, fastest_input(name, X), y, module.LinearSVC if name == "LinearSVC" else module)
    seconds, expected = timed(call)
    return seconds if seconds > 1 else best_time(call, patience=1), expected


def race(cell, X, y, workers, earlier):
    """By peer, its seconds and its answer, or None for the seconds if it was spared the work.

    `earlier` has the results of other cells. A slow peer's plain fit is not repeated for the interfaces
    of `FITS`, and it runs the others only if that fit took under twice the fastest peer's.
    """
    plain, results = earlier.get(cell._replace(interface="plain"), {}), {}
    for name, (peer, home) in rivals(cell, workers).items():
        seconds, expected = plain.get(name, (0, None))
        if seconds > SLOW and cell.interface in FITS:
            results[name] = FITS[cell.interface] * seconds, expected
        elif seconds > SLOW and seconds > 2 * min(each for each, _ in plain.values()):
            results[name] = None, expected if cell.interface == "vmap" else None
        else:
            results[name] = workers[peer].call(measure, name, home, cell, X, y)
    return results


def run(names, folder, peers):
    # Each peer keeps one process, since most cells take less time than an import.
    with contextlib.ExitStack() as stack:
        return table(names, {peer: stack.enter_context(Worker(python)) for peer, python in peers.items()})


def table(names, workers):
    print("| case | rows | first, s | warm, s | peers, s | fastest over kgpu's |\n|---|--:|--:|--:|---|--:|")
    is_right, results = True, {}
    warnings.simplefilter("ignore")
    for cell in (cell for name in names for cell in GROUPS[name] if cell.exists):
        X, y = cell.data()
        call = ours(cell, X, y)
        first, found = timed(lambda call=call: np.asarray(call()))
        warm = best_time(lambda call=call: np.asarray(call()), patience=1)
        results[cell] = race(cell, X, y, workers, results)
        times = {name: seconds for name, (seconds, _) in results[cell].items() if seconds}
        # The first peer with an answer is the reference: LIBSVM, unless it was spared.
        expected = next((each for _, each in results[cell].values() if each is not None), found)
        # With an indefinite kernel, each library finds its own optimum.
        agrees = (
            cell.kernel == "sigmoid"
            or np.corrcoef(np.ravel(found), np.ravel(expected))[0, 1] >= LEAST_AGREEMENT
        )
        is_right &= agrees
        shown = ", ".join(f"{name} {seconds:.3g}" for name, seconds in times.items())
        ratio = f"{min(times.values()) / warm:.2f}" if times else ""
        ratio += "" if agrees else " DISAGREES"
        print(f"| {cell} | {cell.rows:,} | {first:.2f} | {warm:.3g} | {shown} | {ratio} |", flush=True)
    return is_right
