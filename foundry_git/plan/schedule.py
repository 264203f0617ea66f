"""What a run does next, and what must be true before it does."""

import shlex
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from foundry_git.base.errors import GateFailed, Hint
from foundry_git.base.text import some_of
from foundry_git.plan.head import Head
from foundry_git.plan.keys import DEFAULT_RUNNER
from foundry_git.plan.plan import Plan
from foundry_git.plan.state import State
from foundry_git.plan.step import CommandStep, Step, Verb


class Action(NamedTuple):
    verb: Verb
    steps: tuple[Step, ...] = ()  # several only if they run at the same time


def next_action(plan: Plan, head: Head) -> Action:
    """Return what the run does next: the first step that has not succeeded decides."""
    if head.outcome or not plan.steps:
        return Action("nothing")
    if head.problem:
        return Action("fail")
    if head.work.conflict and not any(step.changes_candidate for step in plan.steps):
        return Action("await-edit")
    # Nothing can be tested or approved with marks in it, so the work that settles them goes first.
    told = [step for step in plan.steps if head.has_conflict_for(step.name)]
    due = told or plan.steps
    if head.work.question:
        due = [
            s for s in plan.steps if s.changes_candidate and head.steps[s.name].status == "waiting"
        ]
    step = next((step for step in due if not head.has_succeeded(step.name)), None)
    if step is None:
        return Action("await-parent" if head.waits.parent else "succeed")
    if head.steps[step.name].status == "waiting":
        return Action(step.awaits, (step,))
    if _is_held_back(head, step):
        return Action("await-parent", (step,))
    beside = (
        s
        for s in takewhile(step.runs_beside, plan.after(step.name))
        if not head.has_succeeded(s.name)
    )
    return Action("run", (step, *(other for other in beside if not _is_held_back(head, other))))


def _is_held_back(head: Head, step: Step) -> bool:
    """Return whether the step must wait for another run."""
    if head.is_predicted:
        return step.acts_outside or head.steps[step.name].status == "failed"
    if parent := head.waits.parent:
        has_secrets = isinstance(step, CommandStep) and bool(step.secrets)
        is_early = parent.stage == "working" or (has_secrets and parent.stage != "approved")
        return step.acts_outside or is_early
    return head.landed and head.waits.is_held and step.acts_outside


def resume_command(state: State) -> str:
    """Return the `resume` that would carry the run on, with the runner of the next step."""
    plan, head = state.plan, state.head
    verb, steps = next_action(plan, head)
    if head.problem:
        verb, steps = "run", tuple(s for s in plan.steps if head.steps[s.name].status == "failed")
    runner = steps[0].runner if steps and verb in ("run", "await-parent") else DEFAULT_RUNNER
    return f"git foundry resume {head.id}{runner_flag(runner)}"


def runner_flag(runner: str) -> str:
    return "" if runner == DEFAULT_RUNNER else f" --runner {shlex.quote(runner)}"


def next_gated(state: State) -> str | None:
    """Return the next step that the gate guards, or None for the run's end."""
    gated = (step.name for step in state.plan.steps if step.is_gated)
    return next((name for name in gated if not state.head.has_succeeded(name)), None)


def gate_gap(state: State, before: str | None) -> str | None:
    """Say what the events lack for the gate before a step (None: the run's end), if anything.

    This is the half of the gate that needs no repository. `lineage.gate` reads the evidence itself.
    """
    if state.head.work.conflict:
        return f"the conflict in {some_of(state.head.work.conflict.paths)} is not settled"
    return next(filter(None, (step.gap(state.head) for step in state.plan.before(before))), None)


def require_gate(state: State, before: str | None) -> None:
    if gap := gate_gap(state, before):
        raise GateFailed(gap, Hint(command=resume_command(state)))


def has_work_left(head: Head, steps: Iterable[Step]) -> bool:
    return any(step.changes_candidate and not head.has_succeeded(step.name) for step in steps)


def reword_command(head: Head) -> str:
    return f'git foundry amend {head.id} -m "MESSAGE" --resume'
