"""The projection of a run: what its events add up to. Only `rules.apply` changes one."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from foundry_git.model.events import Outcome, Problem, RunStopped, SnapshotFile
from foundry_git.model.evidence import Request, RevisionLink
from foundry_git.model.ids import Digest, Oid
from foundry_git.model.plan import Plan

StepStatus = Literal["pending", "running", "interrupted", "waiting", "succeeded", "failed"]


class Lease(Struct, array_like=True):
    token: int
    holder: str
    nonce: str
    ttl_s: float
    expires_at: datetime
    locked: bool
    batching: bool


class Reservation(Struct, array_like=True):
    request_digest: Digest
    nonce: str  # of the lease under which it last started
    exit_reason: str | None = None  # set once its process is known to have ended


class Completion(Struct, array_like=True, gc=False):
    request_digest: Digest
    result_digest: Digest
    seq: int  # of the event that holds the result


class Feedback(Struct):
    """Why a work step runs again: a failed attempt of a test, or else `text`."""

    text: str
    step: str | None = None
    attempt: int = 0
    log: Oid | None = None


class Approval(Struct):
    request: Request
    by: str
    time: datetime
    signature: str | None


class StepState(Struct, omit_defaults=True):
    status: StepStatus = "pending"
    attempts: int = 0
    failures: int = 0  # since a person last stepped in, or the base last moved
    tree: Oid | None = None  # what its last result or approval is for
    test_result: Oid | None = None
    test_result_digest: Digest | None = None
    outputs: Oid | None = None
    feedback: list[Feedback] = field(default_factory=list)
    approval: Approval | None = None
    revision: RevisionLink | None = None


class Head(Struct, omit_defaults=True):
    """The part of a projection whose size does not grow with the number of events."""

    id: str
    title: str
    created_at: datetime
    updated_at: datetime
    origin: Digest  # the digest of the first event
    digest: Digest  # the digest of the last
    seq: int
    plan_digest: Digest
    files: dict[SnapshotFile, Oid]
    base: Oid
    candidate: Oid  # the base, until a work step changes something
    tree: Oid | None = None  # the candidate's; set by the second event
    token: int = 0
    lease: Lease | None = None
    remote: str | None = None
    started: bool = False
    landed: bool = False
    steps: dict[str, StepState] = field(default_factory=dict)
    predecessors: dict[str, Digest | None] = field(default_factory=dict)
    request: Request | None = None
    reserved: dict[str, Reservation] = field(default_factory=dict)
    stop: RunStopped | None = None
    problem: Problem | None = None  # why the run failed, or is about to
    outcome: Outcome | None = None

    def copy(self) -> "Head":
        """A head that `apply` can change while this one stays as it is."""
        return replace(
            self,
            lease=self.lease and replace(self.lease),
            steps={name: replace(s, feedback=[*s.feedback]) for name, s in self.steps.items()},
            predecessors={**self.predecessors},
            reserved={key: replace(reservation) for key, reservation in self.reserved.items()},
        )


class State(Struct):
    plan: Plan
    head: Head
    #: A replay fills this whole. The ledger loads only the keys that it is about to write.
    completed: dict[str, Completion] = field(default_factory=dict)
