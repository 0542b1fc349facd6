"""Test accuracy of `tune` at its defaults, with a gamma per feature, beside the best of a grid."""

import numpy as np

import kgpu
from bench import deep
from bench.cases import splits
from bench.sweeps import powers
from bench.timing import timed

SETS = ["splice", "ida_german", "ida_diabetis", "ida_waveform", "ida_image", "ida_banana"]
GRID = {"C": powers(-3, 9), "gamma": powers(-11, 1)}


def compare(X, y, X_test, y_test):
    grid_time, grid = timed(lambda: kgpu.sweep(kgpu.SVC(), X, y, GRID))
    tune_time, tuned = timed(lambda: kgpu.tune(kgpu.SVC(kgpu.RBF(np.full(X.shape[1], 1 / X.shape[1]))), X, y))
    own = tuned.history["score"][tuned.best_step]
    return grid.best_model.score(X_test, y_test), tuned.model.score(X_test, y_test), own, grid_time, tune_time


def run(names, folder, peers):
    print(
        "| set | splits | grid, % | tune, % | tune's own score, % "
        "| first split: grid | tune | tune: first, s | last, s |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for name in names:
        if name == "deep":
            seconds, results = timed(
                lambda: 100 * np.array([deep.accuracies(seed=seed) for seed in range(5)])
            )
            plain, warped = results.mean(axis=0)
            print(
                f"| deep | 5 | {plain:.1f} | {warped:.1f} | "
                f"| {results[0, 0]:.1f} | {results[0, 1]:.1f} | | {seconds / 5:.1f} |"
            )
            continue
        results = np.array([compare(*split) for split in splits(folder, name)])
        cells = [*(100 * results[:, :3].mean(axis=0)), *(100 * results[0, :2]), *results[[0, -1], 4]]
        print(f"| {name} | {len(results)} | {' | '.join(f'{cell:.1f}' for cell in cells)} |", flush=True)
    return True
