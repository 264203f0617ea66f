"""Looking whether a remote has the id of an unshared run, before the run's first effect."""

import shlex
from contextlib import suppress

from foundry_git.archive.host import Host
from foundry_git.base.errors import Hint, NotFound, RemoteUnavailable, RunExists, Usage
from foundry_git.git.remote import Remote
from foundry_git.git.remote_refs import remembering
from foundry_git.plan.head import Head
from foundry_git.plan.state import State
from foundry_git.runs.local_data import OWN_ID
from foundry_git.runs.runs import Runs
from foundry_git.sharing.remotes import default_remote
from foundry_git.sharing.team import check_has_team_remote
from foundry_git.store import locations
from foundry_git.store.journal import local_journal


def skip_look(runs: Runs, state: State) -> None:
    """Record that the run's effects start whatever a remote has under its id."""
    if state.head.can_go_on and not state.head.remote:
        runs.ledger.set_flag(state.head.id, OWN_ID, "yes")


def check_id_is_free(runs: Runs, head: Head) -> None:
    """Raise if the remote of `git push` or of `git fetch` has the id. A run looks only once."""
    if head.remote or runs.ledger.flag(head.id, OWN_ID):
        return
    if head.steps:
        anyway = Hint("to do it all the same", f"git foundry resume {head.id} --local")
        check_has_team_remote(runs.repo, f"an effect of run {head.id}", anyway)
    for remote in _usual_remotes(runs):
        try:
            if _has_id(runs, remote, head):
                raise _taken(remote, head)
        except RemoteUnavailable:
            runs.repo.warn(f"{remote.name} cannot be reached, so it may have a run {head.id} too")
    runs.ledger.set_flag(head.id, OWN_ID, "yes")


def _usual_remotes(runs: Runs) -> list[Remote]:
    found = {}
    for pushing in (True, False) if runs.repo.remote_names() else ():
        with suppress(NotFound, Usage):  # no run can be shared there
            remote = default_remote(runs.repo, None, pushing=pushing)
            found[remote.name] = remote
    return list(found.values())


@remembering()
def _has_id(runs: Runs, remote: Remote, head: Head) -> bool:
    archive = Host(runs.repo, remote)
    listed = remote.look(*archive.patterns([head.id]), again=True, optional=True)
    if tip := listed.get(locations.RUNS + head.id):
        ours = local_journal(runs.repo, head.id)
        if not (ours and ours.contains(tip)):  # else it is a backup, made with a plain `git push`
            return True
    return archive.get(head.id) is not None


def _taken(remote: Remote, head: Head) -> RunExists:
    anyway = Hint("to go on all the same", f"git foundry resume {head.id} --local")
    if not head.steps:
        anyway = Hint("to go on all the same, create it with --local (in Python, local=True)")
    return RunExists(
        f"{remote.name} has a run with the id {head.id}, whose effects this unshared run could "
        "repeat; none was started",
        Hint("to see its runs", f"git foundry list --remote {shlex.quote(remote.name)}"),
        Hint("to end this one", f"git foundry cancel {head.id}"),
        anyway,
    )
