"""`rebuild`: mending the ledger. What was there is copied first, and no valid event is dropped."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from foundry_git.archive.shards import find_archived
from foundry_git.base import failpoints, files, locks
from foundry_git.base.errors import (
    FormatTooNew,
    FoundryError,
    Hint,
    Integrity,
    LeaseHeld,
    SchemaTooNew,
    Usage,
)
from foundry_git.git.refs import FOUNDRY_REFS
from foundry_git.git.repo import Repo
from foundry_git.plan.fold import FOLD
from foundry_git.plan.head import Head
from foundry_git.plan.state import State
from foundry_git.repair.fsck import ledger_to_read
from foundry_git.runs.runs import refuse_inside_step
from foundry_git.store import leases, locations
from foundry_git.store.database import LEDGER_NAME, REBUILD_HINT, Database, check_pages, copy_ledger
from foundry_git.store.journal import Journal, journal_ids, local_journal
from foundry_git.store.ledger import IMPORTED, SUSPECT, Ledger, now
from foundry_git.store.reconcile import flush_journal, rewrite_journal, set_aside_damage
from foundry_git.store.runs import claim_home, journals_oldest_first

_Ledger = Ledger[Head, State]
_SIDECARS = ("-wal", "-shm")


@dataclass
class Rebuilt:
    runs: int = 0
    #: The folder with the ledger as it was; None if there was no ledger.
    kept: Path | None = None
    #: What was done, for each run that needed something.
    repaired: dict[str, str] = field(default_factory=dict)
    failed: dict[str, FoundryError] = field(default_factory=dict)
    too_new: dict[str, FormatTooNew] = field(default_factory=dict)


class _Chosen(NamedTuple):
    lines: list[bytes]
    state: State
    whole: bool  # False: events may have followed these


def rebuild(repo: Repo, *, from_refs: bool, progress: Callable[[int, int], None]) -> Rebuilt:
    """Recompute projections from events; with `from_refs`, mend the events from the journals."""
    refuse_inside_step(repo, "rebuild the ledger")
    claim_home(repo)
    path, done = repo.home / LEDGER_NAME, Rebuilt()
    is_sound = _is_sound(repo, from_refs)
    if not path.exists() and not journal_ids(repo):
        return done
    with rebuild_lock(repo):
        if not is_sound:
            _check_unused(repo)
        if path.exists():
            done.kept = repo.home / "damaged" / f"ledger-{now():%Y%m%dT%H%M%S.%fZ}"
            files.make_folder(done.kept)
            copy_ledger(path, done.kept)
            for copy in done.kept.iterdir():
                files.inherit_mode(copy)
            files.sync(done.kept.parent)
        set_aside_damage(repo, since=0)
        repo.refs.clear_stale_locks(FOUNDRY_REFS)
        for pin in repo.refs.names(locations.PINS):
            repo.refs.set_aside_if_broken(pin)
        # A broken file is replaced only once everything that it still gave up is in the journals.
        target = path if is_sound else path.with_suffix(".new")
        with ExitStack() as stack:
            if not is_sound:
                _remove(target, "", *_SIDECARS)
            new = Ledger(stack.enter_context(closing(Database(target))), FOLD)
            old = new if is_sound else _salvage(path, new, stack)
            _mend_all(repo, old, new, from_refs, progress, done)
        if not is_sound:
            _check_unused(repo)
            _remove(path, *_SIDECARS)
            failpoints.reach("ledger.replacing")
            target.replace(path)
            files.sync(path.parent)
    return done


def rebuild_lock(repo: Repo) -> AbstractContextManager[int]:
    return locks.exclusive(repo.locks_dir / "rebuild", "rebuilding the ledger")


def _is_sound(repo: Repo, from_refs: bool) -> bool:
    try:
        with ledger_to_read(repo) as ledger:
            if ledger:
                check_pages(ledger.database)
    except Integrity:
        if not from_refs:
            raise
        return False
    return True


def _check_unused(repo: Repo) -> None:
    """Raise if a controller is running: it would go on writing to the replaced file."""
    if any(locks.is_held(path) for path in repo.locks_dir.glob("*.lease")):
        raise LeaseHeld(
            "a controller on this machine is still using the ledger, so it was not replaced",
            Hint("wait for it or end it, then", "git foundry rebuild --from-refs"),
        )


def _remove(path: Path, *suffixes: str) -> None:
    for suffix in suffixes:
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _salvage(path: Path, new: _Ledger, stack: ExitStack) -> _Ledger | None:
    """Open the broken ledger if that is possible, and copy whatever flags can be read."""
    try:
        old = Ledger(stack.enter_context(closing(Database(path, read_only=True))), FOLD)
    except Integrity:
        return None
    with suppress(Integrity):
        for run_id, name, value in old.database.rows("SELECT run, name, value FROM marks"):
            new.set_flag(str(run_id), str(name), str(value))
    return old


def _mend_all(
    repo: Repo,
    old: _Ledger | None,
    new: _Ledger,
    from_refs: bool,
    progress: Callable[[int, int], None],
    done: Rebuilt,
) -> None:
    known: list[str] = []
    # Either table of a broken file may be the one that still reads.
    for sql in ("SELECT id FROM runs ORDER BY number", "SELECT DISTINCT run FROM events"):
        with suppress(Integrity):
            known += [str(run_id) for (run_id,) in old.database.rows(sql)] if old else []
    run_ids = list(dict.fromkeys([*known, *journals_oldest_first(repo), *journal_ids(repo)]))
    run_ids = [run_id for run_id in run_ids if not _has_left(repo, new, run_id)]
    done.runs = len(run_ids)
    for number, run_id in enumerate(run_ids, 1):
        try:
            if what := _mend(repo, old, new, run_id, from_refs):
                done.repaired[run_id] = what
        except FormatTooNew as error:
            new.note_too_new(run_id, error)
            done.too_new[run_id] = error
        except (Integrity, LeaseHeld) as error:  # it must not hold up the others
            done.failed[run_id] = error
        progress(number, len(run_ids))
    new.set_flag("", IMPORTED, "yes")


def _has_left(repo: Repo, new: _Ledger, run_id: str) -> bool:
    """Tell whether the run is archived, and drop it if a restored ledger still holds it."""
    with suppress(Integrity, SchemaTooNew, Usage):  # mending the run says what is wrong
        if new.is_removed(run_id):
            return True
        if local_journal(repo, run_id) is None and (found := find_archived(repo, run_id)):
            head = new.find_head(run_id)
            if head is None or (
                head.origin == found.row.origin and head.seq <= (found.row.seq or head.seq)
            ):
                return bool(new.remove({run_id: new.last_digest(run_id)}))
    return False


def _mend(
    repo: Repo,
    old: _Ledger | None,
    new: _Ledger,
    run_id: str,
    from_refs: bool,
) -> str:
    last = new.last_digest(run_id)
    if not from_refs and last:
        history, what, rewrite = _from_ledger(new, run_id), "", False
    else:
        history, what, rewrite = _choose(repo, old, run_id)
    head, agrees = history.state.head, False
    with suppress(Integrity):
        agrees = new.verify(run_id).head == head
    if agrees and not rewrite:
        return ""
    if last:
        leases.check_free(repo, head)
    if not agrees:
        batching = head.lease if head.lease and head.lease.batching else None
        suspect = {SUSPECT: batching.holder} if batching and not history.whole else {}
        if not new.adopt(history.state, history.lines, expected=last, flags=suspect):
            raise LeaseHeld(f"run {run_id} is being written to", "run the command again")
    if last and not history.whole:
        what += "; the ledger's own version is in the copy"
    if rewrite:
        rewrite_journal(repo, new, run_id)
    elif from_refs:
        flush_journal(repo, new, run_id)
    return what or "its projection was recomputed from its events"


def _choose(repo: Repo, old: _Ledger | None, run_id: str) -> tuple[_Chosen, str, bool]:
    """Return the history to keep, why, and whether the journal must be rewritten from it."""
    journal = None
    try:
        if journal := local_journal(repo, run_id):
            state = journal.replay(FOLD)
    except Integrity:
        if old is None or old.last_digest(run_id) is None:
            raise
        ours = _from_ledger(old, run_id)
        if journal and journal.tip.seq > ours.state.head.seq:
            raise  # the ledger cannot make up for it
        return ours, "its journal was damaged, and was written again from the ledger", True
    if journal is None or repo.refs.read(locations.orphan_ref(run_id, journal.tip.oid)):
        if old and old.last_digest(run_id):
            return _from_ledger(old, run_id), "its journal was written from the ledger", True
        if journal is None:
            raise Integrity(
                f"run {run_id} has neither events nor a journal", Hint(command="git foundry fsck")
            )
    history = _extended(old, journal, state)
    what = f"{journal.tip.seq} events were taken from its journal"
    if unflushed := history.state.head.seq - journal.tip.seq:
        what += f", and {unflushed} more kept from the ledger"
    return history, what, False


def _from_ledger(ledger: _Ledger, run_id: str) -> _Chosen:
    lines = list(ledger.lines(run_id))
    state, projected = FOLD.replay(run_id, lines), None
    with suppress(Integrity):
        projected = ledger.find_head(run_id)
    if projected and projected.seq > state.head.seq:  # recomputing would hide the loss
        message = f"run {run_id}: event {state.head.seq + 1} in the ledger is missing"
        raise Integrity(message, REBUILD_HINT)
    return _Chosen(lines, state, True)


def _extended(old: _Ledger | None, journal: Journal, state: State) -> _Chosen:
    """Return the journal's events, and the ledger's later ones that follow from them."""
    run_id, lines, whole = journal.run_id, list(journal.lines()), False
    try:
        for line in old.lines(run_id, after=journal.tip.seq) if old else ():
            state = FOLD.apply(state, FOLD.parse(line, "an unflushed event"))
            lines.append(line)
        projected = old.find_head(run_id) if old else None
        whole = projected is not None and projected.digest == state.head.digest
    except FoundryError as error:
        if error.exit_status == Integrity.exit_status and not isinstance(error, Integrity):
            raise  # the disk is in trouble, not the data
        state = FOLD.replay(run_id, lines)  # a refused event may have left its mark
    return _Chosen(lines, state, whole)
