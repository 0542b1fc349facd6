"""Run a benchmark. It exits with 1 if an answer is wrong; times never fail it."""

import argparse
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from bench import breadth, grid, growth, guide, models, speed, startup, sweeps, transforms, tuning
from bench.cases import CASES, GENERATED, GROUPS
from bench.device import parts as device
from bench.device.report import read_rows
from bench.launches import compiles, fits
from bench.launches.cards import CARDS
from bench.libraries import PEERS, find_peers
from bench.solvers import SOLVERS


class Task(NamedTuple):
    run: Callable  # of the names, the data folder, each peer's interpreter, and the task's own options
    names: list
    usual: list  # the names to run if none is given
    free: list  # the names that need no data
    peers: tuple = ()


SVMS = ("onedal", "sklearn")
TASKS = {
    "speed": Task(speed.run, [*CASES], [*GROUPS["headline"]], [*GENERATED], SVMS),
    "startup": Task(startup.run, [*startup.TRIALS], [*startup.TRIALS], ["iris"], SVMS),
    "guide": Task(guide.run, [*guide.SETS], [*guide.SETS], []),
    "grid": Task(grid.run, [*grid.SETS], [*grid.SETS], ["generated"]),
    "sweep": Task(sweeps.run, [*sweeps.GRIDS], [*sweeps.GRIDS], ["generated"], (*SVMS, "torchkm")),
    "transforms": Task(transforms.run, [*CASES], ["small", "magic", "pendigits"], [*GENERATED]),
    "models": Task(models.run, [*models.MATCHES], [*models.MATCHES], [], SVMS),
    "breadth": Task(breadth.run, [*breadth.GROUPS], breadth.USUAL, [*breadth.GROUPS], SVMS),
    "growth": Task(growth.run, ["rows", "fits"], ["rows", "fits"], ["rows", "fits"]),
    "device": Task(device.run, [*device.PARTS], [*device.PARTS], [*device.PARTS], ("torchkm",)),
    "tune": Task(tuning.run, [*tuning.SETS, "deep"], [*tuning.SETS, "deep"], ["deep"]),
    "launches": Task(fits.run, [*fits.FITS, *fits.GRIDS], [*GROUPS["headline"]], [*GENERATED]),
    "compile": Task(compiles.run, [*compiles.PROGRAMS], [*compiles.PROGRAMS], [*compiles.PROGRAMS]),
}


def interpreter(text):
    peer, _, path = text.partition("=")
    if peer not in PEERS or not path:
        raise argparse.ArgumentTypeError(f"expected PEER=PATH, where PEER is one of {', '.join(PEERS)}")
    return peer, path


def above(least):
    def number(text):
        if not float(text) > least:
            raise argparse.ArgumentTypeError(f"must be more than {least}")
        return float(text)

    return number


def report_path(text):
    try:
        read_rows(path := Path(text))
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return path


def option(kind, metavar, text):
    return {"type": kind, "metavar": metavar, "help": text}


# The options that only some tasks take, as `add_argument` takes them.
OPTIONS = {
    ("speed",): {
        "stop_after": option(
            above(1),
            "FACTOR",
            "stop a peer whose first fit takes this many times the other peer's, and over "
            f"{speed.LEAST_LIMIT:g} s (default: {speed.STOP_AFTER:g}; inf never stops one)",
        )
    },
    ("device",): {
        "out": option(report_path, "FILE", f"the JSON file to add the figures to (default: {device.OUT})"),
        "time_limit": option(above(0), "SECONDS", f"for the whole run (default: {device.TIME_LIMIT})"),
        "case_limit": option(above(0), "SECONDS", f"for one case (default: {device.CASE_LIMIT})"),
    },
    ("launches", "compile"): {
        "cards": {"nargs": "+", "choices": CARDS, "help": "the cards to compile for (default: all)"},
    },
    ("grid", "launches", "compile"): {
        "solver": {
            "choices": SOLVERS,
            "help": f"default: SVC's own; for compile, {', '.join(compiles.METHODS)} in turn",
        },
    },
}


def flag(key):
    return f"--{key.replace('_', '-')}"


def make_parser():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("task", nargs="?", default="speed", choices=TASKS)
    choices = "; ".join(f"{name}: {', '.join(task.names)}" for name, task in TASKS.items())
    parser.add_argument(
        "names", nargs="*", help=f"groups of speed's cases ({', '.join(GROUPS)}), or for {choices}"
    )
    parser.add_argument(
        "--data", type=Path, help="the folder of data sets; without it, only generated cases run"
    )
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, help="default: those installed, and those given to --python"
    )
    parser.add_argument(
        "--python",
        type=interpreter,
        action="append",
        default=[],
        metavar="PEER=PATH",
        help="the interpreter that runs a peer; give it once for each",
    )
    for tasks, options in OPTIONS.items():
        group = parser.add_argument_group(f"options of {' and '.join(tasks)}")
        for key, settings in options.items():
            group.add_argument(flag(key), **settings)
    return parser


def main():
    parser = make_parser()
    args = parser.parse_intermixed_args()
    task = TASKS[args.task]
    options = {key: value for each in OPTIONS.values() for key in each if (value := getattr(args, key))}
    own = [key for tasks, each in OPTIONS.items() if args.task in tasks for key in each]
    if foreign := [flag(key) for key in options if key not in own]:
        parser.error(f"{args.task} does not take {', '.join(foreign)}")
    if foreign := [peer for peer in args.peers or [] if peer not in task.peers]:
        parser.error(f"{args.task} has no comparison with {', '.join(foreign)}")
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
    try:
        peers = find_peers(task.peers, args.peers, dict(args.python))
    except ValueError as error:
        parser.error(str(error))
    # Unwinding ends the workers.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(0 if task.run(names, args.data and args.data.absolute(), peers, **options) else 1)


if __name__ == "__main__":
    main()
