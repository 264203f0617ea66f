"""Measure Foundry beside DBOS, LangGraph and DVC, and print a Markdown table of medians."""

import argparse
import os
import platform
import tempfile
from pathlib import Path

from tests.bench import growth, many_runs, throughput
from tests.bench.harness import Bench

CASES = {
    "effects": throughput.effects,
    "steps": throughput.steps,
    "replay": throughput.replay,
    "wide": throughput.wide,
    "status": many_runs.status,
    "push": many_runs.push,
    "footprint": many_runs.footprint,
    "events": growth.events,
    "gibibyte": growth.gibibyte,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=5, help="rounds for each median")
    parser.add_argument(
        "--dir",
        type=Path,
        help="keep the environments and the 10,000 runs here for next time; "
        "it must be on a real disk, since syncs are what is measured",
    )
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        bench = Bench((args.dir or Path(scratch)).resolve(), args.rounds)
        print(
            f"{os.cpu_count()} cores, {platform.platform()}, Python {platform.python_version()}\n"
        )
        print("| Work | Foundry | Beside | Ratio | Target |\n|---|---|---|---|---|", flush=True)
        for name in args.cases or CASES:
            CASES[name](bench)


main()
