"""Runs that a Git remote decides for. Its copy of the journal moves only by compare-and-set."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, suppress

from foundry_git.archive.host import Host
from foundry_git.archive.shards import ARCHIVE_REFS, REMOTES, Archived, supersedes
from foundry_git.base import failpoints, locks
from foundry_git.base.errors import (
    FormatTooNew,
    Hint,
    Integrity,
    RemoteDeclined,
    RemoteMismatch,
    RemoteUnavailable,
    RunExists,
    StoreBusy,
)
from foundry_git.base.ids import Oid
from foundry_git.git.bulk import Move, delete_refs
from foundry_git.git.refs import RefMoved
from foundry_git.git.remote import Remote
from foundry_git.git.remote_refs import forget_remotes, remembering
from foundry_git.git.repo import Repo
from foundry_git.plan.fold import FOLD
from foundry_git.plan.head import Head
from foundry_git.plan.plan import is_once
from foundry_git.plan.state import State
from foundry_git.runs.local_data import ACCEPTED, TO_SHARE
from foundry_git.runs.runs import Runs
from foundry_git.sharing import moved_hosts
from foundry_git.sharing.remotes import check_shared, fetch_journal, look_ahead, recorded_remote
from foundry_git.store import leases, locations
from foundry_git.store.journal import Batch, Journal, keep_as_orphan, local_journal, stub_oid
from foundry_git.store.ledger import TOO_NEW
from foundry_git.store.reconcile import flush_journal, import_journal, reconcile_run, shared_prefix

_TRIES = 5
#: A ref for each run whose events came from a remote that does not decide for it. It is a ref,
#: not a flag, since the copied journal outlives a lost ledger. No remote's name starts with "-".
_COPIED = REMOTES + "-copied/"

#: What a caller asked for, as a run shows it. Two runs with one id and equal inputs are twins.
Inputs = Callable[[State], dict[str, object]]


def sync(
    runs: Runs,
    remote: Remote,
    run_id: str,
    *,
    tip: Oid | None = None,
    twin_by: Inputs | None = None,
    archive: Host | None = None,
) -> bool:
    """Bring this clone up to the remote's journal. Returns whether the remote has the run.

    With `twin_by`, a local run that has done nothing gives way to its twin there. Pass `archive` if
    it was read with `tip` or after it. Raises `RunRemoved` for a run that has gone there.
    """
    with _one_at_a_time(remote, run_id), remembering():
        accepted, ref = _accepted(runs, run_id), locations.RUNS + run_id
        is_fresh = tip is None and not remote.knows(ref)
        if is_fresh:
            look_ahead(remote, [run_id])
        tip = tip or remote.fetch(ref)
        if accepted and tip == accepted[1]:
            return True
        try:
            theirs = fetch_journal(remote, run_id, tip=tip)
            if accepted and not (is_fresh or (theirs and theirs.contains(accepted[1]))):
                forget_remotes()  # another process here may have pushed since that was fetched
                theirs, archive = fetch_journal(remote, run_id), None
        except FormatTooNew as error:
            runs.ledger.note_too_new(run_id, error)
            raise
        return _take(runs, remote, run_id, theirs, twin_by, archive)


def push(
    runs: Runs,
    remote: Remote,
    ours: Head,
    *,
    then: dict[str, Move] | None = None,
    others: Sequence[Head] = (),
) -> bool:
    """Have the remote accept our events up to `ours`. False if another controller got there first.

    In that case our tail is under `refs/foundry/orphans/`, and their history is in the ledger.

    If the server can move several refs in one transaction, the push also carries the journals of
    `others`, and the moves in `then`. It empties `then` once they are made.
    """
    repo, ledger, run_id = runs.repo, runs.ledger, ours.id
    ref, then = locations.RUNS + run_id, {} if then is None else then
    with _one_at_a_time(remote, run_id), remembering():
        for _ in range(_TRIES):
            tip = flush_journal(repo, ledger, run_id)
            if tip.seq < ours.seq or ledger.digest_at(run_id, ours.seq) != ours.digest:
                return False
            seq, expected = _accepted(runs, run_id) or (0, None)
            if seq >= ours.seq:
                return True
            # The user's pre-push hook runs when source leaves the machine, not for each renewal.
            news = Journal(repo.objects, run_id, tip.oid).since(seq)
            hooks = any(has_source(repo, oid) for batch in news for oid in batch.parents[1:])
            move = Move(expected, tip.oid)
            if hooks and not remote.passes_hook(ref, move):
                there = remote.fetch(ref)
            elif expected and _push_together(runs, remote, {ref: move}, then, others):
                there = tip.oid
            else:
                there = remote.push(
                    ref, expected=expected, new=tip.oid, hooks=False, has_source=hooks
                )
            try:
                if there != tip.oid:
                    _take(runs, remote, run_id, fetch_journal(remote, run_id), None, None)
                elif expected is None:  # the ref was free, but an archived run's may be too
                    archive = Host(repo, remote)
                    archive.read([run_id])
                    _check_archive(runs, archive, run_id, (ours, tip.oid), None)
            except RemoteUnavailable as cause:
                message = f"{cause.message}\nthe push of run {run_id} may still take effect"
                raise RemoteUnavailable(message, *cause.hints) from None
            if there == tip.oid:
                _note_accepted(runs, run_id, tip)
                return True
            if there == stub_oid(repo.formats):
                raise Integrity(
                    f"{remote.name} has the stub of an archived run {run_id}, but its archive "
                    "lacks that run; nothing was run",
                    f"find out who moved or deleted {ARCHIVE_REFS} there",
                )
    raise StoreBusy(f"run {run_id} keeps moving on {remote.name}", "run the command again")


def _push_together(
    runs: Runs, remote: Remote, own: dict[str, Move], then: dict[str, Move], others: Sequence[Head]
) -> bool:
    """Try one atomic push of it all. False if that failed, or if there is only `own` to push."""
    tips, journals = dict[str, Batch](), dict[str, Move]()
    for head in others:
        if (accepted := _accepted(runs, head.id)) and accepted[0] < head.seq:
            tips[head.id] = flush_journal(runs.repo, runs.ledger, head.id)
            journals[locations.RUNS + head.id] = Move(accepted[1], tips[head.id].oid)
    more = {ref: move for ref, move in (journals | then).items() if ref not in own}
    if not (more and remote.push_atomically(own | more)):
        return False
    for run_id, tip in tips.items():
        _note_accepted(runs, run_id, tip)
    then.clear()
    return True


def has_source(repo: Repo, oid: Oid) -> bool:
    """Tell whether a commit has files or history. The base of a key of `once` has neither."""
    commit = repo.objects.commit(oid)
    return bool(commit.parents) or commit.tree != repo.empty_tree


def forget_accepted(runs: Runs, run_id: str) -> None:
    """Forget what the remote once accepted, so that it is taken as it is now."""
    runs.ledger.set_flag(run_id, ACCEPTED, "")
    _forget_copied(runs.repo, run_id)


def was_accepted(runs: Runs, run_id: str) -> bool:
    return _accepted(runs, run_id) is not None


def accepted_seq(runs: Runs, run_id: str) -> int:
    return (_accepted(runs, run_id) or (0, None))[0]


def _take(
    runs: Runs,
    remote: Remote,
    run_id: str,
    theirs: Journal | None,
    twin_by: Inputs | None,
    archive: Host | None,
) -> bool:
    accepted, archive = _accepted(runs, run_id), archive or Host(runs.repo, remote)
    if theirs is None:
        _check_archive(runs, archive, run_id, None, twin_by)
        if accepted:
            raise _lost(remote, run_id, "has been deleted")
        _check_not_a_copy(runs, remote, run_id)
        return False
    if accepted and theirs.tip.oid == accepted[1]:
        return True
    replayed = theirs.replay(FOLD)
    their_head = replayed.head
    check_shared(remote, their_head)
    if their_head.is_closed:
        raise moved_hosts.moved(runs.repo, f"run {run_id}", remote, their_head.remote or "")
    if not accepted:  # whoever put it there may have died before looking, or used plain Git
        _check_archive(runs, archive, run_id, (their_head, theirs.tip.oid), twin_by)
    for _ in range(_TRIES):
        if _try_to_take(runs, remote, theirs, replayed, twin_by):
            if remote.is_at(their_head.remote):
                _forget_copied(runs.repo, run_id)
                _note_accepted(runs, run_id, theirs.tip)
            return True
    raise StoreBusy(f"run {run_id} keeps changing here", "run the command again")


def _check_archive(
    runs: Runs, archive: Host, run_id: str, there: tuple[Head, Oid] | None, twin_by: Inputs | None
) -> None:
    """Raise if the id has gone to the remote's archive. `there` is the journal at its ref."""
    found, remote, repo = archive.get(run_id), archive.remote, runs.repo
    if not (found and remote) or (
        there and not supersedes(found.row, there[0].origin, there[0].seq)
    ):
        return
    state = runs.find(run_id)
    if state is None:
        runs.ledger.remove({run_id: None})
        raise found.error
    if there and (ours := local_journal(repo, run_id)) and ours.contains(there[1]):
        with suppress(RemoteDeclined):  # no clone will drive it in any case
            archive.remove_journals({run_id: there[1]})
    head = state.head
    if head.origin != found.row.origin:
        may_give_way = not (found.row.is_forgotten or _may_have_acted(runs, head))
        if not (may_give_way and _are_twins(runs, state, found.state(), twin_by)):
            raise RunExists(
                f"the archive of {remote.name} has a different run with the id {run_id}",
                "seal yours again under another --id",
            )
    if remote.is_at(head.remote) or recorded_remote(repo, head) is None:
        retire(runs, [(head, found)])
    raise found.error


def _try_to_take(
    runs: Runs, remote: Remote, theirs: Journal, replayed: State, twin_by: Inputs | None
) -> bool:
    repo, run_id = runs.repo, theirs.run_id
    ours, common, decides = None, 0, remote.is_at(replayed.head.remote)
    # Pushing what another remote supplied would let its writers act with this clone's rights.
    unvouched = decides and is_copied(repo, run_id)
    if state := runs.find(run_id):
        reconcile_run(repo, runs.ledger, run_id)
        ours = Journal(repo.objects, run_id, flush_journal(repo, runs.ledger, run_id).oid)
        common = shared_prefix(runs.ledger, theirs)
        accepted = accepted_seq(runs, run_id)
        twin = _are_twins(runs, state, replayed, twin_by)
        if common == 0 and (not twin or _may_have_acted(runs, state.head)):
            raise RunExists(
                f"{remote.name} has a different run with the id {run_id}: "
                + repr(replayed.head.title[:80]),
                "seal yours again under another --id",
            )
        if common < accepted:
            raise _lost(remote, run_id, f"has been rewound to before event {accepted}")
        if ours.contains(theirs.tip.oid) and not unvouched:
            return True
        if common < ours.tip.seq:
            keep_as_orphan(repo, run_id, ours.tip.oid)
    last = ours.tip.digest if ours else None
    if not decides:
        with suppress(RefMoved):
            repo.refs.move(_COPIED + run_id, expected=None, new=theirs.tip.oid)
    if (unvouched or common < theirs.tip.seq) and not import_journal(
        runs.ledger, theirs, after=common, expected=last
    ):
        return False
    failpoints.reach("share.imported")
    try:
        repo.refs.move(
            locations.RUNS + run_id, expected=ours.tip.oid if ours else None, new=theirs.tip.oid
        )
    except RefMoved:
        return False
    return True


def _are_twins(runs: Runs, ours: State, theirs: State, twin_by: Inputs | None) -> bool:
    """Tell whether two runs with one id stand for the same call."""
    is_for_a_remote = ours.head.remote or runs.ledger.flag(ours.head.id, TO_SHARE)
    if is_for_a_remote and is_once(ours.plan) and is_once(theirs.plan):
        return True  # the id is a digest of the key
    return twin_by is not None and twin_by(ours) == twin_by(theirs)


def _may_have_acted(runs: Runs, head: Head) -> bool:
    """Tell whether the run may have done anything. A shared one cannot, until it is accepted."""
    if was_accepted(runs, head.id):
        return True
    history = FOLD.history(head.id, runs.ledger.lines(head.id))
    working = (state.head for event, state in history if not event.fact.is_bookkeeping)
    return runs.has_begun(head) and any(then.started and not then.remote for then in working)


def is_stranded(runs: Runs, head: Head) -> bool:
    """Tell whether the run never got to its remote, which this clone has since left."""
    is_unsent = bool(head.remote) and not is_copied(runs.repo, head.id)
    return is_unsent and not (_may_have_acted(runs, head) or recorded_remote(runs.repo, head))


def is_copied(repo: Repo, run_id: str) -> bool:
    """Tell whether the run's events came from a remote that does not decide for it."""
    return repo.refs.read(_COPIED + run_id) is not None


def _forget_copied(repo: Repo, run_id: str) -> None:
    if is_copied(repo, run_id):
        repo.refs.clear_stale_locks(_COPIED)
        repo.refs.run("update-ref", "-d", _COPIED + run_id)


def _check_not_a_copy(runs: Runs, remote: Remote, run_id: str) -> None:
    state = runs.find(run_id) if is_copied(runs.repo, run_id) else None
    if state and remote.is_at(state.head.remote):
        raise RemoteMismatch(
            f"run {run_id} was fetched from another remote, and {remote.name}, which decides for "
            "it, does not have it; a copy can be read, but not continued",
            Hint("if you vouch for that copy", f"git foundry share {run_id} --restore"),
        )


def _lost(remote: Remote, run_id: str, how: str) -> Integrity:
    return Integrity(
        f"run {run_id} on {remote.name} {how} since it was accepted there; nothing was run",
        "find out who moved it, and whether anyone resumed it meanwhile",
        Hint(
            "to put this clone's copy back",
            f"git foundry share {run_id} --restore",
        ),
    )


def accepted_tips(runs: Runs) -> dict[str, str]:
    """Return, by run id, the last journal commit that each run's remote is known to have."""
    flags = runs.ledger.flag_by_run(ACCEPTED) if runs.ledger_path.exists() else {}
    return {run_id: flag.partition(" ")[2] for run_id, flag in flags.items()}


def _accepted(runs: Runs, run_id: str) -> tuple[int, Oid] | None:
    flag = runs.ledger.flag(run_id, ACCEPTED) if runs.ledger_path.exists() else ""
    seq, _, oid = flag.partition(" ")
    return (int(seq), Oid(oid)) if oid else None


def _note_accepted(runs: Runs, run_id: str, tip: Batch) -> None:
    runs.ledger.set_flag(run_id, ACCEPTED, f"{tip.seq} {tip.oid}")
    runs.ledger.set_flag("", TOO_NEW + run_id, "")


def _one_at_a_time(remote: Remote, run_id: str) -> AbstractContextManager[int]:
    path = remote.repo.locks_dir / f"{run_id}.share"
    timeout_s = remote.timeout_s + locks.BUSY_TIMEOUT_S  # the holder may be in a slow transfer
    return locks.exclusive(path, f"exchanging run {run_id}", timeout_s=timeout_s)


# Taking runs out of this clone, once an archive holds them or their tombstones.


_FETCHED = re.compile(rf"{REMOTES}(?:-copied|.+/runs)/([^/]+)")


def retire(runs: Runs, copies: Iterable[tuple[Head, Archived]]) -> set[str]:
    """Drop this clone's copies of runs that a remote has archived. Returns those that went.

    Events that the archive lacks are kept as an orphan: the remote's word destroys nothing here.
    """
    repo, copies = runs.repo, list(copies)
    for head, found in copies:
        if not found.holds(head.seq, head.digest):
            keep_as_orphan(repo, head.id, flush_journal(repo, runs.ledger, head.id).oid)
        if head.lease:
            leases.fence(repo, head.lease.nonce)
    gone = runs.ledger.remove({head.id: head.digest for head, _ in copies})
    drop_refs(repo, gone)
    return gone


def refs_of(repo: Repo, run_ids: Collection[str]) -> dict[str, Oid]:
    """Return the refs of those runs: journals, pins and fetched copies."""
    prefixes = [locations.RUNS, locations.PINS, REMOTES]
    listed, stub = repo.list_refs(*prefixes) if run_ids else {}, stub_oid(repo.formats)
    return {
        ref: tip
        for ref, tip in listed.items()
        if run_of(ref) in run_ids and not (tip == stub and ref.startswith(locations.RUNS))
    }


def drop_refs(repo: Repo, run_ids: Collection[str]) -> None:
    delete_refs(repo, refs_of(repo, run_ids))


def run_of(ref: str) -> str | None:
    if ref.startswith(locations.PINS):
        return ref.removeprefix(locations.PINS).rpartition(".")[0]
    if ref.startswith(REMOTES):
        return found[1] if (found := _FETCHED.fullmatch(ref)) else None
    return ref.split("/")[3]
