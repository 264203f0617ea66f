"""Reading a run's journal from a remote. Nothing goes into the ledger."""

from foundry_git.git.objects import Unreadable
from foundry_git.git.remote import Remote
from foundry_git.model.errors import (
    Hint,
    Integrity,
    NotFound,
)
from foundry_git.model.head import Head
from foundry_git.model.ids import Oid
from foundry_git.store import locations
from foundry_git.store.archive_host import FIRST_DEPTH
from foundry_git.store.journal import Journal
from foundry_git.store.stub import stub_oid

_TRIES = 5


def fetch_journal(remote: Remote, run_id: str, *, tip: Oid | None = None) -> Journal | None:
    """The remote's journal, whole even in a shallow clone. Pass `tip` if it was just fetched."""
    repo, ref = remote.repo, locations.RUNS + run_id
    if tip is None:
        # With an earlier copy to build on, a plain fetch brings only what is new.
        have_some = repo.refs.read(remote.tracking(ref)) or repo.refs.read(ref)
        tip = remote.fetch(ref, depth=None if have_some else FIRST_DEPTH)
    for _ in range(_TRIES):
        if tip is None or tip == stub_oid(repo.formats):
            return None
        journal = Journal(repo.objects, run_id, tip)
        cut = repo.shallow_commits()
        try:
            if cut.isdisjoint(batch.oid for batch in journal.batches[1:]):
                return journal
        except Unreadable:
            if not cut:
                raise
        tip = remote.fetch(ref, depth=journal.tip.number + 2)
    raise Integrity(
        f"the journal of run {run_id} on {remote.name} is not whole", Hint(command="git fsck")
    )


def check_shared(remote: Remote, head: Head) -> None:
    """Refuse a journal that reached the remote by a plain `git push`."""
    if head.remote is None:
        raise NotFound(
            f"run {head.id} was copied to {remote.name} but never shared; no remote decides for it",
            Hint("where it was sealed", f"git foundry share {head.id}"),
        )
