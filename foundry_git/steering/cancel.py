"""`cancel`: ending a run, whoever holds it."""

from contextlib import suppress

from foundry_git.base.errors import LeaseHeld
from foundry_git.engine.context import cancelling
from foundry_git.engine.steps.land import finish_landing
from foundry_git.plan.state import State
from foundry_git.runs.inside_step import refuse_inside_step
from foundry_git.runs.runs import Runs
from foundry_git.sharing.open_run import open_run
from foundry_git.store import leases
from foundry_git.store.events import RunFinished
from foundry_git.store.state import ended

_CANCEL_TRIES = 5


def cancel(runs: Runs, run_id: str, *, remote: str | None) -> State:
    refuse_inside_step(runs.repo, "cancel a run")
    for _ in range(_CANCEL_TRIES - 1):
        with suppress(LeaseHeld):  # the holder's own push reached the remote before ours
            return _cancel(runs, run_id, remote)
    return _cancel(runs, run_id, remote)


def _cancel(runs: Runs, run_id: str, remote: str | None) -> State:
    opened = open_run(runs, run_id, remote)
    head = opened.state.head
    if head.outcome == "cancelled":
        state = opened.flush()
    elif head.can_go_on:
        with cancelling(runs.repo, run_id), opened.acquire_lease(takeover=True) as session:
            session.release(RunFinished("cancelled", str(runs.repo.identity)))
        leases.commands_ended(runs.repo, run_id)
        state = session.state
    else:
        raise ended(head)
    finish_landing(runs.repo, state)
    return state
