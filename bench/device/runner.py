"""Running cases against the clock. A crash or a hang loses only the rest of its own case.

One worker at a time has the device. Another, which sees only the CPU, computes references meanwhile.
This process starts no JAX backend, which would take the card's memory.
"""

import functools
import math
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from bench.device.report import DONE, FAILED, TIMED_OUT, UNFINISHED
from bench.worker import Worker, WorkerError

CPU_ONLY = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


class Case(NamedTuple):
    """Both functions take no arguments, and are pickled."""

    name: str
    measure: Callable  # yields dicts of figures; one has "values", if there is a reference
    reference: Callable | None = None  # gives the expected values
    tolerance: float = 0.0  # for their largest difference, over `scale`
    scale: float | None = None  # by default, the largest expected value


class Part(NamedTuple):
    """Cases that share a process, and so its compiled programs, until one fails."""

    cases: list
    seconds: float = math.inf
    python: str = sys.executable


def compare(case, found, expected):
    if np.shape(found) != np.shape(expected):
        return {"right": False, "reason": f"shape {np.shape(found)}, not {np.shape(expected)}"}
    error = float(np.abs(np.subtract(found, expected)).max() / (case.scale or np.abs(expected).max()))
    return {"error": error, "right": error <= case.tolerance}


class Runner:
    """`end` is on the clock of `time.monotonic`, and `case_limit` in seconds."""

    def __init__(self, report, end, case_limit):
        self.report, self.end, self.case_limit = report, end, case_limit

    def run(self, parts):
        with Worker(environment=CPU_ONLY) as cpu, ThreadPoolExecutor(1) as pool:
            try:
                references = {
                    (name, case.name): pool.submit(self._reference, cpu, case)
                    for name, part in parts.items()
                    for case in part.cases
                    if case.reference
                }
                awaited = [each for name in parts for each in self._part(name, parts[name], references)]
                for reference in awaited:
                    reference.exception()  # Waits.
            finally:
                self.end = -math.inf  # Stops the references that no case is waiting for.
                for name, part in parts.items():
                    for case in part.cases:
                        self.report.skip(name, case.name)

    def _stream(self, worker, function, seconds):
        deadline = time.monotonic() + seconds
        return worker.stream(function, is_late=lambda: time.monotonic() > min(deadline, self.end))

    def _is_over(self):
        return time.monotonic() > self.end

    def _reference(self, worker, case):
        if self._is_over():
            raise TimeoutError
        [expected] = self._stream(worker, case.reference, self.case_limit)
        return expected

    def _part(self, name, part, references):
        """Run the cases, and yield the references that they need."""
        start = time.monotonic()
        with Worker(part.python) as worker:
            for done, case in enumerate(part.cases, 1):
                if self._is_over():
                    return
                # Each later case keeps two thirds of an equal share of the part's time, whatever hangs.
                share = 1 - 2 / 3 * (len(part.cases) - done) / len(part.cases)
                seconds = min(start + share * part.seconds - time.monotonic(), self.case_limit)
                add = functools.partial(self.report.add, name, case.name)
                reference = references.get((name, case.name))
                if self._case(worker, case, seconds, add, reference):
                    yield reference
                elif reference:
                    reference.cancel()

    def _case(self, worker, case, seconds, add, reference):
        """Whether it gave values to compare."""
        has_values = False
        try:
            for figures in self._stream(worker, case.measure, seconds):
                values = figures.pop("values", None)
                if figures:
                    add(**figures)
                if values is not None:
                    has_values = True
                    reference.add_done_callback(functools.partial(self._check, case, values, add))
            add(status=DONE)
        except WorkerError as error:
            add(status=FAILED, reason=str(error))
        except TimeoutError:
            if self._is_over():
                add(status=UNFINISHED)
            else:
                add(status=TIMED_OUT, reason=f"over {seconds:.0f} s")
        return has_values

    @staticmethod
    def _check(case, values, add, reference):
        try:
            add(**compare(case, values, reference.result()))
        except TimeoutError:
            add(unchecked="its reference ran out of time")
        except WorkerError as error:
            add(unchecked=f"its reference failed: {error}")
