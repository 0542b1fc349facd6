"""The parts of `bench device`, most urgent first: which cases each has, and at what size."""

import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench import sweeps
from bench.cases import sample
from bench.device import measures
from bench.device.report import Report
from bench.device.runner import Case, Part, Runner
from bench.solvers import SOLVERS
from bench.worker import Worker, WorkerError

OUT = Path("device.json")
# In seconds: the whole run, which then ends within ten minutes; one case; the first part on a card.
TIME_LIMIT, CASE_LIMIT, FIRST_LIMIT = 560, 120, 105
# How far decision values may be from float64's, relative to the largest; gradients; a fold's score, in rows.
VALUES, GRADIENTS, ROWS = 5e-3, 1e-2, 3
# The shapes of the real cases, for their generated stand-ins: rows, features, classes.
SHAPES = {
    "a9a": (32_561, 123, 2),
    "magic": (19_020, 10, 2),
    "mnist": (60_000, 784, 10),
    "codrna-all": (331_152, 8, 2),
    "spambase": (4601, 57, 2),
}
MEDIUM_ROWS, MEDIUM_FEATURES = 4000, 20
# Without a card, rows for each class: a pair of classes, even less a fold, still needs working sets.
FEW_ROWS = 520


class Setting(NamedTuple):
    folder: Path | None
    peers: dict
    has_card: bool

    def medium(self, classes, share=1):
        """A generated set, of which fits use one row in `share`."""
        rows = MEDIUM_ROWS if self.has_card else FEW_ROWS * classes * share
        return partial(sample, None, None, (rows, MEDIUM_FEATURES, classes))

    def large(self, name):
        rows, features, classes = SHAPES[name]
        return partial(
            sample, name, self.folder, (rows if self.has_card else FEW_ROWS * classes, features, classes)
        )

    def grid(self):
        grid, step = sweeps.GRIDS["spambase"], 1 if self.has_card else 3
        return self.large("spambase"), grid.Cs[::step], grid.gammas[::step]


def compared(name, work, data, tolerance, scale=None):
    measure, reference = (partial(each, work, data) for each in (measures.on_device, measures.in_float64))
    return Case(name, measure, reference, tolerance, scale)


def first(setting):
    data = setting.medium(2)
    reference = partial(measures.in_float64, partial(measures.learner, "SVC"), data)
    cases = [
        Case(name, partial(measures.fit, data, None, measures.Candidate(solver)), reference, VALUES)
        for name, solver in SOLVERS.items()
        if name != "default"
    ]
    return Part(cases, FIRST_LIMIT) if setting.has_card else Part(cases)


def rates(setting):
    side, entries = (8192, 1 << 29) if setting.has_card else (512, 1 << 22)
    products = [
        Case(f"{dtype.__name__} product", partial(measures.product, side, dtype))
        for dtype in (np.float32, np.float64)
    ]
    return Part([*products, Case("bandwidth", partial(measures.bandwidth, entries))])


def workloads(setting, *names):
    """By name, measures that still need a candidate."""
    fits = {name: partial(measures.fit, setting.large(name), name) for name in names}
    return fits | {"spambase grid": partial(measures.grid_search, *setting.grid())}


def large(setting):
    chosen = workloads(setting, "a9a", "magic", "mnist", "codrna-all")
    return Part([Case(name, partial(measure, measures.Candidate())) for name, measure in chosen.items()])


def candidates(setting):
    """Warm times only: the first case compiles for all the others."""
    chosen, each = workloads(setting, "magic"), measures.CANDIDATES
    cases = [
        Case(f"{name}, {label}", partial(measure, candidate))
        for label, candidate in each.items()
        for name, measure in chosen.items()
    ]
    compiling = partial(measures.compile_together, [*chosen.values()], [*each.values()])
    return Part([Case("compiling", compiling), *cases])


def learners(names, setting):
    return Part(
        [compared(name, partial(measures.learner, name), setting.medium(3), VALUES) for name in names]
    )


def transforms(setting):
    data = setting.medium(2, share=2)
    return Part(
        [
            compared("vmap, 16 C", partial(measures.batch, False), data, VALUES),
            compared("jit(vmap)", partial(measures.batch, True), data, VALUES),
            compared("grad", measures.gradient, data, GRADIENTS),
            compared("sweep, 4 x 2 x 5", measures.sweep, data, ROWS, scale=sweeps.FOLDS / len(data()[1])),
            compared("tune, 3 steps", measures.tune, data, GRADIENTS),
        ]
    )


def torchkm(setting):
    if "torchkm" not in setting.peers:
        print("torchkm: left out, since it is not among the peers")
        return Part([])
    case = Case("spambase grid", partial(sweeps.time_torchkm, *setting.grid()))
    return Part([case], python=setting.peers["torchkm"])


PARTS = {
    "first": first,
    "rates": rates,
    "large": large,
    "candidates": candidates,
    "svms": partial(learners, measures.SVMS),
    "transforms": transforms,
    "spectral": partial(learners, measures.SPECTRAL),
    "torchkm": torchkm,
}


def run(names, folder, peers, out=OUT, time_limit=TIME_LIMIT, case_limit=CASE_LIMIT):
    start = time.monotonic()
    try:
        with Worker() as worker:
            [(platform, device)] = worker.stream(
                measures.describe, is_late=lambda: time.monotonic() > start + min(time_limit, case_limit)
            )
    except (WorkerError, TimeoutError) as error:
        print(f"JAX did not start, so nothing was run: {str(error) or 'out of time'}")
        return False
    setting = Setting(folder, peers, platform != "cpu")
    print(device if setting.has_card else f"{device}: no card, so the sizes are small", flush=True)
    try:
        report = Report(out, device)
    except (OSError, ValueError) as error:
        print(f"The figures cannot be saved, so nothing was run: {error}")
        return False
    try:
        Runner(report, start + time_limit, case_limit).run({name: PARTS[name](setting) for name in names})
    finally:
        report.summarise()
    return report.is_right
