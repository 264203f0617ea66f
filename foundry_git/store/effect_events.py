"""The events of an effect: outside work, which is never repeated on a guess.

An effect is reserved before it starts, and then completed or abandoned. One that is still reserved
after its process has gone is *in doubt*: it may or may not have happened.
"""

from foundry_git.base import limits
from foundry_git.base.errors import (
    EffectCompletionConflict,
    Hint,
    LimitExceeded,
    NotFound,
    require,
)
from foundry_git.base.ids import Digest, Key, Oid, digest_of, short
from foundry_git.store.events import Event, Fact
from foundry_git.store.revision_records import RevisionLink
from foundry_git.store.state import (
    NEVER_STARTED,
    AnyState,
    Completion,
    CoreHead,
    CoreState,
    Reservation,
    in_doubt,
)

COPIED = "its store is a copy or was restored, and knows nothing of what happened since"


class EffectReserved(Fact, frozen=True):
    type = "effect.reserved"
    key: Key
    request_digest: Digest

    def apply(self, state: CoreState[CoreHead], event: Event) -> None:
        head = state.head
        assert head.lease is not None
        if self.key in state.completed:
            raise completion_conflict(state, self.key, state.completed[self.key])
        if self.key in head.reserved:
            raise in_doubt(state.head, self.key)
        if len(head.reserved) >= limits.OPEN_EFFECTS:
            raise LimitExceeded(
                f"run {head.id} has {limits.OPEN_EFFECTS} open reservations, which is the limit",
                Hint("complete or resolve some of them first", f"git foundry status {head.id}"),
            )
        head.reserved[self.key] = Reservation(self.request_digest, head.lease.nonce)


class EffectRetried(Fact, frozen=True):
    """An idempotent effect that was in doubt starts again, under the same reservation."""

    type = "effect.retried"
    key: str

    def apply(self, state: CoreState[CoreHead], event: Event) -> None:
        reservation = _open(state, self.key)
        assert state.head.lease is not None
        reservation.nonce, reservation.exit_reason = state.head.lease.nonce, None


class EffectExited(Fact, frozen=True):
    """Its process has ended without success. It stays in doubt, but is no longer running."""

    type = "effect.exited"
    key: str
    reason: str
    log: Oid | None = None

    def apply(self, state: CoreState[CoreHead], event: Event) -> None:
        _open(state, self.key).exit_reason = self.reason


class EffectDoubted(Fact, frozen=True):
    """The reserved effect was not started, since the store that was copied may have done it."""

    type = "effect.doubted"
    key: str

    def apply(self, state: CoreState[CoreHead], event: Event) -> None:
        reservation = _open(state, self.key)
        reservation.nonce, reservation.exit_reason = NEVER_STARTED, COPIED


class RunCopied(Fact, frozen=True):
    """The run comes from a copied store. Unlike its witness file, this travels with it."""

    type = "run.copied"
    may_seal = is_bookkeeping = True

    def apply(self, state: CoreState[CoreHead], event: Event) -> None:
        state.head.is_copy = True


class RunVouched(Fact, frozen=True):
    """A person has said that no effect happened after the copy, other than those recorded."""

    type = "run.vouched"
    is_bookkeeping = True
    by: str

    def apply(self, state: CoreState[CoreHead], event: Event) -> None:
        state.head.is_copy = False


class EffectCompleted(Fact, frozen=True):
    type = "effect.completed"
    may_follow_the_end = True
    key: str
    result: str
    result_digest: Digest
    by: str  # "controller", "probe", or the person who resolved it
    log: Oid | None = None
    outputs: Oid | None = None
    revision: RevisionLink | None = None

    def apply(self, state: CoreState[CoreHead], event: Event) -> None:
        request = _open(state, self.key).request_digest
        require(digest_of(self.result.encode()) == self.result_digest, "result and digest differ")
        del state.head.reserved[self.key]
        state.completed[self.key] = Completion(request, self.result_digest, event.seq)


class EffectAbandoned(Fact, frozen=True):
    """It did not happen, so its key is free again."""

    type = "effect.abandoned"
    may_follow_the_end = True
    key: str
    reason: str
    by: str

    def apply(self, state: CoreState[CoreHead], event: Event) -> None:
        _open(state, self.key)
        del state.head.reserved[self.key]


def completion_conflict(state: AnyState, key: str, known: Completion) -> EffectCompletionConflict:
    return EffectCompletionConflict(
        f"effect {key!r} is already completed with another result "
        f"({short(known.result_digest)}), which stands",
        Hint(command=f"git foundry events {state.head.id}"),
    )


def _open(state: CoreState[CoreHead], key: str) -> Reservation:
    if key in state.completed:
        raise completion_conflict(state, key, state.completed[key])
    if key not in state.head.reserved:
        raise NotFound(
            f"run {state.head.id} has no open reservation for {key!r}",
            Hint(command=f"git foundry status {state.head.id}"),
        )
    return state.head.reserved[key]
