"""The events of outside work: reserved, then completed or abandoned, never repeated on a guess."""

import shlex

from foundry_git.model import codec, limits
from foundry_git.model.errors import (
    EffectCompletionConflict,
    EffectInDoubt,
    Hint,
    LimitExceeded,
    NotFound,
    require,
)
from foundry_git.model.evidence import RevisionLink
from foundry_git.model.fact import Event, Fact
from foundry_git.model.head import Completion, Head, Reservation
from foundry_git.model.ids import Digest, Key, Oid, digest_of, short
from foundry_git.model.kinds.effect import Effect
from foundry_git.model.schedule import require_gate
from foundry_git.model.state import State
from foundry_git.model.step import Step

#: In place of a lease's nonce, in the reservation of an effect that is in doubt only for a copy.
NEVER_STARTED = ""
COPIED = "its store is a copy or was restored, and knows nothing of what happened since"


class EffectReserved(Fact, frozen=True):
    type = "effect.reserved"
    key: Key
    request_digest: Digest

    def apply(self, state: State, event: Event) -> None:
        head = state.head
        assert head.lease is not None
        if self.key in state.completed:
            raise completion_conflict(state, self.key, state.completed[self.key])
        if self.key in head.reserved:
            raise in_doubt(state, self.key)
        if len(head.reserved) >= limits.OPEN_EFFECTS:
            raise LimitExceeded(
                f"run {head.id} has {limits.OPEN_EFFECTS} open reservations, which is the limit",
                Hint("complete or resolve some of them first", f"git foundry status {head.id}"),
            )
        if not state.plan.is_external:
            step = _start_attempt(state, self.key)
            require(
                self.request_digest == step_request_digest(head, step), "it is for another tree"
            )
        head.reserved[self.key] = Reservation(self.request_digest, head.lease.nonce)


class EffectRetried(Fact, frozen=True):
    type = "effect.retried"
    key: str

    def apply(self, state: State, event: Event) -> None:
        reservation = _open(state, self.key)
        assert state.head.lease is not None
        reservation.nonce, reservation.exit_reason = state.head.lease.nonce, None
        if not state.plan.is_external:
            require(_start_attempt(state, self.key).is_repeatable(), "the step is not idempotent")


class EffectExited(Fact, frozen=True):
    type = "effect.exited"
    key: str
    reason: str
    log: Oid | None = None

    def apply(self, state: State, event: Event) -> None:
        _open(state, self.key).exit_reason = self.reason


class EffectDoubted(Fact, frozen=True):
    """The reserved effect was not started, since the store that was copied may have done it."""

    type = "effect.doubted"
    key: str

    def apply(self, state: State, event: Event) -> None:
        reservation = _open(state, self.key)
        reservation.nonce, reservation.exit_reason = NEVER_STARTED, COPIED


class RunCopied(Fact, frozen=True):
    """It takes on the doubt of a copied store, as it is shared from there or forked there."""

    type = "run.copied"
    may_seal = is_bookkeeping = True

    def apply(self, state: State, event: Event) -> None:
        state.head.is_copy = True


class RunVouched(Fact, frozen=True):
    """A person has said that no effect happened after the copy, other than those recorded."""

    type = "run.vouched"
    is_bookkeeping = True
    by: str

    def apply(self, state: State, event: Event) -> None:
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

    def apply(self, state: State, event: Event) -> None:
        request = _open(state, self.key).request_digest
        require(digest_of(self.result.encode()) == self.result_digest, "result and digest differ")
        del state.head.reserved[self.key]
        state.completed[self.key] = Completion(request, self.result_digest, event.seq)
        if not state.plan.is_external:
            step, done = state.step(self.key, Step)
            done.status, done.tree, done.outputs = "succeeded", state.head.tree, self.outputs
            done.made_for = state.head.tree
            step.completed(state.head, self.revision)


class EffectAbandoned(Fact, frozen=True):
    type = "effect.abandoned"
    may_follow_the_end = True
    key: str
    reason: str
    by: str

    def apply(self, state: State, event: Event) -> None:
        _open(state, self.key)
        del state.head.reserved[self.key]
        if not state.plan.is_external:
            state.head.steps[self.key].status = "pending"


def step_request_digest(head: Head, step: Step) -> Digest:
    """The request digest under which an outside step is reserved."""
    return digest_of(codec.encode([head.plan_digest, step.name, head.tree]))


def resolve_command(head: Head, key: str) -> str:
    """It lacks the answer, `--done` or `--retry`."""
    return f"git foundry resolve {head.id} {shlex.quote(key)}"


def in_doubt(state: State, key: str, detail: str = "") -> EffectInDoubt:
    head = state.head
    reason = head.reserved[key].exit_reason or "its end was not recorded"
    resolve = resolve_command(head, key)
    # A lease from `lease acquire` is still held after this error, so `resolve` needs its token.
    token = f" --token {head.lease.token}" if head.lease and not head.lease.locked else ""
    if_not = "if it did not"
    if head.reserved[key].nonce == NEVER_STARTED:
        if_not = "if neither it nor any other effect that is not recorded here did"
    return EffectInDoubt(
        f"effect {key!r} of run {head.id} may or may not have happened "
        f"({reason}{detail}); it was not run again",
        "check the outside system, then",
        Hint("if it happened", f"{resolve} --done{token}"),
        Hint(if_not, f"{resolve} --retry{token}"),
    )


def completion_conflict(state: State, key: str, known: Completion) -> EffectCompletionConflict:
    return EffectCompletionConflict(
        f"effect {key!r} is already completed with another result "
        f"({short(known.result_digest)}), which stands",
        Hint(command=f"git foundry events {state.head.id}"),
    )


def _open(state: State, key: str) -> Reservation:
    if key in state.completed:
        raise completion_conflict(state, key, state.completed[key])
    if key not in state.head.reserved:
        raise NotFound(
            f"run {state.head.id} has no open reservation for {key!r}",
            Hint(command=f"git foundry status {state.head.id}"),
        )
    return state.head.reserved[key]


def _start_attempt(state: State, key: str) -> Step:
    step, done = state.step(key, Step)
    require(step.acts_outside, f"the plan has no such step {key!r}")
    require_gate(state, step.name)
    require(not state.head.stacked_on, "its base has not landed")
    require(not (state.head.landed and state.head.is_held), "an earlier landing has its turn")
    done.status = "running"
    done.attempts += 1
    if isinstance(step, Effect) and step.retries:
        done.retries += 1  # as it starts, so that a try which is killed counts too
    return step
