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
from typing import Any, NamedTuple

from foundry_git.base import limits
from foundry_git.base.errors import (
    EffectCompletionConflict,
    EffectRequestConflict,
    Hint,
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
from foundry_git.store.ledger import AnyLedger
from foundry_git.store.state import Reservation, in_doubt
from foundry_git.store.writer import AnyWriter, Write


@dataclass(frozen=True)
class Found:
    """A probe's finding that the effect has happened."""

    result: str
    revision: RevisionLink | None = None
    outputs: Oid | None = None


class Unfinished(NamedTuple):
    """An effect that has no result yet."""

    key: str
    request: Digest
    has_probe: bool
    is_reserved: bool
    #: The event that started its last try, if the process of that try is known to have ended.
    ended_try: int | None
    #: This store is a copy, so the original may have done the effect. False if it is idempotent.
    is_in_a_copy: bool


#: `Found`; False if the effect has not happened; None if there is no telling.
Probe = Callable[[], Found | bool | None]


def check_key(key: Any) -> None:
    if not (isinstance(key, str) and re.match(KEY_PATTERN, key)):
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
        raise Integrity(
            f"run {run_id}: effect {key!r} and its event differ",
            Hint(command="git foundry rebuild"),
        )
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
    known = look_up(writer, key, request, has_probe=probe is not None, idempotent=idempotent)
    if isinstance(known, str):
        return known
    finding = probe() if probe else None
    facts = opening(writer, known, finding, idempotent=idempotent)
    if prepare and not isinstance(finding, Found):
        prepare()
    try:
        writer.append(*facts, may_be_lost=may_be_lost(facts, idempotent=idempotent))
    except EffectCompletionConflict:  # another process with this token has just completed it
        return recorded(writer.runs.ledger, writer.run_id, key, request)
    if isinstance(finding, Found):
        return finding.result
    check_not_doubted(writer, facts)
    if passes_on:
        confirm(writer, [facts[-1]])
    return None


def look_up(
    writer: AnyWriter, key: str, request: Digest, *, has_probe: bool, idempotent: bool
) -> str | Unfinished:
    """Return the effect's result, or else how it stands. Call this before its probe."""
    reservation, ledger = writer.head.reserved.get(key), writer.runs.ledger
    # For a plain new key a quick look is enough, since reserving it checks again.
    is_new = not (has_probe or reservation or key in writer.state.completed)
    if not is_new or ledger.stored_completion(writer.run_id, key):
        result = recorded(ledger, writer.run_id, key, request)
        if result is not None:
            return result
    if reservation:
        check_request(writer.run_id, key, reservation.request_digest, request)
    writer.before_effect(key)
    is_in_a_copy = not idempotent and writer.witness.is_copy(writer.head)
    # Ask before probing: a process that ends during the probe may have acted after it looked.
    gone = reservation.seq if has_probe and reservation and _is_gone(writer, reservation) else None
    return Unfinished(key, request, has_probe, reservation is not None, gone, is_in_a_copy)


def opening(
    writer: AnyWriter, effect: Unfinished, finding: Found | bool | None, *, idempotent: bool
) -> list[Fact]:
    """Choose the events that start the effect, or complete it if the probe found it done."""
    key, reserve = effect.key, EffectReserved(effect.key, effect.request)
    if isinstance(finding, Found):
        done = completion(
            key, finding.result, by="probe", outputs=finding.outputs, revision=finding.revision
        )
        return [done] if effect.is_reserved else [reserve, done]
    if not effect.is_reserved:
        is_unsure = effect.is_in_a_copy and finding is None
        return [reserve, EffectDoubted(key)] if is_unsure else [reserve]
    if finding is False and effect.ended_try:
        return [
            EffectAbandoned(key, "its probe found it not done", "probe", effect.ended_try),
            reserve,
        ]
    if idempotent:
        return [EffectRetried(key)]
    why = "; its probe could not tell" if effect.has_probe else ""
    if finding is False:
        why = "; its probe says not done, but the process that started it may still be running"
    raise in_doubt(writer.head, key, why)


def check_not_doubted(writer: AnyWriter, opening: Sequence[Fact]) -> None:
    """Raise if those events, which are recorded by now, put the effect in doubt."""
    if isinstance(last := opening[-1], EffectDoubted):
        raise in_doubt(writer.head, last.key)


def may_be_lost(opening: Sequence[Fact], *, idempotent: bool) -> bool:
    """Say whether losing those events could only repeat an effect that may be repeated."""
    return idempotent and not isinstance(opening[-1], EffectCompleted)


def confirm(writer: AnyWriter, starts: Sequence[Fact]) -> None:
    """Pass on the events that start effects. If that fails, none of those effects may start."""
    try:
        writer.witness.advance(writer.synced_head)
        writer.flush_and_push()
    except BaseException:
        why = "it was not started, as its reservation was not confirmed"
        fresh = [start.key for start in starts if isinstance(start, EffectReserved)]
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


def _is_gone(writer: AnyWriter, reservation: Reservation) -> bool:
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
