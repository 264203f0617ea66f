"""What a push may do under `refs/foundry/`: add sound history to a run or a revision, no more."""

from foundry_git.base.errors import Integrity
from foundry_git.base.ids import Oid, digest_of, is_name, short
from foundry_git.git.repo import Repo
from foundry_git.lineage.plan_snapshot import read_snapshot
from foundry_git.plan.fold import FOLD
from foundry_git.plan.kinds.test import TestFinished
from foundry_git.store import locations
from foundry_git.store.events import RunSealed
from foundry_git.store.journal import Journal
from foundry_git.store.revision_records import RevisionKind
from foundry_git.store.revisions import RevisionLog, content_of


def objection(repo: Repo, ref: str, *, old: Oid | None, new: Oid | None) -> str | None:
    """Why `ref` may not go from `old` to `new`, if it may not."""
    folder, _, name = ref.rpartition("/")
    kinds = {prefix: kind for kind, prefix in locations.REVISIONS.items()}
    if f"{folder}/" not in (locations.RUNS, *kinds) or not is_name(name):
        return new and "only runs, their archive, artifacts and overlays are shared"
    if new is None:
        return "it is evidence, and may not be deleted"
    try:
        if kind := kinds.get(f"{folder}/"):
            follows = _check_revisions(repo, kind, name, old, new)
        else:
            follows = _check_journal(repo, name, old, new)
    except Integrity as cause:
        return cause.message
    return None if follows else f"{short(new)} is not a fast-forward of {short(old)}"


def _check_journal(repo: Repo, run_id: str, old: Oid | None, new: Oid) -> bool:
    journal = Journal(repo.objects, run_id, new)
    # Along first parents: as a further parent, the old journal could be kept and yet replaced.
    accepted = next((batch.seq for batch in journal.batches if batch.oid == old), 0)
    if old and not accepted:
        return False
    for event, state in journal.history(FOLD):
        fact = event.fact
        if event.seq <= accepted:
            continue
        if isinstance(fact, RunSealed):
            read_snapshot(repo, state)
        elif isinstance(fact, TestFinished) and (
            digest_of(repo.objects.read(fact.test_result)) != fact.test_result_digest
        ):
            raise Integrity(f"the stored result of test {fact.step!r} does not match its digest")
    return True


def _check_revisions(repo: Repo, kind: RevisionKind, name: str, old: Oid | None, new: Oid) -> bool:
    for revision in RevisionLog(repo, kind, name).history(new):
        if revision.oid == old:
            return True
        if sum(map(len, content_of(repo.objects, revision))) != revision.record.size_bytes:
            raise Integrity(f"revision {short(revision.digest)} is not of its recorded size")
    return old is None
