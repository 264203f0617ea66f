"""Driving a run from a command, and showing where it stopped."""

from dataclasses import replace

from foundry_git.base.text import some_of
from foundry_git.cli.display import run_text
from foundry_git.cli.invocation import Invocation
from foundry_git.plan.keys import DEFAULT_RUNNER
from foundry_git.plan.state import State
from foundry_git.review.situation import situation
from foundry_git.review.status import summary_of
from foundry_git.scheduler.detach import Detached, resume_detached
from foundry_git.scheduler.resume import Drive, resume

WAITING = 3


def drive(
    call: Invocation, run_id: str, how: Drive, *, waiting_ok: bool, is_start: bool = False
) -> int:
    """Carry the run on, asking at each checkpoint if a person is there. Return the exit status.

    With `is_start`, as for a repeated `run` or a fork, a person's rejected change stays theirs.
    """
    call.run_id = call.reporter.run_id = run_id
    if is_start and (state := call.runs.find(run_id)) and state.head.awaits_edit:
        call.show_run(state)
        return 0 if waiting_ok else WAITING
    if call.detach:
        is_running = resume_detached(call.runs, run_id, how, call.reporter).is_running
        state = call.runs.locate(run_id).state()
        call.show_run(state)
        return 0 if is_running or waiting_ok or state.head.outcome else WAITING
    state = resume(call.runs, run_id, how, call.reporter)
    while state.head.request and not waiting_ok and call.can_ask:
        from foundry_git.cli import approval_prompt  # only a review needs rich

        answer = approval_prompt.ask(call, state)
        state = call.runs.get(run_id)
        if answer not in ("approved", "rejected") or state.head.awaits_edit:
            break
        state = resume(call.runs, run_id, replace(how, takeover=False), call.reporter)
    if DEFAULT_RUNNER not in how.runners and situation(call.runs, state).needs == "resume":
        call.reporter.note(
            f"the next step is for the runner {DEFAULT_RUNNER}; "
            f"to do it here too, add --runner {DEFAULT_RUNNER}"
        )
    call.show_run(state)
    return 0 if waiting_ok or state.head.outcome else WAITING


def show_detached(
    call: Invocation, job: Detached, doing: str, idle: str, *, waiting_ok: bool
) -> int:
    """Show the runs that a command has detached, or `idle` if it found none to drive."""
    states = [state for name in job.run_ids if (state := call.runs.find(name))]
    situations = [situation(call.runs, state) for state in states]
    found = [summary_of(now) for now in situations]
    if job.is_running:
        doing = f"{doing} in the background: {some_of(job.run_ids)}"
        call.result(found, doing, "next: git foundry inbox")
        return 0
    call.result(found, "\n".join(map(run_text, situations)) or idle)
    return 0 if waiting_ok or all(state.head.outcome for state in states) else WAITING


def after_decision(
    call: Invocation, state: State, lead: str, *, remote: str | None, resume: bool
) -> int:
    """Show what was recorded, and carry the run on if --resume or --detach asks for that."""
    if not (resume or call.detach):
        call.show_run(state, lead)
        return 0
    call.reporter.note(lead)
    how = Drive(remote=remote if state.head.remote else None)
    return drive(call, state.head.id, how, waiting_ok=False)
