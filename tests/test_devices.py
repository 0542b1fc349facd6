"""Devices and containers that the tests do not have, by fakes."""

import dataclasses
import functools
import subprocess
import sys
import types
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import kgpu
import kgpu.sklearn
from kgpu.core import devices, host_memory
from kgpu.core.scope import float64_scope

GIB = 2**30


@dataclasses.dataclass(eq=False)
class Fake:
    platform: str = "gpu"
    version: str = "PJRT C API\ncuda 13000"
    stats: dict | None = None

    @property
    def client(self):
        return types.SimpleNamespace(platform_version=self.version)

    def memory_stats(self):
        return self.stats


@pytest.fixture(autouse=True)
def _forget_devices(monkeypatch):
    monkeypatch.setattr(devices, "_capacity", functools.cache(devices._capacity.__wrapped__))
    monkeypatch.setattr(devices, "_host_available", devices._host_available.__wrapped__)
    yield
    devices.stand_in.cache_clear()


@pytest.fixture
def install(monkeypatch):
    """Make a fake JAX's default device."""
    real = jax.local_devices

    def install(device, has_cpu=True):
        def local_devices(backend=None):
            return [device] if backend is None else real(backend=backend if has_cpu else "absent")

        monkeypatch.setattr(jax, "local_devices", local_devices)
        devices.stand_in.cache_clear()
        return device

    return install


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["PJRT C API\ncuda 13000", "PJRT C API\nrocm 70100"])
def test_cards_with_float64_do_the_work(install, version):
    card = install(Fake(version=version))
    assert (devices.default_device(), devices.choices()) == (card, devices.GPU)
    with float64_scope():
        assert jax.default_device.value is None


@pytest.mark.parametrize("device", [Fake("tpu"), Fake("METAL"), Fake(version="oneapi 2025")], ids=repr)
def test_other_devices_leave_it_to_the_cpu_and_say_so_once(install, device):
    install(device)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert devices.choices() == devices.CPU
            with float64_scope():
                assert jax.default_device.value == devices.default_device() == jax.devices("cpu")[0]
    assert [str(each.message).endswith("so it works on the CPU") for each in caught] == [True]
    assert jax.default_device.value is None


def test_without_a_cpu_device_the_error_names_the_setting(install):
    install(Fake("tpu"), has_cpu=False)
    with pytest.raises(RuntimeError, match=r"\(tpu\).*add cpu to JAX_PLATFORMS"):
        kgpu.SVC().fit(np.eye(2), [0, 1])


def test_a_program_for_another_platform_is_refused():
    devices.check_platforms(["cpu", "cuda", "rocm"])
    with pytest.raises(NotImplementedError, match=r"compiled for tpu.*outside jit"):
        devices.check_platforms(["cpu", "tpu"])


AS_IF_TPU = """
import jax, numpy as np, kgpu
from kgpu.core import devices

jax.config.update("jax_num_cpu_devices", 3)
cpu, *tpus = jax.devices()
devices.platform_of = lambda device: "cpu" if device == cpu else "tpu"
jax.config.update("jax_default_device", tpus[0])

X = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
y, shared = X[:, 0] > 0, jax.NamedSharding(jax.sharding.Mesh(np.array(tpus), "rows"), jax.P("rows"))
forms = X, jax.device_put(X, tpus[0]), jax.device_put(X, shared)
found = [kgpu.SVC().fit(rows, y).decision_function(rows) for rows in forms]
assert np.allclose(found[1:], found[0], atol=1e-5)
assert np.isfinite(jax.grad(lambda alpha: kgpu.KernelRidge(alpha=alpha).fit(X, y).predict(X).sum())(1.0))

wide = [each for each in cpu.client.live_executables() if "f64[" in each.hlo_modules()[0].to_string()]
assert wide and {device for each in wide for device in each.local_devices()} == {cpu}
"""


def test_no_float64_program_reaches_an_unsupported_device():
    done = subprocess.run(
        [sys.executable, "-c", AS_IF_TPU], cwd=Path(__file__).parent.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("(tpu), so it works on the CPU") == 1


def test_memory_in_use_limits_a_fit_but_does_not_move_the_budget(install):
    card = install(Fake(stats={"bytes_limit": 60 * GIB, "bytes_in_use": 0}))
    assert (devices.device_memory(), devices.budget_of(None)) == (60 * GIB, 30 * GIB)
    card.stats["bytes_in_use"] = 50 * GIB
    assert (devices.device_memory(), devices.budget_of(None)) == (10 * GIB, 30 * GIB)


def test_a_card_without_statistics_is_not_given_the_hosts_memory(install):
    install(Fake()).device_memory_bytes_limit = 16 * GIB
    assert (devices.device_memory(), devices.budget_of(None)) == (16 * GIB, 8 * GIB)
    install(Fake())
    assert (devices.device_memory(), devices.budget_of(None)) == (np.inf, 2 * GIB)


def test_the_estimators_default_cache_is_a_cards_default_budget(install):
    assert kgpu.sklearn.SVC()._solver().budget == 200 * 2**20
    install(Fake(stats={"bytes_limit": 60 * GIB}))
    assert kgpu.sklearn.SVC()._solver().budget == kgpu.SVC().solver.budget == 30 * GIB
    assert kgpu.sklearn.SVR(cache_size=1024)._solver().budget == GIB


@pytest.fixture
def linux(tmp_path, monkeypatch):
    """Write the files of a machine of 64 GiB, half of it free."""
    monkeypatch.setattr(host_memory, "PROC", tmp_path / "proc")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_physical", lambda: 64 * GIB)

    def write(files):
        meminfo = f"MemAvailable:  {30 * 2**20} kB\nSwapFree:  {2 * 2**20} kB\nHugePages_Total:  0"
        for name, text in ({"proc/meminfo": meminfo} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


CONTAINERS = {
    "version 2": {
        "proc/self/cgroup": "0::/",
        "memory.max": GIB,
        "memory.current": GIB,
        "memory.stat": f"anon {GIB // 2}\nactive_file {GIB // 4}\ninactive_file {GIB // 4}",
    },
    "a limit on a parent": {
        "proc/self/cgroup": "0::/job/step",
        "job/step/memory.max": "max",
        "job/memory.max": GIB,
        "job/memory.current": GIB // 2,
    },
    "version 1": {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc",
        "memory/memory.limit_in_bytes": GIB,
        "memory/memory.usage_in_bytes": GIB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB // 2}",
    },
}


@pytest.mark.parametrize("files", CONTAINERS.values(), ids=CONTAINERS)
def test_a_containers_limit_counts(linux, files):
    linux(files)
    assert (devices.device_memory(), devices.budget_of(None)) == (GIB // 2, GIB // 4)
    with pytest.raises(ValueError, match=r"GDA on 20,000 rows needs about"):
        kgpu.GDA().fit(np.arange(2e4)[:, None], np.arange(20_000) % 2)


def test_a_host_without_a_limit(linux):
    assert devices.device_memory() == 64 * GIB  # It is not Linux.
    linux({"proc/self/cgroup": "4:memory:/", "memory/memory.limit_in_bytes": 2**63 - 4096})
    assert (devices.device_memory(), devices.budget_of(None)) == (32 * GIB, devices.HOST_BUDGET)


def test_a_program_for_a_tpu_is_refused_by_name():
    model = kgpu.SVC().fit([[0.0], [1.0]], [0, 1])
    with pytest.raises(NotImplementedError, match="cannot be compiled for tpu"):
        jax.export.export(jax.jit(model.decision_function), platforms=["tpu"])(np.zeros((2, 1), np.float32))
