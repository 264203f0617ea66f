"""Bringing a ledger and a journal that differ back into agreement, from whichever is sound.

Normally the journal is the ledger's first events, and a flush adds the rest. A longer one means
that the ledger was lost or restored. If the two contradict each other, only a person can choose.
"""

from foundry_git.base.errors import StoreBusy
from foundry_git.base.ids import Digest
from foundry_git.git.objects import Unreadable
from foundry_git.git.repo import Repo
from foundry_git.store import locations
from foundry_git.store.flush import diverged, flush_journal
from foundry_git.store.journal import Journal, keep_as_orphan, local_journal
from foundry_git.store.ledger import AnyLedger
from foundry_git.store.local_flags import SUSPECT

_TRIES = 20


def shared_prefix(ledger: AnyLedger, journal: Journal) -> int:
    """Count the events, from the first, that the ledger and the journal have in common."""
    count = 0
    for ours, theirs in zip(ledger.lines(journal.run_id), journal.lines(), strict=False):
        if ours != theirs:
            break
        count += 1
    return count


def import_journal(
    ledger: AnyLedger, journal: Journal, *, after: int, expected: Digest | None
) -> bool:
    """Put the journal's later events in the ledger, unless the ledger has moved from `expected`."""
    state = journal.replay(ledger.fold)
    lease = state.head.lease
    flags = {SUSPECT: lease.holder} if lease and lease.batching else {}
    return ledger.adopt(state, list(journal.lines(after=after)), expected=expected, flags=flags)


def reconcile_run(repo: Repo, ledger: AnyLedger, run_id: str) -> None:
    """Import a journal that is ahead, rewrite one that is damaged, and refuse one that differs."""
    for _ in range(_TRIES):
        last = ledger.last_digest(run_id)
        journal = None
        try:
            if (journal := local_journal(repo, run_id)) is None:
                return
            common = shared_prefix(ledger, journal)
        except Unreadable:
            if last is None or (journal and journal.tip.seq > ledger.head(run_id).seq):
                raise  # the ledger cannot make up for it
            rewrite_journal(repo, ledger, run_id)
            return
        if common == journal.tip.seq:
            return
        if ledger.last_digest(run_id) != last:
            continue
        if last is None or common == ledger.head(run_id).seq:
            if import_journal(ledger, journal, after=common, expected=last):
                return
        elif repo.refs.read(locations.orphan_ref(run_id, journal.tip.oid)):
            # A crash came between importing another clone's history and moving the run's ref.
            flush_journal(repo, ledger, run_id, replacing=journal.tip.oid)
            return
        else:
            raise diverged(run_id, common + 1)
    raise StoreBusy(f"run {run_id} keeps changing", "run the command again")


def rewrite_journal(repo: Repo, ledger: AnyLedger, run_id: str) -> None:
    """Write the journal afresh from the ledger, keeping what there is of the old one."""
    state, ref = ledger.verify(run_id), locations.RUNS + run_id
    set_aside_damage(repo, since=state.head.created_at.timestamp())
    # The plan is in the first event too, so that much of the snapshot can always be written again.
    repo.objects.write_blob(bytes(ledger.sealing(run_id).plan))
    repo.refs.set_aside_if_broken(ref)
    tip = repo.refs.read(ref)
    # A ref to a chain with a hole in it would stop `git gc`, so only a whole one gets a name.
    if tip and not repo.git.attempt("rev-list", "--objects", "--quiet", tip).returncode:
        keep_as_orphan(repo, run_id, tip)
    flush_journal(repo, ledger, run_id, replacing=tip)


def set_aside_damage(repo: Repo, *, since: float) -> None:
    """Move away the loose objects that a power cut emptied, so that they can be written again."""
    a_day_s = 86400  # clocks go back
    for oid in list(repo.objects.damaged_loose(since - a_day_s)):
        repo.objects.set_aside(oid)
