"""The operations of a run that its own program drives, from Python or through the plumbing."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from foundry_git.base import codec
from foundry_git.base.errors import (
    ArtifactConflict,
    CheckoutDirty,
    EffectInDoubt,
    Fenced,
    FoundryError,
    Hint,
    NotFound,
    RefConflict,
    RemoteDeclined,
    Usage,
)
from foundry_git.base.ids import OID_PATTERN, Digest, Oid, digest_of, short
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import encode, printable
from foundry_git.git.refs import FOUNDRY_REFS, RefMoved, check_ref_name
from foundry_git.git.repo import Repo
from foundry_git.landing import checkouts
from foundry_git.plan.fold import FOLD
from foundry_git.plan.plan import Plan
from foundry_git.plan.state import State, resume_command
from foundry_git.review.values import Revision
from foundry_git.runs.runs import Runs, refuse_inside_step
from foundry_git.sharing import guarded_publish
from foundry_git.sharing.guarded_publish import provenance_of
from foundry_git.sharing.open_run import Opened, open_run, when_free, with_token
from foundry_git.sharing.remotes import deciding_remote
from foundry_git.sharing.revisions import revisions_on
from foundry_git.sharing.session import Session
from foundry_git.steering import artifacts
from foundry_git.steering.sealing import Draft, NewRun, RunStarter, StartRequest
from foundry_git.store import effects, leases
from foundry_git.store.events import CUSTOM_PATTERN, Custom, Event, RunFinished, RunStopped
from foundry_git.store.revisions import RevisionLog
from foundry_git.store.state import Lease, Problem, ended, in_doubt

_NO_REQUEST = digest_of(b"null")
#: Not the base: a program's run has no candidate, so any commit may ask for it.
PROGRAM_INPUTS = ("story", "plan")


def create(runs: Runs, request: StartRequest) -> State:
    """Seal a run whose plan is the caller's own JSON, or find that with this id, story and plan."""
    return _ProgramStarter(runs, request, Reporter()).start()


class _ProgramStarter(RunStarter):
    inputs = PROGRAM_INPUTS

    def __init__(self, runs: Runs, request: StartRequest, reporter: Reporter) -> None:
        super().__init__(runs, request, reporter)
        custom = msgspec.json.decode(codec.encode_user_json(request.plan, "the plan"))
        base = Oid(request.base or self.repo.commit("HEAD"))
        plan = Plan(digest_of(b""), base, custom=custom)
        self._draft = Draft(plan, {}).with_story(request.story or "")

    def prepare(self) -> NewRun:
        return NewRun(self._draft.choose_id(self.request.run_id), self._draft)

    def redraft(self, known: State) -> Draft:
        return self._draft


def check_external(state: State) -> None:
    if not state.plan.is_external:
        raise Usage(
            f"run {state.head.id} follows a sealed profile, so only resume may drive it",
            Hint(command=resume_command(state)),
            Hint("for a run of your own", "git foundry create"),
        )


def acquire_lease(
    runs: Runs,
    run_id: str,
    remote: str | None,
    *,
    takeover: bool,
    ttl_s: float | None,
    wait_s: float,
    reporter: Reporter,
) -> Lease:
    """Take a lease that outlives this process, and so has no lock."""
    if takeover:
        refuse_inside_step(runs.repo, "take over a run")
    leases.check_ttl(ttl_s)

    def acquire() -> Lease:
        opened = open_run(runs, run_id, remote)
        session = Session(*opened).acquire(takeover=takeover, ttl_s=ttl_s, locked=False)
        try:
            session.flush_and_push()
        except BaseException:
            with session:  # nobody will learn this token, so it must not hold the run
                raise
        return session.lease

    return when_free(runs, run_id, acquire, wait_s=wait_s, reporter=reporter)


def renew_lease(runs: Runs, run_id: str, token: int, ttl_s: float | None) -> datetime:
    leases.check_ttl(ttl_s)
    with with_token(runs, run_id, token).flushing() as session:
        return session.renew(ttl_s)


def _own_session(runs: Runs, run_id: str, token: int) -> Session:
    session = with_token(runs, run_id, token)
    check_external(session.state)
    return session


def reserve_effect(runs: Runs, run_id: str, token: int, key: str, request: Any) -> str | None:
    effects.check_key(key)
    with _own_session(runs, run_id, token).flushing() as session:
        return effects.begin(session, key, request_digest(request))


def complete_effect(runs: Runs, run_id: str, token: int, key: str, result: str) -> None:
    effects.check_key(key)
    with _own_session(runs, run_id, token).flushing() as session:
        effects.complete(session, effects.completion(key, result, by="controller"))


def update_ref(
    runs: Runs, run_id: str, token: int, ref: str, new: str, expected: str | None
) -> tuple[Oid | None, Oid]:
    old, target = ref_move(runs.repo, expected, new)
    with _own_session(runs, run_id, token).flushing() as session:
        move_ref(session, ref, expected=old, new=target)
    return old, target


def ref_move(repo: Repo, expected: str | None, new: str) -> tuple[Oid | None, Oid]:
    target = _object_id(repo, new, must_exist=True)
    return None if expected is None else _object_id(repo, expected, must_exist=False), target


def publish_with_token(
    runs: Runs,
    run_id: str,
    token: int,
    name: str,
    path: Path,
    expected: str | None,
    remote: str | None,
) -> Revision:
    session = _own_session(runs, run_id, token)
    if remote is not None:
        if not session.remote:
            raise Usage(
                f"run {run_id} is not shared, so it publishes here",
                Hint(command=f"git foundry share {run_id}"),
            )
        deciding_remote(runs.repo, session.head, remote)
    with session.flushing():
        return publish(Opened(runs, session.state, session.remote), session, name, path, expected)


def finish_with_token(runs: Runs, run_id: str, token: int, *, failed: bool) -> State:
    state = runs.get(run_id)
    check_external(state)
    # If the same call has been made before, it released this token.
    is_repeat = state.head.outcome and state.head.lease is None and state.head.token == token
    if is_repeat and open_run(runs, run_id, None).flush().head.outcome is None:
        raise Fenced(
            f"run {run_id} was taken over before its finish was pushed",
            Hint(command="git foundry status"),
        )
    finish(runs, run_id, None if is_repeat else with_token(runs, run_id, token), failed=failed)
    return runs.get(run_id)


def request_digest(request: Any) -> Digest:
    if request is None:
        return _NO_REQUEST
    return digest_of(codec.encode_user_json(request, "the request"))


def custom_event(name: str, data: Any) -> Custom:
    if not (isinstance(name, str) and re.match(CUSTOM_PATTERN, name)):
        raise Usage(
            f"{str(name)[:120]!r} is not a type for your own events",
            "start it with 'x.', then up to 100 ASCII letters, digits and . _ - : /",
        )
    return Custom(name, msgspec.Raw(codec.encode_user_json(data, "the event's data")))


def recorded_events(runs: Runs, run_id: str) -> dict[Digest, int]:
    """Map the fingerprint of each of the program's own events to its number, for a replay."""
    events = (FOLD.parse(line, f"an event of {run_id}") for line in runs.ledger.lines(run_id))
    return {fingerprint(e.fact): e.seq for e in events if isinstance(e.fact, Custom)}


def record(session: Session, fact: Custom) -> Event:
    """Add the event. If the run has ended, find it instead."""
    runs, run_id = session.runs, session.run_id
    seq = recorded_events(runs, run_id).get(fingerprint(fact)) if session.head.outcome else None
    return runs.ledger.event(run_id, seq or session.append(fact).head.seq)


def fingerprint(fact: Custom) -> Digest:
    return digest_of(codec.encode(fact))


def publish(
    opened: Opened, session: Session | None, name: str, path: Path, expected: str | None
) -> Revision:
    """Publish the file as the run's revision. With no session, only replay a publication."""
    runs, state, remote = opened
    revisions = revisions_on(runs.repo, "artifact", name, remote)
    made_by = provenance_of(state, None)
    record, store = artifacts.describe_file(revisions, path, expected, made_by, Reporter())
    key, digest = f"artifact {name} {short(record.predecessor)}", digest_of(codec.encode(record))
    earlier = session.head.reserved.get(key) if session else None
    if session and earlier and earlier.request_digest != digest:
        _settle_other_content(session, revisions, key, earlier.request_digest)
    known = runs.ledger.completion(state.head.id, key)
    if known and known.request_digest != digest:
        raise ArtifactConflict(
            f"run {state.head.id} has published other content as the revision of {name} that "
            f"follows {short(record.predecessor)}; nothing was published",
            Hint(command=f"git foundry artifact history {name}"),
        )
    if session:
        guarded_publish.publish(session, revisions, record, store, key, digest)
    elif known is None:
        raise ended(state.head)
    return artifacts.as_value(revisions.get(digest))


def _settle_other_content(
    session: Session, revisions: RevisionLog, key: str, digest: Digest
) -> None:
    """Settle a publication that a crash left in doubt, now that the file has other content."""
    found = next((stored for stored in revisions.history() if stored.digest == digest), None)
    if found is None:
        effects.abandon(session, key, "nothing was published, and the content has changed")
    else:
        done = effects.completion(
            key, guarded_publish.result_of(found.record), by="probe", revision=found.link
        )
        effects.complete(session, done)


def _object_id(repo: Repo, revision: str, *, must_exist: bool) -> Oid:
    """Resolve a revision. Unless it `must_exist`, a full id passes: only the remote may have it."""
    if "\0" in revision:
        raise Usage(f"{revision[:120]!r} is not the name of an object", "give an id or a ref")
    if not must_exist and re.match(OID_PATTERN, revision):
        return Oid(revision)
    if oid := repo.find(revision, "object"):
        return oid
    raise NotFound(f"{revision!r} is not an object here", "check the name, or git fetch")


def finish(runs: Runs, run_id: str, session: Session | None, *, failed: bool) -> None:
    """End the run and release its lease. Ending it the same way again does nothing."""
    head, status = runs.ledger.head(run_id), RunFinished("failed" if failed else "succeeded")
    if head.outcome not in (None, status.status):
        raise ended(head)
    if session:
        if not head.outcome:
            session.check()  # releasing a second time does nothing, which must not pass for an end
        session.release(*([] if head.outcome else [status]))


@contextmanager
def stopping_on_error(session: Session) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        stop_for(session, error)
        raise


def stop_for(session: Session, error: BaseException) -> None:
    """Record that the error has stopped the run, and give up the lease, if that works."""
    stop = RunStopped("interrupted")
    if isinstance(error, EffectInDoubt):
        stop = RunStopped("blocked", Problem.of(error))
    with suppress(FoundryError, OSError), session:
        session.release(stop)


def ref_update_key(ref: str, expected: Oid | None, new: Oid) -> tuple[str, Digest]:
    encode(ref, "the ref's name")
    check_ref_name(ref)
    if f"{ref.lower()}/".startswith(FOUNDRY_REFS):  # file names may ignore case
        raise Usage(f"{ref} is one of Foundry's own refs", "name a ref outside refs/foundry/")
    request = digest_of(codec.encode([ref, expected, new]))
    return f"ref {printable(ref)[:200]} {short(request)}", request


def move_ref(session: Session, ref: str, *, expected: Oid | None, new: Oid) -> None:
    """Compare-and-set a ref, unless this run has done so. It is an effect with its own probe."""
    repo, remote = session.repo, session.remote
    key, request = ref_update_key(ref, expected, new)
    result = codec.encode({"ref": ref, "oid": new}).decode()
    retrying = key in session.head.reserved
    if not remote:
        repo.refs.read(ref)  # a symbolic ref is refused here, before anything is reserved
    if ref.startswith("refs/heads/") and (kind := repo.objects.header(new)[0]) != "commit":
        raise Usage(
            f"a branch cannot point at a {kind}", f"name a commit, such as {new}^{{commit}}"
        )

    def probe() -> effects.Found | bool:
        if not remote:
            checkouts.finish_move(repo, ref, old=expected, new=new)
        tip = remote.fetch(ref) if remote else repo.refs.read(ref)
        held = tip is not None and tip != expected and repo.is_ancestor(new, tip)
        if held and tip and expected and tip != new and repo.is_ancestor(new, expected):
            held = repo.is_ancestor(expected, tip) is False  # going back: old history has it too
        if held is None:
            raise in_doubt(session.head, key, f"; the history of {ref} is missing")
        return effects.Found(result) if held else False

    # Only an earlier try of our own can have done it; anyone else's move is a conflict.
    asked = probe if retrying else None
    if effects.begin(session, key, request, probe=asked, idempotent=True) is not None:
        return
    try:
        if remote is None:
            why = f"update by {session.run_id}"
            checkouts.move_branch(repo, ref, expected=expected, new=new, why=why, retrying=retrying)
        elif (actual := remote.push(ref, expected=expected, new=new, hooks=True)) != new:
            raise RefMoved(ref, expected, actual)
    except (RefConflict, CheckoutDirty, RemoteDeclined) as error:
        if not isinstance(error, CheckoutDirty) or repo.refs.read(ref) != new:
            effects.abandon(session, key, f"the ref was not moved ({error.code})")
        raise
    effects.complete(session, effects.completion(key, result, by="controller"))
