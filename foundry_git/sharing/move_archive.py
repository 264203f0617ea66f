"""Taking evidence to another host: a whole archive in a move, or one run that was never shared."""

from collections.abc import Iterable

from foundry_git.archive.host import Addition, Host
from foundry_git.archive.shards import ARCHIVE_REFS, Archived, Shard, supersedes
from foundry_git.base.errors import FoundryError, RunExists
from foundry_git.base.ids import Oid
from foundry_git.git.remote import Remote
from foundry_git.plan.fold import FOLD
from foundry_git.sharing import moved_hosts
from foundry_git.sharing.remotes import fetch_journal
from foundry_git.sharing.revisions import RemoteRevisions


def last_fetched(remotes: Iterable[Remote]) -> list[Archived]:
    """What this clone has of those remotes' archives."""
    return [
        found
        for remote in remotes
        for tip in remote.repo.list_refs(remote.tracking(ARCHIVE_REFS)).values()
        for found in Shard(remote.repo.objects, tip)
    ]


def copy_entries(
    entries: Iterable[Archived], new: Host, *, hooks: bool = False
) -> list[FoundryError]:
    """Put them in that host's archive. Returns the faults of those whose ids are taken there."""
    assert new.remote is not None
    entries, faults, tips = list(entries), list[FoundryError](), new.journal_tips()
    due, replaced = [], dict[str, Oid | None]()
    for found in entries:
        run_id, tip = found.run_id, tips.get(found.run_id)
        if tip not in (None, new.stub) and (journal := fetch_journal(new.remote, run_id)):
            head = journal.replay(FOLD).head
            if head.origin != found.row.origin:
                faults.append(_other_run(new, run_id))
            # A copy that an earlier try at the move left gives way; one that has gone on does not.
            if head.origin != found.row.origin or not supersedes(
                found.row, head.origin, head.seq - 1
            ):
                continue
        due.append(found)
        if tip:
            replaced[run_id] = tip
    new.add(map(Addition.copy_of, due), hooks=hooks)
    for found in due:
        there = new.get(found.run_id)
        if there and there.row.origin != found.row.origin:
            faults.append(_other_run(new, found.run_id))
        elif there and found.row.is_forgotten and not there.row.is_forgotten:
            new.forget(found.run_id, found.row)
    new.remove_journals(replaced)
    return faults


def share_evidence(found: Archived, remote: Remote) -> None:
    """So that the commits of a run that was archived before it was shared verify there too."""
    repo = remote.repo
    moved_hosts.refuse_new_run(remote)
    for done in found.state().head.steps.values():
        if (link := done.revision) and repo.objects.exists(link.oid):
            RemoteRevisions(repo, link.kind, link.name, remote).offer(link)
    for fault in copy_entries([found], Host(repo, remote), hooks=True):
        raise fault


def _other_run(new: Host, run_id: str) -> RunExists:
    return RunExists(
        f"archived run {run_id} was not sent: {new.name} has a different run with that id",
        f"its commits will not verify from {new.name}; keep a clone that has its evidence",
    )
