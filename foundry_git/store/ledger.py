"""The ledger: the commit point of every write. An event counts once its transaction has committed.

Beside a run's events it keeps their *projection*: the head, and the completed effects. That is only
a cache, so most writes leave it behind. It is stored with each change of lease or status, and every
100 events. Readers and writers fold the later events, the *tail*, on top of it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Generic, NamedTuple

import msgspec
from msgspec.structs import replace

from foundry_git.base import codec, limits
from foundry_git.base.errors import (
    FSCK_HINT,
    FormatTooNew,
    Hint,
    Integrity,
    NotFound,
    RunRemoved,
    StoreBusy,
    StoreIo,
    Usage,
)
from foundry_git.base.ids import Digest, digest_of
from foundry_git.store.database import REBUILD_COMMAND, Database
from foundry_git.store.events import FORMAT, Envelope, Event, Fact, RunSealed
from foundry_git.store.fold import Fold, encode_fact, in_current_format
from foundry_git.store.state import Completion, CoreHead, H, S

# The names of flags: what only this clone knows about a run. Losing one means checking again.

#: The run was imported from a journal that ends inside a batching lease, so effects may be missing.
#: The value names that lease's holder.
SUSPECT = "suspect"
#: Set for the plan that was sealed here, or that the user named with --trust-plan.
TRUSTED_PLAN = "trusted-plan"
#: Set as the run leaves the ledger for good, so that nothing puts its id back.
REMOVED = "archived"
#: On the run "": every journal in the repository has been offered to this ledger.
IMPORTED = "imported"
#: On the run "", followed by a run's id: the format in which that run was found, if too new.
TOO_NEW = "too-new "

_LONGEST_TAIL = 100
_PAGE = 256  # rows that are read at once; also the most events and runs that are remembered
_INSERT_EVENT = "INSERT INTO events VALUES (?, ?, ?, CAST(? AS TEXT))"
_COMPLETION = "request_digest, result_digest, seq"
_POSITION = """
    SELECT CAST(head AS BLOB), seq, digest FROM runs LEFT JOIN events ON run = id
    WHERE id = ? ORDER BY seq DESC LIMIT 1
"""


class _Stamp(msgspec.Struct):
    """What a stored head has in every layout."""

    seq: int
    format: int = 1
    layout: int = 1


class _Current(NamedTuple):
    """A run's state with its tail folded in. Its `completed` are those of the tail."""

    state: Any
    stored: bytes  # the head as the ledger holds it
    stored_seq: int
    mark: object = None  # the database's, if the state comes from a write


def now() -> datetime:
    return datetime.now(UTC)


class Ledger(Generic[H, S]):
    def __init__(self, database: Database, fold: Fold[H, S]) -> None:
        self.database, self.fold = database, fold
        # These only save decoding. Each is checked against the database before it is used.
        self._current: dict[str, _Current] = {}
        self._recent: dict[bytes, Event] = {}
        self._last_state: S | None = None

    # Reading a run's state

    def find(self, run_id: str) -> S | None:
        current = self._load(run_id)
        return _copy(current.state) if current else None

    def state(self, run_id: str) -> S:
        if state := self.find(run_id):
            return state
        raise _no_run(run_id)

    def head(self, run_id: str) -> H:
        head: H = self.state(run_id).head
        return head

    def find_head(self, run_id: str) -> H | None:
        state = self.find(run_id)
        return state.head if state else None

    def state_of(self, head: H) -> S:
        """Return the state of a head that one of the lists below has given."""
        last = self._last_state
        if last is not None and last.head.plan_digest == head.plan_digest:
            return replace(last, head=head, completed={})
        state = self._last_state = self.fold.state_of(head, self.sealing(head.id))
        return state

    def completion(self, run_id: str, key: str) -> Completion | None:
        current = self._load(run_id)
        in_tail = current.state.completed.get(key) if current else None
        return in_tail or self.stored_completion(run_id, key)

    def stored_completion(self, run_id: str, key: str) -> Completion | None:
        """Look in the projection alone, which lacks the effects of the tail."""
        sql = f"SELECT {_COMPLETION} FROM effects WHERE run = ? AND key = ?"
        rows = self.database.rows(sql, run_id, key)
        return Completion(*rows[0]) if rows else None

    def completions(self, run_id: str) -> dict[str, Completion]:
        current = self._load(run_id)
        return self._completions(current) if current else {}

    def verify(self, run_id: str) -> S:
        """Replay all the run's events, and require that the projection says the same."""
        if current := self._load(run_id):
            head = current.state.head
            replayed = self.fold.replay(run_id, self.lines(run_id, until=head.seq))
            if replayed.head.seq < head.seq:
                raise _changed(run_id, replayed.head.seq + 1)
            may_have_tail = head.lease or head.seq == current.stored_seq
            is_same = (head, self._completions(current)) == (replayed.head, replayed.completed)
            if is_same and may_have_tail:
                return replace(replayed, completed=current.state.completed.copy())
        raise Integrity(
            f"run {run_id}: its projection and its events differ",
            Hint(command="git foundry rebuild"),
        )

    # Listing runs

    def heads(self) -> Iterator[H]:
        """Yield every run that this release can read, the latest first."""
        sql = "SELECT number, id, CAST(head AS BLOB) FROM runs WHERE number < ? "
        below = 2**62
        while page := self.database.rows(sql + f"ORDER BY number DESC LIMIT {_PAGE}", below):
            below = page[-1][0]
            yield from self._decode_all(row[1:] for row in page)

    def open_heads(self) -> list[H]:
        """List the runs that can go on or are in doubt, the latest first. No other is read."""
        return self._by_ending("ended_at IS NULL ORDER BY number DESC")

    def last_ended(self, most: int) -> list[H]:
        """List the settled runs that ended last, the latest first."""
        return self._by_ending("ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT ?", most)

    def heads_with(self, path: str) -> list[H]:
        """List the heads that may have a value at that JSON path, the earliest first."""
        # One in another layout may keep that value elsewhere, until it is computed again.
        sql = """
            SELECT id, CAST(head AS BLOB) FROM runs
            WHERE json_valid(head) AND (head ->> ? IS NOT NULL OR head ->> 'layout' IS NOT ?)
            ORDER BY number
        """
        return list(self._decode_all(self.database.rows(sql, path, self.fold.layout)))

    def titles(self) -> list[tuple[str, str]]:
        """List every run's id and title, the latest first."""
        title = "CASE WHEN json_valid(head) THEN head ->> 'title' END"
        sql = f"SELECT id, coalesce({title}, '') FROM runs ORDER BY number DESC"
        return self.database.rows(sql)

    def ids(self) -> list[str]:
        """List every run with events or a projection, the earliest first."""
        listed = self.database.rows("SELECT id FROM runs ORDER BY number")
        listed += self.database.rows("SELECT DISTINCT run FROM events")
        return list(dict.fromkeys(run_id for (run_id,) in listed))

    # Reading events

    def sealing(self, run_id: str) -> RunSealed:
        fact = self.event(run_id, 1).fact
        if not isinstance(fact, RunSealed):
            raise _changed(run_id, 1)
        return fact

    def event(self, run_id: str, seq: int) -> Event:
        sql = "SELECT digest, CAST(line AS BLOB) FROM events WHERE run = ? AND seq = ?"
        rows = self.database.rows(sql, run_id, seq)
        if not rows or digest_of(rows[0][1]) != rows[0][0]:
            raise _changed(run_id, seq)
        return self.fold.parse(rows[0][1], f"run {run_id}: event {seq}")

    def lines(self, run_id: str, *, after: int = 0, until: int = 2**62) -> Iterator[bytes]:
        """Yield stored events in order, each checked against the digest stored beside it."""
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
            yield recent.get(line) or self.fold.parse(line, f"an event of run {run_id}")

    def last_digest(self, run_id: str) -> Digest | None:
        sql = "SELECT digest FROM events WHERE run = ? ORDER BY seq DESC LIMIT 1"
        digest: Digest | None = self.database.value(sql, run_id)
        return digest

    def digest_at(self, run_id: str, seq: int) -> Digest | None:
        sql = "SELECT digest FROM events WHERE run = ? AND seq = ?"
        digest: Digest | None = self.database.value(sql, run_id, seq)
        return digest

    # Writing

    def create(self, facts: Sequence[Fact], *, flags: dict[str, str]) -> S | None:
        """Begin a run with its first events. Returns None if its id is taken."""
        first = facts[0]
        assert isinstance(first, RunSealed)
        with self.database.transaction():
            if self._load(first.id):
                return None
            self._check_not_removed(first.id)
            for name, value in flags.items():
                self._set_flag(first.id, name, value)
            state = self._extend(first.id, None, 0, facts)[0]
            self._store(state)
        return state

    def append(
        self,
        run_id: str,
        facts: Sequence[Fact],
        *,
        token: int,
        guard: Callable[[H], None],
        synced: bool = True,
    ) -> S:
        """Add events under `token`, if it is the current one and `guard` does not raise.

        The state is read inside the transaction, so a stale token can never pass.
        """
        with self.database.transaction(synced=synced):
            before = self._current.get(run_id)
            if before is None or before.mark != self.database.mark():
                before = self._load(run_id)
            if before is None:
                raise _no_run(run_id)
            was = before.state.head
            guard(was)
            facts = in_current_format(was, facts)
            state, has_freed_a_key = self._extend(run_id, _copy(before.state), token, facts)
            stored, stored_seq, remembered = before.stored, before.stored_seq, state
            if has_freed_a_key or _is_due(was, state.head, stored_seq):
                stored, stored_seq = self._store(state), state.head.seq
                remembered = replace(state, completed={})
            after = _Current(remembered, stored, stored_seq, self.database.mark())
        self._current[run_id] = after
        return state

    def adopt(
        self, state: S, lines: Sequence[bytes], *, expected: Digest | None, flags: dict[str, str]
    ) -> bool:
        """Make `lines` the run's last events, and the replayed `state` its projection.

        Returns False, having changed nothing, unless the stored last event is `expected`.
        """
        run_id, kept = state.head.id, state.head.seq - len(lines)
        with self.database.transaction():
            if self.last_digest(run_id) != expected:
                return False
            self._check_not_removed(run_id)
            self.database.rows("DELETE FROM events WHERE run = ? AND seq > ?", run_id, kept)
            rows = (
                (run_id, seq, digest_of(line), line) for seq, line in enumerate(lines, kept + 1)
            )
            self.database.insert_many(_INSERT_EVENT, rows)
            self.database.rows("DELETE FROM effects WHERE run = ?", run_id)
            self._store(state)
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
                self._set_flag(run_id, REMOVED, "yes")
        for run_id in gone:
            with suppress(OSError):  # a user who may only read has changed a private copy
                self.witness_path(run_id).unlink()
        return gone

    def compact(self) -> bool:
        """Write the file afresh, so that no free page and no WAL holds what was removed.

        False if a reader kept the old pages in use.
        """
        self.database.rows("VACUUM")
        return not self.database.value("PRAGMA wal_checkpoint(TRUNCATE)")

    def is_mostly_free(self) -> bool:
        free, pages = (self.database.value(f"PRAGMA {n}_count") for n in ("freelist", "page"))
        return bool(4 * free > pages)

    # Flags: what only this clone knows

    def flag(self, run_id: str, name: str) -> str:
        sql = "SELECT value FROM marks WHERE run = ? AND name = ?"
        return str(self.database.value(sql, run_id, name) or "")

    def flags(self, run_id: str, prefix: str) -> dict[str, str]:
        """Return the flags whose names start with `prefix`, by the rest of the name."""
        sql = "SELECT name, value FROM marks WHERE run = ? AND name GLOB ?"
        rows = self.database.rows(sql, run_id, f"{prefix}*")
        return {name.removeprefix(prefix): value for name, value in rows}

    def flag_by_run(self, name: str) -> dict[str, str]:
        return dict(self.database.rows("SELECT run, value FROM marks WHERE name = ?", name))

    def set_flag(self, run_id: str, name: str, value: str) -> None:
        if self.flag(run_id, name) != value:
            with self.database.transaction():
                self._set_flag(run_id, name, value)

    def note_too_new(self, run_id: str, error: FormatTooNew) -> None:
        """Remember that the run is in too new a format, so that lists can say so."""
        self.set_flag("", TOO_NEW + run_id, str(error.format))

    def is_removed(self, run_id: str) -> bool:
        return bool(self.flag(run_id, REMOVED))

    def removed_ids(self) -> set[str]:
        sql = "SELECT run FROM marks WHERE name = ?"
        return {run_id for (run_id,) in self.database.rows(sql, REMOVED)}

    def witness_path(self, run_id: str) -> Path:
        return self.database.path.parent / "witnesses" / run_id

    def _set_flag(self, run_id: str, name: str, value: str) -> None:
        self.database.rows("INSERT OR REPLACE INTO marks VALUES (?, ?, ?)", run_id, name, value)

    def _check_not_removed(self, run_id: str) -> None:
        if self.is_removed(run_id):
            raise RunRemoved(run_id, forgotten=False)

    # The projection and its tail

    def _load(self, run_id: str) -> _Current | None:
        """Return the run as it is now. The result is shared, so change only a copy."""
        while position := self.database.rows(_POSITION, run_id):
            stored, last_seq, last_digest = position[0]
            known = self._current.get(run_id)
            if known and known.stored == stored and known.state.head.digest == last_digest:
                return known
            try:
                current = self._with_tail(run_id, stored, until=last_seq or 0)
            except Integrity:
                if self.database.rows(_POSITION, run_id) == position:
                    raise
                continue  # another process has replaced events while they were being read
            if len(self._current) >= _PAGE:
                self._current.clear()
            self._current[run_id] = current
            return current
        return None

    def _with_tail(self, run_id: str, stored: bytes, *, until: int) -> _Current:
        state = self.state_of(self._decode(run_id, stored))
        stored_seq = state.head.seq
        if until > stored_seq:
            tail = self.lines(run_id, after=stored_seq, until=until)
            for seq, line in enumerate(tail, stored_seq + 1):
                self.fold.apply_stored(run_id, seq, state, line)
        return _Current(state, stored, stored_seq)

    def _completions(self, current: _Current) -> dict[str, Completion]:
        sql = f"SELECT key, {_COMPLETION} FROM effects WHERE run = ? AND seq <= ? ORDER BY seq"
        rows = self.database.rows(sql, current.state.head.id, current.stored_seq)
        return {**{key: Completion(*rest) for key, *rest in rows}, **current.state.completed}

    def _extend(
        self, run_id: str, state: S | None, token: int, facts: Sequence[Fact]
    ) -> tuple[S, bool]:
        """Fold each fact and insert its event. Also returns whether one undid a completion."""
        self.database.check_writable()
        time, has_freed_a_key = now(), False
        for fact in facts:
            # The fold must see an earlier completion of the key, to refuse a second one.
            key, done = getattr(fact, "key", ""), None
            if state and key and key not in state.head.reserved:
                done = state.completed.get(key) or self.stored_completion(run_id, key)
                if done:
                    state.completed[key] = done
            seq, prev = (state.head.seq + 1, state.head.digest) if state else (1, None)
            event = self._readable_event(seq, time, token, prev, fact)
            state = self.fold.apply(state, event)
            self.database.rows(_INSERT_EVENT, run_id, seq, event.digest, event.line)
            if done and key not in state.completed:
                self.database.rows("DELETE FROM effects WHERE run = ? AND key = ?", run_id, key)
                has_freed_a_key = True
            if len(self._recent) < _PAGE and len(event.line) < limits.KIB:
                self._recent[event.line] = event
        assert state is not None
        return state, has_freed_a_key

    def _readable_event(
        self, seq: int, time: datetime, token: int, prev: Digest | None, fact: Fact
    ) -> Event:
        """Encode the event, and parse its data again: an unreadable one would end its run."""
        try:
            name, data = encode_fact(fact)
        except UnicodeEncodeError:
            message = "the event holds text that is not valid Unicode"
            raise Usage(message, "pass it as UTF-8") from None
        line = codec.encode(Envelope(seq, name, time, token, prev, data))
        limits.check_size("the event", len(line), limits.EVENT_BYTES, "nothing was written")
        fact = self.fold.parse_fact(name, data, "the new event")
        return Event(seq, name, time, token, prev, fact, digest_of(line), line)

    def _store(self, state: S) -> bytes:
        """Store the projection, which leaves the run with no tail. Returns the stored head."""
        head, rows = state.head, self.database.rows
        stored = msgspec.json.encode(head)
        rows(
            "INSERT INTO runs (id, head) VALUES (?, CAST(? AS TEXT)) "
            "ON CONFLICT (id) DO UPDATE SET head = excluded.head",
            head.id,
            stored,
        )
        effects = (
            (head.id, key, done.request_digest, done.result_digest, done.seq)
            for key, done in state.completed.items()
        )
        self.database.insert_many("INSERT OR REPLACE INTO effects VALUES (?, ?, ?, ?, ?)", effects)
        rows(
            "INSERT INTO endings SELECT number, ? FROM runs WHERE id = ? ON CONFLICT (number) "
            "DO UPDATE SET ended_at = excluded.ended_at WHERE ended_at IS NOT excluded.ended_at",
            msgspec.to_builtins(head.stands_since) if head.is_settled else None,
            head.id,
        )
        return stored

    def _by_ending(self, which: str, *values: object) -> list[H]:
        # CROSS JOIN makes SQLite start from the left table.
        sql = "SELECT id, CAST(head AS BLOB) FROM endings CROSS JOIN runs USING (number) WHERE "
        return list(self._decode_all(self.database.rows(sql + which, *values)))

    def _decode_all(self, rows: Iterable[tuple[str, bytes]]) -> Iterator[H]:
        for run_id, stored in rows:
            try:
                head = self._decode(run_id, stored)
                if head.lease:  # only then can it have a tail
                    with suppress(Integrity):  # a damaged event must not hide the other runs
                        head = self.find_head(run_id) or head
                yield head
            except FormatTooNew as error:
                self.note_too_new(run_id, error)

    def _decode(self, run_id: str, data: bytes) -> H:
        """Decode a stored head. One in another release's layout is computed again."""
        try:
            stamp = msgspec.json.decode(data, type=_Stamp)
            if stamp.format > FORMAT:
                raise FormatTooNew(f"run {run_id}", stamp.format, FORMAT)
            if stamp.layout == self.fold.layout:
                return msgspec.json.decode(data, type=self.fold.head_type)
        except (ValueError, msgspec.MsgspecError) as cause:
            message = f"run {run_id}: its projection is damaged: {cause}"
            raise Integrity(message, Hint(command="git foundry rebuild")) from None
        head: H = self.fold.replay(run_id, self.lines(run_id, until=stamp.seq)).head
        if head.seq != stamp.seq:
            raise _changed(run_id, head.seq + 1)
        with suppress(StoreIo, StoreBusy):  # storing it only saves the next reader's time
            sql = "UPDATE runs SET head = CAST(? AS TEXT) WHERE id = ? AND CAST(head AS BLOB) = ?"
            self.database.rows(sql, msgspec.json.encode(head), run_id, data)
        return head


AnyLedger = Ledger[Any, Any]


def _copy(state: S) -> S:
    return replace(state, head=state.head.copy(), completed=state.completed.copy())


def _is_due(was: CoreHead, head: CoreHead, stored_seq: int) -> bool:
    """Say whether the write that took `was` to `head` must store the projection."""
    return (
        head.lease is None
        or head.token != was.token
        or head.outcome is not None
        or (head.outcome, head.stop) != (was.outcome, was.stop)
        or head.seq - stored_seq >= _LONGEST_TAIL
    )


def _no_run(run_id: str) -> NotFound:
    return NotFound(f"there is no run {run_id}", Hint(command="git foundry list"))


def _changed(run_id: str, seq: int) -> Integrity:
    return Integrity(
        f"run {run_id}: event {seq} in the ledger is missing, or does not match its digest",
        FSCK_HINT,
        Hint("to restore it from the journal", REBUILD_COMMAND),
    )
