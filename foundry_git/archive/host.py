"""An archive, beside the journals that it replaces: on a remote, or in this repository.

A shard moves by compare-and-set, as a journal does. Data first, pointer last: `add` or `forget`,
and only then `remove_journals`.
"""

import random
import time
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from foundry_git.archive.shards import (
    ALL_SHARDS,
    ARCHIVE_FORMAT,
    ARCHIVE_REFS,
    INDEX_FILE,
    RUNS_FOLDER,
    Archived,
    Index,
    Row,
    Shard,
    shard_ref,
)
from foundry_git.base import codec
from foundry_git.base.errors import StoreBusy
from foundry_git.base.ids import Oid, is_name
from foundry_git.base.text import count
from foundry_git.git.bulk import Content, Move, NewCommit, move_refs, write_commits
from foundry_git.git.objects import Entry
from foundry_git.git.refs import RefMoved
from foundry_git.git.remote_refs import remembering
from foundry_git.git.repo import Repo
from foundry_git.store import locations
from foundry_git.store.journal import EVENTS_FILE, stub_oid

if TYPE_CHECKING:
    from foundry_git.git.remote import Remote

_TRIES = 12


class Addition(NamedTuple):
    """A run's entry, ready to be written. A tombstone has no files."""

    run_id: str
    row: Row
    files: Mapping[str, Entry] = {}
    #: Its `events.jsonl`, unless that is among the files. Thousands wait here, so it is compressed.
    events: bytes | None = None

    @classmethod
    def copy_of(cls, found: Archived) -> "Addition":
        return cls(found.run_id, found.row, {} if found.row.is_forgotten else found.files())


class Host:
    """One repository's archive and journals. With no remote, it is this repository's."""

    def __init__(self, repo: Repo, remote: "Remote | None") -> None:
        self.repo, self.remote, self.stub = repo, remote, stub_oid(repo.formats)
        self._shards: dict[str, Shard | None] = {}

    @property
    def name(self) -> str:
        return self.remote.name if self.remote else "this repository"

    # Reading

    def get(self, run_id: str) -> Archived | None:
        """Return the run's entry as its shard was last read, reading the shard if it never was."""
        ref = shard_ref(run_id)
        if ref not in self._shards:
            self.read([run_id], again=False)
        shard = self._shards[ref]
        return shard.get(run_id) if shard else None

    def read(self, run_ids: Iterable[str] | None = None, *, again: bool = True) -> None:
        """Read the shards of those runs, or all shards, in one request."""
        refs = ALL_SHARDS if run_ids is None else {*map(shard_ref, run_ids)}
        if self.remote:
            tips = self.remote.look(*refs, depth=1, again=again)
        else:
            tips = self.repo.list_refs(ARCHIVE_REFS) if refs else {}
        for ref in refs:
            known = self._shards.get(ref)
            if not (known and known.tip == tips.get(ref)):
                self._shards[ref] = Shard(self.repo.objects, tips[ref]) if ref in tips else None

    def journal_tips(self) -> dict[str, Oid]:
        """Fetch every journal, and return the tips by run id, stubs included."""
        if self.remote:
            listed = self.remote.look(locations.RUNS + "*", again=True)
        else:
            listed = self.repo.list_refs(locations.RUNS)
        tips = {ref.removeprefix(locations.RUNS): tip for ref, tip in listed.items()}
        return {run_id: tip for run_id, tip in tips.items() if is_name(run_id)}

    def fetch_journals(self) -> dict[str, Oid]:
        """Do as `journal_tips` does, but leave the stubs out."""
        return {run_id: tip for run_id, tip in self.journal_tips().items() if tip != self.stub}

    def stubs(self) -> dict[str, Oid]:
        """Return, by run id, the stubs whose runs the archive holds."""
        stubs = {run_id: tip for run_id, tip in self.journal_tips().items() if tip == self.stub}
        self.read(stubs)
        return {run_id: tip for run_id, tip in stubs.items() if self.get(run_id)}

    def patterns(self, run_ids: Collection[str] | None) -> list[str]:
        """Name the refs that hold those runs, or all runs, for one fetch."""
        journals = [locations.RUNS + name for name in (["*"] if run_ids is None else run_ids)]
        if self.repo.was_shallow:  # it takes a shard at depth 1, which is a fetch of its own
            return journals
        return [*journals, *([ARCHIVE_REFS + "*"] if run_ids is None else map(shard_ref, run_ids))]

    @remembering()
    def fetch(self, run_ids: Collection[str] | None, *, with_shards: bool) -> dict[str, Oid]:
        """Return the tips of those runs' journals, or of all, by id. Known refs are not fetched."""
        assert self.remote is not None
        listed = self.remote.look(*self.patterns(run_ids)).items()
        if with_shards:
            self.read(run_ids, again=False)
        tips = ((ref.removeprefix(locations.RUNS), tip) for ref, tip in listed if tip != self.stub)
        return {run_id: tip for run_id, tip in tips if is_name(run_id)}

    def entries(self) -> Iterator[Archived]:
        """Yield the entries of the shards that have been read."""
        return (found for shard in self._shards.values() if shard for found in shard)

    def fetch_kept(self, rows: Iterable[Row]) -> None:
        """Fetch the commits that those rows keep. A shallow clone gets a shard without them."""
        if self.remote and self.repo.shallow_commits():
            from foundry_git.git.remote import ALL_HISTORY, FIRST_DEPTH

            kept = {oid for row in rows for oid in row.kept}
            missing = sorted(oid for oid in kept if not self.repo.objects.exists(oid))
            if missing and not self.remote.fetch_commits(missing, depth=FIRST_DEPTH):
                self.remote.look(ARCHIVE_REFS + "*", depth=ALL_HISTORY)

    # Writing

    def add(self, additions: Iterable[Addition], *, hooks: bool = False) -> None:
        """Add the entries. On return each id has one: ours, or one that supersedes it.

        Set `hooks` if they bring source that the remote has not had: the pre-push hook then runs.
        """
        additions = list(additions)
        for _ in self._tries():
            self.read(one.run_id for one in additions)
            by_shard: dict[str, list[Addition]] = {}
            for one in additions:
                if _is_news(one.row, self.get(one.run_id)):
                    by_shard.setdefault(shard_ref(one.run_id), []).append(one)
            if not by_shard:
                return
            commits = {ref: _commit(self._shards[ref], new) for ref, new in by_shard.items()}
            self._publish(commits, hooks=hooks)

    def forget(self, run_id: str, tombstone: Row) -> None:
        """Leave only the tombstone. A shard that has held the run gets a new history."""
        ref = shard_ref(run_id)
        for _ in self._tries():
            self.read([run_id])
            if (found := self.get(run_id)) is None:
                self._publish({ref: _commit(self._shards[ref], [Addition(run_id, tombstone)])})
            elif found.row.is_forgotten:
                return
            else:
                self.fetch_kept(one.row for one in found.shard if one.run_id != run_id)
                self._publish({ref: without(found, tombstone)})

    def remove_journals(self, tips: Mapping[str, Oid | None]) -> set[str]:
        """Delete each run's ref, if it is still at that tip. Returns those that went."""
        moves = {locations.RUNS + name: Move(tip, None) for name, tip in tips.items() if tip}
        if self.remote:
            found = self.remote.push_many(moves, together=True)
        else:
            found = move_refs(self.repo, moves)
        stay = {ref for ref, tip in found.items() if tip not in (None, self.stub)}
        return {name for name in tips if locations.RUNS + name not in stay}

    def _publish(self, commits: Mapping[str, NewCommit], *, hooks: bool = False) -> None:
        """Try to move the shards. The caller reads them again, and so learns of a lost race."""
        before = {ref: shard.tip if (shard := self._shards[ref]) else None for ref in commits}
        tips = write_commits(self.repo, commits)
        if self.remote:
            moves = {ref: Move(before[ref], tip) for ref, tip in tips.items()}
            for ref, move in moves.items() if hooks else ():
                if objection := self.remote.ask_hook(ref, move):
                    raise objection
            self.remote.push_many(moves)
            return
        for ref, tip in tips.items():
            with suppress(RefMoved):
                self.repo.refs.move(ref, expected=before[ref], new=tip)

    def _tries(self) -> Iterator[None]:
        for number in range(_TRIES):
            time.sleep(random.uniform(0, 0.05 * number) if number > 1 else 0)
            yield
        raise StoreBusy(f"the archive of {self.name} keeps moving", "run the command again")


def without(found: Archived, tombstone: Row) -> NewCommit:
    """Build the run's shard with the tombstone in place of the run, and with no history."""
    others = (Addition.copy_of(one) for one in found.shard if one.run_id != found.run_id)
    return _commit(None, [*others, Addition(found.run_id, tombstone)])


def _is_news(row: Row, found: Archived | None) -> bool:
    if found is None:
        return True
    return not found.row.is_forgotten and found.row.origin == row.origin and found.row.seq < row.seq


def _commit(after: Shard | None, additions: list[Addition]) -> NewCommit:
    rows = (after.rows if after else {}) | {one.run_id: one.row for one in additions}

    def changes() -> Iterator[tuple[str, Content]]:
        yield INDEX_FILE, codec.encode(Index(ARCHIVE_FORMAT, rows))
        for run_id, _, files, events in additions:
            folder = f"{RUNS_FOLDER}/{run_id}"
            yield from ((f"{folder}/{name}", entry) for name, entry in files.items())
            if events:
                yield f"{folder}/{EVENTS_FILE}", zlib.decompress(events)

    kept = dict.fromkeys(oid for one in additions for oid in one.row.kept)
    message = f"Archive {count(len(additions), 'run')}\n"
    return NewCommit(message, after.tip if after else None, kept, changes())
