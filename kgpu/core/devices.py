"""Every choice that differs by device. They change the time, and an answer only within its tolerance."""

import os
from typing import NamedTuple

import jax
import numpy as np


class Choices(NamedTuple):
    # The most problems that advance in lockstep. With one, they take turns, in a thread for each core.
    lanes: int
    # Pair steps between two looks at the gap. On a GPU each look waits for the host.
    burst: int
    # Steps written out in the body of that loop, which lets a GPU's compiler merge their launches.
    unroll: int
    # Coordinates that a formula folds in one pass over a tile. Several are slower on a CPU.
    coordinates: int
    # The most rows, and the columns, of the piece of the Gram matrix that a solver computes at once.
    tile: tuple[int, int]
    # The side of such a piece in a derivative, which holds several.
    product_tile: int
    # New rows in a tile of a prediction (a few sizes, each a program), and support vectors.
    heights: tuple[int, ...]
    points: int
    # The most entries of a few new rows that a large model leaves to NumPy.
    numpy_entries: float
    # Roughly: how many times faster than a CPU it computes kernel values, and how many of them it could
    # compute while it launches a pair step. They set only how often a fit returns to Python.
    pace: float
    step_latency: float
    # The default `memory_mb`: this share of the device's memory, or if None, `HOST_BUDGET`.
    memory_share: float | None
    # Whether the kernel values worth keeping are the whole matrix, rather than the rows last used.
    stores_whole: bool
    # Whether a JAX array stays on its device. A CPU's is read by NumPy in place, which compiles nothing.
    keeps_data: bool
    # Whether rows of flags, pixels or counts are compared as small integers.
    counts_in_integers: bool


CPU = Choices(
    lanes=1,
    burst=8,
    unroll=1,
    coordinates=1,
    tile=(1024, 128),
    product_tile=256,
    heights=(8, 256, 2048),
    points=128,
    numpy_entries=np.inf,
    pace=1.0,
    step_latency=0.0,
    memory_share=None,
    stores_whole=False,
    keeps_data=False,
    counts_in_integers=True,
)
GPU = Choices(
    lanes=256,
    burst=32,
    unroll=4,
    coordinates=8,
    tile=(32768, 256),
    product_tile=2048,
    heights=(8, 512, 8192),
    points=512,
    numpy_entries=32,
    pace=50.0,
    step_latency=1e6,
    memory_share=1 / 2,
    stores_whole=True,
    keeps_data=True,
    counts_in_integers=False,
)
HOST_BUDGET = 512 * 2**20

# `with choosing(GPU):` overrides the table in this thread. It is part of the key of every compiled program.
choosing = jax.make_user_context(None)


def default_device() -> jax.Device:
    """Where this thread's work goes."""
    device = jax.default_device.value
    return jax.local_devices(backend=device)[0] if device is None or isinstance(device, str) else device


def choices() -> Choices:
    """The choices for the default device."""
    return choosing.value or (CPU if default_device().platform == "cpu" else GPU)


def device_memory() -> float:
    """The bytes that JAX may take on the default device."""
    if limit := (default_device().memory_stats() or {}).get("bytes_limit"):
        return limit
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else np.inf


def budget_of(memory_mb: float | None) -> float:
    """The bytes that a solver's `memory_mb` allows."""
    if memory_mb is not None:
        return memory_mb * 2**20
    return HOST_BUDGET if (share := choices().memory_share) is None else share * device_memory()
