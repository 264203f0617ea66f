"""`--wait`: trying again while another controller holds a run."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from foundry_git.model.errors import LeaseHeld, Usage
from foundry_git.model.reporter import Reporter
from foundry_git.store.runs import Runs

T = TypeVar("T")

_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = {"local": 0.25, "shared": 10.0}


def when_free(
    runs: Runs, run_id: str, attempt: Callable[[], T], *, wait_s: float, reporter: Reporter
) -> T:
    """What `attempt` returns. While it finds the lease held, it is repeated, for up to `wait_s`."""
    if not isinstance(wait_s, int | float) or math.isnan(wait_s):
        raise Usage(f"cannot wait for {wait_s!r:.40} seconds", "give a number")
    deadline, pause_s = time.monotonic() + wait_s, _FIRST_PAUSE_S
    while True:
        try:
            return attempt()
        except LeaseHeld as held:
            if (left_s := deadline - time.monotonic()) <= 0:
                raise
            if pause_s == _FIRST_PAUSE_S:
                reporter.note(f"{held.message}; waiting")
        time.sleep(min(pause_s, left_s))
        is_shared = runs.ledger.head(run_id).remote is not None
        pause_s = min(pause_s * 2, _LONGEST_PAUSE_S["shared" if is_shared else "local"])
