"""Fail each write of a whole story in turn, with a kill and with a full disk. Needs strace.

python -m tests.sweeps.syscalls [--points N]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from tests.helpers import TIMEOUT_S
from tests.sweeps.story import Story

# Some architectures have only the `at` forms.
_FILLING = ("write", "pwrite64", "fsync", "fdatasync", "link", "linkat", "rename", "renameat")
_CALLS = (*_FILLING, "unlink", "unlinkat")


def can_trace():
    return not subprocess.run(["strace", "-o", os.devnull, "true"], capture_output=True).returncode


def traced(story, command, *options):
    """Run a command under strace. Only the controller is traced, so only its calls fail."""
    log = story.folder / "trace"
    done = subprocess.run(
        ["strace", "-y", "-o", log, *options, "git-foundry", *story.arguments(command)],
        cwd=story.project.path,
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    return done, log.read_text(errors="replace")


def find_points(story):
    """Every call that changes a file, as (command, call, number, fault)."""

    def calls_of(command):
        done, trace = traced(story, command, "-e", "trace=" + ",".join(f"?{c}" for c in _CALLS))
        assert done.returncode in (0, 3), done.stderr
        seen, found = Counter(), []
        for call, rest in re.findall(r"^(\w+)\((.*)$", trace, re.MULTILINE):
            seen[call] += 1
            target = rest.partition(", ")[0] if call == "write" else rest
            if str(story.root) in target and "= -1 E" not in rest:
                found.append((call, seen[call]))
        return found

    by_command = story.rehearse(calls_of)
    return [
        (command, call, number, fault)
        for fault in ("kill", "full disk")
        for command, calls in by_command.items()
        for call, number in calls
        if fault == "kill" or call in _FILLING
    ]


def spread(points, count):
    count = min(count or len(points), len(points))
    return [points[at * len(points) // count] for at in range(count)]


def try_point(story, command, call, number, fault):
    """Returns False, having proved nothing, if this time the command made fewer such calls."""
    acknowledged = story.restore(command).recorded()
    story.restore(command)  # reading may have opened SQLite's side files
    # A full disk stays full; but `write` also serves pipes, which no disk can fill.
    when = f"{number}+" if fault != "kill" and call != "write" else number
    what = "signal=KILL" if fault == "kill" else "error=ENOSPC"
    options = ("-e", f"trace={call}", "-e", f"inject={call}:{what}:when={when}")
    done, trace = traced(story, command, *options)
    if ("killed by SIGKILL" if fault == "kill" else "(INJECTED)") not in trace:
        return False
    if fault != "kill":
        assert done.returncode in (0, 3) or "error[STORE_IO]" in done.stderr, done.stderr
    story.wait_for_commands()
    acknowledged = story.check_crashed(acknowledged)
    story.finish()
    story.check(acknowledged)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--points", type=int, help="try this many, evenly spread (default: all)")
    count, results = parser.parse_args().points, Counter()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder, Story(folder).environment() as story:
        points = find_points(story)
        print(f"{len(points)} points", flush=True)
        for point in spread(points, count):
            try:
                result = "passed" if try_point(story, *point) else "not reached"
            except Exception:
                result = "FAILED"
                traceback.print_exc()
            results[point[-1], result] += 1
            print(*point, result, flush=True)
    for (fault, result), number in sorted(results.items()):
        print(f"{fault}: {number} {result}")
    outcomes = {result for _, result in results}
    return 0 if "passed" in outcomes and "FAILED" not in outcomes else 1


if __name__ == "__main__":
    sys.exit(main())
