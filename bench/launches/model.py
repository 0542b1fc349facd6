"""Every constant of the modelled time, and its formula. They are estimates, and none is measured."""

import dataclasses
import math
from typing import NamedTuple

from bench.launches.cards import CARDS


class Rates(NamedTuple):
    """What a card sustains in a second."""

    bytes: float
    float32: float
    float64: float


# Microseconds: from one small kernel to the next; for the host to read a flag from the card and act on it;
# and for Python to call a program and read its result.
LAUNCH, WAIT, CALL = 3.0, 12.0, 200.0
# On an H100, XLA joins small kernels into one launch. Microseconds for each of them: a barrier, and a read.
PHASE = 0.5
# The peaks of the data sheets, without tensor cores, and the share of them that a kernel reaches.
PEAKS = {
    "h100": Rates(3350e9, 67e12, 34e12),
    "l4": Rates(300e9, 30.3e12, 0.47e12),
    "t4": Rates(320e9, 8.1e12, 0.25e12),
}
EFFICIENCY = 0.7
# The operations that a division, a root or an exponential counts as.
SPECIAL_OPERATIONS = 20
# A factorisation or a triangular solve takes so many launches for each panel of so many columns.
PANEL, PANEL_LAUNCHES = 32, {"cholesky": 4, "triangular-solve": 2}
# XLA sorts 2^11 entries in one launch. Each further merge takes one for each longer stride, and one more.
SORT_STAGES = 11
# The launches of a library's product or top-k, and of any other of its routines.
PRODUCT_LAUNCHES, OTHER_LAUNCHES = 1, 10
# A step in a Pallas kernel: microseconds of latency, and float64 operations for each variable, on one core.
PALLAS_STEP, PALLAS_OPERATIONS = 1.0, 40


@dataclasses.dataclass
class Cost:
    """Counts, and modelled seconds."""

    calls: float = 0
    launches: float = 0
    library_launches: float = 0  # of those, the ones that are assumed
    waits: float = 0
    pallas_steps: float = 0
    bytes: float = 0
    float32: float = 0  # with integers
    float64: float = 0
    busy: float = 0  # seconds within kernels

    def add(self, other, times=1):
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + times * value)

    @property
    def seconds(self):
        """Of launching, of waiting, and within kernels."""
        return 1e-6 * LAUNCH * self.launches, 1e-6 * (WAIT * self.waits + CALL * self.calls), self.busy


def kernel(card, work, library_launches=0):
    """A kernel takes the longer of the times for its bytes and for its arithmetic."""
    single, double = (
        work.operations[is_double, False] + SPECIAL_OPERATIONS * work.operations[is_double, True]
        for is_double in (False, True)
    )
    peak = PEAKS[card]
    busy = max(work.bytes / peak.bytes, single / peak.float32 + double / peak.float64) / EFFICIENCY
    return Cost(
        launches=library_launches or 1,
        library_launches=library_launches,
        bytes=work.bytes,
        float32=single,
        float64=double,
        busy=busy,
    )


def phased_kernel(card, works):
    total = Cost(busy=1e-6 * PHASE * len(works))
    for work in works:
        total.add(kernel(card, work))
    return dataclasses.replace(total, launches=1)


def panel_launches(routine, side):
    return PANEL_LAUNCHES[routine] * math.ceil(side / PANEL)


def sort_launches(stages):
    return 1 + sum(range(2, stages - SORT_STAGES + 2))


def pallas_step(card, problems, variables):
    """One step of each problem in a batch. A problem has one core."""
    cores, operations = CARDS[card].cores, PALLAS_OPERATIONS * variables
    arithmetic = math.ceil(problems / cores) * operations / (EFFICIENCY * PEAKS[card].float64 / cores)
    return Cost(pallas_steps=1, float64=problems * operations, busy=1e-6 * PALLAS_STEP + arithmetic)


def assumptions(cards):
    peaks = "; ".join(
        f"{card} {PEAKS[card].bytes / 1e9:g} GB/s, {PEAKS[card].float32 / 1e12:g} and "
        f"{PEAKS[card].float64 / 1e12:g} TFLOP/s"
        for card in cards
    )
    panels = " and ".join(f"{launches} ({routine})" for routine, launches in PANEL_LAUNCHES.items())
    return f"""\
The times are modelled, not measured. They are for a warm fit, and assume:

- A launch takes {LAUNCH:g} µs, a wait for the host {WAIT:g} µs, and a call from Python {CALL:g} µs. \
Nothing overlaps.
- Where XLA joins several kernels into one launch, each of them adds {PHASE:g} µs.
- The host waits at each branch, and at each test of a loop whose length XLA does not know. CUDA graphs \
save nothing.
- A kernel takes the longer of the times for its bytes and its operations, at {EFFICIENCY:.0%} of these \
peaks (memory, float32 and float64): {peaks}.
- A kernel reads each entry once, from memory and not from a cache. A division, a root or an exponential is \
{SPECIAL_OPERATIONS} operations.
- A library's launches: {PRODUCT_LAUNCHES} for a product or a top-k; {panels} for each {PANEL} columns; \
a bitonic sort's passes, with 1 for {2**SORT_STAGES:,} entries; {OTHER_LAUNCHES} for any other routine.
- A Pallas step takes {PALLAS_STEP:g} µs, and {PALLAS_OPERATIONS} float64 operations for each variable on \
one core. Its steps are those of the plain path, which looks at the gap less often.
- Loops run as often as they do on the CPU with the card's choices, though a card rounds differently.
- Left out: compiling, work in NumPy, copies between host and card, and JAX calls outside kgpu's programs."""
