"""Reading another run, which this one builds on or lands after."""

from contextlib import suppress

from foundry_git.git.remote import Remote
from foundry_git.model.archived import RunArchived
from foundry_git.model.errors import NotFound
from foundry_git.model.state import State
from foundry_git.store import remote_sync
from foundry_git.store.remote_choice import deciding_remote
from foundry_git.store.runs import Runs


def read_other_run(runs: Runs, remote: Remote | None, run_id: str) -> State | None:
    """It is fetched first, unless it is this clone's alone or can no longer change."""
    state = runs.find(run_id)
    if state and state.head.remote:
        remote = deciding_remote(runs.repo, state.head, None)
    if remote and (state is None or (state.head.remote and state.head.can_go_on)):
        with suppress(NotFound):  # it was copied there, and never shared; or it is archived
            remote_sync.sync(runs, remote, run_id)
        state = runs.find(run_id)
    if state is None and runs.has_left(run_id):
        with suppress(RunArchived):  # forgotten
            state = runs.get_or_archived(run_id)
    return state and state.without_prediction()
