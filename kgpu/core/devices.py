"""Every choice that differs by device. They change the time, and an answer only within its tolerance."""

import functools
import time
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from kgpu.core.host_memory import host_available, host_capacity


class Choices(NamedTuple):
    # The most problems that advance in lockstep. With one, they take turns, in a thread for each core.
    lanes: int
    # Pair steps between two looks at the gap. On a GPU each look waits for the host.
    burst: int
    # Steps written out in the body of that loop, which lets a GPU's compiler merge their launches.
    unroll: int
    # The variables in a working set of pair steps or gradient steps.
    block: int
    # The variables that ADMM factors at a time: for a problem alone, and for one of many.
    factored: tuple[int, int]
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
    # The default `memory_mb`: this share of the device's memory, or if None, the host's budget.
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
    block=512,
    factored=(512, 512),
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
    block=512,
    factored=(2048, 512),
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
# The default `memory_mb` on a CPU, in bytes, and the most of a small container that it may be.
HOST_BUDGET, HOST_SHARE = 512 * 2**20, 1 / 4
# What a card that does not tell its size is taken to have. Too little only costs time.
ASSUMED_CAPACITY = 4 * 2**30
# The platforms with float64 in hardware. A TPU emulates it, and Metal and many of Intel's cards have none.
PLATFORMS = ("cpu", "cuda", "rocm")

# `with choosing(GPU):` overrides the table in this thread. It is part of the key of every compiled program.
choosing = jax.make_user_context(None)


def platform_of(device: jax.Device) -> str:
    """The name that programs are lowered for. JAX calls the cards of all makers "gpu"."""
    if device.platform != "gpu":
        return device.platform
    return next((name for name in ("rocm", "oneapi") if name in device.client.platform_version), "cuda")


def is_supported(device: jax.Device) -> bool:
    return platform_of(device) in PLATFORMS


def _device_for(setting: jax.Device | str | None) -> jax.Device:
    """The device that a value of `jax.default_device` stands for."""
    return jax.local_devices(backend=setting)[0] if setting is None or isinstance(setting, str) else setting


@functools.cache
def stand_in(setting: jax.Device | str | None) -> jax.Device | None:
    """The CPU device, if this value of `jax.default_device` is unsupported. Only the first call warns."""
    if is_supported(device := _device_for(setting)):
        return None
    fault = f"kgpu computes in float64, which it cannot do on JAX's default device ({platform_of(device)})"
    try:
        cpu = _device_for("cpu")
    except RuntimeError:
        raise RuntimeError(f"{fault}, and JAX has no CPU device: add cpu to JAX_PLATFORMS") from None
    warnings.warn(f"{fault}, so it works on the CPU", stacklevel=1)
    return cpu


def check_platforms(platforms: Iterable[str]) -> None:
    """Refuse to be part of a user's program for an unsupported device, which no scope can move to the CPU."""
    if others := [name for name in platforms if name not in PLATFORMS]:
        raise NotImplementedError(
            f"kgpu computes in float64, so it cannot be compiled for {others[0]}: call it outside jit, or "
            'run the jitted function under jax.default_device("cpu"), on arrays that are not on that device'
        )


def default_device() -> jax.Device:
    """Where this thread's work goes."""
    setting = jax.default_device.value
    return stand_in(setting) or _device_for(setting)


def choices() -> Choices:
    """The choices for the default device."""
    return choosing.value or (CPU if default_device().platform == "cpu" else GPU)


def is_before_hopper() -> bool:
    """Whether the default device is an NVIDIA card too old for Mosaic GPU, whose compiler would abort."""
    device = default_device()
    return platform_of(device) == "cuda" and float(device.compute_capability) < 9


@functools.cache
def _capacity(device: jax.Device) -> float | None:
    """The most bytes that JAX may take on a device, if it tells."""
    if device.platform == "cpu":
        return host_capacity()
    # The `platform` allocator keeps no statistics.
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return limit or getattr(device, "device_memory_bytes_limit", None)


@functools.lru_cache(maxsize=1)
def _host_available(second: int) -> float:
    """Asking Linux takes longer than predicting a row, so an answer serves for the rest of its second."""
    return host_available()


def device_memory() -> float:
    """The bytes that are free on the default device. This varies, so no program may depend on it."""
    device = default_device()
    if device.platform == "cpu":
        return _host_available(int(time.monotonic()))
    return (_capacity(device) or np.inf) - (device.memory_stats() or {}).get("bytes_in_use", 0)


def budget_of(memory_mb: float | None) -> float:
    """The bytes that a solver's `memory_mb` allows. It sets shapes, so the default ignores memory in use."""
    if memory_mb is not None:
        return memory_mb * 2**20
    capacity, share = _capacity(default_device()) or ASSUMED_CAPACITY, choices().memory_share
    return min(HOST_BUDGET, HOST_SHARE * capacity) if share is None else share * capacity
