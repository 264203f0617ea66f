"""Removing what finished runs leave behind. Journals, revisions and evidence always stay."""

import os
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field

from foundry_git.base import files, locks
from foundry_git.base.errors import Integrity, SchemaTooNew
from foundry_git.base.reporter import Reporter
from foundry_git.git.repo import Repo
from foundry_git.plan.head import Head
from foundry_git.runs.local_data import EDITED_KIND, SAVED_KIND, logs_dir
from foundry_git.runs.runs import Runs, facts_in, refuse_inside_step
from foundry_git.store import leases, locations
from foundry_git.store.journal import journal_ids, local_journal
from foundry_git.store.ledger import now
from foundry_git.store.reconcile import diverged
from foundry_git.workspace import saved_work
from foundry_git.workspace.linked_worktree import forget_purged
from foundry_git.workspace.pool import Slot
from foundry_git.workspace.workspace import warn_of_undeletable
from foundry_git.workspace.workspaces import Workspaces

#: A pin whose run does not exist belongs to a sealing that is under way, or that was killed.
_SEALING_S = 3600
#: Under this name goes what is saved from a workspace whose run is unknown. No run can have it.
_NO_RUN = "_unknown"


class Pruned(Struct, rename="camel"):
    dry_run: bool
    workspaces: list[str] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    pins: list[str] = field(default_factory=list)
    lock_files: list[str] = field(default_factory=list)
    #: The folders and refs that held work of steps which no candidate took.
    saved: list[str] = field(default_factory=list)
    #: What stays: edits made by hand, a failed run's saved work, and what could not be removed.
    kept: list[str] = field(default_factory=list)


def prune(
    runs: Runs, reporter: Reporter, *, older_than_s: float, dry_run: bool, workspaces: bool = False
) -> Pruned:
    """Remove what finished runs left. With `workspaces`, those of unfinished runs go too."""
    if not dry_run:
        refuse_inside_step(runs.repo, "prune runs")
    repo, done = runs.repo, Pruned(dry_run)
    # Both are listed before the runs are read, so that whatever needs them is seen.
    free = [path for path in sorted(repo.locks_dir.glob("*")) if _is_free(path)]
    pins = repo.refs.names(locations.PINS)
    heads, unsure = _survey(runs, reporter)
    archived = runs.ledger.removed_ids() if runs.ledger_path.exists() else ()
    old = {
        head.id: head
        for head in heads.values()
        if not older_than_s or (now() - head.updated_at).total_seconds() >= older_than_s
    }
    finished = {*archived, *(head.id for head in old.values() if _is_finished(repo, head))}
    pool = Workspaces(runs, _NO_RUN, reporter)
    slots = pool.every_slot()
    for slot in slots:  # they go first, since removing one may save what it holds
        run_id = slot.last_run() or _NO_RUN
        if not slot.is_linked or not (run_id in heads or run_id in unsure):
            goes = time.time_ns() - files.written_ns(slot.lock_file) >= older_than_s * 1e9
        else:
            is_wanted = workspaces and run_id in old
            goes = run_id in finished or (is_wanted and _is_idle(pool, slot, old[run_id], done))
        if goes:
            _prune_slot(pool, slot, done)
    if not dry_run:
        _tidy_cache(pool, slots, done)
    failed = {head.id for head in old.values() if head.outcome == "failed"}
    _prune_runs(repo, finished, failed, reporter, done)
    _prune_pins(runs, pins, heads, unsure, done)
    if not unsure:  # a run that cannot be read may need any of them
        _prune_lock_files(repo, free, heads, done)
    if (heads or pins) and not dry_run:
        repo.refs.clear_stale_locks(locations.PINS)
        repo.refs.run("pack-refs", "--all")
    return done


def _survey(runs: Runs, reporter: Reporter) -> tuple[dict[str, Head], set[str]]:
    """Return the heads of the runs that verify, and the ids of the runs that do not."""
    journals = journal_ids(runs.repo)
    if not journals and not runs.ledger_path.exists():
        return {}, set()
    with suppress(Integrity):
        runs.heads()  # fills a new ledger
    run_ids, heads = list(dict.fromkeys([*runs.ledger.ids(), *journals])), {}
    for number, run_id in enumerate(run_ids, 1):
        try:
            journal = local_journal(runs.repo, run_id)
            head = runs.ledger.verify(run_id).head
            if journal and runs.ledger.event(run_id, journal.tip.seq).digest != journal.tip.digest:
                raise diverged(run_id, journal.tip.seq)
            heads[run_id] = head
        except (Integrity, SchemaTooNew):
            reporter.warning(f"run {run_id} was left alone; see git foundry fsck")
        reporter.progress("reading runs", number, len(run_ids))
    return heads, set(run_ids) - heads.keys()


def _is_finished(repo: Repo, head: Head) -> bool:
    """Tell whether a run has ended, with no effect in doubt. Settling one needs its log."""
    return bool(head.outcome) and not head.reserved and not leases.is_live(repo, head.lease)


def _is_idle(pool: Workspaces, slot: Slot, head: Head, done: Pruned) -> bool:
    """Tell whether the run can do without that workspace. If it cannot, warn why."""
    has_commands = locks.is_held(leases.commands_file(pool.repo, head.id), by_sharers=True)
    if has_commands or leases.is_live(pool.repo, head.lease):
        why = "it is running"
    elif head.reserved:
        why = f"an effect is in doubt; see git foundry status {head.id}"
    elif slot.teardown_mark.exists():
        why = f"its teardown has yet to run; git foundry resume {head.id}"
    else:
        return True
    pool.reporter.warning(f"a workspace of run {head.id} stays: {why}")
    done.kept.append(str(slot.path))
    return False


def _prune_slot(pool: Workspaces, slot: Slot, done: Pruned) -> None:
    try:
        if not locks.is_held(slot.lock_file) if done.dry_run else pool.remove_slot(slot):
            done.workspaces.append(str(slot.path))
    except OSError as cause:  # one run's leftovers must not keep all the others'
        pool.reporter.warning(f"{slot.path} could not be removed: {cause.strerror}")
        done.kept.append(str(slot.path))


def _tidy_cache(pool: Workspaces, slots: list[Slot], done: Pruned) -> None:
    for root in sorted({pool.pool.root, *(slot.folder.parent for slot in slots)}):
        for path in sorted(root.glob(files.UNDELETABLE_PREFIX + "*")):
            try:
                files.remove_tree(path)
            except OSError:
                warn_of_undeletable(pool.reporter, path)
                done.kept.append(str(path))
        with suppress(OSError):
            root.rmdir()
    forget_purged(pool.repo, pool.pool.root.parent)


def _prune_runs(
    repo: Repo, finished: set[str], failed: set[str], reporter: Reporter, done: Pruned
) -> None:
    """Remove logs and saved work. A failed run can still go on, so it keeps both."""
    over = finished - failed
    done.kept += saved_work.places(repo, SAVED_KIND, failed & finished)
    done.kept += saved_work.places(repo, EDITED_KIND, finished)
    done.saved += saved_work.places(repo, SAVED_KIND, over)
    if not done.dry_run:
        saved_work.remove(repo, SAVED_KIND, over)
    for logs in sorted(logs_dir(repo.home, "").glob("*/")):
        if logs.name in over:
            try:
                if not done.dry_run:
                    files.remove_tree(logs)
                done.logs.append(str(logs))
            except OSError as cause:
                reporter.warning(f"{logs} could not be removed: {cause.strerror}")
                done.kept.append(str(logs))


def _prune_pins(
    runs: Runs, pins: list[str], heads: dict[str, Head], unsure: set[str], done: Pruned
) -> None:
    repo = runs.repo
    by_run: dict[str, dict[str, str]] = {}
    for ref in pins:
        run_id, _, oid = ref.removeprefix(locations.PINS).rpartition(".")
        by_run.setdefault(run_id, {})[oid] = ref
    for run_id, pinned in by_run.items():
        if head := heads.get(run_id):
            done.pins += [pinned[oid] for oid in sorted(_unneeded(runs, head, set(pinned)))]
        elif run_id not in unsure:
            done.pins += [ref for ref in pinned.values() if repo.refs.age_s(ref) > _SEALING_S]
    if done.pins and not done.dry_run:
        orders = "".join(f"delete {ref}\n" for ref in done.pins)
        repo.refs.run("update-ref", "--stdin", stdin=os.fsencode(orders))


def _unneeded(runs: Runs, head: Head, pinned: set[str]) -> set[str]:
    """Return the pins that the journal makes needless: all, once nothing can follow."""
    journal = local_journal(runs.repo, head.id)
    flushed = journal.tip.seq if journal else 0
    if flushed == head.seq and head.outcome != "failed" and _is_finished(runs.repo, head):
        return pinned
    held: set[str] = set()
    for fact in facts_in(runs.ledger.lines(head.id, until=flushed), head.id):
        held |= pinned.intersection((*fact.commits(), *fact.attachments().values()))
    return held


def _is_free(path: Path) -> bool:
    is_lock = path.suffix in (".lease", ".steps", ".share") or path.name.startswith("ref-")
    return is_lock and locks.is_held(path, by_sharers=path.suffix == ".steps") is False


def _prune_lock_files(repo: Repo, free: list[Path], heads: dict[str, Head], done: Pruned) -> None:
    # A lease's file, there and free, is the proof that its holder is dead.
    needed = set()
    for head in heads.values():
        for holder in filter(None, (head.lease, *head.reserved.values())):
            needed.add(leases.lease_file(repo, holder.nonce))
        if not _is_finished(repo, head):
            needed.add(leases.commands_file(repo, head.id))
    for path in free:
        if path in needed:
            continue
        if done.dry_run or locks.remove_if_free(path):
            done.lock_files.append(str(path))
