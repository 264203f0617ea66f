"""Events: one JSON line each, chained by the digest of the line before."""

from datetime import datetime
from functools import cache
from typing import Annotated, ClassVar, NamedTuple

import msgspec

from foundry_git.model import codec
from foundry_git.model.codec import Record
from foundry_git.model.errors import FormatTooNew, require
from foundry_git.model.ids import Digest, Oid
from foundry_git.model.state import State

#: The journal format that this release writes. It reads this one and every earlier one.
FORMAT = 3

Time = Annotated[datetime, msgspec.Meta(tz=True)]


class Fact(Record, frozen=True):
    """The data of an event."""

    type: ClassVar[str]
    #: It neither starts a run nor clears the reason why it stopped.
    is_bookkeeping: ClassVar[bool] = False
    may_follow_the_end: ClassVar[bool] = False
    #: It may be written with the seal, before there is any lease.
    may_seal: ClassVar[bool] = False
    #: It may happen on a predicted base. Any other event first takes the run back to its own.
    keeps_prediction: ClassVar[bool] = False

    def apply(self, state: State, event: "Event") -> None:
        """Change `state` as this event does, or raise if it may not follow."""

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


class _Versioned(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


def check_format(data: bytes | msgspec.Raw, what: str, newest: int) -> None:
    """Read a record's version alone: a newer one may have fields that would pass for damage."""
    if (version := codec.decode(data, _Versioned, what).format) > newest:
        raise FormatTooNew(what, version, newest)


def check_time(time: datetime) -> None:
    """Beyond these years, some time zone or Git itself cannot express it."""
    require(not time.utcoffset() and 1970 <= time.year < 9999, "a time is UTC, from 1970 on")
