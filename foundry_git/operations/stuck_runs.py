"""`list --stuck`: the runs that have failed, are blocked, or have an effect in doubt."""

from collections.abc import Iterator

from foundry_git.model.reporter import Reporter
from foundry_git.operations.status import list_runs
from foundry_git.operations.values import Run
from foundry_git.store.runs import Runs


def stuck_runs(
    runs: Runs, remote: str | None, reporter: Reporter, *, runners: tuple[str, ...] = ()
) -> Iterator[Run]:
    """The latest first. `runners` keeps those that are stuck at a step of theirs."""
    for run in list_runs(runs, remote, reporter):
        is_stuck = run.status in ("failed", "blocked") or (run.in_doubt and run.status != "running")
        if is_stuck and (not runners or _is_for(run, runners)):
            yield run


def _is_for(run: Run, runners: tuple[str, ...]) -> bool:
    if not run.plan_digest:  # too new to read, so it could be anyone's
        return True
    at_fault = [s for s in run.steps if s.name in run.in_doubt or s.status == "failed"]
    unfinished = [s for s in run.steps if s.status not in ("succeeded", "skipped")]
    return any(step.runner in runners for step in at_fault or unfinished[:1] or run.steps[-1:])
