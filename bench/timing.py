"""Times and memory, measured in the calling process."""

import contextlib
import math
import resource
import signal
import time
from pathlib import Path

# Warm fits repeat up to this often, while they have taken less than this many seconds in all.
REPEATS, PATIENCE = 5, 6.0
# Very short calls repeat for this many seconds, since the best of a few is mostly noise.
LEAST_SECONDS = 0.1


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def best_time(function, patience=PATIENCE):
    times = []
    while (len(times) < REPEATS and sum(times) < patience) or sum(times) < LEAST_SECONDS:
        times.append(timed(function)[0])
    return min(times)


@contextlib.contextmanager
def killed_after(seconds):
    """End the process by SIGALRM if the block takes longer. A handler could not interrupt compiled code."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds if math.isfinite(seconds) else 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def megabytes(field):
    """The memory that this process holds ("VmRSS") or has held ("VmHWM"). Off Linux, always the second."""
    status = Path("/proc/self/status")
    if status.exists():  # Unlike ru_maxrss, this does not inherit the parent's peak.
        return int(status.read_text().split(f"{field}:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
