"""How memory grows: with the rows past the budget, and over a thousand fits of assorted sizes."""

from pathlib import Path

import numpy as np

from bench.cases import generated
from bench.libraries import load
from bench.timing import megabytes, timed
from bench.worker import in_own_process

ROWS = (10_000, 30_000, 100_000)
# With so many features the kernel is cached, and the cache is full from the first size on.
FEATURES, BUDGET_MB = 200, 64
FITS, FITS_PER_WIDTH = 1000, 100


def one_fit(rows):
    kgpu = load("kgpu")
    X, y = generated(rows, FEATURES, 2, 0.2)(None)
    learner = kgpu.SVC(solver=kgpu.SMO(memory_mb=BUDGET_MB))
    if (peak := Path("/proc/self/clear_refs")).exists():  # Forget what making the data took.
        peak.write_text("5")
    before = megabytes("VmRSS")
    seconds, model = timed(lambda: learner.fit(X, y))
    added = megabytes("VmHWM") - before
    return {
        "data": X.nbytes / 2**20,
        "added": added,
        "seconds": seconds,
        "converged": bool(model.info.converged),
    }


def many_fits():
    """The number of features changes now and then, so that new programs are needed to the end."""
    kgpu = load("kgpu")
    random, held, converged = np.random.default_rng(0), [], True
    for fit in range(FITS):
        X, y = generated(int(10 ** random.uniform(2, 3.3)), 4 + fit // FITS_PER_WIDTH, 2, 0.5)(None)
        model = kgpu.SVC(C=10 ** random.uniform(-1, 1)).fit(X, y)
        model.predict(X)
        converged &= model.info.converged
        held.append(megabytes("VmRSS"))
    return {"held": np.reshape(held, (-1, FITS_PER_WIDTH)).max(axis=1), "converged": bool(converged)}


def run(names, folder, peers):
    results = []
    if "rows" in names:
        print("| rows | X, MB | the fit adds, MB | first fit, s |\n|--:|--:|--:|--:|")
        for rows in ROWS:
            results.append(found := in_own_process(one_fit, rows))
            print(
                f"| {rows:,} | {found['data']:.0f} | {found['added']:.0f} | {found['seconds']:.1f} |",
                flush=True,
            )
    if "fits" in names:
        results.append(found := in_own_process(many_fits))
        print(f"most MB held in each {FITS_PER_WIDTH} fits:", *found["held"].round().astype(int))
    return all(found["converged"] for found in results)
