"""Writing to a run. If it is shared, its remote is the arbiter that must accept every write."""

import shlex
from contextlib import suppress

from foundry_git.archive.host import Host
from foundry_git.base.errors import (
    Fenced,
    FoundryError,
    Hint,
    LeaseHeld,
    NotFound,
    RemoteUnavailable,
    RunExists,
    Usage,
)
from foundry_git.base.ids import Oid
from foundry_git.base.text import one_line
from foundry_git.git.bulk import Move
from foundry_git.git.remote import Remote
from foundry_git.git.remote_refs import remembering
from foundry_git.plan.events import check_not_closed
from foundry_git.plan.head import Head
from foundry_git.plan.kinds.effect import Effect
from foundry_git.plan.kinds.land import Land
from foundry_git.plan.plan import is_once
from foundry_git.plan.state import State, resume_command
from foundry_git.runs.local_data import OWN_ID
from foundry_git.runs.runs import Runs
from foundry_git.sharing import sync
from foundry_git.sharing.remotes import default_remote
from foundry_git.sharing.team import check_has_team_remote
from foundry_git.store import locations
from foundry_git.store.events import EffectCompleted, LeaseReleased, RunFinished
from foundry_git.store.journal import local_journal
from foundry_git.store.reconcile import flush_journal
from foundry_git.store.writer import Writer

SHARED_TTL_S = 600.0  # forges limit pushes, and every renewal is one


class _RemoteArbiter:
    ttl_s = SHARED_TTL_S

    def __init__(self, runs: Runs, remote: Remote) -> None:
        self._runs, self._remote = runs, remote
        #: Moves that may be made only if the journal's is.
        self.then: dict[str, Move] = {}
        #: In a queue: the runs that have landed and ended, whose last events go with a later push.
        self.ended: list[Head] | None = None

    def offer(self, head: Head) -> bool:
        if self.ended is not None and self._can_wait(head):
            flush_journal(self._runs.repo, self._runs.ledger, head.id)
            self.ended.append(head)
            return True
        others = [other for other in self.ended or () if other.remote == head.remote]
        return sync.push(self._runs, self._remote, head, then=self.then, others=others)

    def _can_wait(self, head: Head) -> bool:
        """Tell whether only a landing's end is unsent, which any clone can see from the branch."""
        if head.outcome != "succeeded" or head.lease or not self._remote.takes_atomic_pushes:
            return False
        ledger, sent = self._runs.ledger, sync.accepted_seq(self._runs, head.id)
        facts = [event.fact for event in ledger.events(head.id, after=sent, until=head.seq)]
        match facts:
            case [EffectCompleted(key=key), RunFinished(), LeaseReleased()]:
                return isinstance(ledger.state_of(head).plan.step(key), Land)
        return False


class Session(Writer[Head, State]):
    runs: Runs

    def __init__(self, runs: Runs, state: State, remote: Remote | None) -> None:
        check_not_closed(state.head)
        self._pusher = _RemoteArbiter(runs, remote) if remote else None
        super().__init__(runs, state, self._pusher)
        #: Whether a command may start before the remote has the lease. See `join_queue`.
        self.is_tentative = False
        self.remote = remote
        self._has_own_id = remote is not None
        self._rejection = state.head.work.rejection

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Release the lease. If it was lost to a person's rejection, make the error say that."""
        super().__exit__(kind, error, trace)
        if isinstance(error, Fenced | LeaseHeld):
            head = self.runs.ledger.find_head(self.run_id)
            if head and (rejection := head.work.rejection) and rejection != self._rejection:
                error.message = (
                    f"{rejection.by} has rejected run {head.id} meanwhile, so it went no further: "
                    + one_line(rejection.message)[:200]
                )

    def join_queue(self, ended: list[Head], *, is_tentative: bool) -> None:
        """Share pushes with the other runs of a queue, so that a landing takes one connection.

        If the run lands and ends, it joins `ended`, which the queue must push before it returns.
        The tests of a tentative run start before the remote has its lease. If another clone then
        writes to the run, they were only wasted: the landing fails with its journal's push.
        """
        if self._pusher:
            self._pusher.ended, self.is_tentative = ended, is_tentative

    def push_if_urgent(self) -> None:
        if self._was_accepted or not self.is_tentative:
            super().push_if_urgent()
        elif self._lock and self.head.lease:
            self._lock.set_deadline(self.head.lease.expires_at)

    def push_branch(self, ref: str, move: Move) -> Oid | None:
        """Move a remote's branch if, and only if, it accepts the journal. Returns the branch's tip.

        Otherwise main could move although a withdrawal or a `cancel` had reached the run first.
        """
        assert self.remote and self._pusher and move.new
        flush_journal(self.repo, self.runs.ledger, self.run_id)  # the hook may verify the commit
        if not self.remote.passes_hook(ref, move):
            return self.remote.fetch(ref)
        self._pusher.then = unmade = {ref: move}
        try:
            self.flush_and_push()
        finally:
            self._pusher.then = {}
        if not unmade:
            return move.new
        return self.remote.push(
            ref, expected=move.expected, new=move.new, hooks=False, has_source=True
        )

    def before_effect(self, key: str) -> None:
        """Stop an unshared run whose id the remote has, before its first effect."""
        if self._has_own_id:
            return
        step = self.state.plan.step(key)
        # The caller of `once` says where its key is kept, and other steps only move a ref here.
        if isinstance(step, Effect) if step else not is_once(self.state.plan):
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


# Looking whether a remote has the id of an unshared run, before the run's first effect.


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
