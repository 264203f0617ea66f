"""The fold: from events to a run's state. Writing, importing, `fsck` and `verify` all use it.

What it accepts is part of the journal format: a later release may accept more, never less.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

import msgspec

from foundry_git.model import candidate, codec, effect_events, limits, moving, queue, stack  # noqa: F401 (events)
from foundry_git.model import events as ev
from foundry_git.model.candidate import check_profile_changes
from foundry_git.model.config_place import Place
from foundry_git.model.errors import (
    FSCK_HINT,
    Fenced,
    FormatTooNew,
    FoundryError,
    Hint,
    Integrity,
    LimitExceeded,
    require,
)
from foundry_git.model.fact import FORMAT, Envelope, Event, Fact, check_format, check_time
from foundry_git.model.head import LAYOUT, Head, StepState
from foundry_git.model.ids import Digest, digest_of
from foundry_git.model.kinds import KINDS
from foundry_git.model.plan import Plan
from foundry_git.model.schedule import ended
from foundry_git.model.state import State
from foundry_git.model.step import check_steps

FACT_TYPES: dict[str, type[Fact]] = {
    kind.type: kind for kind in Fact.__subclasses__() if kind is not ev.Custom
}


def apply(state: State | None, event: Event) -> State:
    """The state after `event`, or an error if it breaks a rule.

    `state` is updated in place, so that a replay is linear. Discard it after an error.
    """
    fact = event.fact
    check_time(event.time)
    if state is None:
        return _seal(event)
    head = state.head
    require(event.seq == head.seq + 1, f"it is numbered {event.seq}, after {head.seq}")
    require(event.prev == head.digest, f"it is not chained to event {head.seq}, as that is stored")
    require((head.tree is None) == isinstance(fact, ev.BaseSet), "the base is set once, second")
    sealing = head.token == event.token == 0 and fact.may_seal
    if not sealing and not isinstance(fact, ev.LeaseAcquired):
        check_token(head, event.token)
    if not sealing and not fact.is_bookkeeping:
        if head.outcome and not fact.may_follow_the_end:
            raise ended(head)
        require(not head.is_closed, "the run has moved to another host")
        head.started, head.stop = True, None
        if not isinstance(fact, ev.RunStopped):
            head.moved_at = event.time
        if not fact.keeps_prediction:
            head.drop_prediction()
    fact.apply(state, event)
    head.seq, head.digest, head.updated_at = event.seq, event.digest, event.time
    return state


def check_token(head: Head, token: int) -> None:
    lease = head.lease
    if lease is None or lease.token != token:
        now = f"{lease.holder} holds token {lease.token}" if lease else "nobody holds its lease"
        raise Fenced(
            f"token {token} may not write to run {head.id}: {now}; nothing was written",
            Hint(command=f"git foundry status {head.id}"),
        )


def history(run_id: str, lines: Iterable[bytes]) -> Iterator[tuple[Event, State]]:
    """Each stored event with the state after it (the same object every time)."""
    state = None
    for seq, line in enumerate(lines, 1):
        what = f"run {run_id}: event {seq}"
        try:
            event = parse_event(line, what)
        except FormatTooNew as cause:
            raise FormatTooNew(f"run {run_id}", cause.format, FORMAT) from None
        try:
            state = apply(state, event)
            require(state.head.id == run_id, f"it belongs to run {state.head.id}")
        except FoundryError as cause:
            message = f"{what} ({event.type}) is invalid: {cause.message}"
            raise Integrity(message, FSCK_HINT) from None
        yield event, state
    if state is None or state.head.tree is None:
        raise Integrity(f"run {run_id}: its first events are missing", FSCK_HINT)


def replay(run_id: str, lines: Iterable[bytes]) -> State:
    return deque(history(run_id, lines), maxlen=1)[0][1]


def in_current_format(head: Head, facts: Sequence[Fact]) -> Sequence[Fact]:
    """Return `facts`, with the event that raises the journal's format if it is an older one."""
    if head.format == FORMAT:
        return facts
    at = 1 if isinstance(facts[0], ev.LeaseAcquired) else 0  # only a lease's holder may write
    return [*facts[:at], ev.FormatRaised(FORMAT), *facts[at:]]


def encode_event(seq: int, time: datetime, token: int, prev: Digest | None, fact: Fact) -> bytes:
    if isinstance(fact, ev.Custom):
        name, data = fact.name, fact.data
    else:
        name, data = fact.type, msgspec.Raw(codec.encode(fact))
    return codec.encode(Envelope(seq, name, time, token, prev, data))


def parse_event(line: bytes, what: str) -> Event:
    if len(line) > limits.EVENT_BYTES:
        raise Integrity(f"{what} is larger than any that Foundry writes", FSCK_HINT)
    outer = codec.decode(line, Envelope, what)
    fact: Fact
    if outer.type in FACT_TYPES:
        if outer.type in (ev.RunSealed.type, ev.FormatRaised.type):
            check_format(outer.data, what, FORMAT)
        fact = codec.decode(outer.data, FACT_TYPES[outer.type], what)
    elif re.match(ev.CUSTOM_PATTERN, outer.type):
        fact = ev.Custom(outer.type, outer.data)
        _check_custom(outer.data, what)
    else:
        raise Integrity(f"{what} has the unknown type {outer.type[:80]!r}", FSCK_HINT)
    return Event(
        outer.seq, outer.type, outer.time, outer.token, outer.prev, fact, digest_of(line), line
    )


class _StoredPlan(Plan, frozen=True):
    steps: tuple[dict[str, Any], ...] = ()  # type: ignore[assignment]


def plan_of(fact: ev.RunSealed) -> Plan:
    require(digest_of(bytes(fact.plan)) == fact.plan_digest, "its plan does not match its digest")
    what = f"the plan of run {fact.id}"
    stored = codec.decode(fact.plan, _StoredPlan, what)
    try:
        steps = tuple(msgspec.convert(step, KINDS[step["kind"]]) for step in stored.steps)
    except (KeyError, TypeError, msgspec.ValidationError) as cause:
        raise Integrity(f"{what} has a damaged step: {str(cause)[:200]}", FSCK_HINT) from None
    fields = msgspec.structs.asdict(stored)
    fields["steps"] = steps
    return Plan(**fields)


def check_plan(plan: Plan) -> None:
    """What the rules of events take for granted."""
    require(len(plan.steps) <= limits.STEPS, "its plan has too many steps")
    require(not (plan.is_external and plan.steps), "a plan without a profile has no steps")
    codec.check_plain(plan.custom, "its plan")
    check_steps(plan.steps, Place("its plan"))
    check_profile_changes(plan, Place("its plan"))


def _seal(event: Event) -> State:
    fact = event.fact
    first = (event.seq, event.token, event.prev) == (1, 0, None)
    require(first and isinstance(fact, ev.RunSealed), "a run begins with run.sealed")
    assert isinstance(fact, ev.RunSealed)
    plan = plan_of(fact)
    require({"plan.json", "story.md"} <= fact.files.keys(), "its snapshot is incomplete")
    check_plan(plan)
    head = Head(
        id=fact.id,
        title=fact.title,
        created_at=event.time,
        updated_at=event.time,
        origin=event.digest,
        digest=event.digest,
        seq=1,
        plan_digest=fact.plan_digest,
        files=fact.files,
        base=plan.sealed_base,
        candidate=plan.sealed_base,
        steps={step.name: StepState() for step in plan.steps},
        format=fact.format,
        layout=LAYOUT,
    )
    return State(plan, head)


def _check_custom(data: msgspec.Raw, what: str) -> None:
    """Raw JSON is skipped, not read, so it could hold what no reader can decode."""
    try:
        limits.check_size("its data", len(data), limits.DATA_BYTES, "")
        codec.check_plain(codec.decode(data, Any, what), "its data")
    except LimitExceeded as cause:
        raise Integrity(f"{what} is invalid: {cause.message}", FSCK_HINT) from None
