"""Matching values against a parameter's pattern, in bounded time.

Python cannot stop a match in the same process, so a child does it. Another engine will not do:
a pattern must mean what it did when a run was sealed, or that run's commit stops verifying.
"""

import json
import re
import signal
import subprocess
import sys
from functools import lru_cache

from foundry_git.model.errors import StoreIo

#: Processor time, so that a busy machine gives the same answer.
MATCH_CPU_S = 2
_FEW_TRIES = 100_000
_CHILD = f"""
import json, re, signal, sys
pattern, values = json.load(sys.stdin)
signal.setitimer(signal.ITIMER_VIRTUAL, {MATCH_CPU_S})
print(json.dumps([one for one in values if re.fullmatch(pattern, one, re.ASCII)]))
"""


@lru_cache(256)
def matching(pattern: str, values: tuple[str, ...]) -> frozenset[str] | None:
    """Return the values that match as a whole, or None if finding out takes too long."""
    # ASCII, or `\d` would take the digits of every script, and differ from one Python to the next.
    if _is_quick(pattern, values):
        return frozenset(one for one in values if re.fullmatch(pattern, one, re.ASCII))
    done = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _CHILD],
        input=json.dumps([pattern, values]).encode(),
        capture_output=True,
    )
    if done.returncode == -signal.SIGVTALRM:
        return None
    if done.returncode:
        raise StoreIo(
            f"the check of a parameter's pattern ended with status {done.returncode}",
            "check free memory, then run the command again",
        )
    return frozenset(json.loads(done.stdout))


def _is_quick(pattern: str, values: tuple[str, ...]) -> bool:
    """Tell whether few tries are possible. With no group, a repeat tries each length once."""
    repeats = sum(map(pattern.count, "*+?{"))
    return "(" not in pattern and sum((len(one) + 1) ** repeats for one in values) <= _FEW_TRIES
