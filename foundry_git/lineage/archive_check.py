"""What the archive keeps of a run, and what a push may do to a server's archive."""

import zlib
from collections.abc import Iterable, Iterator

from foundry_git.archive.host import Addition, Host
from foundry_git.archive.shards import (
    ALL_SHARDS,
    INDEX_FILE,
    RUNS_FOLDER,
    Archived,
    Row,
    Shard,
    shard_ref,
)
from foundry_git.base.errors import FSCK_HINT, Integrity
from foundry_git.base.ids import Digest, Oid, digest_of
from foundry_git.git.objects import FILE, Entry, Objects
from foundry_git.git.repo import Repo
from foundry_git.lineage.plan_snapshot import read_snapshot
from foundry_git.lineage.run_index import replay
from foundry_git.plan.kinds.test import TestFinished
from foundry_git.plan.state import State
from foundry_git.store import locations
from foundry_git.store.events import Event
from foundry_git.store.journal import EVENTS_FILE, local_journal

History = Iterable[tuple[Event, State]]


def entry_for(history: History) -> tuple[State, Addition]:
    files: dict[str, Entry] = {}
    with_tree: dict[Oid | None, Oid] = {}
    compressor, events = zlib.compressobj(1), bytearray()

    def noting() -> Iterator[tuple[Event, State]]:
        for event, state in history:
            if isinstance(event.fact, TestFinished):
                files[f"{event.seq}.test-result"] = Entry(FILE, event.fact.test_result)
            events.extend(compressor.compress(event.line + b"\n"))
            with_tree[state.head.tree] = state.head.candidate
            yield event, state

    state, gate_passes, _ = replay(noting())
    head, kept = state.head, list[Oid]()
    files |= {str(name): Entry(FILE, oid) for name, oid in head.files.items()}
    for passed, _ in gate_passes:
        kept += [passed.plan_base, passed.head.base, passed.head.candidate]
        # A carried approval is worked out again from the tree that the person saw.
        for request in (s.approval.request for s in passed.head.steps.values() if s.approval):
            kept += [request.base] + [with_tree[request.tree]] * (request.tree != passed.head.tree)
    change = None
    if gate_passes and head.tree and head.candidate != head.base:
        change = head.base, head.candidate, head.tree
        kept += change[:2]
    row = Row(
        head.origin, head.start.fork_of, head.seq, head.digest, change, tuple(dict.fromkeys(kept))
    )
    return state, Addition(head.id, row, files, bytes(events) + compressor.flush())


def check_entry(repo: Repo, found: Archived) -> State:
    """Raise unless it is just what archiving its events gives, and every file is as they say."""
    results: dict[Oid, Digest] = {}

    def noting() -> Iterator[tuple[Event, State]]:
        for event, state in found.history():
            if isinstance(event.fact, TestFinished):
                results[event.fact.test_result] = event.fact.test_result_digest
            yield event, state

    state, entry = entry_for(noting())
    files, head = found.files(), state.head
    del files[EVENTS_FILE]
    if not head.outcome or head.reserved:
        raise _invalid(found, "is of a run that has not finished")
    if (entry.row, entry.files) != (found.row, files):
        raise _invalid(found, "does not hold just what its events name")
    read_snapshot(repo, state)
    if not _are_intact(repo.objects, results):
        raise _invalid(found, "has a test result that does not match its digest")
    return state


def _are_intact(objects: Objects, results: dict[Oid, Digest]) -> bool:
    return all(digest_of(objects.read(oid)) == digest for oid, digest in results.items())


def _invalid(found: Archived, why: str) -> Integrity:
    return Integrity(f"run {found.run_id}: its entry in the archive {why}", FSCK_HINT)


ONLY_ON_THE_SERVER = "to forget a run, an administrator runs git foundry forget on the server"


class ArchiveRules:
    """They go by the archive as it was before the push: a run's data comes first."""

    def __init__(self, repo: Repo) -> None:
        self._repo, self._host = repo, Host(repo, None)

    def is_removal(self, new: Oid | None) -> bool:
        return new in (None, self._host.stub)

    def against_removal(self, run_id: str, old: Oid | None) -> str | None:
        """Why the run's ref may not be deleted, or become a stub."""
        # Git takes a sender's word for the old value of a ref that it deletes.
        if self._repo.refs.read(locations.RUNS + run_id) != old:
            return "it has moved: cannot lock ref"
        found, journal = self._host.get(run_id), local_journal(self._repo, run_id)
        if found and (not journal or found.row.digest == journal.tip.digest):
            return None
        return f"it is evidence, and may not be deleted before git foundry archive {run_id}"

    def against_journal(self, run_id: str, old: Oid | None) -> str | None:
        if self.is_removal(old) and self._host.get(run_id):
            return f"run {run_id} is archived or forgotten, and its id stays taken"
        return None

    def against_shard(self, ref: str, old: Oid | None, new: Oid | None) -> str | None:
        if new is None:
            return "it is evidence, and may not be deleted"
        if ref not in ALL_SHARDS:
            return "it is not a shard of the archive"
        try:
            return self._against_shard(ref, old, new)
        except Integrity as cause:
            return cause.message

    def _against_shard(self, ref: str, old: Oid | None, new: Oid) -> str | None:
        objects = self._repo.objects
        shard, parents = Shard(objects, new), objects.commit(new).parents
        if old and parents[:1] != (old,):
            return f"the archive may only grow; {ONLY_ON_THE_SERVER}"
        before = Shard(objects, old) if old else None
        rows, folders = (before.rows, before.folders) if before else ({}, dict[str, Entry]())
        if not rows.keys() <= shard.rows.keys():
            return f"it drops a run; {ONLY_ON_THE_SERVER}"
        with_files = {one.run_id for one in shard if not one.row.is_forgotten}
        if shard.top.keys() - {INDEX_FILE, RUNS_FOLDER} or shard.folders.keys() != with_files:
            return "it does not hold just what its index names"
        added = [
            one
            for one in shard
            if (one.row, shard.folders.get(one.run_id))
            != (rows.get(one.run_id), folders.get(one.run_id))
        ]
        if set(parents[1:] if old else parents) != {oid for one in added for oid in one.row.kept}:
            return "its parents are not the commits that its new runs need"
        for one in added:
            if shard_ref(one.run_id) != ref:
                return f"run {one.run_id} belongs in another shard"
            if why := self._against_entry(one, before.get(one.run_id) if before else None):
                return why
        return None

    def _against_entry(self, new: Archived, old: Archived | None) -> str | None:
        run_id, row, journal = new.run_id, new.row, local_journal(self._repo, new.run_id)
        if row.is_forgotten:  # one for a run that was never here comes with a move between hosts
            if old or journal or row.kept:
                return f"it would forget run {run_id}; {ONLY_ON_THE_SERVER}"
            return None
        check_entry(self._repo, new)
        if old and not (journal and not old.row.is_forgotten and old.row.seq < row.seq):
            return f"it changes the entry of run {run_id}"
        last = next(journal.lines(after=row.seq - 1), b"") if journal else None
        if last is not None and digest_of(last) != row.digest:
            return f"its entry for run {run_id} is not what that run's journal holds"
        return None
