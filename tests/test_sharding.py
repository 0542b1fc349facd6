"""Several devices and hosts. Their number is fixed when JAX starts, so each check has its own processes."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import kgpu
from tests.support import blobs


def run_all(*argument_lists):
    command, root = [sys.executable, "-m", "tests.on_devices"], Path(__file__).parent.parent
    processes = [
        subprocess.Popen(
            [*command, *each], cwd=root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        for each in argument_lists
    ]
    try:
        for process in processes:
            output = process.communicate(timeout=400)[0]
            assert process.returncode == 0, output
            assert "all right" in output
    finally:
        for process in processes:
            process.kill()


def test_four_devices():
    run_all([])


def test_two_hosts_over_loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run_all([address, "0"], [address, "1"])


def test_mesh_must_be_one():
    with pytest.raises(TypeError, match=r"mesh must be a jax\.sharding\.Mesh"):
        kgpu.sweep(kgpu.SVC(), *blobs(120), {"C": [1]}, mesh=jax.devices())
