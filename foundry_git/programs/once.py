"""`once`: doing something one time for a key, however many clones ask."""

import shlex
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from foundry_git.base import locks
from foundry_git.base.errors import (
    EffectInDoubt,
    EffectRequestConflict,
    FoundryError,
    Hint,
    InsideStep,
    LeaseHeld,
    NotAccepted,
    NotFound,
    RemoteDeclined,
    RunCancelled,
    RunExists,
    RunRemoved,
    Usage,
)
from foundry_git.base.ids import Digest, Oid
from foundry_git.base.reporter import Reporter
from foundry_git.git.remote import named_remote
from foundry_git.git.remote_refs import remembering
from foundry_git.git.repo import FOUNDRY_IDENTITY, Repo
from foundry_git.plan.events import RunShared
from foundry_git.plan.fold import FOLD
from foundry_git.plan.head import Head
from foundry_git.plan.plan import EFFECT, PLAN, clean_key, run_id_of
from foundry_git.plan.state import State
from foundry_git.programs.plumbing import PROGRAM_INPUTS, create, stopping_on_error
from foundry_git.runs.local_data import TO_SHARE
from foundry_git.runs.runs import Runs, refuse_inside_step
from foundry_git.sharing import team
from foundry_git.sharing.moved_hosts import NOTICE_REF, refuse_new_run
from foundry_git.sharing.open_run import Opened, open_run, when_free
from foundry_git.sharing.remotes import look_ahead
from foundry_git.sharing.session import Session
from foundry_git.sharing.share import unshare_if_unaccepted
from foundry_git.steering.sealing import StartRequest, find_run
from foundry_git.store import effects, leases
from foundry_git.store.events import EffectCompleted, RunFinished
from foundry_git.store.state import in_doubt

_STRAGGLERS_S = 0.5


class OnceWork:
    """What is to be done once: a command, or a Python function."""

    request: Digest
    idempotent: bool
    has_probe: bool
    #: What the caller calls it, and how a caller spells these choices.
    noun: str
    spelling: dict[str, str]

    def probe(self, session: Session) -> effects.Found | bool | None:
        raise NotImplementedError

    def prepare(self) -> None:
        """Refuse what cannot start, before it is reserved."""

    def act(self, session: Session) -> EffectCompleted:
        """Do it. Before raising, record what is known of how it ended."""
        raise NotImplementedError


class Outcome(NamedTuple):
    state: State
    result: str
    ran: bool  # in this call


def once(
    runs: Runs,
    key: str,
    work: OnceWork,
    *,
    remote: str | None = None,
    local: bool = False,
    wait_s: float,
    reporter: Reporter,
) -> Outcome:
    """Do `work` unless the key is done. On return that is recorded, on the remote too."""
    key = clean_key(key)
    remote = _choose_place(runs, key, work, remote, local)
    claim = partial(_claim_first, runs, key, work, remote)
    try:
        with remembering():
            session = when_free(runs, run_id_of(key), claim, wait_s=wait_s, reporter=reporter)
    except (EffectRequestConflict, LeaseHeld, RunExists) as error:
        raise _explained(error, runs, key, work) from None
    if isinstance(session, Outcome):
        return session
    with stopping_on_error(session):
        done = work.act(session)
    try:
        with session:
            session.release(done, RunFinished("succeeded"))
    except FoundryError as error:
        error.message += f"\nthe {work.noun} has run, and succeeded"
        error.hints = [*error.hints, _how_to_record(runs, session.run_id)]
        raise
    return Outcome(session.state, done.result, ran=True)


def _choose_place(
    runs: Runs, key: str, work: OnceWork, remote: str | None, local: bool
) -> str | None:
    """Return the remote that keeps the key; None if this clone does."""
    repo = runs.repo
    try:  # such a step may have a repository of its own, which is thrown away with its keys
        refuse_inside_step(repo, "keep a key of once")
    except InsideStep as error:
        error.hint = "do outside work in an effect step, where once works too"
        raise
    through, here = work.spelling["remote"], work.spelling["local"]
    if remote is not None and local:
        raise Usage(f"give {through.format('R')} or {here}, not both", "leave one out")
    if remote is None and not local and team.team_remote(repo) is None:
        only_here = f"for once in this clone, add {here}"
        team.check_has_team_remote(repo, f"the {work.noun}", only_here)
        if names := repo.remote_names():
            name = "origin" if "origin" in names else names[0]
            raise Usage(
                "this repository has a remote, so say where the key is kept; nothing was run",
                f"for once across all clones, add {through.format(shlex.quote(name))}",
                only_here,
            )
    return team.remote_for_new(runs, run_id_of(key), remote, local=local)


def _claim_first(runs: Runs, key: str, work: OnceWork, remote: str | None) -> Session | Outcome:
    """Claim the key. A new one reaches its remote with its reservation, and may lose there."""
    try:
        return _claim(runs, key, work, remote)
    except RemoteDeclined:
        unshare_if_unaccepted(runs, run_id_of(key))
        raise
    except RunExists:
        if remote is None:
            raise
    return _claim(runs, key, work, remote)  # this time, our run gives way to the winner's


def _claim(runs: Runs, key: str, work: OnceWork, remote: str | None) -> Session | Outcome:
    """Return the outcome if the key is done; or else the lease, with the effect reserved."""
    try:
        opened = _open(runs, key, work, remote)
    except RunRemoved:
        return _from_archive(runs, run_id_of(key), work)
    head = opened.state.head
    # Looking takes no lease, so callers that come late or wait push nothing and fence nobody.
    result = effects.recorded(runs.ledger, head.id, EFFECT, work.request)
    if result is not None and head.outcome:
        return Outcome(opened.flush(), result, ran=False)
    if reservation := head.reserved.get(EFFECT):
        effects.check_request(head.id, EFFECT, reservation.request_digest, work.request)
    if head.outcome:
        raise _ended(head)
    leases.check_free(runs.repo, head)
    is_left = is_running(runs.repo, head.id)
    if reservation and not (work.has_probe or work.idempotent):
        state = opened.flush()
        raise doubt_while_running(state) if is_left else in_doubt(state.head, EFFECT)
    if is_left:  # whatever a probe or a person has said, it may yet do its work
        holds = leases.commands_file(runs.repo, head.id)
        raise LeaseHeld(f"a process of an earlier try is still running, with {holds} open")
    session = opened.acquire_lease()
    with stopping_on_error(session):
        if not session.head.outcome:
            probe = partial(work.probe, session) if work.has_probe else None
            result = effects.begin(
                session,
                EFFECT,
                work.request,
                probe=probe,
                idempotent=work.idempotent,
                prepare=work.prepare,
            )
            if result is None:
                return session
            session.release(RunFinished("succeeded"))
    with session:  # it has ended, just now or while we were taking the lease
        result = effects.recorded(runs.ledger, head.id, EFFECT, work.request)
    if result is None:
        raise _ended(session.head)
    return Outcome(session.state, result, ran=False)


def _from_archive(runs: Runs, run_id: str, work: OnceWork) -> Outcome:
    state = runs.locate(run_id).state()
    if done := state.completed.get(EFFECT):
        effects.check_request(run_id, EFFECT, done.request_digest, work.request)
        for event, _ in FOLD.history(run_id, runs.lines(state)):
            if isinstance(event.fact, EffectCompleted) and event.seq == done.seq:
                return Outcome(state, event.fact.result, ran=False)
    raise _ended(state.head)


def _open(runs: Runs, key: str, work: OnceWork, remote: str | None) -> Opened:
    run_id = run_id_of(key)
    there = named_remote(runs.repo, remote)
    if there:
        look_ahead(there, [run_id], NOTICE_REF)
    known = find_run(runs, run_id, there, PROGRAM_INPUTS)
    try:
        work.prepare()
    except NotFound:  # a mistyped call leaves no run behind
        if not (known or work.has_probe):
            raise
    request = StartRequest(story=key, run_id=run_id, plan=PLAN, base=_empty_commit(runs.repo))
    if there and not known:
        refuse_new_run(there)
        runs.ledger.set_flag(run_id, TO_SHARE, there.name)  # or a kill would leave it a local key
        state = create(runs, request)
        # It is not pushed yet: that goes with its reservation.
        with suppress(LeaseHeld, NotAccepted):  # another process here has made the same call
            if not (state.head.remote or state.head.started):
                Opened(runs, state, None).record(RunShared(there.identity))
    else:
        create(runs, replace(request, remote=remote))
    opened = open_run(runs, run_id, remote)
    if remote is not None and opened.remote is None:  # or it would be once for this clone alone
        raise LeaseHeld(f"another command has changed where run {run_id} is shared")
    return opened


def _empty_commit(repo: Repo) -> Oid:
    """Write a key's base. It is not HEAD, since the journal takes the base to the remote."""
    tree, when = repo.objects.write_tree({}), datetime.fromtimestamp(0, UTC)
    message = "The base of every key of git foundry once\n"
    return repo.objects.write_commit(tree, (), message, author=FOUNDRY_IDENTITY, when=when)


def is_running(repo: Repo, run_id: str) -> bool:
    """Return whether a process of the key's command is left here, after a short wait."""
    path = leases.commands_file(repo, run_id)
    return all(locks.is_held(path, by_sharers=True) for _ in locks.retry_for(_STRAGGLERS_S))


def doubt_while_running(state: State, failure: str = "") -> EffectInDoubt:
    why = f"; {failure}; it is still running" if failure else "; it is still running"
    error = in_doubt(state.head, EFFECT, why)
    error.hints.insert(0, Hint("wait for its processes to end, or end them"))
    return error


def _ended(head: Head) -> FoundryError:
    return RunCancelled(
        f"run {head.id}, which keeps this key, has ended ({head.outcome}); nothing was run",
        "use a new key",
    )


def _how_to_record(runs: Runs, run_id: str) -> Hint:
    with suppress(FoundryError):
        if runs.ledger.completion(run_id, EFFECT):
            return Hint("to tell the other clones, make the same call again here; it runs nothing")
    return Hint("to record that", f"git foundry resolve {run_id} {EFFECT} --done")


def _explained(error: FoundryError, runs: Runs, key: str, work: OnceWork) -> FoundryError:
    """Reword the error for a key, since the usual hints are for runs that a person has named."""
    run_id, shown, hints = run_id_of(key), repr(key[:80]), []
    if isinstance(error, RunExists) and runs.locate(run_id).has_left:
        return RunExists(
            f"key {shown} was used, so nothing was run: {error.message}", "use a new key"
        )
    if isinstance(error, RunExists):
        return RunExists(
            f"key {shown} has two histories, so nothing was run: {error.message}",
            Hint("to see this clone's", f"git foundry status {run_id}"),
            f"if it was used here with {work.spelling['local']}, keep to that or use a new key",
        )
    head = runs.locate(run_id).state().head
    if isinstance(error, LeaseHeld):
        if head.lease and leases.is_live(runs.repo, head.lease):
            free = f"git foundry lease release {run_id} --token {head.lease.token}"
            hints.append(Hint("if that process is gone for good", free))
        wait = f"to wait for it, add {work.spelling['wait']}"
        return LeaseHeld(f"key {shown} is being done: {error.message}", wait, *hints)
    if EFFECT in head.reserved:
        retry = f"git foundry resolve {run_id} {EFFECT} --retry"
        hints.append(Hint("or, if that one has ended and did not happen", retry))
    message = f"key {shown} was used for another {work.spelling['request']}; nothing was run"
    return EffectRequestConflict(message, "use a new key", *hints)
