"""The cards, from their data sheets, and XLA's compiler for them. It needs the `cross-compile` extra."""

import contextlib
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from kgpu.core import devices
from kgpu.solvers import smo

# The share of a card's memory that JAX takes by default.
JAX_SHARE = 0.75
# CUB asks a device how much scratch memory a sort needs.
OPTIONS = {"xla_gpu_enable_cub_radix_sort": False}


class Card(NamedTuple):
    name: str
    capability: str
    cores: int
    units: int  # for float32, in a core
    threads: int  # in a core
    shared_memory: int  # bytes in a core
    cache: int
    memory: int
    bandwidth: int
    gigahertz: float


CARDS = {
    "h100": Card(
        "NVIDIA H100 80GB HBM3", "major: 9 feature_extension: ACCELERATED_FEATURES",
        132, 128, 2048, 227 << 10, 50 << 20, 81_008 << 20, 3352 * 10**9, 1.98,
    ),
    "l4": Card(
        "NVIDIA L4", "major: 8 minor: 9", 58, 128, 1536, 99 << 10, 48 << 20, 22_488 << 20, 300 * 10**9, 2.04
    ),
    "t4": Card(
        "Tesla T4", "major: 7 minor: 5", 40, 64, 1024, 64 << 10, 4 << 20, 15_095 << 20, 320 * 10**9, 1.59
    ),
}  # fmt: skip
HOPPER = ("h100",)

_TARGET = """
platform_name: "CUDA" device_description_str: "{name}" dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  name: "{name}" cuda_compute_capability {{ {capability} }} clock_rate_ghz: {gigahertz}
  core_count: {cores} fpus_per_core: {units} threads_per_core_limit: {threads}
  device_memory_size: {memory} memory_bandwidth: {bandwidth} l2_cache_size: {cache}
  shared_memory_per_core: {shared_memory} shared_memory_per_block_optin: {shared_memory}
  shared_memory_per_block: 49152 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}}
"""


def choices_for(card):
    """The library's table for a card."""
    return devices.GPU


def capacity(card):
    """The bytes that JAX would have."""
    return JAX_SHARE * CARDS[card].memory


@contextlib.contextmanager
def as_on(card, capacity):
    """Have the library choose as it would on a card where JAX has so many bytes."""
    with (
        devices.choosing(choices_for(card)),
        mock.patch.object(devices, "_capacity", lambda _: capacity),
        mock.patch.object(smo, "is_before_hopper", lambda: card not in HOPPER),
    ):
        yield


def compile_for(card, function, shapes, donated=()):
    """The optimised HLO of a function of arrays, as text."""
    target = _TARGET.format(**CARDS[card]._asdict())
    [device] = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices
    there = jax.sharding.make_single_device_sharding(device)
    shapes = [
        jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=there, weak_type=each.weak_type)
        for each in shapes
    ]
    jitted = jax.jit(function, donate_argnums=donated, out_shardings=there)
    return jitted.trace(*shapes).lower().compile(OPTIONS).as_text()
