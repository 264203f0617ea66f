"""`list --stuck`: the runs that have failed, are blocked, or have an effect in doubt."""

import time
from collections.abc import Iterator

from foundry_git.model.errors import Hint, LeaseHeld
from foundry_git.model.reporter import Reporter
from foundry_git.model.text import some_of
from foundry_git.operations.status import list_runs
from foundry_git.operations.values import LeaseSummary, Run
from foundry_git.store.runs import Runs

_LONGEST_PAUSE_S = 30.0


def stuck_runs(
    runs: Runs, remote: str | None, reporter: Reporter, *, runners: tuple[str, ...] = ()
) -> Iterator[Run]:
    """The latest first. `runners` keeps those that are stuck at a step of theirs."""
    for run in list_runs(runs, remote, reporter):
        is_stuck = run.status in ("failed", "blocked") or (run.in_doubt and run.status != "running")
        if is_stuck and (not runners or _is_for(run, runners)):
            yield run


def wait_out_leases(
    runs: Runs, remote: str | None, reporter: Reporter, *, runners: tuple[str, ...], wait_s: float
) -> None:
    """Until each lease that is held now has been renewed, released or has run out.

    From another machine, nothing else tells a controller that works from one that was killed.
    """

    def held() -> dict[str, LeaseSummary]:
        running = list_runs(runs, remote, Reporter(), statuses=["running"])
        return {r.id: r.lease for r in running if r.lease and (not runners or _is_for(r, runners))}

    deadline, pause_s = time.monotonic() + wait_s, 0.25
    if unsure := held():
        reporter.note(f"waiting to see whether the controller of {some_of([*unsure])} is alive")
    while unsure:
        if (left_s := deadline - time.monotonic()) <= 0:
            raise LeaseHeld(
                f"the lease of {some_of([*unsure])} was neither renewed nor released in that time",
                Hint("if its controller is gone", f"git foundry resume {min(unsure)} --takeover"),
            )
        time.sleep(min(pause_s, left_s))
        pause_s = min(pause_s * 2, _LONGEST_PAUSE_S)
        unsure = {name: lease for name, lease in held().items() if unsure.get(name) == lease}


def _is_for(run: Run, runners: tuple[str, ...]) -> bool:
    if not run.plan_digest:  # too new to read, so it could be anyone's
        return True
    at_fault = [s for s in run.steps if s.name in run.in_doubt or s.status == "failed"]
    unfinished = [s for s in run.steps if s.status not in ("succeeded", "skipped")]
    return any(step.runner in runners for step in at_fault or unfinished[:1] or run.steps[-1:])
