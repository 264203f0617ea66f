"""Asking the remotes before a command shows runs or chooses among them.

After that one fetch, the command reads only the ledger. Where nothing is shared, this loads no
transport.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from foundry_git.base.errors import RemoteUnavailable, RunRemoved
from foundry_git.base.reporter import Reporter
from foundry_git.runs.runs import Runs
from foundry_git.sharing.team import chosen_remote


class Listing(NamedTuple):
    """Which of the ledger's runs a list covers."""

    #: The runs of the remote that was named, or of the team's. None if there is no such remote.
    on_remote: Collection[str] | None = None
    #: Runs that are here only because some other remote was once listed.
    strangers: Collection[str] = ()
    unreachable: RemoteUnavailable | None = None

    def covers(self, run_id: str) -> bool:
        return run_id not in self.strangers or run_id in (self.on_remote or ())


def ask_remotes(
    runs: Runs,
    reporter: Reporter,
    remote: str | None,
    *,
    local: bool = False,
    to_act: bool = False,
    must_reach: bool = False,
) -> Listing:
    """Take in the runs of the named remote or the team's, and news of this clone's shared runs.

    A remote that cannot be reached is an error if it was named, or with `must_reach`.
    """
    name = chosen_remote(runs.repo, remote, local=local and remote is not None)
    if name is None or remote is not None:
        strangers = runs.only_listed()
    else:
        from foundry_git.git.remote import Remote

        strangers = runs.only_listed(but_from=Remote(runs.repo, name).identities)
    unfinished = [] if local else [head for head in runs.open_heads() if head.remote]
    # A stranger on the same remote counts too, since one of this clone's runs may wait for it.
    asked = {head.remote for head in unfinished if head.id not in strangers}
    shared = [runs.ledger.state_of(head) for head in unfinished if head.remote in asked]
    if local or (name is None and not shared):
        return Listing(None, strangers)
    from foundry_git.sharing.fetch import refresh

    there, unreachable = refresh(
        runs,
        reporter,
        shared,
        all_of=name,
        to_act=to_act,
        must_reach=must_reach or remote is not None,
    )
    return Listing(set(there) if name else None, strangers, unreachable)


def ask_for_archive(runs: Runs, listing: Listing, remote: str | None) -> str | None:
    """Return the remote whose archive a list covers. Call this after `ask_remotes`.

    That has brought the archive too, unless the clone is shallow.
    """
    name = chosen_remote(runs.repo, remote)
    was_reached = listing.on_remote is not None and not listing.unreachable
    if name and was_reached and runs.repo.was_shallow:
        from foundry_git.archive.host import Host
        from foundry_git.git.remote import Remote

        Host(runs.repo, Remote(runs.repo, name)).read()
    return name


class _Warnings(Reporter):
    def __init__(self, runs: Runs) -> None:
        self._repo = runs.repo

    def warning(self, text: str) -> None:
        self._repo.warn(text)


def ask_for_run(
    runs: Runs, run_id: str | None, remote: str | None, *, local: bool, to_act: bool = False
) -> bool:
    """Take in news of one run; with None, of the latest. Return whether there was any to be had.

    Only a named remote must be reached, or the only one that could have the run.
    """
    repo, reporter = runs.repo, _Warnings(runs)
    known = runs.find(run_id) if run_id else None
    if run_id is None:
        listing = ask_remotes(runs, reporter, remote, local=local, to_act=to_act)
        return not (local or listing.unreachable)
    if known and remote is None:
        if local or not (known.head.remote and (known.head.can_go_on or known.head.reserved)):
            return False
        from foundry_git.sharing.fetch import refresh

        wait = known.head.waits.environment
        awaited = filter(None, [runs.find(wait.run)] if wait else [])
        return refresh(runs, reporter, [known, *awaited], to_act=to_act)[1] is None
    name = chosen_remote(repo, remote, local=local)
    if name is None or (remote is None and runs.locate(run_id).has_left):
        return False
    from foundry_git.sharing.fetch import fetch_run

    with suppress(RunRemoved):
        fetch_run(runs, run_id, name)
    return True
