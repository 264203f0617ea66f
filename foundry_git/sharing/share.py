"""`share`: handing a run to the remote that decides for it, or its evidence to that archive."""

import shlex
from collections.abc import Iterable
from contextlib import suppress

from foundry_git.archive.host import Addition, Host
from foundry_git.archive.shards import Archived, in_own_archive, supersedes
from foundry_git.base.errors import FoundryError, Hint, RemoteDeclined, RunExists, Usage
from foundry_git.base.ids import Oid
from foundry_git.git.remote import Remote
from foundry_git.git.remote_refs import remembering
from foundry_git.plan.events import RunShared
from foundry_git.plan.fold import FOLD
from foundry_git.plan.state import State
from foundry_git.runs.runs import Runs, facts_in, refuse_inside_step
from foundry_git.sharing import moved_hosts, sync
from foundry_git.sharing.open_run import Opened
from foundry_git.sharing.remotes import (
    branches_of,
    deciding_remote,
    default_remote,
    fetch_journal,
    look_ahead,
)
from foundry_git.sharing.revisions import RemoteRevisions
from foundry_git.sharing.unpushed_history import check_run_can_go
from foundry_git.store.events import RevisionLink, RunCopied, revision_named_by
from foundry_git.store.witness import Witness


@remembering()
def share(
    runs: Runs,
    run_id: str,
    remote_name: str | None,
    *,
    restore: bool = False,
    with_unpushed: bool = False,
    has_random_id: bool = False,
) -> State:
    """Make a remote the one that decides for the run, and have it accept all that is here.

    A random id is not looked for first, which saves a connection. The push would still find it.
    """
    if restore:
        refuse_inside_step(runs.repo, "restore a run on its remote")
    if with_unpushed:
        refuse_inside_step(runs.repo, "upload commits that the remote lacks")
    if runs.find(run_id) is None and (found := in_own_archive(runs.repo, run_id)):
        remote = default_remote(runs.repo, remote_name, pushing=True)
        share_archived(runs, found, remote, with_unpushed=with_unpushed)
        return found.state()
    state = runs.verified(run_id)
    if state.head.remote:
        remote = deciding_remote(runs.repo, state.head, remote_name)
    else:
        remote = default_remote(runs.repo, remote_name, pushing=True)
    parent = state.head.waits.parent and runs.find(state.head.waits.parent.run)
    if parent and not (parent.head.remote or state.head.remote or parent.head.landed):
        raise not_shared(run_id, parent, remote)
    if restore:
        sync.forget_accepted(runs, run_id)
    if not has_random_id:
        notice = [] if sync.was_accepted(runs, run_id) else [moved_hosts.NOTICE_REF]
        look_ahead(remote, [run_id], *notice, *branches_of(remote, [state] if notice else []))
        sync.sync(runs, remote, run_id)
    if not sync.was_accepted(runs, run_id):
        moved_hosts.refuse_new_run(remote)
    opened = Opened(runs, runs.get(run_id), remote)
    head = opened.state.head
    if head.remote is None and not with_unpushed:
        check_run_can_go(runs, opened.state, remote)
    offer_revisions(runs, run_id, remote)
    try:
        if head.remote:
            return opened.flush()
        # Whoever takes the run on there has to know that it may lack effects.
        witness = Witness(runs.repo, runs.ledger, run_id)
        is_copy = head.outcome != "succeeded" and witness.is_copy(head)
        opened.record(*([RunCopied()] if is_copy else []), RunShared(remote.identity))
    except (RemoteDeclined, RunExists):
        # Other clones may hold a run that is being restored, so it cannot become this one's alone.
        if not restore:
            unshare_if_unaccepted(runs, run_id)
        raise
    return runs.get(run_id)


def share_archived(
    runs: Runs, found: Archived, remote: Remote, *, with_unpushed: bool = False
) -> None:
    """Put a run of this repository's archive in the remote's, with the commits that it keeps."""
    if not (found.row.is_forgotten or with_unpushed):
        check_run_can_go(runs, found.state(), remote)
    moved_hosts.refuse_new_run(remote)
    _offer(remote, (done.revision for done in found.state().head.steps.values()))
    if faults := copy_entries([found], Host(runs.repo, remote), hooks=True):
        raise faults[0]


def not_shared(run_id: str, parent: State, remote: Remote) -> Usage:
    return Usage(
        f"{run_id} builds on run {parent.head.id}, which is not shared; nothing was done",
        Hint("first", f"git foundry share {parent.head.id} --remote {shlex.quote(remote.name)}"),
    )


def offer_revisions(runs: Runs, run_id: str, remote: Remote) -> None:
    _offer(remote, named_revisions(runs, run_id))


def _offer(remote: Remote, links: Iterable[RevisionLink | None]) -> None:
    for link in links:
        if link and remote.repo.objects.exists(link.oid):
            RemoteRevisions(remote.repo, link.kind, link.name, remote).offer(link)


def named_revisions(runs: Runs, run_id: str) -> list[RevisionLink]:
    """List the last revision of each name that the run used or published."""
    links = map(revision_named_by, facts_in(runs.ledger.lines(run_id), run_id))
    return list({(link.kind, link.name): link for link in links if link}.values())


def unshare_if_unaccepted(runs: Runs, run_id: str) -> None:
    """Make the run local again, so that a remote which never took it cannot hold it up."""
    with suppress(FoundryError):
        if not sync.was_accepted(runs, run_id):
            Opened(runs, runs.get(run_id), None).record(RunShared(None))


def copy_entries(
    entries: Iterable[Archived], new: Host, *, hooks: bool = False
) -> list[FoundryError]:
    """Put entries in that host's archive. Return an error for each id that is taken there."""
    assert new.remote is not None
    entries, faults, tips = list(entries), list[FoundryError](), new.journal_tips()
    due, replaced = [], dict[str, Oid | None]()
    for found in entries:
        run_id, tip = found.run_id, tips.get(found.run_id)
        if tip not in (None, new.stub) and (journal := fetch_journal(new.remote, run_id)):
            head = journal.replay(FOLD).head
            if head.origin != found.row.origin:
                faults.append(_other_run(new, run_id))
                continue
            # A copy that an earlier try at the move left gives way; one that has gone on does not.
            if not supersedes(found.row, head.origin, head.seq - 1):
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


def _other_run(new: Host, run_id: str) -> RunExists:
    return RunExists(
        f"archived run {run_id} was not sent: {new.name} has a different run with that id",
        f"its commits will not verify from {new.name}; keep a clone that has its evidence",
    )
