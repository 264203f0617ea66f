"""Writing to a run under its lease."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import Self

from foundry_git.git.remote import Remote
from foundry_git.model import events as ev
from foundry_git.model import fold
from foundry_git.model.effect_events import EffectAbandoned, EffectCompleted
from foundry_git.model.errors import (
    Fenced,
    FoundryError,
    Hint,
    Interrupted,
    LeaseHeld,
    RemoteDeclined,
    RemoteUnavailable,
    StoreBusy,
    StoreIo,
    Usage,
)
from foundry_git.model.fact import Fact
from foundry_git.model.head import Head
from foundry_git.model.ids import Oid
from foundry_git.model.schedule import resume_command
from foundry_git.model.state import State
from foundry_git.store import leases, local_flags, remote_sync
from foundry_git.store.flush import flush_journal
from foundry_git.store.ledger import now
from foundry_git.store.pins import pin
from foundry_git.store.runs import Runs, new_nonce
from foundry_git.store.witness import Witness

BATCH_EVENTS = 100
_URGENT = (EffectCompleted, EffectAbandoned)


class _Write:
    """Events that wait for their turn, and then how recording them went."""

    __slots__ = ("error", "facts", "may_be_lost")

    def __init__(self, facts: Sequence[Fact], may_be_lost: bool) -> None:
        self.facts, self.may_be_lost = facts, may_be_lost
        self.error: Exception | None = _CUT_SHORT


_CUT_SHORT = Interrupted("the thread that was writing was interrupted", "run the command again")


class Session:
    """The holder of a fencing token. As a context manager, it releases the lease at the end."""

    def __init__(self, runs: Runs, state: State, remote: Remote | None, token: int) -> None:
        """Write with a token that is held already. `acquire` gets a new one."""
        fold.check_token(state.head, token)
        assert state.head.lease is not None
        self.runs, self.repo, self.remote = runs, runs.repo, remote
        self.state, self.run_id, self.token = state, state.head.id, token
        self.lease = state.head.lease
        #: The lease before this one ended in a crash or a takeover.
        self.recovering = False
        self.witness = Witness(self.repo, runs.ledger, self.run_id)
        #: The run as of the last write that is known to be on the disk.
        self.synced_head = state.head
        #: No remote has to be asked for the run's id any more.
        self.has_own_id = remote is not None
        self._pid = os.getpid()
        self._lock: int | None = None
        self._flushed_seq = 0
        self._ever_pushed = True
        self._urgent_seq = state.head.seq
        self._released = threading.Event()
        self._renewer: threading.Thread | None = None
        self._writing = threading.RLock()
        #: For the three below. It is never held while waiting for the disk.
        self._guard = threading.Lock()
        self._waiting: list[_Write] = []
        self._actors = 0
        self._lock_of_actors: int | None = None  # the lease's, once it is released

    @classmethod
    def acquire(
        cls,
        runs: Runs,
        state: State,
        remote: Remote | None,
        *,
        takeover: bool,
        ttl_s: float | None = None,
        locked: bool = True,
        batching: bool = False,
    ) -> Self:
        """Take the lease of a run that `Runs.verified` has just checked.

        A `locked` lease lasts as long as this process and renews itself. On a shared run it counts
        only after `flush_and_push`, so that it can travel with the events that follow it.
        """
        repo, head = runs.repo, state.head
        runs.ledger.database.check_writable()
        if not takeover:
            leases.check_free(repo, head)
            runs.check_not_suspect(head.id)
        earlier, nonce = head.lease, new_nonce()

        def unchanged(current: Head) -> None:
            if current.remote != head.remote:  # `remote` was chosen for the run as it was
                message = f"another command has changed where run {head.id} is shared"
                raise LeaseHeld(f"{message}; nothing was done here", "run the command again")
            if current.token != head.token or (current.lease is None) != (earlier is None):
                raise _Raced
            if not takeover:
                leases.check_free(repo, current)

        ttl_s = ttl_s or (leases.SHARED_TTL_S if remote else leases.LOCAL_TTL_S)
        holder, batching = leases.holder_name(repo), batching and remote is None
        fact = ev.LeaseAcquired(holder, nonce, ttl_s, _in(ttl_s), locked, batching)
        lock = leases.take_lock(repo, state, nonce) if locked else None
        try:
            state = runs.ledger.append(head.id, [fact], token=head.token + 1, guard=unchanged)
        except BaseException as cause:
            if lock is not None:
                os.close(lock)
            if not isinstance(cause, _Raced | LeaseHeld):
                raise  # the lease may be recorded, and its file is what proves it dead
            leases.lease_file(repo, nonce).unlink(missing_ok=True)
            if isinstance(cause, LeaseHeld):
                raise
            options = {"takeover": takeover, "locked": locked, "batching": batching}
            return cls.acquire(runs, runs.ledger.state(head.id), remote, ttl_s=ttl_s, **options)
        session = cls(runs, state, remote, head.token + 1)
        session._lock, session._ever_pushed = lock, remote is None
        try:
            session._begin(earlier.nonce if earlier else None)
        except BaseException:
            session._close()
            raise
        return session

    def _begin(self, overtaken: str | None) -> None:
        if overtaken:
            self.recovering = True
            leases.fence(self.repo, overtaken)
            if leases.is_dead(self.repo, overtaken):
                leases.forget(self.repo, self.head, overtaken)
        if self.runs.ledger.flag(self.run_id, local_flags.SUSPECT):
            if self.witness.is_original():  # only the ledger was lost, and --takeover is the word
                self.witness.vouch(self.head)
            self.runs.ledger.set_flag(self.run_id, local_flags.SUSPECT, "")
        tip = flush_journal(self.repo, self.runs.ledger, self.run_id)
        if self.remote is None:
            self._flushed_seq = tip.seq
        if self._lock is not None:
            self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
            self._renewer.start()

    @property
    def head(self) -> Head:
        return self.state.head

    @property
    def batching(self) -> bool:
        """Whether flushes may wait. In a command that borrows a token, they may not."""
        return self.lease.batching and self._lock is not None

    def check_process(self) -> None:
        """Refuse a forked process. It has the token, but nothing renews or guards it there."""
        if self._pid != os.getpid():
            raise Usage(
                f"run {self.run_id} is controlled by process {self._pid}, of which this one is a "
                "fork; nothing was written",
                "call control() after the fork; for many effects at once, use threads or asyncio",
            )

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Keep the lease's lock while acting, so that a release is not taken for death."""
        with self._guard:
            self._actors += 1
        try:
            yield
        finally:
            if self._pid == os.getpid():
                with self._guard:
                    self._actors -= 1
                    self._unlock_if_idle()

    def append(self, *facts: Fact, may_be_lost: bool = False) -> State:
        """Record `facts` together. They are in the ledger, on the disk, on return.

        With `may_be_lost`, a batching session leaves their sync to the next write.
        """
        if error := self.append_each([facts], may_be_lost=may_be_lost)[0]:
            raise error
        return self.state

    def append_each(
        self, groups: Sequence[Sequence[Fact]], *, may_be_lost: bool = False
    ) -> list[Exception | None]:
        """Record each group whole or not at all. For each, None if it is on the disk, or its error.

        Whoever gets the turn writes for every thread that is waiting, so they share one sync.
        """
        self.check_process()
        ours = [_Write(facts, may_be_lost) for facts in groups]
        try:
            with self._guard:
                self._waiting += ours
            with self._writing:
                with self._guard:
                    writes, self._waiting = self._waiting, []
                self._write_together(writes)
        except BaseException:
            with self._guard:
                self._waiting = [write for write in self._waiting if write not in ours]
            raise
        return [write.error for write in ours]

    def _write_together(self, writes: list[_Write]) -> None:
        if not writes:
            return
        facts = [fact for write in writes for fact in write.facts]
        error = None
        try:
            synced = not self._may_skip_sync(writes, facts)
            self.state = self.runs.ledger.append(
                self.run_id, facts, token=self.token, guard=self._check_fence, synced=synced
            )
            if synced:
                self.synced_head = self.head
            if self.remote and any(isinstance(fact, _URGENT) for fact in facts):
                self._urgent_seq = self.head.seq
        except Exception as raised:
            error = raised
        is_refusal = isinstance(error, FoundryError) and not isinstance(error, StoreBusy | StoreIo)
        if is_refusal and writes[1:]:  # nothing was written, and the others are not at fault
            self._write_apart(writes)
            return
        for write in writes:
            write.error = error

    def _may_skip_sync(self, writes: list[_Write], facts: list[Fact]) -> bool:
        """Not before a flush: after a power cut, a journal that is ahead means a lost ledger."""
        return (
            all(write.may_be_lost for write in writes)
            and self.batching
            and self.head.seq + len(facts) - self._flushed_seq < BATCH_EVENTS
        )

    def _write_apart(self, writes: list[_Write]) -> None:
        for write in writes:
            self._write_together([write])

    def pin(self, write: Callable[[], Oid]) -> Oid:
        return pin(self.repo, self.run_id, write)

    def flush_and_push(self) -> None:
        """Call before outside work: the journal, and the deciding remote, then hold every event."""
        if self.batching and self.head.seq - self._flushed_seq < BATCH_EVENTS:
            return
        head = self.head
        self._send()
        if self.remote:
            self.check()
            self._ever_pushed, self._flushed_seq = True, head.seq
            if head.lease and self._lock is not None:  # a supervisor reads the deadline from here
                os.utime(self._lock, (head.lease.expires_at.timestamp(),) * 2)

    def push_if_urgent(self) -> None:
        """Call before any command: the remote then holds the lease and every settled effect."""
        if self.remote and self._flushed_seq < self._urgent_seq:
            self.flush_and_push()

    @contextmanager
    def flushing(self) -> Iterator[Self]:
        """For one command under a token that outlives it: flush whatever it writes."""
        try:
            yield self
        except (Fenced, RemoteDeclined, RemoteUnavailable):
            raise
        except FoundryError:
            with suppress(FoundryError):  # a refusal may have abandoned a reservation
                self.flush_and_push()
            raise
        self.flush_and_push()

    def check(self) -> None:
        """Raise `Fenced` if the lease has passed on."""
        self._check_fence(self.runs.ledger.head(self.run_id))

    def renew(self, ttl_s: float | None = None) -> datetime:
        expires_at = _in(ttl_s or self.lease.ttl_s)
        self.append(ev.LeaseRenewed(expires_at))
        if self.remote:
            self.flush_and_push()
        return expires_at

    def lapsed(self) -> FoundryError:
        """The error for a command that its supervisor stopped on the lease's account."""
        try:
            self.renew()
        except FoundryError as cause:
            return cause
        return RemoteUnavailable(
            f"the lease of run {self.run_id} was not renewed in time, so its step was stopped",
            resume_command(self.state),
        )

    def release(self, *facts: Fact) -> None:
        """Record `facts`, give up the lease, and put all of it in the journal and on the remote."""
        if self._released.is_set() or self._pid != os.getpid():  # a fork leaves it to its parent
            return
        with self._writing:
            self.append(*facts, ev.LeaseReleased())
            self._released.set()
        try:
            leases.forget(self.repo, self.head, self.lease.nonce)
            self._send()
            self.witness.close(self.head)
        finally:
            self._close()
            self.runs.on_release(self.state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self.release()
        except (FoundryError, OSError):
            if error is None:  # a second failure must not hide the first
                raise
        finally:
            self._close()

    def _close(self) -> None:
        if self._pid != os.getpid():
            return
        self._released.set()
        if self._renewer and self._renewer is not threading.current_thread():
            self._renewer.join()
        with self._writing, self._guard:
            if self._lock is not None:
                self._lock_of_actors, self._lock = self._lock, None
                self._unlock_if_idle()

    def _unlock_if_idle(self) -> None:
        if self._lock_of_actors is not None and not self._actors:
            os.close(self._lock_of_actors)
            self._lock_of_actors = None

    def _check_fence(self, head: Head) -> None:
        # Two clones can each count up to the same token; the nonce tells them apart.
        same = head.lease is None or head.lease.nonce == self.lease.nonce
        if not same and head.lease and head.lease.token == self.token:
            raise self._overtaken()
        fold.check_token(head, self.token)

    def _send(self) -> None:
        if self.remote is None:
            self._flushed_seq = flush_journal(self.repo, self.runs.ledger, self.run_id).seq
        elif not remote_sync.push(self.runs, self.remote, self.head):
            raise self._overtaken()

    def _overtaken(self) -> FoundryError:
        if self._lock is not None:
            leases.fence(self.repo, self.lease.nonce)
        lease = self.runs.ledger.head(self.run_id).lease
        who = lease.holder if lease else "another controller"
        if not self._ever_pushed:
            message = f"{who} reached run {self.run_id} first; nothing was done here"
            return LeaseHeld(message, Hint(command=f"git foundry status {self.run_id}"))
        return remote_sync.overtaken(self.run_id, who)

    def _keep_renewing(self) -> None:
        pause_s = self.lease.ttl_s / 3
        while not self._released.wait(pause_s):
            try:
                self.renew()
                pause_s = self.lease.ttl_s / 3
            except (Fenced, LeaseHeld):
                leases.fence(self.repo, self.lease.nonce)
                return
            except (FoundryError, OSError):  # the next write reports it, if it lasts
                pause_s = self.lease.ttl_s / 12


class _Raced(Exception):
    """The lease changed hands between looking at it and taking it."""


def _in(seconds: float) -> datetime:
    return now() + timedelta(seconds=seconds)
