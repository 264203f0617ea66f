"""What a run needs next, and from whom: a person, a controller, or nobody."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from foundry_git.git.repo import Repo
from foundry_git.lineage.protected_paths import protected_changes
from foundry_git.model import errors
from foundry_git.model.candidate import rebase_refusal
from foundry_git.model.keys import DEFAULT_RUNNER
from foundry_git.model.kinds.checkpoint import Checkpoint, approve_command
from foundry_git.model.kinds.land import always_rebases, land_step
from foundry_git.model.queue import is_queued
from foundry_git.model.schedule import (
    fork_command,
    next_action,
    resume_command,
    reword_command,
    runner_flag,
)
from foundry_git.model.state import State
from foundry_git.model.step import AWAITING_A_PERSON
from foundry_git.operations.values import Need, Status
from foundry_git.store import leases


class Next(NamedTuple):
    needs: Need | None
    command: str | None = None


def what_next(repo: Repo, state: State, status: Status, in_doubt: Sequence[str]) -> Next:
    head, plan = state.head, state.plan
    if status == "running":
        return Next(None, None if plan.is_external else f"git foundry logs {head.id} --follow")
    if key := next((key for key in in_doubt if needs_a_person(state, key)), None):
        return Next(
            "decision", f"git foundry resolve {head.id} {shlex.quote(key)} (--done | --retry)"
        )
    if plan.is_external or not head.can_go_on:
        return Next(None)
    if head.request:
        return Next("approval", approve_command(state))
    if head.question:
        return Next("answer", f'git foundry reply {head.id} -m "TEXT" --resume')
    if head.outcome or head.blocked_by:
        return Next("attention", _way_past(repo, state))
    state = state.without_prediction()
    verb = next_action(plan, state.head).verb
    if verb == "await-edit":
        return Next("conflict", f"git foundry checkout {head.id}")
    if verb == "await-merge":
        return Next("merge", resume_command(state))
    if verb == "await-parent":
        return Next("parent", resume_command(state))
    return ready_to_go_on(state)


def ready_to_go_on(state: State) -> Next:
    """For a run that needs only a controller."""
    steps = next_action(state.plan, state.head).steps
    runner = steps[0].runner if steps else DEFAULT_RUNNER
    command = resume_command(state)
    if _is_for_the_queue(state):
        command = f"git foundry land {state.head.id}{runner_flag(runner)}"
    return Next("resume" if runner == DEFAULT_RUNNER else "runner", command)


def _is_for_the_queue(state: State) -> bool:
    """Whether `land` would keep its approval on a target that has moved, where `resume` stops."""
    head = state.head
    if head.is_fixed or not is_queued(state):
        return False
    return head.was_in_queue or any(step.carry for step in state.plan.steps_of(Checkpoint))


def needs_a_person(state: State, key: str) -> bool:
    """Whether only `resolve` can settle this effect in doubt."""
    head, step = state.head, state.plan.step(key)
    if step is None or not head.can_go_on:
        return True
    # A run that is blocked has asked its probe already.
    return not (step.is_repeatable() or (step.has_probe() and not head.blocked_by))


def is_ready(repo: Repo, state: State, runners: tuple[str, ...], *, rebase: bool = False) -> bool:
    """Whether a controller of those runners could carry the run on, with no person's help."""
    head, plan = state.without_prediction().head, state.plan
    if head.outcome or plan.is_external or leases.is_live(repo, head.lease):
        return False
    rebase = (rebase or always_rebases(state)) and not head.stacked_on
    # Another machine, or a later job, may have the secret.
    retried = (errors.SecretMissing.code, *([errors.RefConflict.code] if rebase else []))
    if head.blocked_by and head.blocked_by.code not in retried:
        return False
    verb, steps = next_action(plan, head)
    if verb == "await-merge":  # anyone may notice the merge, so it is for whoever acts next
        steps = plan.after(steps[0].name)
    return verb not in AWAITING_A_PERSON and (not steps or steps[0].runner in runners)


def _way_past(repo: Repo, state: State) -> str:
    """The command that moves on a run which has failed or is blocked."""
    head, resume = state.head, resume_command(state)
    code = head.blocked_by.code if head.blocked_by else None
    steps = next_action(state.plan, head).steps
    if code == errors.GateFailed.code and not head.landed and protected_changes(repo, state):
        return f"git foundry checkout {head.id}"
    if code == errors.ProfileChanged.code:
        return fork_command(head)
    land = land_step(state.plan)
    if land and land.commit_hooks and head.outcome and head.steps[land.name].status == "failed":
        return reword_command(head)
    if code == errors.RefConflict.code and head.stacked_on:
        return f"git foundry rebase {head.id} && {resume}"
    if code == errors.RefConflict.code and not head.pushed and not rebase_refusal(state):
        return f"{resume} --rebase"
    if code == errors.ArtifactConflict.code and steps:
        return f"git foundry resolve {head.id} {steps[0].name} --retry"
    return resume
