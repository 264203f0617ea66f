"""`share`: handing a run to the remote that decides for it from then on."""

import shlex
from collections.abc import Iterator
from contextlib import suppress

from foundry_git.archive.shards import Archived, in_own_archive
from foundry_git.base.errors import FoundryError, Hint, RemoteDeclined, RunExists, Usage
from foundry_git.git.remote import Remote
from foundry_git.plan.fold import FOLD
from foundry_git.plan.sharing import RunShared
from foundry_git.plan.state import State
from foundry_git.runs.inside_step import refuse_inside_step
from foundry_git.runs.runs import Runs
from foundry_git.sharing import moved_hosts, sync
from foundry_git.sharing.move_archive import share_evidence
from foundry_git.sharing.open_run import Opened
from foundry_git.sharing.remotes import deciding_remote, default_remote
from foundry_git.sharing.revisions import RemoteRevisions
from foundry_git.sharing.unpushed_history import check_run_can_go
from foundry_git.store.effect_events import RunCopied
from foundry_git.store.revision_records import RevisionLink
from foundry_git.store.witness import Witness


def share(runs: Runs, run_id: str, remote_name: str | None, *, restore: bool = False) -> State:
    """Make a remote the one that decides for the run, and have it accept all that is here."""
    if restore:
        refuse_inside_step(runs.repo, "restore a run on its remote")
    if runs.find(run_id) is None and (found := in_own_archive(runs.repo, run_id)):
        share_archived(runs, found, default_remote(runs.repo, remote_name, pushing=True))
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
    sync.sync(runs, remote, run_id)
    if not sync.was_accepted(runs, run_id):
        moved_hosts.refuse_new_run(remote)
    opened = Opened(runs, runs.get(run_id), remote)
    head = opened.state.head
    if head.remote is None:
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
        if not restore and not sync.was_accepted(runs, run_id):
            _withdraw(runs, run_id)
        raise
    return runs.get(run_id)


def share_archived(runs: Runs, found: Archived, remote: Remote) -> None:
    """Put a run of this repository's archive in the remote's, with the commits that it keeps."""
    if not found.row.is_forgotten:
        check_run_can_go(runs, found.state(), remote)
    share_evidence(found, remote)


def not_shared(run_id: str, parent: State, remote: Remote) -> Usage:
    return Usage(
        f"{run_id} builds on run {parent.head.id}, which is not shared; nothing was done",
        Hint("first", f"git foundry share {parent.head.id} --remote {shlex.quote(remote.name)}"),
    )


def offer_revisions(runs: Runs, run_id: str, remote: Remote) -> None:
    for link in named_revisions(runs, run_id):
        if runs.repo.objects.exists(link.oid):
            RemoteRevisions(runs.repo, link.kind, link.name, remote).offer(link)


def named_revisions(runs: Runs, run_id: str) -> Iterator[RevisionLink]:
    """The last revision of each name that the run used or published."""
    links = [runs.ledger.sealing(run_id).overlay_revision]
    for line in runs.ledger.lines(run_id):
        if b'"revision":{' in line:
            links.append(getattr(FOLD.parse(line, f"an event of {run_id}").fact, "revision", None))
    return iter({(link.kind, link.name): link for link in links if link}.values())


def _withdraw(runs: Runs, run_id: str) -> None:
    """A remote that never took the run must not keep it from going on here."""
    with suppress(FoundryError):
        Opened(runs, runs.get(run_id), None).record(RunShared(None))
