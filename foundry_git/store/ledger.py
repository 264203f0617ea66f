"""The ledger: events and their projections, changed together in one transaction."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from foundry_git.model import events as ev
from foundry_git.model import fold, limits
from foundry_git.model.archived import RunArchived
from foundry_git.model.effect_events import EffectCompleted
from foundry_git.model.errors import (
    FSCK_HINT,
    FormatTooNew,
    Hint,
    Integrity,
    NotFound,
    StoreBusy,
    StoreIo,
    Usage,
)
from foundry_git.model.fact import FORMAT, Event, Fact
from foundry_git.model.fold import encode_event, parse_event
from foundry_git.model.head import LAYOUT, Completion, Head
from foundry_git.model.ids import Digest, digest_of
from foundry_git.model.kinds.land import LandingReopened
from foundry_git.model.moving import check_not_closed
from foundry_git.model.plan import Plan
from foundry_git.model.state import State
from foundry_git.store import local_flags
from foundry_git.store.database import REBUILD_COMMAND, Database

_PAGE = 256
_INSERT_EVENT = "INSERT INTO events VALUES (?, ?, ?, CAST(? AS TEXT))"
_INSERT_EFFECT = "INSERT INTO effects VALUES (?, ?, ?, ?, ?)"
_COMPLETION = "request_digest, result_digest, seq"


class _Stamp(msgspec.Struct):
    """What a stored projection has in every layout."""

    seq: int
    format: int = 1
    layout: int = 1


_STAMP, _HEAD = msgspec.json.Decoder(_Stamp), msgspec.json.Decoder(Head)


def now() -> datetime:
    return datetime.now(UTC)


class Ledger:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._plan: tuple[Digest, Plan] | None = None  # that of the run last used
        # What was last written, by its stored bytes, so that reading it back needs no decoding.
        self._saved: tuple[bytes, Head] | None = None
        self._recent: dict[bytes, Event] = {}

    # Reading

    def find(self, run_id: str) -> Head | None:
        data = self.database.value("SELECT CAST(head AS BLOB) FROM runs WHERE id = ?", run_id)
        saved = self._saved
        if saved and saved[0] == data:
            return saved[1].copy()
        return None if data is None else self._decode(run_id, data)

    def head(self, run_id: str) -> Head:
        if head := self.find(run_id):
            return head
        raise NotFound(f"there is no run {run_id}", Hint(command="git foundry list"))

    def heads(self) -> Iterator[Head]:
        """Every run that this release can read, the latest first."""
        sql = "SELECT number, id, CAST(head AS BLOB) FROM runs WHERE number < ? "
        below = 2**62
        while page := self.database.rows(sql + f"ORDER BY number DESC LIMIT {_PAGE}", below):
            below = page[-1][0]
            yield from self._decode_all(row[1:] for row in page)

    def open_heads(self) -> list[Head]:
        """The runs that can go on or are in doubt, the latest first. No other run is read."""
        return self._by_ending("ended_at IS NULL ORDER BY number DESC")

    def last_ended(self, most: int) -> list[Head]:
        """Of the runs that are not open, those that ended last, the latest first."""
        return self._by_ending("ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT ?", most)

    def _by_ending(self, which: str, *values: object) -> list[Head]:
        # CROSS JOIN makes SQLite start from the left table.
        sql = "SELECT id, CAST(head AS BLOB) FROM endings CROSS JOIN runs USING (number) WHERE "
        return list(self._decode_all(self.database.rows(sql + which, *values)))

    def forks(self) -> list[Head]:
        """The runs that are forks, the earliest first."""
        # The text only narrows the search, at a fraction of the cost of decoding every run.
        sql = "SELECT id, CAST(head AS BLOB) FROM runs WHERE instr(head, ?)"
        rows = self.database.rows(f"{sql} ORDER BY number", '"parent":')
        return [head for head in self._decode_all(rows) if head.parent]

    def titles(self) -> list[tuple[str, str]]:
        """Every run's id and title, the latest first."""
        title = "CASE WHEN json_valid(head) THEN head ->> 'title' END"
        sql = f"SELECT id, coalesce({title}, '') FROM runs ORDER BY number DESC"
        return self.database.rows(sql)

    def ids(self) -> list[str]:
        """Every run with events or a projection, the earliest first."""
        listed = self.database.rows("SELECT id FROM runs ORDER BY number")
        listed += self.database.rows("SELECT DISTINCT run FROM events")
        return list(dict.fromkeys(run_id for (run_id,) in listed))

    def state(self, run_id: str) -> State:
        return self.state_of(self.head(run_id))

    def state_of(self, head: Head) -> State:
        cached = self._plan
        if cached is None or cached[0] != head.plan_digest:
            cached = self._plan = head.plan_digest, fold.plan_of(self.sealing(head.id))
        return State(cached[1], head)

    def sealing(self, run_id: str) -> ev.RunSealed:
        fact = self.event(run_id, 1).fact
        if not isinstance(fact, ev.RunSealed):
            raise _changed(run_id, 1)
        return fact

    def event(self, run_id: str, seq: int) -> Event:
        sql = "SELECT digest, CAST(line AS BLOB) FROM events WHERE run = ? AND seq = ?"
        rows = self.database.rows(sql, run_id, seq)
        if not rows or digest_of(rows[0][1]) != rows[0][0]:
            raise _changed(run_id, seq)
        return parse_event(rows[0][1], f"run {run_id}: event {seq}")

    def lines(self, run_id: str, *, after: int = 0, until: int = 2**62) -> Iterator[bytes]:
        """Stored events in order, each checked against the digest stored beside it."""
        sql = (
            "SELECT seq, digest, CAST(line AS BLOB) FROM events "
            "WHERE run = ? AND seq > ? AND seq <= ? ORDER BY seq LIMIT 32"
        )
        while page := self.database.rows(sql, run_id, after, until):
            for seq, digest, line in page:
                after += 1
                if seq != after or digest_of(line) != digest:
                    raise _changed(run_id, after)
                yield line

    def events(self, run_id: str, *, after: int, until: int) -> Iterator[Event]:
        recent, self._recent = self._recent, {}
        for line in self.lines(run_id, after=after, until=until):
            yield recent.get(line) or parse_event(line, f"an event of run {run_id}")

    def completion(self, run_id: str, key: str) -> Completion | None:
        sql = f"SELECT {_COMPLETION} FROM effects WHERE run = ? AND key = ?"
        rows = self.database.rows(sql, run_id, key)
        return Completion(*rows[0]) if rows else None

    def completions(self, run_id: str, *, until: int = 2**62) -> dict[str, Completion]:
        sql = f"SELECT key, {_COMPLETION} FROM effects WHERE run = ? AND seq <= ? ORDER BY seq"
        return {key: Completion(*rest) for key, *rest in self.database.rows(sql, run_id, until)}

    def verify(self, run_id: str) -> State:
        """Replay the run's events, and require that the projections say the same."""
        sql = "SELECT CAST(head AS BLOB), (SELECT max(seq) FROM events WHERE run = id) FROM runs "
        for data, last_seq in self.database.rows(sql + "WHERE id = ?", run_id):
            state = fold.replay(run_id, self.lines(run_id, until=last_seq or 0))
            stored = self._decode(run_id, data), self.completions(run_id, until=last_seq)
            if stored[0].seq > last_seq:
                raise _changed(run_id, last_seq + 1)
            if stored == (state.head, state.completed):
                return State(state.plan, state.head)
        raise Integrity(
            f"run {run_id}: its projection and its events differ",
            Hint(command="git foundry rebuild"),
        )

    # Writing

    def create(self, facts: Sequence[Fact], *, flags: dict[str, str]) -> State | None:
        """Begin a run with its first events; None if its id is taken."""
        first = facts[0]
        assert isinstance(first, ev.RunSealed)
        with self.database.transaction():
            if self.find(first.id):
                return None
            self._check_not_archived(first.id)
            for name, value in flags.items():
                self._set_flag(first.id, name, value)
            return self._extend(first.id, None, 0, facts)

    def append(
        self,
        run_id: str,
        facts: Sequence[Fact],
        *,
        token: int,
        guard: Callable[[Head], None],
        synced: bool = True,
    ) -> State:
        """Add events under `token`, if it is current and `guard` lets them."""
        with self.database.transaction(synced=synced):
            state = self.state(run_id)
            guard(state.head)
            check_not_closed(state.head)
            return self._extend(run_id, state, token, fold.in_current_format(state.head, facts))

    def adopt(
        self,
        state: State,
        lines: Sequence[bytes],
        *,
        expected: Digest | None,
        flags: dict[str, str],
    ) -> bool:
        """Make `lines` the run's last events and `state` its projection, in one transaction.

        Returns False, having changed nothing, unless the stored last event is `expected`.
        """
        run_id, kept = state.head.id, state.head.seq - len(lines)
        with self.database.transaction():
            if self.last_digest(run_id) != expected:
                return False
            self._check_not_archived(run_id)
            self.database.rows("DELETE FROM events WHERE run = ? AND seq > ?", run_id, kept)
            rows = (
                (run_id, seq, digest_of(line), line) for seq, line in enumerate(lines, kept + 1)
            )
            self.database.insert_many(_INSERT_EVENT, rows)
            self.database.rows("DELETE FROM effects WHERE run = ?", run_id)
            effects = (_effect_row(run_id, *item) for item in state.completed.items())
            self.database.insert_many(_INSERT_EFFECT, effects)
            self._save_head(state.head)
            self._save_ending(state.head)
            for name, value in flags.items():
                self._set_flag(run_id, name, value)
        return True

    def remove(self, last: Mapping[str, Digest | None]) -> set[str]:
        """Take out each run that still ends with that event, or is not here. Returns those.

        Only a flag stays, which keeps the id taken.
        """
        if not last:
            return set()
        with self.database.transaction():
            gone = {name for name in last if self.last_digest(name) in (last[name], None)}
            for run_id in gone:
                for table in ("events", "effects", "marks"):
                    self.database.rows(f"DELETE FROM {table} WHERE run = ?", run_id)
                number = "(SELECT number FROM runs WHERE id = ?)"
                self.database.rows(f"DELETE FROM endings WHERE number = {number}", run_id)
                self.database.rows("DELETE FROM runs WHERE id = ?", run_id)
                self._set_flag(run_id, local_flags.ARCHIVED, "yes")
        for run_id in gone:
            with suppress(OSError):  # a user who may only read has changed a private copy
                self.witness_path(run_id).unlink()
        return gone

    def is_archived(self, run_id: str) -> bool:
        return bool(self.flag(run_id, local_flags.ARCHIVED))

    def archived_ids(self) -> set[str]:
        sql = "SELECT run FROM marks WHERE name = ?"
        return {run_id for (run_id,) in self.database.rows(sql, local_flags.ARCHIVED)}

    def compact(self) -> bool:
        """Write the file afresh, so that no free page and no WAL holds what was removed.

        False if a reader kept the old pages in use.
        """
        self.database.rows("VACUUM")
        return not self.database.value("PRAGMA wal_checkpoint(TRUNCATE)")

    def is_mostly_free(self) -> bool:
        free, pages = (self.database.value(f"PRAGMA {n}_count") for n in ("freelist", "page"))
        return bool(4 * free > pages)

    def _check_not_archived(self, run_id: str) -> None:
        if self.is_archived(run_id):
            raise RunArchived(run_id, forgotten=False)

    def last_digest(self, run_id: str) -> Digest | None:
        sql = "SELECT digest FROM events WHERE run = ? ORDER BY seq DESC LIMIT 1"
        digest: Digest | None = self.database.value(sql, run_id)
        return digest

    def digest_at(self, run_id: str, seq: int) -> Digest | None:
        sql = "SELECT digest FROM events WHERE run = ? AND seq = ?"
        digest: Digest | None = self.database.value(sql, run_id, seq)
        return digest

    def witness_path(self, run_id: str) -> Path:
        return self.database.path.parent / "witnesses" / run_id

    def flag(self, run_id: str, name: str) -> str:
        sql = "SELECT value FROM marks WHERE run = ? AND name = ?"
        return str(self.database.value(sql, run_id, name) or "")

    def flags(self, run_id: str, prefix: str) -> dict[str, str]:
        """The flags whose names start with `prefix`, by the rest of the name."""
        sql = "SELECT name, value FROM marks WHERE run = ? AND name GLOB ?"
        rows = self.database.rows(sql, run_id, f"{prefix}*")
        return {name.removeprefix(prefix): value for name, value in rows}

    def note_too_new(self, run_id: str, error: FormatTooNew) -> None:
        """Remember it, so that the run can be listed as too new."""
        self.set_flag("", local_flags.TOO_NEW + run_id, str(error.format))

    def set_flag(self, run_id: str, name: str, value: str) -> None:
        if self.flag(run_id, name) != value:
            with self.database.transaction():
                self._set_flag(run_id, name, value)

    def _set_flag(self, run_id: str, name: str, value: str) -> None:
        self.database.rows("INSERT OR REPLACE INTO marks VALUES (?, ?, ?)", run_id, name, value)

    def _extend(self, run_id: str, state: State | None, token: int, facts: Sequence[Fact]) -> State:
        self.database.check_writable()
        time, was_open = now(), state is not None and _ended_at(state.head) is None
        for fact in facts:
            key = getattr(fact, "key", "")
            is_open = state is not None and key in state.head.reserved
            if state and key and not is_open and (known := self.completion(run_id, key)):
                state.completed[key] = known
            seq, prev = (state.head.seq + 1, state.head.digest) if state else (1, None)
            event = _readable_event(seq, time, token, prev, fact)
            state = fold.apply(state, event)
            if len(self._recent) < _PAGE and len(event.line) < limits.KIB:
                self._recent[event.line] = event
            self.database.rows(_INSERT_EVENT, run_id, seq, event.digest, event.line)
            if isinstance(fact, EffectCompleted):
                row = _effect_row(run_id, fact.key, state.completed[fact.key])
                self.database.rows(_INSERT_EFFECT, *row)
            elif isinstance(fact, LandingReopened):
                self.database.rows("DELETE FROM effects WHERE run = ? AND key = ?", run_id, key)
        assert state is not None
        self._save_head(state.head)
        if not was_open or _ended_at(state.head):
            self._save_ending(state.head)
        return state

    def _decode_all(self, rows: Iterable[tuple[str, bytes]]) -> Iterator[Head]:
        for run_id, data in rows:
            try:
                yield self._decode(run_id, data)
            except FormatTooNew as error:
                self.note_too_new(run_id, error)

    def _decode(self, run_id: str, data: bytes) -> Head:
        """A stored projection. One in another release's layout is computed again."""
        try:
            stamp = _STAMP.decode(data)
            if stamp.format > FORMAT:
                raise FormatTooNew(f"run {run_id}", stamp.format, FORMAT)
            if stamp.layout == LAYOUT:
                return _HEAD.decode(data)
        except (ValueError, msgspec.MsgspecError) as cause:
            message = f"run {run_id}: its projection is damaged: {cause}"
            raise Integrity(message, Hint(command="git foundry rebuild")) from None
        head = fold.replay(run_id, self.lines(run_id, until=stamp.seq)).head
        if head.seq != stamp.seq:
            raise _changed(run_id, head.seq + 1)
        with suppress(StoreIo, StoreBusy):  # storing it only saves the next reader's time
            sql = "UPDATE runs SET head = CAST(? AS TEXT) WHERE id = ? AND CAST(head AS BLOB) = ?"
            self.database.rows(sql, msgspec.json.encode(head), run_id, data)
        return head

    def _save_head(self, head: Head) -> None:
        data = msgspec.json.encode(head)
        self._saved = data, head
        self.database.rows(
            "INSERT INTO runs (id, head) VALUES (?, CAST(? AS TEXT)) "
            "ON CONFLICT (id) DO UPDATE SET head = excluded.head",
            head.id,
            data,
        )

    def _save_ending(self, head: Head) -> None:
        sql = "INSERT OR REPLACE INTO endings SELECT number, ? FROM runs WHERE id = ?"
        self.database.rows(sql, _ended_at(head), head.id)


def _ended_at(head: Head) -> str | None:
    """Return when the run ended; None while it can go on or is in doubt."""
    if not head.outcome or head.reserved or (head.outcome == "failed" and head.steps):
        return None
    return str(msgspec.to_builtins(head.moved_at or head.updated_at))


def _readable_event(seq: int, time: datetime, token: int, prev: Digest | None, fact: Fact) -> Event:
    """The event as a reader will see it: one that could not be read back would end its run."""
    try:
        line = encode_event(seq, time, token, prev, fact)
    except UnicodeEncodeError:
        raise Usage("the event holds text that is not valid Unicode", "pass it as UTF-8") from None
    limits.check_size("the event", len(line), limits.EVENT_BYTES, "nothing was written")
    return parse_event(line, "the new event")


def _effect_row(run_id: str, key: str, done: Completion) -> tuple[str, str, str, str, int]:
    return run_id, key, done.request_digest, done.result_digest, done.seq


def _changed(run_id: str, seq: int) -> Integrity:
    return Integrity(
        f"run {run_id}: event {seq} in the ledger is missing, or does not match its digest",
        FSCK_HINT,
        Hint("to restore it from the journal", REBUILD_COMMAND),
    )
