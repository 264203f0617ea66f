"""Stacks: a run whose base is the candidate of another, until that one has landed."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from foundry_git.base.errors import Hint, RefConflict, require
from foundry_git.base.ids import Name, Oid
from foundry_git.base.text import some_of
from foundry_git.plan.head import Head, Parent, ParentStage
from foundry_git.plan.kinds.checkpoint import reviews_before_landing
from foundry_git.plan.kinds.land import land_step
from foundry_git.plan.plan import Plan
from foundry_git.plan.schedule import gate_gap, has_work_left, next_action, resume_command
from foundry_git.plan.state import PlanFact, State
from foundry_git.store.events import Event


class RunStacked(PlanFact, frozen=True):
    """Its base is that run's candidate, as last seen. Moving the base takes the run off it."""

    type = "run.stacked"
    may_seal = True
    run: Name
    stage: ParentStage
    base: Oid
    tree: Oid  # the base's

    def apply(self, state: State, event: Event) -> None:
        head = state.head
        state.require_movable_base()
        require(self.run != head.id, "a run cannot build on itself")
        if event.token == 0 and head.candidate == head.base:
            head.base, head.candidate, head.tree = self.base, self.base, self.tree
            head.start = replace(head.start, after=self.run)
        require(self.base == head.base, "it is not the run's base")
        head.waits = replace(head.waits, parent=Parent(self.run, self.stage))


def is_on_its_target(state: State) -> bool:
    """Return whether it has landed; for a pull request, whether that is merged."""
    land = land_step(state.plan)
    return state.head.landed and not (
        land and land.owns_branch and not state.head.has_succeeded(land.name)
    )


def stage_of(state: State) -> ParentStage:
    """Return how far a run that has not landed has come, for the runs that build on it."""
    plan, head = state.plan, state.head
    above = head.waits.parent.stage if head.waits.parent else "approved"
    if head.work.conflict or has_work_left(head, plan.steps) or above == "working":
        return "working"
    return "unapproved" if gate_gap(state, step_after_approval(plan)) else above


def step_after_approval(plan: Plan) -> str | None:
    """Return the first outside step after all the approvals that the change needs to land."""
    reviews = reviews_before_landing(plan)
    later = plan.after(reviews[-1].name) if reviews else plan.steps
    return next((step.name for step in later if step.acts_outside), None)


def awaited_run(state: State) -> str:
    """Say in words what a run whose next action is "await-parent" waits for."""
    head = state.head
    if head.landed:
        return f"run {head.waits.lands_after}, which landed before it, to end"
    if not head.waits.parent:
        return "the runs ahead of it in the queue"
    steps = next_action(state.plan, head).steps
    if steps and not steps[0].acts_outside:
        what = "finish its work" if head.waits.parent.stage == "working" else "be approved"
        return f"run {head.waits.parent.run} to {what}"
    return f"run {head.waits.parent.run} to land"


def forks_in_its_place(every_fork: Iterable[Head], run_id: str) -> list[str]:
    """Return the forks that replace an ended run: one that landed, or else all that still may.

    A fork that has ended is replaced by its own forks. `every_fork` comes the earliest first.
    """
    ended, forks = {run_id}, []
    for head in every_fork:
        if head.start.fork_of in ended and (head.landed or head.can_go_on):
            forks.append(head)
        elif head.start.fork_of in ended:
            ended.add(head.id)
    return [head.id for head in forks if head.landed][:1] or [head.id for head in forks]


def parent_ended(state: State, parent: Head, forks: Sequence[str]) -> RefConflict:
    """Make the error for a run whose parent will never land, and has no single fork to follow."""
    why, resume = f"has ended ({parent.outcome})", resume_command(state)
    hint = Hint("to bring its change back", f"git foundry fork {parent.id}; {resume}")
    if forks:
        why += f", with several forks ({some_of(forks)})"
        hint = Hint("land one of them, or cancel all but one, then", resume)
    return parent_gone(state, parent.id, why, hint)


def parent_gone(state: State, parent_id: str, why: str, hint: Hint) -> RefConflict:
    run_id = state.head.id
    alone = f"git foundry rebase {run_id} && {resume_command(state)}"
    return RefConflict(
        f"run {run_id} builds on run {parent_id}, which {why}; its work is kept",
        hint,
        Hint("to go on without its change", alone),
    )
