"""`rebuild`: mending the ledger. What was there is copied first, and no valid event is dropped."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from foundry_git.archive.shards import find_archived
from foundry_git.base import failpoints, files, locks
from foundry_git.base.errors import (
    FSCK_HINT,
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
    why: str
    is_whole: bool = True  # False: events may have followed these
    replaces_journal: bool = False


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
            mender = _Mender(repo, new, from_refs=from_refs)
            if not is_sound:
                mender.salvage(path, stack)
            mender.mend_all(progress, done)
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


class _Mender:
    """Mends runs into the ledger `new`, which is also the old one unless that file is broken."""

    def __init__(self, repo: Repo, new: _Ledger, *, from_refs: bool) -> None:
        self._repo, self._new, self._from_refs = repo, new, from_refs
        self._old: _Ledger | None = new

    def salvage(self, path: Path, stack: ExitStack) -> None:
        """Open the broken ledger if that is possible, and copy whatever flags can be read."""
        self._old = None
        with suppress(Integrity):
            database = stack.enter_context(closing(Database(path, read_only=True)))
            self._old = Ledger(database, FOLD)
            for run_id, name, value in database.rows("SELECT run, name, value FROM marks"):
                self._new.set_flag(str(run_id), str(name), str(value))

    def mend_all(self, progress: Callable[[int, int], None], done: Rebuilt) -> None:
        known: list[str] = []
        # Either table of a broken file may be the one that still reads.
        for sql in ("SELECT id FROM runs ORDER BY number", "SELECT DISTINCT run FROM events"):
            with suppress(Integrity):
                known += [str(row[0]) for row in self._old.database.rows(sql)] if self._old else []
        known += [*journals_oldest_first(self._repo), *journal_ids(self._repo)]
        run_ids = [run_id for run_id in dict.fromkeys(known) if not self._has_left(run_id)]
        done.runs = len(run_ids)
        for number, run_id in enumerate(run_ids, 1):
            try:
                if what := self._mend(run_id):
                    done.repaired[run_id] = what
            except FormatTooNew as error:
                self._new.note_too_new(run_id, error)
                done.too_new[run_id] = error
            except (Integrity, LeaseHeld) as error:  # it must not hold up the others
                done.failed[run_id] = error
            progress(number, len(run_ids))
        self._new.set_flag("", IMPORTED, "yes")

    def _has_left(self, run_id: str) -> bool:
        """Tell whether the run is archived, and drop it if a restored ledger still holds it."""
        repo, new = self._repo, self._new
        with suppress(Integrity, SchemaTooNew, Usage):  # mending the run says what is wrong
            if new.is_removed(run_id):
                return True
            if local_journal(repo, run_id) is None and (found := find_archived(repo, run_id)):
                head, row = new.find_head(run_id), found.row
                if not head or (head.origin == row.origin and head.seq <= (row.seq or head.seq)):
                    return bool(new.remove({run_id: new.last_digest(run_id)}))
        return False

    def _mend(self, run_id: str) -> str | None:
        """Make the ledger and the journal agree on the run, and say what that took."""
        repo, new, last = self._repo, self._new, self._new.last_digest(run_id)
        chosen = _from_ledger(new, run_id) if last and not self._from_refs else self._choose(run_id)
        head, agrees = chosen.state.head, False
        with suppress(Integrity):
            agrees = new.verify(run_id).head == head
        if agrees and not chosen.replaces_journal:
            return None
        if last:
            leases.check_free(repo, head)
        if not agrees:
            lease = None if chosen.is_whole else head.lease
            suspect = {SUSPECT: lease.holder} if lease and lease.batching else {}
            if not new.adopt(chosen.state, chosen.lines, expected=last, flags=suspect):
                raise LeaseHeld(f"run {run_id} is being written to", "run the command again")
        if chosen.replaces_journal:
            rewrite_journal(repo, new, run_id)
        elif self._from_refs:
            flush_journal(repo, new, run_id)
        is_dropped = last and not chosen.is_whole
        return chosen.why + ("; the ledger's own version is in the copy" if is_dropped else "")

    def _choose(self, run_id: str) -> _Chosen:
        """Return the history to keep: the journal's, unless that is damaged or was set aside."""
        repo, old, journal = self._repo, self._old, None
        try:
            if journal := local_journal(repo, run_id):
                state = journal.replay(FOLD)
        except Integrity:
            if old is None or old.last_digest(run_id) is None:
                raise
            why = "its journal was damaged, and was written again from the ledger"
            ours = _from_ledger(old, run_id)._replace(why=why, replaces_journal=True)
            if journal and journal.tip.seq > ours.state.head.seq:
                raise  # the ledger cannot make up for it
            return ours
        if journal is None or repo.refs.read(locations.orphan_ref(run_id, journal.tip.oid)):
            if old and old.last_digest(run_id):
                why = "its journal was written from the ledger"
                return _from_ledger(old, run_id)._replace(why=why, replaces_journal=True)
            if journal is None:
                raise Integrity(f"run {run_id} has neither events nor a journal", FSCK_HINT)
        return _extended(old, journal, state)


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
    why = f"{journal.tip.seq} events were taken from its journal"
    if unflushed := state.head.seq - journal.tip.seq:
        why += f", and {unflushed} more kept from the ledger"
    return _Chosen(lines, state, why, is_whole=whole)


def _from_ledger(ledger: _Ledger, run_id: str) -> _Chosen:
    lines = list(ledger.lines(run_id))
    state, projected = FOLD.replay(run_id, lines), None
    with suppress(Integrity):
        projected = ledger.find_head(run_id)
    if projected and projected.seq > state.head.seq:  # recomputing would hide the loss
        message = f"run {run_id}: event {state.head.seq + 1} in the ledger is missing"
        raise Integrity(message, REBUILD_HINT)
    return _Chosen(lines, state, "its projection was recomputed from its events")
