"""The events that any run has: its start, its leases, its attempts and its end."""

from datetime import UTC, datetime
from typing import Annotated, Literal

import msgspec

from foundry_git.model import limits
from foundry_git.model.effect_events import in_doubt
from foundry_git.model.errors import require
from foundry_git.model.evidence import RevisionLink
from foundry_git.model.fact import Event, Fact, Time, check_time
from foundry_git.model.head import Lease, Problem, SnapshotFile, Stop, StopStatus
from foundry_git.model.ids import Digest, Name, Nonce, Oid, Title
from foundry_git.model.schedule import ended, require_gate
from foundry_git.model.state import State
from foundry_git.model.step import Step

CUSTOM_PREFIX = "x."
CUSTOM_PATTERN = r"^x\.[A-Za-z0-9_.:/-]{1,100}\Z"


class RunSealed(Fact, frozen=True):
    type = "run.sealed"
    format: int
    id: Name
    nonce: Nonce
    title: Title
    plan: msgspec.Raw
    plan_digest: Digest
    files: dict[SnapshotFile, Oid]
    overlay_revision: RevisionLink | None

    def attachments(self) -> dict[str, Oid]:
        return {str(name): oid for name, oid in self.files.items()}

    def apply(self, state: State, event: Event) -> None:
        require(False, "a run is sealed once")


class BaseSet(Fact, frozen=True):
    type = "base.set"
    may_seal = True
    is_bookkeeping = True
    base: Oid
    tree: Oid

    def apply(self, state: State, event: Event) -> None:
        require(self.base == state.plan.sealed_base, "the first base is the sealed one")
        state.head.tree = self.tree


class FormatRaised(Fact, frozen=True):
    """The events from here on are in that format."""

    type = "format.raised"
    is_bookkeeping = True

    format: int

    def apply(self, state: State, event: Event) -> None:
        require(self.format > state.head.format, "a format only rises")
        state.head.format = self.format


class RunForked(Fact, frozen=True):
    type = "run.forked"
    may_seal = True

    parent: Name

    def apply(self, state: State, event: Event) -> None:
        require(event.token == 0 and not state.head.parent, "a run gets its parent as it is sealed")
        state.head.parent = self.parent


class RunShared(Fact, frozen=True):
    type = "run.shared"
    is_bookkeeping = True
    #: Host and path, without scheme, user, port or credential. None withdraws a declined share.
    remote: str | None

    def apply(self, state: State, event: Event) -> None:
        require(
            (state.head.remote is None) != (self.remote is None), "one remote decides for a run"
        )
        state.head.remote = self.remote


class LeaseAcquired(Fact, frozen=True):
    type = "lease.acquired"
    is_bookkeeping = True
    holder: str
    nonce: Nonce
    ttl_s: Annotated[float, msgspec.Meta(gt=0, le=limits.DURATION_S)]
    expires_at: Time
    locked: bool  # backed by a file lock on the holder's machine
    batching: bool  # effects may start before their reservation is in the journal

    def apply(self, state: State, event: Event) -> None:
        head = state.head
        require(event.token == head.token + 1, "tokens rise by one")
        check_time(self.expires_at)
        if head.lease and head.started and not head.outcome:
            head.stop = head.stop or Stop("interrupted")
        head.token = event.token
        head.lease = Lease(event.token, **msgspec.structs.asdict(self))
        if head.format < 3:  # there, a lease that never ends stands for `run.moved`
            head.is_closed = self.expires_at == datetime(9998, 1, 1, tzinfo=UTC)


class LeaseRenewed(Fact, frozen=True):
    type = "lease.renewed"
    is_bookkeeping = True
    expires_at: Time

    def apply(self, state: State, event: Event) -> None:
        assert state.head.lease is not None
        check_time(self.expires_at)
        state.head.lease.expires_at = self.expires_at


class LeaseReleased(Fact, frozen=True):
    type = "lease.released"
    is_bookkeeping = True

    def apply(self, state: State, event: Event) -> None:
        state.head.lease = None
        if state.head.format < 3:  # there, this stands for `run.arrived` too
            state.head.is_closed = False


class StepStarted(Fact, frozen=True):
    type = "step.started"
    keeps_prediction = True
    step: Name
    attempt: int

    def apply(self, state: State, event: Event) -> None:
        step, done = state.step(self.step, Step)
        require(not step.is_gated, "that step is reserved or requested, not started")
        require(not (state.head.prediction and step.changes_candidate), "its base is predicted")
        require(self.attempt == done.attempts + 1, "attempts rise by one")
        require(done.status != "succeeded", "a step that has succeeded does not start again")
        require(
            step.may_start(state.head, state.plan.before(step.name)), "it is not this step's turn"
        )
        done.status, done.attempts = "running", self.attempt


class StepInterrupted(Fact, frozen=True):
    type = "step.interrupted"
    keeps_prediction = True
    step: Name
    attempt: int

    def apply(self, state: State, event: Event) -> None:
        step, done = state.running(self.step, self.attempt, Step)
        require(not step.acts_outside, "outside work that is cut short stays in doubt")
        done.status = "interrupted"


class StepFailed(Fact, frozen=True):
    type = "step.failed"
    keeps_prediction = True
    step: Name
    problem: Problem
    log: Oid | None = None

    def apply(self, state: State, event: Event) -> None:
        step, done = state.step(self.step, Step)
        require(done.status not in ("succeeded", "waiting"), "that step has done its part")
        done.status = "failed"
        if step.acts_outside:
            done.retries = 0
        if not state.head.prediction:  # there it is not yet the run's fault
            state.head.problem = state.head.problem or self.problem


class RunStopped(Fact, frozen=True):
    type = "run.stopped"
    status: StopStatus
    problem: Problem | None = None

    def apply(self, state: State, event: Event) -> None:
        head = state.head
        head.stop = Stop(self.status, self.problem)
        if self.status == "blocked":  # only a person resumes it, and that earns the retries anew
            for name in head.steps.keys() & head.reserved.keys():
                head.steps[name].retries = 0


class RunReopened(Fact, frozen=True):
    type = "run.reopened"
    may_follow_the_end = True

    def apply(self, state: State, event: Event) -> None:
        head = state.head
        require(not state.plan.is_external, "a run without a profile ends for good")
        require(head.outcome == "failed", "only a failed run reopens")
        head.outcome = head.problem = None
        head.forgive_failures()


class RunFinished(Fact, frozen=True):
    type = "run.finished"
    may_follow_the_end = True
    status: Literal["succeeded", "failed", "cancelled"]
    by: str | None = None

    def apply(self, state: State, event: Event) -> None:
        head = state.head
        if head.outcome and (head.outcome, self.status) != ("failed", "cancelled"):
            raise ended(head)
        if self.status == "succeeded":
            if head.reserved:
                raise in_doubt(state, next(iter(head.reserved)))
            require_gate(state, None)
            require(not head.stacked_on, "its base has not landed")
        if self.status == "failed":
            require(head.problem or state.plan.is_external, "no step has failed")
        head.outcome, head.request, head.question = self.status, None, None
        for step in state.plan.steps:
            done = head.steps[step.name]
            # A landing that awaits its merge has happened, so it must not look interrupted.
            if done.status == "running" or (done.status == "waiting" and not step.acts_outside):
                done.status = "interrupted"


class RebaseChosen(Fact, frozen=True):
    """A person has asked for `--rebase`, in this command and in all later ones."""

    type = "rebase.chosen"

    def apply(self, state: State, event: Event) -> None:
        state.head.rebases = True


ALWAYS_REBASE = RebaseChosen()


class Custom(Fact, frozen=True):
    """A caller's own event. Only `data` is stored; `name` becomes the event's type."""

    name: str
    data: msgspec.Raw

    def apply(self, state: State, event: Event) -> None:
        if state.head.format < 3 and self.name == "x.foundry.rebase" and not state.plan.is_external:
            state.head.rebases = True  # there, it stands for `rebase.chosen`
