"""The fold: from a run's events to its state. It decides whether an event may follow the others.

Writing, importing, `fsck` and `verify` all use this one `apply`, so they cannot disagree. What it
accepts is part of the journal format: a later release may accept more, never less.
"""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, Generic

import msgspec

from foundry_git.base import codec, limits
from foundry_git.base.errors import (
    FSCK_HINT,
    Fenced,
    FormatTooNew,
    FoundryError,
    Hint,
    Integrity,
    LimitExceeded,
    Usage,
    require,
)
from foundry_git.base.ids import Digest, digest_of
from foundry_git.store.events import (
    CUSTOM_PATTERN,
    FORMAT,
    BaseSet,
    Custom,
    Envelope,
    Event,
    Fact,
    FormatRaised,
    LeaseAcquired,
    RunSealed,
    RunStopped,
    check_format,
    check_time,
)
from foundry_git.store.state import CoreHead, H, S, ended


class Fold(ABC, Generic[H, S]):
    """The store's rules. A subclass says what a plan means, and may add events and rules."""

    #: Raise this whenever the same events would give a different head. The ledger keeps heads
    #: only as a cache, and computes one of any other layout again.
    layout: int
    head_type: type[H]

    def __init__(self, more_facts: Iterable[type[Fact]] = ()) -> None:
        ours = (kind for kind in Fact.__subclasses__() if kind.__module__.startswith(__package__))
        self.fact_types = {kind.type: kind for kind in (*ours, *more_facts) if kind is not Custom}

    @abstractmethod
    def first_state(self, sealed: RunSealed, fields: dict[str, Any]) -> S:
        """Check the plan, and make the state. `fields` are those of its head, less `base`."""

    @abstractmethod
    def state_of(self, head: H, sealed: RunSealed) -> S:
        """Make the state of a head that the ledger has stored."""

    def before_progress(self, state: S, fact: Fact) -> None:
        """Act before an event that is more than bookkeeping. Raise to refuse it."""

    def after(self, state: S, fact: Fact) -> None:
        """Act after any event. Raise to refuse it."""

    def apply(self, state: S | None, event: Event) -> S:
        """Return the state after `event`, or raise if the event breaks a rule.

        `state` is changed in place, so that a replay is linear. Discard it after an error.
        """
        check_time(event.time)
        if state is None:
            return self._seal(event)
        fact, head = event.fact, state.head
        if event.seq != head.seq + 1:
            raise Integrity(f"it is numbered {event.seq}, after {head.seq}", FSCK_HINT)
        if event.prev != head.digest:
            raise Integrity(f"it is not chained to event {head.seq}, as that is stored", FSCK_HINT)
        require((head.tree is None) == isinstance(fact, BaseSet), "the base is set once, second")
        is_sealing = head.token == event.token == 0 and fact.may_seal
        if not is_sealing and not isinstance(fact, LeaseAcquired):
            check_token(head, event.token)
        if not is_sealing and not fact.is_bookkeeping:
            if head.outcome and not fact.may_follow_the_end:
                raise ended(head)
            head.started, head.stop, head.overtaken = True, None, ()
            if not isinstance(fact, RunStopped):
                head.moved_at = event.time
            self.before_progress(state, fact)
        fact.apply(state, event)
        self.after(state, fact)
        head.seq, head.digest, head.updated_at = event.seq, event.digest, event.time
        return state

    def history(self, run_id: str, lines: Iterable[bytes]) -> Iterator[tuple[Event, S]]:
        """Yield each stored event with the state after it, which is the same object every time."""
        state = None
        for seq, line in enumerate(lines, 1):
            event, state = self.apply_stored(run_id, seq, state, line)
            yield event, state
        if state is None or state.head.tree is None:
            raise Integrity(f"run {run_id}: its first events are missing", FSCK_HINT)

    def replay(self, run_id: str, lines: Iterable[bytes]) -> S:
        return deque(self.history(run_id, lines), maxlen=1)[0][1]

    def apply_stored(self, run_id: str, seq: int, state: S | None, line: bytes) -> tuple[Event, S]:
        """Parse and apply a line that was stored. If it breaks a rule, that is damage."""
        what = f"run {run_id}: event {seq}"
        try:
            event = self.parse(line, what)
        except FormatTooNew as cause:
            raise FormatTooNew(f"run {run_id}", cause.format, FORMAT) from None
        try:
            state = self.apply(state, event)
            require(state.head.id == run_id, f"it belongs to run {state.head.id}")
        except FoundryError as cause:
            message = f"{what} ({event.type}) is invalid: {cause.message}"
            raise Integrity(message, FSCK_HINT) from None
        return event, state

    def parse(self, line: bytes, what: str) -> Event:
        if len(line) > limits.EVENT_BYTES:
            raise Integrity(f"{what} is larger than any that Foundry writes", FSCK_HINT)
        outer = codec.decode(line, Envelope, what)
        fact = self._parse_fact(outer.type, outer.data, what)
        return Event(
            outer.seq, outer.type, outer.time, outer.token, outer.prev, fact, digest_of(line), line
        )

    def _parse_fact(self, name: str, data: msgspec.Raw, what: str) -> Fact:
        if kind := self.fact_types.get(name):
            if kind is RunSealed or kind is FormatRaised:
                check_format(data, what, FORMAT)
            return codec.decode(data, kind, what)
        if not re.match(CUSTOM_PATTERN, name):
            raise Integrity(f"{what} has the unknown type {name[:80]!r}", FSCK_HINT)
        _check_custom(data, what)
        return Custom(name, data)

    def new_event(self, head: CoreHead | None, time: datetime, token: int, fact: Fact) -> Event:
        """Make the event that follows `head`. Parse it too: a bad one would end its run."""
        seq, prev = (head.seq + 1, head.digest) if head else (1, None)
        try:
            name, data = _encode(fact)
        except UnicodeEncodeError:
            message = "the event holds text that is not valid Unicode"
            raise Usage(message, "pass it as UTF-8") from None
        line = codec.encode(Envelope(seq, name, time, token, prev, data))
        limits.check_size("the event", len(line), limits.EVENT_BYTES, "nothing was written")
        fact = self._parse_fact(name, data, "the new event")
        return Event(seq, name, time, token, prev, fact, digest_of(line), line)

    def _seal(self, event: Event) -> S:
        fact = event.fact
        if not isinstance(fact, RunSealed) or (event.seq, event.token, event.prev) != (1, 0, None):
            raise Integrity("a run begins with run.sealed", FSCK_HINT)
        require({"plan.json", "story.md"} <= fact.files.keys(), "its snapshot is incomplete")
        fields = {
            "id": fact.id,
            "title": fact.title,
            "created_at": event.time,
            "updated_at": event.time,
            "origin": event.digest,
            "digest": event.digest,
            "seq": 1,
            "format": fact.format,
            "layout": self.layout,
            "plan_digest": fact.plan_digest,
            "files": fact.files,
        }
        return self.first_state(fact, fields)


def check_token(head: CoreHead, token: int) -> None:
    """Raise `Fenced` unless `token` is that of the current lease. Expiry alone fences nobody."""
    lease = head.lease
    if lease is None or lease.token != token:
        now = f"{lease.holder} holds token {lease.token}" if lease else "nobody holds its lease"
        raise Fenced(
            f"token {token} may not write to run {head.id}: {now}; nothing was written",
            Hint(command=f"git foundry status {head.id}"),
        )


def in_current_format(head: CoreHead, facts: Sequence[Fact]) -> Sequence[Fact]:
    """Return `facts`, with the event that raises the journal's format if it is an older one."""
    if head.format == FORMAT or not facts:
        return facts
    at = 1 if isinstance(facts[0], LeaseAcquired) else 0  # only a lease's holder may write
    return [*facts[:at], FormatRaised(FORMAT), *facts[at:]]


def _encode(fact: Fact) -> tuple[str, msgspec.Raw]:
    """Return the type and the data of the fact's event."""
    if isinstance(fact, Custom):
        return fact.name, fact.data
    return fact.type, msgspec.Raw(codec.encode(fact))


def encode_event(seq: int, time: datetime, token: int, prev: Digest | None, fact: Fact) -> bytes:
    name, data = _encode(fact)
    return codec.encode(Envelope(seq, name, time, token, prev, data))


def _check_custom(data: msgspec.Raw, what: str) -> None:
    """Refuse data that no reader could decode. Parsing the event only skips over it."""
    try:
        limits.check_size("its data", len(data), limits.DATA_BYTES, "")
        codec.check_plain(codec.decode(data, Any, what), "its data")
    except LimitExceeded as cause:
        raise Integrity(f"{what} is invalid: {cause.message}", FSCK_HINT) from None
