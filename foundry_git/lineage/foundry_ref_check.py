"""What a push may do under `refs/foundry/`: add sound history, and remove what is archived."""

from foundry_git.archive.host import Host
from foundry_git.archive.shards import (
    ALL_SHARDS,
    ARCHIVE_REFS,
    INDEX_FILE,
    RUNS_FOLDER,
    Archived,
    Shard,
    shard_ref,
)
from foundry_git.base.errors import Integrity
from foundry_git.base.ids import Oid, digest_of, is_name, short
from foundry_git.git.objects import Entry
from foundry_git.git.repo import Repo
from foundry_git.lineage.archive_entries import check_entry
from foundry_git.lineage.plan_snapshot import read_snapshot
from foundry_git.plan.fold import FOLD
from foundry_git.plan.kinds.test import TestFinished
from foundry_git.store import locations
from foundry_git.store.events import RevisionKind, RunSealed
from foundry_git.store.journal import Journal, local_journal
from foundry_git.store.revisions import RevisionLog, content_of

ONLY_ON_THE_SERVER = "to forget a run, an administrator runs git foundry forget on the server"


class RefRules:
    """The rules for one push. They use the archive as it was before: entries must come first."""

    def __init__(self, repo: Repo, *, is_server: bool) -> None:
        self._repo, self._host, self._is_server = repo, Host(repo, None), is_server

    def objection(self, ref: str, old: Oid | None, new: Oid | None) -> str | None:
        """Say why `ref` may not go from `old` to `new`; None if it may."""
        run_id = ref.removeprefix(locations.RUNS)
        if ref.startswith(ARCHIVE_REFS):
            # Only the server has the journals and the earlier archive to compare it with.
            return self._against_shard(ref, old, new) if self._is_server or not new else None
        if self._is_server and is_name(run_id):
            if self.is_removal(new):
                return self._against_removal(run_id, old)
            if self.is_removal(old) and self._host.get(run_id):
                return f"run {run_id} is archived or forgotten, and its id stays taken"
        elif new and self.is_removal(new):  # a mirror passes its stubs on
            return None
        return _against_history(self._repo, ref, old=old, new=new)

    def is_removal(self, new: Oid | None) -> bool:
        return new in (None, self._host.stub)

    def _against_removal(self, run_id: str, old: Oid | None) -> str | None:
        """Say why the run's ref may not be deleted, or become a stub."""
        # Git takes a sender's word for the old value of a ref that it deletes.
        if self._repo.refs.read(locations.RUNS + run_id) != old:
            return "it has moved: cannot lock ref"
        found, journal = self._host.get(run_id), local_journal(self._repo, run_id)
        if found and (not journal or found.row.digest == journal.tip.digest):
            return None
        return f"it is evidence, and may not be deleted before git foundry archive {run_id}"

    def _against_shard(self, ref: str, old: Oid | None, new: Oid | None) -> str | None:
        if new is None:
            return "it is evidence, and may not be deleted"
        if ref not in ALL_SHARDS:
            return "it is not a shard of the archive"
        try:
            return self._against_additions(ref, old, new)
        except Integrity as cause:
            return cause.message

    def _against_additions(self, ref: str, old: Oid | None, new: Oid) -> str | None:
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


def _against_history(repo: Repo, ref: str, *, old: Oid | None, new: Oid | None) -> str | None:
    """Say why a journal or a log of revisions may not go from `old` to `new`."""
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
