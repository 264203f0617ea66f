"""Writing to a run under its lease.

A lease has a token, which is one more than the last lease's. Every write carries its token, and the
ledger refuses any but the current one. So a controller that was overtaken, even while it was
suspended, is *fenced*: it can write no more.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import Any, Generic, Protocol, Self

from foundry_git.base.errors import (
    Fenced,
    FoundryError,
    Hint,
    Interrupted,
    LeaseHeld,
    NotAccepted,
    StoreBusy,
    StoreIo,
    Usage,
)
from foundry_git.base.ids import Oid
from foundry_git.store import leases
from foundry_git.store.events import (
    EffectAbandoned,
    EffectCompleted,
    Fact,
    LeaseAcquired,
    LeaseReleased,
    LeaseRenewed,
)
from foundry_git.store.fold import check_token
from foundry_git.store.journal import pin
from foundry_git.store.ledger import SUSPECT, now
from foundry_git.store.reconcile import flush_journal
from foundry_git.store.runs import RunStore, new_nonce
from foundry_git.store.state import CoreHead, H, Lease, S
from foundry_git.store.witness import Witness

BATCH_EVENTS = 100


class _Write:
    """Events that wait for their turn, and then how recording them went."""

    __slots__ = ("error", "facts", "may_be_lost")

    def __init__(self, facts: Sequence[Fact], may_be_lost: bool) -> None:
        self.facts, self.may_be_lost = facts, may_be_lost
        self.error: Exception | None = _CUT_SHORT


_CUT_SHORT = Interrupted("the thread that was writing was interrupted", "run the command again")


class Arbiter(Protocol):
    """Someone outside this repository who decides which clone's events count."""

    #: How long a lease lasts by default. Each renewal must reach the arbiter.
    ttl_s: float

    def offer(self, head: Any) -> bool:
        """Have the run's events up to `head` accepted. False if another clone got there first."""


class Writer(Generic[H, S]):
    """The holder of a lease: call `acquire` or `borrow` first. `with` releases it at the end."""

    token: int
    lease: Lease

    def __init__(self, runs: RunStore[H, S], state: S, arbiter: Arbiter | None) -> None:
        self.runs, self.repo, self._arbiter = runs, runs.repo, arbiter
        self.state, self.run_id = state, state.head.id
        #: The lease before this one ended in a crash or a takeover.
        self.recovering = False
        self.witness = Witness(self.repo, runs.ledger, self.run_id)
        #: The run as of the last write that is known to be on the disk.
        self.synced_head: H = state.head
        self._pid = os.getpid()
        self._lock: int | None = None  # of the lease's file
        self._flushed_seq = 0
        self._was_accepted = True  # False until the arbiter has accepted this lease
        self._urgent_seq = 0  # the arbiter must have this event before any command starts
        self._released = threading.Event()
        self._renewer: threading.Thread | None = None
        self._writing = threading.RLock()
        #: For the three below. It is never held while waiting for the disk.
        self._guard = threading.Lock()
        self._waiting: list[_Write] = []
        self._actors = 0
        self._lock_of_actors: int | None = None  # the lease's, once it is released

    def borrow(self, token: int) -> Self:
        """Write with a token that is held already, such as one from `lease acquire`."""
        check_token(self.head, token)
        assert self.head.lease is not None
        self.token, self.lease, self._urgent_seq = token, self.head.lease, self.head.seq
        return self

    def acquire(
        self,
        *,
        takeover: bool,
        ttl_s: float | None = None,
        locked: bool = True,
        batching: bool = False,
    ) -> Self:
        """Take the lease of a run that `RunStore.verified` has just checked.

        A `locked` lease lasts as long as this process, and renews itself. With an arbiter it counts
        only after `flush_and_push`, so that it can travel with the events that follow it.
        """
        self.runs.ledger.database.check_writable()
        ttl_s = ttl_s or (self._arbiter.ttl_s if self._arbiter else leases.LOCAL_TTL_S)
        holder, batching = leases.holder_name(self.repo), batching and self._arbiter is None
        while True:
            earlier = self.head.lease
            if not takeover:
                leases.check_free(self.repo, self.head)
                self.runs.check_not_suspect(self.run_id)
            fact = LeaseAcquired(holder, new_nonce(), ttl_s, _in(ttl_s), locked, batching)
            if self._try_to_acquire(fact, takeover=takeover):
                break
            self.state = self.runs.ledger.state(self.run_id)
        self.borrow(self.head.token)
        self.synced_head, self._was_accepted = self.head, self._arbiter is None
        try:
            self._begin(earlier.nonce if earlier else None)
        except BaseException:
            self._close()
            raise
        return self

    def _try_to_acquire(self, fact: LeaseAcquired, *, takeover: bool) -> bool:
        """Record the lease. Returns False if it has changed hands since `self.state` was read."""
        repo, seen = self.repo, self.head

        def unchanged(current: H) -> None:
            if current.arbiter != seen.arbiter:  # ours was chosen for the run as it was
                message = f"another command has changed where run {seen.id} is shared"
                raise LeaseHeld(f"{message}; nothing was done here", "run the command again")
            if current.token != seen.token or (current.lease is None) != (seen.lease is None):
                raise _Raced
            if not takeover:
                leases.check_free(repo, current)

        lock = leases.take_lock(repo, self.state, fact.nonce) if fact.locked else None
        try:
            self.state = self.runs.ledger.append(
                seen.id, [fact], token=seen.token + 1, guard=unchanged
            )
        except BaseException as cause:
            if lock is not None:
                os.close(lock)
            # After any other error the lease may be recorded, and its file is what proves it dead.
            if isinstance(cause, _Raced | LeaseHeld):
                leases.lease_file(repo, fact.nonce).unlink(missing_ok=True)
            if isinstance(cause, _Raced):
                return False
            raise
        self._lock = lock
        return True

    def _begin(self, overtaken: str | None) -> None:
        """Stop the commands of the lease that was overtaken, flush, and start renewing."""
        if overtaken:
            self.recovering = True
            leases.fence(self.repo, overtaken)
            if leases.is_dead(self.repo, overtaken):
                leases.forget(self.repo, self.head, overtaken)
        if self.runs.ledger.flag(self.run_id, SUSPECT):
            if self.witness.is_original():  # only the ledger was lost, and --takeover is the word
                self.witness.vouch(self.head)
            self.runs.ledger.set_flag(self.run_id, SUSPECT, "")
        tip = flush_journal(self.repo, self.runs.ledger, self.run_id)
        if self._arbiter is None:
            self._flushed_seq = tip.seq
        if self._lock is not None:
            self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
            self._renewer.start()

    @property
    def head(self) -> H:
        head: H = self.state.head
        return head

    @property
    def batching(self) -> bool:
        """Whether the journal may be written only every 100 events. Not with a borrowed token."""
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
        """Keep the lease's lock during an effect, even past a release: a free lock means death."""
        with self._guard:
            self._actors += 1
        try:
            yield
        finally:
            if self._pid == os.getpid():
                with self._guard:
                    self._actors -= 1
                    self._unlock_if_idle()

    def append(self, *facts: Fact, may_be_lost: bool = False) -> S:
        """Record `facts` together. They are in the ledger, on the disk, on return.

        With `may_be_lost`, a batching writer leaves their sync to the next write.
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
            if self._arbiter and any(
                isinstance(fact, EffectCompleted | EffectAbandoned) for fact in facts
            ):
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
        """Say whether the writes may wait for the next sync.

        Not if a flush follows: after a power cut, the journal would be ahead of the ledger.
        """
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
        """Pass every event on to the journal and the arbiter. Call this before outside work."""
        if self.batching and self.head.seq - self._flushed_seq < BATCH_EVENTS:
            return
        head = self.head
        self._send()
        if self._arbiter:
            self.check()
            self._was_accepted, self._flushed_seq = True, head.seq
            if head.lease and self._lock is not None:  # a supervisor reads the deadline from here
                os.utime(self._lock, (head.lease.expires_at.timestamp(),) * 2)

    def push_if_urgent(self) -> None:
        """Pass the lease and every settled effect on to the arbiter, before any command."""
        if self._arbiter and self._flushed_seq < self._urgent_seq:
            self.flush_and_push()

    @contextmanager
    def flushing(self) -> Iterator[Self]:
        """Flush whatever the block writes, for a command whose token outlives it."""
        try:
            yield self
        except (Fenced, NotAccepted):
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
        self.append(LeaseRenewed(expires_at))
        if self._arbiter:
            self.flush_and_push()
        return expires_at

    def before_effect(self, key: str) -> None:
        """Raise to keep an effect from being probed or reserved. The store has no objection."""

    def release(self, *facts: Fact) -> None:
        """Record `facts`, give up the lease, and pass it all on to the journal and the arbiter."""
        if self._released.is_set() or self._pid != os.getpid():  # a fork leaves it to its parent
            return
        with self._writing:
            self.append(*facts, LeaseReleased())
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

    def _check_fence(self, head: CoreHead) -> None:
        # Two clones can each count up to the same token; the nonce tells them apart.
        same = head.lease is None or head.lease.nonce == self.lease.nonce
        if not same and head.lease and head.lease.token == self.token:
            raise self._overtaken()
        check_token(head, self.token)

    def _send(self) -> None:
        if self._arbiter is None:
            self._flushed_seq = flush_journal(self.repo, self.runs.ledger, self.run_id).seq
        elif not self._arbiter.offer(self.head):
            raise self._overtaken()

    def _overtaken(self) -> FoundryError:
        if self._lock is not None:
            leases.fence(self.repo, self.lease.nonce)
        lease = self.runs.ledger.head(self.run_id).lease
        who = lease.holder if lease else "another controller"
        if not self._was_accepted:
            message = f"{who} reached run {self.run_id} first; nothing was done here"
            return LeaseHeld(message, Hint(command=f"git foundry status {self.run_id}"))
        return leases.overtaken(self.run_id, who)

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


AnyWriter = Writer[Any, Any]


class _Raced(Exception):
    """The lease changed hands between looking at it and taking it."""


def _in(seconds: float) -> datetime:
    return now() + timedelta(seconds=seconds)
