"""Run a benchmark. It exits with 1 if an answer is wrong; times never fail it."""

import argparse
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from bench import breadth, device, grid, growth, guide, models, speed, startup, sweeps, transforms, tuning
from bench.cases import CASES, GENERATED, GROUPS

PEERS = {"sklearn": "sklearn", "onedal": "sklearnex", "torchkm": "torchkm"}


class Task(NamedTuple):
    run: Callable  # of the names, the data folder and the peers
    names: list
    usual: list  # the names to run if none is given
    free: list  # the names that need no data


TASKS = {
    "speed": Task(speed.run, [*CASES], [*GROUPS["headline"]], [*GENERATED]),
    "startup": Task(startup.run, ["iris", "a9a"], ["iris", "a9a"], ["iris"]),
    "guide": Task(guide.run, [*guide.SETS], [*guide.SETS], []),
    "grid": Task(grid.run, [*grid.SETS], [*grid.SETS], ["generated"]),
    "sweep": Task(sweeps.run, [*sweeps.GRIDS], [*sweeps.GRIDS], ["generated"]),
    "transforms": Task(transforms.run, [*CASES], ["small", "magic", "pendigits"], [*GENERATED]),
    "models": Task(models.run, [*models.MATCHES], [*models.MATCHES], []),
    "breadth": Task(breadth.run, [*breadth.GROUPS], breadth.USUAL, [*breadth.GROUPS]),
    "growth": Task(growth.run, ["rows", "fits"], ["rows", "fits"], ["rows", "fits"]),
    "device": Task(device.run, [*device.PARTS], [*device.PARTS], [*device.PARTS]),
    "tune": Task(tuning.run, [*tuning.SETS, "deep"], [*tuning.SETS, "deep"], ["deep"]),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("task", nargs="?", default="speed", choices=TASKS)
    choices = "; ".join(f"{name}: {', '.join(task.names)}" for name, task in TASKS.items())
    parser.add_argument(
        "names", nargs="*", help=f"groups of speed's cases ({', '.join(GROUPS)}), or for {choices}"
    )
    parser.add_argument(
        "--data", type=Path, help="the folder of data sets; without it, only generated cases run"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="default: those installed")
    args = parser.parse_args()

    task, peers = TASKS[args.task], args.peers
    if peers is None:
        peers = [peer for peer, module in PEERS.items() if importlib.util.find_spec(module)]
    if args.task not in ("sweep", "device"):
        peers = [peer for peer in peers if peer != "torchkm"]
    if args.data and not args.data.is_dir():
        parser.error(f"--data: {args.data} is not a folder")
    names = [
        case
        for name in args.names
        for case in (GROUPS.get(name, [name]) if name not in task.names else [name])
    ]
    names = names or [name for name in task.usual if args.data or name in task.free] or task.free
    if unknown := [name for name in names if name not in task.names]:
        parser.error(f"unknown names: {', '.join(unknown)}")
    if not args.data and (not names or any(name not in task.free for name in names)):
        parser.error("this needs real data: give their folder with --data")
    sys.exit(0 if task.run(names, args.data, peers) else 1)


main()
