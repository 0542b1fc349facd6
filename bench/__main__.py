"""Run a benchmark. It exits with 1 if an answer is wrong; times never fail it."""

import argparse
import importlib.util
import sys
from pathlib import Path

from bench import grid, guide, speed, startup
from bench.cases import CASES, GENERATED, GROUPS

PEERS = {"sklearn": "sklearn", "onedal": "sklearnex"}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("task", nargs="?", default="speed", choices=["speed", "startup", "guide", "grid"])
    parser.add_argument(
        "names",
        nargs="*",
        help=f"for speed: groups ({', '.join(GROUPS)}) or cases ({', '.join(CASES)}); "
        f"for grid: {', '.join(grid.SETS)}",
    )
    parser.add_argument(
        "--data", type=Path, help="the folder of data sets; without it, only generated cases run"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="default: those installed")
    args = parser.parse_args()

    peers = args.peers
    if peers is None:
        peers = [peer for peer, module in PEERS.items() if importlib.util.find_spec(module)]
    if args.data and not args.data.is_dir():
        parser.error(f"--data: {args.data} is not a folder")
    if args.task == "grid":
        known, free, names = (
            grid.SETS,
            ["generated"],
            args.names or (list(grid.SETS) if args.data else ["generated"]),
        )
    else:
        given = args.names or ["headline" if args.data else "generated"]
        known, free, names = CASES, GENERATED, [case for name in given for case in GROUPS.get(name, [name])]
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown names: {', '.join(unknown)}")
    if not args.data and (args.task == "guide" or any(name not in free for name in names)):
        parser.error("this needs real data: give their folder with --data")

    tasks = {
        "speed": lambda: speed.run(names, args.data, peers),
        "startup": lambda: startup.run(args.data, peers),
        "guide": lambda: guide.run(args.data),
        "grid": lambda: grid.run(names, args.data),
    }
    sys.exit(0 if tasks[args.task]() else 1)


main()
