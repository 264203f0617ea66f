"""`fetch`: taking runs from a remote."""

import shlex
from collections.abc import Collection, Iterable, Iterator

from foundry_git.archive.host import Host
from foundry_git.archive.shards import Archived
from foundry_git.base.errors import (
    FormatTooNew,
    FoundryError,
    Hint,
    Integrity,
    NotFound,
    RemoteMismatch,
    RunExists,
    RunRemoved,
    SchemaTooNew,
)
from foundry_git.base.ids import Oid
from foundry_git.base.reporter import Reporter
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.plan.fold import FOLD
from foundry_git.plan.head import Head
from foundry_git.plan.state import State
from foundry_git.runs.runs import Runs
from foundry_git.sharing import sync
from foundry_git.sharing.moved_hosts import HostMoved
from foundry_git.sharing.remotes import check_shared, deciding_remote, default_remote, fetch_journal
from foundry_git.sharing.retire import retire
from foundry_git.sharing.revisions import RemoteRevisions
from foundry_git.sharing.share import named_revisions

# What is wrong with one run on a remote, and must not hide the others.
_ONE_RUNS_FAULT = (Integrity, NotFound, RemoteMismatch, RunExists, SchemaTooNew)


def fetch(
    runs: Runs, run_id: str | None, remote_name: str | None, reporter: Reporter
) -> list[State]:
    """Bring one run or all of them from a remote, with the revisions that they name."""
    try:
        remote, run_ids = fetch_journals(runs, run_id, remote_name, reporter)
    except RunRemoved:
        return [runs.locate(run_id).state() if run_id else runs.get(None)]
    _fetch_revisions(runs, remote, run_ids)
    return [runs.get(taken) for taken in run_ids]


def fetch_journals(
    runs: Runs, run_id: str | None, remote_name: str | None, reporter: Reporter
) -> tuple[Remote, list[str]]:
    """Bring journals alone. A run that cannot be taken is raised once the others have been."""
    known = runs.find(run_id) if run_id is not None else None
    if known and known.head.remote and remote_name is None:
        remote = deciding_remote(runs.repo, known.head, None)
    else:
        remote = default_remote(runs.repo, remote_name)
    taken, faults = [], list[FoundryError]()
    tips = Host(runs.repo, remote).fetch_journals() if run_id is None else {run_id: None}
    archive = _catch_up_with_archive(runs, remote, tips) if run_id is None else None
    for name, tip in tips.items():
        try:
            if _take(runs, remote, name, tip, archive):
                taken.append(name)
        except RunRemoved:
            if run_id is not None:
                raise
        except _ONE_RUNS_FAULT as fault:
            if run_id is None and isinstance(fault, NotFound):  # never shared, which is no fault
                reporter.warning(f"{fault.message}; it is kept only as evidence for verify")
            elif run_id is None and isinstance(fault, FormatTooNew):
                reporter.warning(f"{fault.message}; it is left out")
            else:
                fault.message = f"{name} was not fetched: {fault.message}"
                faults.append(fault)
    for other in faults[1:]:
        if not (isinstance(other, HostMoved) and isinstance(faults[0], HostMoved)):
            reporter.warning(other.message)
    if faults:
        raise faults[0]
    if known and remote.is_at(known.head.remote) and not taken:
        message = f"run {known.head.id} has not reached {remote.name} yet"
        raise NotFound(message, Hint("to send it", f"git foundry share {known.head.id}"))
    if run_id is not None and not taken:
        others = [name for name in runs.repo.remote_names() if name != remote.name]
        hints = [
            Hint("or look there", f"git foundry fetch {run_id} --remote {shlex.quote(name)}")
            for name in (others if remote_name is None else ())
        ]
        raise NotFound(
            f"there is no run {run_id} on {remote.name}",
            Hint(command=f"git foundry list --remote {remote.name}"),
            *hints,
        )
    return remote, taken


def remote_states(
    repo: Repo, name: str, reporter: Reporter
) -> tuple[list[State], dict[str, FormatTooNew]]:
    """Read the remote's runs, the latest first. Nothing goes into the ledger."""
    remote, states, too_new = Remote(repo, name), [], {}
    for run_id, tip in Host(repo, remote).fetch_journals().items():
        try:
            if journal := fetch_journal(remote, run_id, tip=tip):
                replayed = journal.replay(FOLD)
                check_shared(remote, replayed.head)
                states.append(State(plan=replayed.plan, head=replayed.head))
        except FormatTooNew as fault:
            too_new[run_id] = fault
        except _ONE_RUNS_FAULT as fault:
            reporter.warning(f"run {run_id} is left out: {fault.message}")
    for host in {state.head.remote for state in states if state.head.is_closed}:
        reporter.warning(f"runs have moved from {name} to {host}, and are left out")
    states = [state for state in states if not state.head.is_closed]
    return sorted(states, key=lambda state: state.head.created_at, reverse=True), too_new


def archived_there(
    runs: Runs, name: str, journals: Collection[str], reporter: Reporter
) -> set[str]:
    """Name this clone's runs that the remote has archived or forgotten.

    `journals` are the ids that still have a journal there.
    """
    remote = Remote(runs.repo, name)
    missing = [h for h in runs.heads() if h.id not in journals and remote.is_at(h.remote)]
    archive = Host(runs.repo, remote)
    archive.read(head.id for head in missing)
    gone = set()
    for head in missing:
        try:
            gone |= {head.id for _ in _entries_of([head], archive)}
        except _ONE_RUNS_FAULT as fault:
            reporter.warning(f"cannot tell whether run {head.id} is archived: {fault.message}")
    return gone


def _entries_of(heads: Iterable[Head], archive: Host) -> Iterator[tuple[Head, Archived]]:
    for head in heads:
        if (found := archive.get(head.id)) and found.row.origin == head.origin:
            yield head, found


def _fetch_revisions(runs: Runs, remote: Remote, run_ids: list[str]) -> None:
    """Fetch the revisions that the runs name. A shallow clone fetches them on demand."""
    if runs.repo.shallow_commits():
        return
    links = [link for run_id in run_ids for link in named_revisions(runs, run_id)]
    for kind, name in {(link.kind, link.name) for link in links}:
        revisions = RemoteRevisions(runs.repo, kind, name, remote)
        if latest := revisions.latest():
            revisions.follow_locally(latest.oid)


def _catch_up_with_archive(runs: Runs, remote: Remote, tips: Collection[str]) -> Host:
    """Read the remote's archive, and drop our copies of the runs that are in it."""
    heads, archive = {head.id: head for head in runs.heads()}, Host(runs.repo, remote)
    shared = [head for head in heads.values() if remote.is_at(head.remote)]
    archive.refresh([*(head.id for head in shared), *tips])
    gone = [
        (head, found)
        for head, found in _entries_of(shared, archive)
        if found.row.is_forgotten or head.id not in tips
    ]
    retire(runs, gone)
    return archive


def _take(runs: Runs, remote: Remote, run_id: str, tip: Oid | None, archive: Host | None) -> bool:
    known = runs.find(run_id)
    if known and sync.was_accepted(runs, run_id):
        deciding_remote(runs.repo, known.head, remote.name)
    return sync.sync(runs, remote, run_id, tip=tip, archive=archive)
