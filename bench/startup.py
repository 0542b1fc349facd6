"""The time of a fresh process that imports a library, fits and predicts."""

__lazy_modules__ = ["sklearn.datasets"]

import functools
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_iris

from bench.cases import CASES, Case
from bench.libraries import MODULES, fastest_input, with_kgpu
from bench.speed import QUERY_ROWS
from bench.timing import timed

REPEATS = 5
# Each case, and its peers. scikit-learn takes too long on a9a for its start to show.
TRIALS = {
    "iris": (Case(lambda _: load_iris(return_X_y=True), 1, 0.25), ["onedal", "sklearn"]),
    "a9a": (CASES["a9a"], ["onedal"]),
}
PROGRAM = """
import numpy as np
import {module} as library
data = np.load({path!r})
X = data["X"]
library.SVC({kernel}, C={C}).fit(X, data["y"]).predict(X[:{rows}])
"""


def median_times(case, X, y, pythons):
    """By library. They take turns, since a shared machine's speed drifts."""
    with tempfile.TemporaryDirectory() as scratch:
        calls = {}
        for library, python in pythons.items():
            path = str(Path(scratch) / f"{library}.npz")
            np.savez(path, X=fastest_input(library, X), y=y)
            kernel = f"library.RBF({case.gamma})" if library == "kgpu" else f"gamma={case.gamma}"
            program = PROGRAM.format(
                module=MODULES[library], path=path, kernel=kernel, C=case.C, rows=QUERY_ROWS
            )
            calls[library] = functools.partial(subprocess.run, [python, "-c", program], check=True)
        turns = [{library: timed(call)[0] for library, call in calls.items()} for _ in range(REPEATS)]
    return {library: statistics.median(turn[library] for turn in turns) for library in calls}


def run(names, folder, peers):
    print("| case | library | seconds | kgpu's over it |\n|---|---|--:|--:|")
    for name in names:
        case, usable = TRIALS[name]
        pythons = with_kgpu({peer: peers[peer] for peer in usable if peer in peers})
        times = median_times(case, *case.load(folder), pythons)
        for library, seconds in times.items():
            print(f"| {name} | {library} | {seconds:.2f} | {times['kgpu'] / seconds:.2f} |", flush=True)
    return True
