"""The landing queue's rules and events. It has no state of its own: each run says where it is."""

from datetime import datetime

from msgspec.structs import replace

from foundry_git.base.errors import require
from foundry_git.base.ids import Name, Oid
from foundry_git.plan.head import Prediction
from foundry_git.plan.kinds.land import Land, land_step
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.plan import Plan
from foundry_git.plan.schedule import has_work_left
from foundry_git.plan.state import PlanFact, State
from foundry_git.plan.step import Step
from foundry_git.store.events import Event


class BasePredicted(PlanFact, frozen=True):
    """The run's own change, on what the target will be once the runs ahead of it have landed."""

    type = "base.predicted"
    run: Name  # whose candidate the base is
    base: Oid
    candidate: Oid
    tree: Oid

    def apply(self, state: State, event: Event) -> None:
        head = state.head
        require(not head.is_fixed and land_step(state.plan), "it has no landing ahead of it")
        is_done = not (head.work.conflict or head.request or has_work_left(head, state.plan.steps))
        require(is_done, "it is not ready to land")
        require(
            head.candidate != head.base or self.candidate == self.base, "only work makes a change"
        )
        predicted = Prediction(self.base, self.candidate, self.tree, head.steps)
        head.waits = replace(head.waits, prediction=predicted)
        head.swap_prediction()
        head.landing = replace(head.landing, was_in_queue=True)
        state.set_candidate(self.candidate, self.tree)


class PredictionDropped(PlanFact, frozen=True):
    """The run goes back to its own base. `PlanFold.before_progress` does that."""

    type = "prediction.dropped"


class LandingOrdered(PlanFact, frozen=True):
    """Its outside steps after landing are held until the run that landed before it has ended."""

    type = "landing.ordered"
    after: Name | None

    def apply(self, state: State, event: Event) -> None:
        head = state.head
        require(not head.is_fixed and self.after != head.id, "it has landed already")
        head.waits = replace(head.waits, lands_after=self.after, is_held=bool(self.after))
        head.landing = replace(head.landing, was_in_queue=True)


class HoldLifted(PlanFact, frozen=True):
    type = "hold.lifted"
    by: str | None  # the person who would not wait

    def apply(self, state: State, event: Event) -> None:
        require(state.head.landed and state.head.waits.is_held, "nothing is held")
        state.head.waits = replace(state.head.waits, is_held=False)


def queue_step(plan: Plan) -> Land | None:
    """Return the land step, unless it opens a pull request, which the forge queues."""
    land = land_step(plan)
    return land if land and not land.owns_branch else None


def is_queued(state: State) -> bool:
    """Return whether its work was done and approved, so that only a moved target sets it back."""
    plan, head = state.plan, state.head
    land = queue_step(plan)
    if land is None or head.outcome or head.request or head.work.question:
        return False
    if head.is_fixed:
        return head.landed or land.name in head.reserved
    earlier = [(step, head.steps[step.name]) for step in plan.before(land.name)]
    return all(
        head.has_succeeded(step.name)
        or isinstance(step, Test)
        or (done.made_for if step.changes_candidate else done.earlier_approval)
        for step, done in earlier
    )


def needs_repair(state: State) -> bool:
    """Return whether an agent or a person has to work on it. Building again is no repair."""
    head = state.head
    return bool(head.work.conflict) or any(done.feedback for done in head.steps.values())


def queued_at(state: State) -> datetime:
    """Return when it was approved, or when it was sealed if it has no checkpoint."""
    approvals = (done.approval or done.earlier_approval for done in state.head.steps.values())
    return max((one.time for one in approvals if one), default=state.head.created_at)


def in_landing_order(states: list[State]) -> list[State]:
    """Sort runs for landing: those that have begun to land, then by the time of approval.

    No run comes before one that it builds on or landed after.
    """
    by_id = {state.head.id: state for state in states}
    ordered: dict[str, State] = {}
    for state in sorted(
        states, key=lambda one: (not one.head.landed, not one.head.is_fixed, queued_at(one))
    ):
        chain: dict[str, State] = {}
        name: str | None = state.head.id
        while name in by_id and name not in ordered and name not in chain:
            head = chain.setdefault(name, by_id[name]).head
            name = head.waits.run if head.waits.parent or head.is_fixed else None
        ordered |= reversed(chain.items())
    return list(ordered.values())


def steps_after_landing(plan: Plan) -> list[Step]:
    """Return the outside steps after landing, which must keep the order of the landings."""
    land = land_step(plan)
    return [step for step in plan.after(land.name) if step.acts_outside] if land else []
