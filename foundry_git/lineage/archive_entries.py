"""What the archive keeps of a run: making an entry, and checking one."""

import zlib
from collections.abc import Iterable, Iterator

from foundry_git.archive.host import Addition
from foundry_git.archive.shards import (
    Archived,
    Row,
)
from foundry_git.base.errors import FSCK_HINT, Integrity
from foundry_git.base.ids import Digest, Oid, digest_of
from foundry_git.git.objects import FILE, Entry
from foundry_git.git.repo import Repo
from foundry_git.lineage.plan_snapshot import read_snapshot
from foundry_git.lineage.run_index import replay
from foundry_git.plan.kinds.test import TestFinished
from foundry_git.plan.state import State
from foundry_git.store.events import Event
from foundry_git.store.journal import EVENTS_FILE

History = Iterable[tuple[Event, State]]


def entry_for(history: History) -> tuple[State, Addition]:
    """Replay a run, and return its last state and its entry for the archive."""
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
            kept.append(request.base)
            if request.tree != passed.head.tree:
                kept.append(with_tree[request.tree])
    change = None
    if gate_passes and head.tree and head.candidate != head.base:
        change = head.base, head.candidate, head.tree
        kept += change[:2]
    row = Row(
        head.origin, head.start.fork_of, head.seq, head.digest, change, tuple(dict.fromkeys(kept))
    )
    return state, Addition(head.id, row, files, bytes(events) + compressor.flush())


def check_entry(repo: Repo, found: Archived) -> State:
    """Raise unless the entry is just what archiving its events gives, with every file intact."""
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
    if any(digest_of(repo.objects.read(oid)) != digest for oid, digest in results.items()):
        raise _invalid(found, "has a test result that does not match its digest")
    return state


def _invalid(found: Archived, why: str) -> Integrity:
    return Integrity(f"run {found.run_id}: its entry in the archive {why}", FSCK_HINT)
