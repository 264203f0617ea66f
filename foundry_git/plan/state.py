"""A run in memory: its plan, and where it stands."""

from typing import ClassVar, TypeVar

from foundry_git.base.errors import FSCK_HINT, Integrity, require
from foundry_git.base.ids import Oid
from foundry_git.plan.head import Head, StepState
from foundry_git.plan.once import is_once
from foundry_git.plan.plan import Plan
from foundry_git.plan.step import Step
from foundry_git.store.events import Fact
from foundry_git.store.state import CoreState

S = TypeVar("S", bound=Step)


class State(CoreState[Head]):
    """A run in memory: its plan, and where it stands."""

    plan: Plan

    @property
    def runs_commands(self) -> bool:
        return bool(self.plan.steps) or is_once(self.plan)

    @property
    def plan_base(self) -> Oid:
        """Return the commit of the target branch that the plan follows from."""
        return self.head.landing.plan_base or self.plan.sealed_base

    def as_predicted(self) -> "State":
        """Return the run as the queue is testing it, on top of the runs ahead, if it is.

        Only its steps need this. Everywhere else, a run has its own base and candidate.
        """
        if self.head.waits.prediction is None or self.head.is_predicted:
            return self
        head = self.head.copy()
        head.swap_prediction()
        return State(plan=self.plan, head=head, completed=self.completed)

    def require_movable_base(self) -> None:
        require(self.plan.steps and not self.head.is_fixed, "the base is fixed by now")

    def step(self, name: str, kind: type[S]) -> tuple[S, StepState]:
        """Return the step that an event names, and its state. Raise unless it is of that kind."""
        step = self.plan.step(name)
        if not isinstance(step, kind):
            raise Integrity(f"the plan has no such step {name!r}", FSCK_HINT)
        return step, self.head.steps[name]

    def record_outputs(self, name: str, outputs: Oid | None) -> None:
        self.head.steps[name].outputs = outputs
        later = self.plan.after(name)
        for at, step in enumerate(later, 1):
            step.outputs_recorded(self.head, name, later[at:])

    def set_candidate(self, candidate: Oid, tree: Oid) -> None:
        self.head.candidate, self.head.tree = candidate, tree
        for step in self.plan.steps:
            step.candidate_changed(self.head)

    def running(self, name: str, attempt: int, kind: type[S]) -> tuple[S, StepState]:
        step, done = self.step(name, kind)
        require((done.status, done.attempts) == ("running", attempt), "that attempt is not running")
        return step, done


class ArchivedState(State):
    """A run as its archived events give it. No ledger holds it, and nothing can be added to it."""


class PlanFact(Fact, frozen=True):
    """The data of an event that the store does not know."""

    #: If the run has a prediction, this event is about that. Any other event drops it.
    keeps_prediction: ClassVar[bool] = False
