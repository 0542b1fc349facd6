"""One library on one case, in a process of its own, so that first calls and peak memory are its own."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.cases import CASES

QUERY_ROWS = 10_000
# Warm fits repeat up to this often, while they have taken less than this many seconds in all.
REPEATS, PATIENCE = 5, 6.0
# Very short calls repeat for this many seconds, since the best of a few is mostly noise.
LEAST_SECONDS = 0.1
# The peers get the better of their default kernel cache and a large one, in MB.
CACHES = (200, 4000)


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def best_time(function, patience=PATIENCE):
    times = []
    while (len(times) < REPEATS and sum(times) < patience) or sum(times) < LEAST_SECONDS:
        times.append(timed(function)[0])
    return min(times)


def in_own_process(module, *arguments):
    """The arrays that `python -m module arguments out` saves."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "result.npz"
        subprocess.run([sys.executable, "-m", module, *map(str, arguments), out], check=True)
        with np.load(out) as result:
            return dict(result)


def learners(library, C, gamma):
    """The library's learners to try, the default first."""
    if library == "kgpu":
        import kgpu

        return [kgpu.SVC(kgpu.RBF(gamma), C=C)]
    if library == "onedal":
        from sklearnex.svm import SVC
    else:
        from sklearn.svm import SVC
    return [SVC(C=C, gamma=gamma or "scale", cache_size=size) for size in CACHES]


def megabytes(field):
    """The memory that this process holds ("VmRSS") or has held ("VmHWM"). Off Linux, always the second."""
    status = Path("/proc/self/status")
    if status.exists():  # Unlike ru_maxrss, this does not inherit the parent's peak.
        return int(status.read_text().split(f"{field}:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(library, name, folder):
    case = CASES[name]
    X, y = case.load(folder)
    queries = X[np.random.default_rng(0).integers(len(X), size=QUERY_ROWS)]
    if library == "onedal":  # Its fastest input, converted outside the timing.
        X, queries = X.astype(np.float32), queries.astype(np.float32)
    default, *others = learners(library, case.C, case.gamma)
    first, model = timed(lambda: default.fit(X, y))
    first_predict, labels = timed(lambda: model.predict(queries))
    peak = megabytes("VmHWM")
    if library == "kgpu":
        warm = best_time(lambda: default.fit(X, y))
    else:  # A peer compiles nothing, so its first call counts too, and a long one is not repeated.
        again = others if first > PATIENCE else [default, *others]
        warm = min(first, *(best_time(lambda each=each: each.fit(X, y)) for each in again))
    predict = first_predict if first_predict > PATIENCE else best_time(lambda: model.predict(queries))
    if library == "kgpu":
        answer = {"support": model.support, "coef": model.dual_coef, "gamma": model.kernel.gamma}
    else:
        answer = {"support": model.support_, "coef": model.dual_coef_.T}
    return answer | {"first": first, "warm": warm, "predict": predict, "peak": peak, "labels": labels}


if __name__ == "__main__":
    np.savez(sys.argv[4], **measure(*sys.argv[1:4]))
