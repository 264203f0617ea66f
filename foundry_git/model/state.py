"""A run in memory: its plan, and where it stands."""

from typing import TypeVar

from msgspec import Struct, field

from foundry_git.model.errors import FSCK_HINT, Integrity, require
from foundry_git.model.head import Completion, Head, StepState
from foundry_git.model.ids import Oid
from foundry_git.model.plan import Plan
from foundry_git.model.step import Step

S = TypeVar("S", bound=Step)


class State(Struct):
    plan: Plan
    head: Head
    #: A replay fills this whole. The ledger loads only the keys that it is about to write.
    completed: dict[str, Completion] = field(default_factory=dict)

    @property
    def plan_base(self) -> Oid:
        """The commit of the target branch that the plan follows from."""
        return self.head.plan_base or self.plan.sealed_base

    def without_prediction(self) -> "State":
        """The run as its own work left it, even if a queue was killed while testing it ahead."""
        if self.head.prediction is None:
            return self
        head = self.head.copy()
        head.drop_prediction()
        return State(self.plan, head)

    def step(self, name: str, kind: type[S]) -> tuple[S, StepState]:
        """The step that an event names, which must be of that kind."""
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
