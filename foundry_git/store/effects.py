"""Guarding an effect: outside work is never repeated without evidence or a person's word.

A controller calls `begin`, does the work, and calls `complete`. The reservation is durable before
the work starts, so a crash in between leaves the effect in doubt. It then runs again only if it is
idempotent, if its *probe* finds it not done and its process is gone, or if a person says so.

Callers that share a token need no lock between them. The fold accepts one reservation of a key, and
refuses a probe's finding if the effect has started again since. A completed key stays completed,
unless an event of a layer above takes it out of `CoreState.completed`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from foundry_git.base import limits
from foundry_git.base.errors import (
    EffectCompletionConflict,
    EffectRequestConflict,
    Integrity,
    Usage,
)
from foundry_git.base.ids import KEY_PATTERN, Digest, Oid, digest_of, short
from foundry_git.base.text import encode
from foundry_git.store import leases
from foundry_git.store.events import (
    EffectAbandoned,
    EffectCompleted,
    EffectDoubted,
    EffectReserved,
    EffectRetried,
    Fact,
    RevisionLink,
)
from foundry_git.store.ledger import REBUILD, AnyLedger
from foundry_git.store.state import Reservation, in_doubt
from foundry_git.store.writer import AnyWriter, Write

_KEY = re.compile(KEY_PATTERN)


@dataclass(frozen=True)
class Found:
    """A probe's finding that the effect has happened."""

    result: str
    revision: RevisionLink | None = None
    outputs: Oid | None = None


#: `Found`; False if the effect has not happened; None if there is no telling.
Probe = Callable[[], Found | bool | None]


def check_key(key: Any) -> None:
    if not (isinstance(key, str) and _KEY.match(key)):
        raise Usage(
            f"{str(key)[:80]!r} is not a valid effect key",
            f"use 1 to {limits.KEY_CHARS} characters, with no line break or other control",
        )


def recorded(ledger: AnyLedger, run_id: str, key: str, request: Digest | None) -> str | None:
    """Return a completed effect's result. Raises if it was done for another `request`."""
    known = ledger.completion(run_id, key)
    if known is None:
        return None
    check_request(run_id, key, known.request_digest, request)
    fact = ledger.event(run_id, known.seq).fact
    if not isinstance(fact, EffectCompleted) or fact.key != key:
        raise Integrity(f"run {run_id}: effect {key!r} and its event differ", REBUILD)
    return fact.result


def begin(
    writer: AnyWriter,
    key: str,
    request: Digest,
    *,
    probe: Probe | None = None,
    idempotent: bool = False,
    prepare: Callable[[], None] | None = None,
    passes_on: bool = True,
) -> str | None:
    """Return the effect's result if it has happened. Otherwise reserve it, and return None.

    `prepare` runs after the probe and before anything is reserved. Without `passes_on`, the caller
    must have the arbiter accept the reservation, before the effect or in one transaction with it.
    """
    start = Start(writer, key, request, has_probe=probe is not None, idempotent=idempotent)
    if (result := start.look_up()) is not None:
        return result
    finding = probe() if probe else None
    write = start.events_for(finding)
    if prepare and not isinstance(finding, Found):
        prepare()
    writer.append_each([write])
    if (result := start.outcome(write)) is None and passes_on:
        confirm(writer, [write])
    return result


class Start:
    """The stages of `begin`, for a caller that must wait between them, as asyncio does."""

    def __init__(
        self, writer: AnyWriter, key: str, request: Digest, *, has_probe: bool, idempotent: bool
    ) -> None:
        self._writer, self._key, self._request = writer, key, request
        self._has_probe, self._idempotent = has_probe, idempotent
        self._earlier: Reservation | None = None  # of a try that is in doubt
        self._has_ended = False  # the process of that try is known to have ended
        self._is_in_a_copy = False  # then the original store may have done the effect

    def look_up(self) -> str | None:
        """Return the effect's result, or else note how it stands. Call this before its probe."""
        writer, key = self._writer, self._key
        ledger, head = writer.runs.ledger, writer.head
        self._earlier = earlier = head.reserved.get(key)
        # For a plain new key memory is enough, since reserving it checks again.
        if self._has_probe or earlier or not ledger.is_new_key(head.id, key):
            result = recorded(ledger, head.id, key, self._request)
            if result is not None:
                if head.is_resumable:  # nothing replays it, so a later lease must have done this
                    writer.check()
                return result
        if earlier:
            check_request(head.id, key, earlier.request_digest, self._request)
        writer.before_effect(key)
        self._is_in_a_copy = not self._idempotent and writer.witness.is_copy(head)
        # Ask before probing: a process that ends during the probe may have acted after it looked.
        self._has_ended = bool(self._has_probe and earlier and has_ended(writer, earlier))
        return None

    def events_for(self, finding: Found | bool | None) -> Write:
        """Choose the events that start the effect, or complete it if the probe found it done."""
        key, earlier = self._key, self._earlier
        facts: list[Fact] = [EffectReserved(key, self._request)]
        if isinstance(finding, Found):
            done = completion(
                key, finding.result, by="probe", outputs=finding.outputs, revision=finding.revision
            )
            return Write([done] if earlier else [*facts, done])
        if earlier is None:
            if self._is_in_a_copy and finding is None:
                facts.append(EffectDoubted(key))
        elif finding is False and self._has_ended:
            why = "its probe found it not done"
            facts.insert(0, EffectAbandoned(key, why, "probe", probed=earlier.seq))
        elif self._idempotent:
            facts = [EffectRetried(key)]
        elif finding is False:
            why = "; its probe says not done, but the process that started it may still be running"
            raise in_doubt(self._writer.head, key, why)
        else:
            why = "; its probe could not tell" if self._has_probe else ""
            raise in_doubt(self._writer.head, key, why)
        return Write(facts, self._idempotent)  # an idempotent one needs no sync

    def outcome(self, write: Write) -> str | None:
        """Given how recording those events went, return the result, or None if work may start."""
        writer, last = self._writer, write.facts[-1]
        if isinstance(write.error, EffectCompletionConflict):  # by another holder of this token
            result = recorded(writer.runs.ledger, writer.run_id, self._key, self._request)
            if result is not None:
                return result
        if write.error:
            raise write.error
        if isinstance(last, EffectDoubted):
            raise in_doubt(writer.head, last.key)
        return last.result if isinstance(last, EffectCompleted) else None


def confirm(writer: AnyWriter, starts: Sequence[Write]) -> None:
    """Pass on the events that start effects. If that fails, none of those effects may start."""
    try:
        writer.witness.advance(writer.synced_head)
        writer.flush_and_push()
    except BaseException:
        why = "it was not started, as its reservation was not confirmed"
        facts = (start.facts[-1] for start in starts)
        fresh = [fact.key for fact in facts if isinstance(fact, EffectReserved)]
        writer.append_each([Write([EffectAbandoned(key, why, "controller")]) for key in fresh])
        raise


def completion(
    key: str,
    result: str,
    *,
    by: str,
    log: Oid | None = None,
    outputs: Oid | None = None,
    revision: RevisionLink | None = None,
) -> EffectCompleted:
    digest = digest_of(encode(result, f"the result of {key!r}"))
    return EffectCompleted(key, result, digest, by, log, outputs, revision)


def complete(writer: AnyWriter, fact: EffectCompleted) -> None:
    """Record the result. Doing so again with the same result does nothing."""
    try:
        writer.append(fact)
    except EffectCompletionConflict:
        if recorded(writer.runs.ledger, writer.run_id, fact.key, None) != fact.result:
            raise


def abandon(writer: AnyWriter, key: str, reason: str) -> None:
    """Free the key of an effect that this controller knows did not happen."""
    writer.append(EffectAbandoned(key, reason, "controller"))


def has_ended(writer: AnyWriter, reservation: Reservation) -> bool:
    """Say whether the process that last started the effect is known to have ended."""
    repo, nonce = writer.repo, reservation.nonce
    return reservation.exit_reason is not None or (
        leases.is_dead(repo, nonce) and leases.commands_are_dead(repo, writer.run_id, nonce)
    )


def check_request(run_id: str, key: str, stored: Digest, request: Digest | None) -> None:
    if request not in (None, stored):
        raise EffectRequestConflict(
            f"effect {key!r} of run {run_id} was reserved for request {short(stored)}, "
            f"not {short(request)}; nothing was done",
            "use a new key for a different request",
        )
