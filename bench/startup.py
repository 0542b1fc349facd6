"""The time of a fresh process that imports a library, fits and predicts."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from bench.cases import CASES
from bench.worker import QUERY_ROWS, timed

REPEATS = 5
LEARNERS = {
    "kgpu": "import kgpu; learner = kgpu.SVC(kgpu.RBF({gamma}), C={C})",
    "onedal": "from sklearnex.svm import SVC; learner = SVC(gamma={gamma}, C={C})",
    "sklearn": "from sklearn.svm import SVC; learner = SVC(gamma={gamma}, C={C})",
}
PROGRAM = """
import numpy as np
{learner}
data = np.load({path!r})
X = data["X"]
learner.fit(X, data["y"]).predict(X[:{rows}])
"""


def run(names, folder, peers):
    from sklearn.datasets import load_iris

    trials = [("iris", load_iris(return_X_y=True), 1, 0.25, "sklearn")] if "iris" in names else []
    if "a9a" in names and "onedal" in peers:
        X, y = CASES["a9a"].load(folder)
        trials.append(("a9a", (X.astype(np.float32), y), CASES["a9a"].C, CASES["a9a"].gamma, "onedal"))
    print("| case | kgpu, s | peer | peer, s | kgpu over peer |\n|---|--:|---|--:|--:|")
    for name, (X, y), C, gamma, peer in trials:
        with tempfile.TemporaryDirectory() as scratch:
            path, times = str(Path(scratch) / "data.npz"), {"kgpu": [], peer: []}
            np.savez(path, X=X, y=y)
            for library in [*times] * REPEATS:
                program = PROGRAM.format(
                    learner=LEARNERS[library].format(C=C, gamma=gamma), path=path, rows=QUERY_ROWS
                )
                command = [sys.executable, "-c", program]
                times[library].append(timed(lambda command=command: subprocess.run(command, check=True))[0])
        ours, theirs = map(statistics.median, times.values())
        print(f"| {name} | {ours:.2f} | {peer} | {theirs:.2f} | {ours / theirs:.2f} |")
    return True
