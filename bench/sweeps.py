"""`sweep` beside `GridSearchCV(n_jobs=-1)` and TorchKM: the same grid and folds, and the winner refitted."""

__lazy_modules__ = ["sklearn.model_selection"]

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import GridSearchCV, StratifiedKFold

from bench import libraries
from bench.cases import generated, libsvm_text, real, standard
from bench.timing import timed
from bench.worker import in_own_process

FOLDS = 5
# Rows that a fold's score may differ by, on average over the grid.
BORDERLINE_ROWS = 1.5
# At its default of 1,000 steps TorchKM stops short at a large C. With enough, it is too slow for many rows.
TORCHKM_STEPS, TORCHKM_ROWS = 100_000, 1000


class Grid(NamedTuple):
    load: Callable
    Cs: np.ndarray
    gammas: np.ndarray


def powers(first, last):
    return 2.0 ** np.arange(first, last + 1, 2)


def svmguide1(folder):
    X, y = libsvm_text(folder, "svmguide1", 4)
    return 2 * (X - X.min(axis=0)) / np.ptp(X, axis=0) - 1, y


def every_fifth(load):
    return lambda folder: [part[::5] for part in load(folder)]


GRIDS = {
    "spambase": Grid(real("spambase", standard), powers(-3, 9), powers(-11, -1)),
    "spambase-part": Grid(every_fifth(real("spambase", standard)), powers(-3, 9), powers(-11, -1)),
    "svmguide1": Grid(svmguide1, powers(-5, 15), powers(-15, 3)),
    "pendigits": Grid(real("pendigits", standard), powers(-1, 7), powers(-7, -1)),
    "usps": Grid(real("usps"), powers(-1, 5), powers(-9, -5)),
    "magic": Grid(real("magic04", standard), powers(-1, 5), powers(-5, -1)),
    "generated": Grid(generated(2000, 20, 2, 0.8), powers(-3, 7), powers(-9, -1)),
}


def with_kgpu(kgpu, grid, X, y, folds):
    return lambda: kgpu.sweep(kgpu.SVC(), X, y, {"C": grid.Cs, "gamma": grid.gammas}, cv=folds).scores


def with_grid_search(svm, grid, X, y, folds):
    def search():
        found = (
            GridSearchCV(svm.SVC(), {"C": grid.Cs, "gamma": grid.gammas}, cv=folds, n_jobs=-1)
            .fit(X, y)
            .cv_results_
        )
        scores = [found[f"split{fold}_test_score"] for fold in range(FOLDS)]
        return np.transpose(scores).reshape(len(grid.Cs), len(grid.gammas), FOLDS)

    return search


def with_torchkm(torchkm, grid, X, y, folds):
    """It follows the path of C for one gamma at a time, and gives only the mean over the folds."""
    fold = sum((number + 1) * np.bincount(test, minlength=len(y)) for number, (_, test) in enumerate(folds))
    paths = [
        torchkm.TorchKMSVC(
            Cs=grid.Cs, nC=len(grid.Cs), cv=FOLDS, foldid=fold, rbf_sigma=gamma / 2, max_iter=TORCHKM_STEPS
        )
        for gamma in grid.gammas
    ]
    return lambda: 1 - np.transpose([path.fit(X, y).cv_mis_ for path in paths])[..., None]


def prepare(library, grid, X, y):
    """A function that runs the library's search, and gives its scores."""
    folds = list(StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(X, y))
    make = {"kgpu": with_kgpu, "torchkm": with_torchkm}.get(library, with_grid_search)
    return make(libraries.load(library), grid, libraries.fastest_input(library, X), y, folds)


def measure(library, name, folder):
    search = prepare(library, GRIDS[name], *GRIDS[name].load(folder))
    first, scores = timed(lambda: np.asarray(search()))
    return {"first": first, "warm": timed(search)[0] if library == "kgpu" else first, "scores": scores}


def time_torchkm(data, Cs, gammas):
    """A case of `bench device`. It is here because a peer's process cannot import those, which need JAX."""
    seconds, scores = timed(prepare("torchkm", Grid(data, Cs, gammas), *data()[:2]))
    return {"first": seconds, "note": f"best {scores.max():.4f}"}


def run(names, folder, peers):
    print(
        "| grid | library | first, s | warm, s | over kgpu's first | best score | rows apart: mean | most |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    is_right = True
    for name in names:
        y, ours = GRIDS[name].load(folder)[1], None
        for library, python in libraries.with_kgpu(peers).items():
            if library == "torchkm" and (len(set(y)) > 2 or len(y) > TORCHKM_ROWS):
                continue
            result = in_own_process(measure, library, name, folder, python=python)
            ours, scores = ours or result, result["scores"]
            own = ours["scores"].mean(axis=-1, keepdims=True) if library == "torchkm" else ours["scores"]
            apart, best = np.abs(scores - own) * len(y) / FOLDS, scores.mean(axis=-1).max()
            # LIBSVM is the reference. The others round or smooth the problem.
            agrees = library != "sklearn" or apart.mean() <= BORDERLINE_ROWS
            is_right &= agrees
            warm = f"{ours['warm']:.2f}" if result is ours else ""
            print(
                f"| {name} | {library} | {result['first']:.2f} | {warm} "
                f"| {result['first'] / ours['first']:.1f} | {best:.4f} | {apart.mean():.2f} "
                f"| {apart.max():.0f}{'' if agrees else ' DISAGREES'} |",
                flush=True,
            )
    return is_right
