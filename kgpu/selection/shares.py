"""Sharing a sweep's candidates out among the devices of a mesh, which may be on several hosts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from kgpu.core.arrays import untraced
from kgpu.core.devices import check_platforms, platform_of
from kgpu.core.placement import joined, to_host
from kgpu.core.precision import Double
from kgpu.core.progress import Progress
from kgpu.core.scope import at_once
from kgpu.core.threads import spread
from kgpu.selection.study import Study
from kgpu.selection.trials import Trials, alike


def on_mesh(study: Study, candidates: Sequence[Any], mesh: Any, progress: Progress) -> np.ndarray:
    """`Trials.table` for all the candidates. No device waits for another until the end."""
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(f"mesh must be a jax.sharding.Mesh with devices, but is {mesh!r}")
    check_platforms(map(platform_of, mesh.local_devices))
    if getattr(study.X, "is_resident", False):  # Each device needs every row.
        study = dataclasses.replace(study, X=Double(to_host(study.X.value)))
    study, local = dataclasses.replace(study, threads=1), mesh.local_devices
    # Neighbours in this order share a Gram matrix.
    order = np.concatenate(alike(candidates, same_kernel=True))
    shares = dict(zip(mesh.devices.flat, np.array_split(order, mesh.size), strict=True))
    trials = [Trials(study, [candidates[at] for at in shares[device]]) for device in local]

    def report(_: float) -> None:
        progress.update(sum(each.done for each in trials) / max(sum(each.total for each in trials), 1))

    def work(at: int) -> jax.Array:
        with jax.default_device(local[at]), untraced():
            trials[at].run(report)
        found = trials[at].table()
        table = np.zeros((1, len(candidates), *found.shape[1:]))
        table[0, shares[local[at]]] = found
        with at_once():
            return jax.device_put(table, local[at])

    # A GPU has memory and processors of its own; CPU devices have the same ones.
    parts = spread(work, len(local), len(local), share=local[0].platform == "cpu")
    with at_once():
        return np.asarray(joined(parts, mesh)).sum(axis=0)
