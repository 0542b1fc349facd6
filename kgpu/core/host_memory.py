"""How much of the host's memory this process may use. In a container, that is less than the machine has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class _Names(NamedTuple):
    """Where a version of Linux's control groups keeps its figures."""

    folder: str
    limit: str
    usage: str
    prefix: str  # of the entries in memory.stat that include the groups below


# By controller, as in /proc/self/cgroup. Version 2 names none.
_VERSIONS = {
    "": _Names("", "memory.max", "memory.current", ""),
    "memory": _Names("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def host_capacity() -> float:
    """The machine's bytes, or a control group's limit if that is less."""
    return min([_physical(), *(limit for _, _, limit in _limited_groups())])


def host_available() -> float:
    """The bytes that could be had now. Cached files count as free, since Linux gives them up."""
    machine = _table(PROC / "meminfo")  # in KiB
    free = [_physical(), 1024 * (machine.get("MemAvailable:", math.inf) + machine.get("SwapFree:", 0))]
    for folder, names, limit in _limited_groups():
        stat = _table(folder / "memory.stat")
        cached = sum(stat.get(names.prefix + key, 0) for key in ("active_file", "inactive_file"))
        free.append(limit - max(int(_text(folder / names.usage) or 0) - cached, 0))
    return max(min(free), 0)


def _physical() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


def _limited_groups() -> Iterator[tuple[Path, _Names, int]]:
    """This process's group and those above it. A container may see its own only as the topmost."""
    for line in _text(PROC / "self/cgroup").splitlines():
        _, controller, path = line.split(":", 2)
        if names := _VERSIONS.get(controller):
            group = PurePosixPath(path.lstrip("/"))
            for folder in (CGROUPS / names.folder / each for each in (group, *group.parents)):
                if (limit := _text(folder / names.limit)).isdigit() and int(limit) < _physical():
                    yield folder, names, int(limit)


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _table(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value, *_ in map(str.split, _text(path).splitlines())}
