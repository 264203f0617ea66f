"""Events: one JSON line each, chained by the digest of the line before."""

from datetime import datetime
from typing import Annotated, ClassVar, Literal, NamedTuple

import msgspec

from foundry_git.model import codec
from foundry_git.model.codec import Record
from foundry_git.model.errors import Integrity
from foundry_git.model.evidence import Request, RevisionLink
from foundry_git.model.ids import Digest, Name, Nonce, Oid, digest_of

#: The version of the journal and revision formats.
FORMAT = 1

Time = Annotated[datetime, msgspec.Meta(tz=True)]
Outcome = Literal["succeeded", "failed", "rejected", "cancelled"]
SnapshotFile = Literal["plan.json", "story.md", "profiles.toml", "overlay.toml"]


class Problem(Record, frozen=True):
    """An error, as it is remembered."""

    code: str
    message: str
    hint: str


class Fact(Record, frozen=True):
    """The data of an event."""

    type: ClassVar[str]

    def attachments(self) -> dict[str, Oid]:
        """The blobs and trees that the journal keeps for this event, by file name."""
        named = ((name, getattr(self, name, None)) for name in ("log", "outputs", "test_result"))
        return {name.replace("_", "-"): oid for name, oid in named if oid}

    def commits(self) -> tuple[Oid, ...]:
        """The commits that the journal keeps for this event, as extra parents."""
        return tuple(oid for name in ("base", "candidate") if (oid := getattr(self, name, None)))


class RunSealed(Fact, frozen=True):
    type = "run.sealed"
    format: int
    id: Name
    nonce: Nonce
    title: str
    plan: msgspec.Raw
    plan_digest: Digest
    files: dict[SnapshotFile, Oid]
    overlay_revision: RevisionLink | None

    def attachments(self) -> dict[str, Oid]:
        return {str(name): oid for name, oid in self.files.items()}


class BaseSet(Fact, frozen=True):
    type = "base.set"
    base: Oid
    tree: Oid


class PredecessorSet(Fact, frozen=True):
    type = "predecessor.set"
    artifact: Name
    predecessor: Digest | None


class RunShared(Fact, frozen=True):
    type = "run.shared"
    #: Host and path, without scheme, user, port or credential. None withdraws a declined share.
    remote: str | None


class LeaseAcquired(Fact, frozen=True):
    type = "lease.acquired"
    holder: str
    nonce: Nonce
    ttl_s: float
    expires_at: Time
    locked: bool  # backed by a file lock on the holder's machine
    batching: bool  # effects may start before their reservation is in the journal


class LeaseRenewed(Fact, frozen=True):
    type = "lease.renewed"
    expires_at: Time


class LeaseReleased(Fact, frozen=True):
    type = "lease.released"


class StepStarted(Fact, frozen=True):
    type = "step.started"
    step: Name
    attempt: int


class StepInterrupted(Fact, frozen=True):
    type = "step.interrupted"
    step: Name
    attempt: int


class StepFailed(Fact, frozen=True):
    type = "step.failed"
    step: Name
    problem: Problem
    log: Oid | None = None


class WorkFinished(Fact, frozen=True):
    type = "work.finished"
    step: Name
    attempt: int
    candidate: Oid
    tree: Oid
    log: Oid | None
    outputs: Oid | None


class TestFinished(Fact, frozen=True):
    type = "test.finished"
    step: Name
    attempt: int
    tree: Oid
    failure: str | None
    test_result: Oid
    test_result_digest: Digest
    log: Oid | None
    outputs: Oid | None


class CheckpointRequested(Fact, frozen=True):
    type = "checkpoint.requested"
    request: Request
    digest: Digest


class CheckpointApproved(Fact, frozen=True):
    type = "checkpoint.approved"
    request: Digest
    by: str
    signature: str | None  # an armoured SSH signature over the request's digest


class CheckpointRejected(Fact, frozen=True):
    type = "checkpoint.rejected"
    request: Digest
    by: str
    message: str


class EffectReserved(Fact, frozen=True):
    type = "effect.reserved"
    key: str
    request_digest: Digest


class EffectRetried(Fact, frozen=True):
    type = "effect.retried"
    key: str


class EffectExited(Fact, frozen=True):
    type = "effect.exited"
    key: str
    reason: str
    log: Oid | None = None


class EffectCompleted(Fact, frozen=True):
    type = "effect.completed"
    key: str
    result: str
    result_digest: Digest
    by: str  # "controller", "probe", or the person who resolved it
    log: Oid | None = None
    outputs: Oid | None = None
    revision: RevisionLink | None = None


class EffectAbandoned(Fact, frozen=True):
    type = "effect.abandoned"
    key: str
    reason: str
    by: str


class RunRebased(Fact, frozen=True):
    type = "run.rebased"
    base: Oid
    candidate: Oid
    tree: Oid
    conflict: str | None  # what did not apply, as feedback for the last work step


class RunMerged(Fact, frozen=True):
    type = "run.merged"
    base: Oid
    candidate: Oid
    tree: Oid


class RunStopped(Fact, frozen=True):
    type = "run.stopped"
    status: Literal["waiting", "blocked", "interrupted"]
    problem: Problem | None = None


class RunReopened(Fact, frozen=True):
    type = "run.reopened"


class RunFinished(Fact, frozen=True):
    type = "run.finished"
    status: Outcome
    by: str | None = None


FACT_TYPES: dict[str, type[Fact]] = {kind.type: kind for kind in Fact.__subclasses__()}
CUSTOM_PREFIX = "x."


class Custom(Fact, frozen=True):
    """A caller's own event. Only `data` is stored; `name` becomes the event's type."""

    name: str
    data: msgspec.Raw


class Envelope(Record, frozen=True):
    seq: int
    type: str
    time: Time
    token: int
    prev: Digest | None
    data: msgspec.Raw


class Event(NamedTuple):
    seq: int
    type: str
    time: datetime
    token: int
    prev: Digest | None
    fact: Fact
    digest: Digest
    line: bytes  # the stored bytes, without the newline


def make_event(seq: int, time: datetime, token: int, prev: Digest | None, fact: Fact) -> Event:
    if isinstance(fact, Custom):
        name, data = fact.name, fact.data
    else:
        name, data = fact.type, msgspec.Raw(codec.encode(fact))
    line = codec.encode(Envelope(seq, name, time, token, prev, data))
    return Event(seq, name, time, token, prev, fact, digest_of(line), line)


def parse_event(line: bytes, what: str) -> Event:
    outer = codec.decode(line, Envelope, what)
    fact: Fact
    if outer.type.startswith(CUSTOM_PREFIX):
        fact = Custom(outer.type, outer.data)
    elif outer.type in FACT_TYPES:
        fact = codec.decode(outer.data, FACT_TYPES[outer.type], what)
    else:
        raise Integrity(f"{what} has the unknown type {outer.type[:80]!r}", codec.FSCK_HINT)
    return Event(
        outer.seq, outer.type, outer.time, outer.token, outer.prev, fact, digest_of(line), line
    )
