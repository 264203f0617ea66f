"""Events: one JSON line each, chained by the digest of the line before."""

import re
from datetime import datetime
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec

from foundry_git.model import codec, limits
from foundry_git.model.codec import Record
from foundry_git.model.errors import Integrity, LimitExceeded, SchemaTooNew
from foundry_git.model.evidence import Request, RevisionLink
from foundry_git.model.ids import Digest, Key, Name, Nonce, Oid, Title, digest_of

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
        named = _fields_among(self.__struct_fields__, ("log", "outputs", "test_result"))
        return {name.replace("_", "-"): oid for name in named if (oid := getattr(self, name))}

    def commits(self) -> tuple[Oid, ...]:
        """The commits that the journal keeps for this event, as extra parents."""
        named = _fields_among(self.__struct_fields__, ("base", "candidate"))
        return tuple([getattr(self, name) for name in named])


@cache
def _fields_among(fields: tuple[str, ...], wanted: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in wanted if name in fields)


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
    ttl_s: Annotated[float, msgspec.Meta(gt=0, le=limits.DURATION_S)]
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
    key: Key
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
    status: Literal["succeeded", "failed", "cancelled"]
    by: str | None = None


FACT_TYPES: dict[str, type[Fact]] = {kind.type: kind for kind in Fact.__subclasses__()}
CUSTOM_PREFIX = "x."
CUSTOM_PATTERN = r"^x\.[A-Za-z0-9_.:/-]{1,100}\Z"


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


def encode_event(seq: int, time: datetime, token: int, prev: Digest | None, fact: Fact) -> bytes:
    if isinstance(fact, Custom):
        name, data = fact.name, fact.data
    else:
        name, data = fact.type, msgspec.Raw(codec.encode(fact))
    return codec.encode(Envelope(seq, name, time, token, prev, data))


def parse_event(line: bytes, what: str) -> Event:
    if len(line) > limits.EVENT_BYTES:
        raise Integrity(f"{what} is larger than any that Foundry writes", codec.FSCK_HINT)
    outer = codec.decode(line, Envelope, what)
    fact: Fact
    if outer.type in FACT_TYPES:
        if outer.type == RunSealed.type:
            check_format(outer.data, what)
        fact = codec.decode(outer.data, FACT_TYPES[outer.type], what)
    elif re.match(CUSTOM_PATTERN, outer.type):
        fact = Custom(outer.type, outer.data)
        _check_custom(outer.data, what)
    else:
        raise Integrity(f"{what} has the unknown type {outer.type[:80]!r}", codec.FSCK_HINT)
    return Event(
        outer.seq, outer.type, outer.time, outer.token, outer.prev, fact, digest_of(line), line
    )


class _Versioned(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


def check_format(data: bytes | msgspec.Raw, what: str) -> None:
    """Read a record's version alone: a newer one may have fields that would pass for damage."""
    if (version := codec.decode(data, _Versioned, what).format) > FORMAT:
        message = f"{what} is in format {version}; this Foundry reads up to {FORMAT}"
        raise SchemaTooNew(message, codec.UPGRADE_HINT)


def _check_custom(data: msgspec.Raw, what: str) -> None:
    """Raw JSON is skipped, not read, so it could hold what no reader can decode."""
    try:
        limits.check_size("its data", len(data), limits.DATA_BYTES, "")
        codec.check_plain(codec.decode(data, Any, what), "its data")
    except LimitExceeded as cause:
        raise Integrity(f"{what} is invalid: {cause.message}", codec.FSCK_HINT) from None
