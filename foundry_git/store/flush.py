"""Copying the ledger's new events to the journal."""

from collections.abc import Iterable, Iterator

from foundry_git.base import limits
from foundry_git.base.errors import FSCK_HINT, Hint, Integrity, StoreBusy
from foundry_git.base.ids import Oid
from foundry_git.git.objects import Unreadable
from foundry_git.git.refs import RefMoved
from foundry_git.git.repo import Repo
from foundry_git.store import locations
from foundry_git.store.database import REBUILD_COMMAND
from foundry_git.store.events import Event
from foundry_git.store.journal import EVENTS_FILE, Batch, read_batch, write_batch
from foundry_git.store.ledger import AnyLedger
from foundry_git.store.state import CoreHead

_BATCH_EVENTS = 1000
_BATCH_BYTES = 4 * limits.MIB
_TRIES = 20


def flush_journal(
    repo: Repo, ledger: AnyLedger, run_id: str, *, replacing: Oid | None = None
) -> Batch:
    """Write the events that the journal lacks, and return its tip. Anyone may, at any time.

    If the journal is at `replacing`, it is written afresh from the ledger.
    """
    ref = locations.RUNS + run_id
    for _ in range(_TRIES):
        tip = repo.refs.read(ref)
        batch = read_batch(repo.objects, run_id, tip) if tip and tip != replacing else None
        head = ledger.head(run_id)
        if batch and (
            batch.seq > head.seq or ledger.event(run_id, batch.seq).digest != batch.digest
        ):
            raise diverged(run_id, min(batch.seq, head.seq + 1))
        if batch and batch.seq == head.seq:
            return batch
        batches, named = _write(repo, ledger, head, batch)
        try:
            repo.refs.move(ref, expected=tip, new=batches[-1].oid)
        except (RefMoved, Unreadable):
            continue
        # `git gc --prune=now` may have removed the batches before the ref moved. Writing them
        # again gives the same ids.
        if not _are_written(repo, batches):
            _write(repo, ledger, head, batch)
        repo.refs.drop(*(locations.pin_ref(run_id, oid) for oid in named))
        return batches[-1]
    raise StoreBusy(f"the journal of run {run_id} keeps moving", "run the command again")


def _write(
    repo: Repo, ledger: AnyLedger, head: CoreHead, after: Batch | None
) -> tuple[list[Batch], set[Oid]]:
    """Write the batches from `after` up to `head`. Returns them, and the objects that they name."""
    for _ in range(3):
        batches: list[Batch] = []
        named: set[Oid] = set()
        unflushed = ledger.events(head.id, after=after.seq if after else 0, until=head.seq)
        for events in _batched(unflushed):
            earlier = batches[-1] if batches else after
            batches.append(write_batch(repo.objects, head.id, events, earlier, head))
            for event in events:
                named.update(event.fact.commits(), event.fact.attachments().values())
        if not batches or batches[-1].digest != head.digest:
            raise diverged(head.id, head.seq)
        if _are_written(repo, batches):
            return batches, named
    raise Unreadable("new Git objects keep going missing or are damaged", FSCK_HINT)


def _are_written(repo: Repo, batches: list[Batch]) -> bool:
    objects = repo.objects
    return all(
        objects.exists(batch.oid)
        and objects.exists(batch.tree)
        and objects.exists(objects.entries(batch.tree)[EVENTS_FILE].oid)
        for batch in batches
    )


def _batched(events: Iterable[Event]) -> Iterator[list[Event]]:
    batch: list[Event] = []
    size_bytes = 0
    for event in events:
        batch.append(event)
        size_bytes += len(event.line)
        if event.seq == 1 or len(batch) == _BATCH_EVENTS or size_bytes > _BATCH_BYTES:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch


def diverged(run_id: str, seq: int) -> Integrity:
    return Integrity(
        f"run {run_id}: the ledger and the journal differ at event {seq}; nothing was written",
        FSCK_HINT,
        Hint("to side with the journal, keeping a copy of the ledger", REBUILD_COMMAND),
    )
