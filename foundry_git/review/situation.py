"""What a run needs next, and from whom: a person, a controller, or nobody."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

from msgspec.structs import replace

from foundry_git.base import errors
from foundry_git.base.errors import FormatTooNew, RefConflict
from foundry_git.base.values import ProblemSummary
from foundry_git.git.repo import Repo
from foundry_git.lineage.protected_paths import protected_changes
from foundry_git.plan.candidate import rebase_refusal
from foundry_git.plan.head import Head, fork_command
from foundry_git.plan.keys import DEFAULT_RUNNER
from foundry_git.plan.kinds.checkpoint import Checkpoint, approve_command
from foundry_git.plan.kinds.land import always_rebases, land_step
from foundry_git.plan.queue import is_queued
from foundry_git.plan.schedule import next_action, resume_command, reword_command, runner_flag
from foundry_git.plan.stack import forks_in_its_place, is_on_its_target, parent_ended, stage_of
from foundry_git.plan.state import State
from foundry_git.plan.step import AWAITING_A_PERSON
from foundry_git.review.values import Need, Run, Status
from foundry_git.runs.runs import Runs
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


# What a run that waits for another needs, given how that other run stands now.
#
# A run's own events say only that it waits. Nothing is written to it when the other run lands or is
# cancelled, so readers look at both.


class Others(NamedTuple):
    """Where other runs are looked up. Nothing is fetched."""

    find: Callable[[str], State | None]
    forks: Callable[[], Iterable[Head]]  # the earliest first

    @classmethod
    def here(cls, runs: Runs) -> Self:
        return cls(runs.find, lambda: runs.forks())

    @classmethod
    def among(cls, states: Iterable[State]) -> Self:
        by_id = {s.head.id: s for s in sorted(states, key=lambda one: one.head.created_at)}
        return cls(by_id.get, lambda: [s.head for s in by_id.values() if s.head.parent])


def with_awaited(run: Run, state: State, others: Others) -> Run:
    """The summary `run`, corrected if its wait is over or can never end."""
    if run.needs != "parent":
        return run
    state = state.without_prediction()
    with suppress(FormatTooNew):
        if state.head.landed:
            return _going_on(run, state) if _have_ended(state.head, others) else run
        return _with_parent(run, state, others)
    return run


def has_lost_its_parent(state: State, others: Others) -> bool:
    """Whether it builds on a run that will never land, and that has no one fork in its place."""
    with suppress(FormatTooNew):
        return isinstance(_parent_of(state.without_prediction(), others), RefConflict)
    return False


def _parent_of(state: State, others: Others) -> State | RefConflict | None:
    """The run that it builds on, or that one's fork; or else the error that driving it gives."""
    known = state.head.stacked_on
    parent = others.find(known.run) if known else None
    if parent is None or parent.head.can_go_on or is_on_its_target(parent):
        return parent
    forks = forks_in_its_place(others.forks(), parent.head.id)
    if len(forks) != 1:
        return parent_ended(state, parent.head, forks)
    return others.find(forks[0]) or parent


def _with_parent(run: Run, state: State, others: Others) -> Run:
    known, parent = state.head.stacked_on, _parent_of(state, others)
    if known is None or parent is None:
        return run
    if isinstance(parent, RefConflict):
        problem = ProblemSummary(parent.code, parent.message, parent.hint)
        command = parent.hints[-1].command
        return replace(run, status="blocked", needs="attention", problem=problem, next=command)
    parent = parent.without_prediction()
    has_done_its_work = known.stage == "working" and stage_of(parent) != "working"
    if is_on_its_target(parent) or has_done_its_work:
        return _going_on(run, state)
    return replace(run, after=parent.head.id)


def _have_ended(head: Head, others: Others) -> bool:
    """Whether the runs that landed before this one have."""
    name, seen = head.lands_after, set[str]()
    while name and name not in seen:
        earlier = others.find(name)
        if earlier is None or earlier.head.outcome is None:
            return False
        seen.add(name)
        name = earlier.head.lands_after if earlier.head.is_held else None
    return True


def _going_on(run: Run, state: State) -> Run:
    needs, command = ready_to_go_on(state)
    return replace(run, needs=needs, next=command)
