"""Writing to a run. If it is shared, its remote is the arbiter that must accept every write."""

from foundry_git.base.errors import FoundryError, RemoteUnavailable
from foundry_git.git.remote import Remote
from foundry_git.plan.head import Head
from foundry_git.plan.kinds.effect import Effect
from foundry_git.plan.once import is_once
from foundry_git.plan.schedule import resume_command
from foundry_git.plan.sharing import check_not_closed
from foundry_git.plan.state import State
from foundry_git.runs.runs import Runs
from foundry_git.sharing import sync
from foundry_git.sharing.remote_ids import check_id_is_free
from foundry_git.store.writer import Writer

SHARED_TTL_S = 600.0  # forges limit pushes, and every renewal is one


class _RemoteArbiter:
    ttl_s = SHARED_TTL_S

    def __init__(self, runs: Runs, remote: Remote) -> None:
        self._runs, self._remote = runs, remote

    def offer(self, head: Head) -> bool:
        return sync.push(self._runs, self._remote, head)


class Session(Writer[Head, State]):
    runs: Runs

    def __init__(self, runs: Runs, state: State, remote: Remote | None) -> None:
        check_not_closed(state.head)
        super().__init__(runs, state, _RemoteArbiter(runs, remote) if remote else None)
        self.remote = remote
        self._has_own_id = remote is not None

    def before_effect(self, key: str) -> None:
        """Stop an unshared run whose id the remote has, before its first effect."""
        if self._has_own_id:
            return
        plan = self.state.plan
        # The caller of `once` says where its key is kept, and other steps only move a ref here.
        if not is_once(plan) if plan.is_external else isinstance(plan.step(key), Effect):
            check_id_is_free(self.runs, self.head)
            self._has_own_id = True

    def lapsed(self) -> FoundryError:
        """Return the error for a command that its supervisor stopped on the lease's account."""
        try:
            self.renew()
        except FoundryError as cause:
            return cause
        return RemoteUnavailable(
            f"the lease of run {self.run_id} was not renewed in time, so its step was stopped",
            resume_command(self.state),
        )
