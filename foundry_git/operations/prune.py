"""Removing what finished runs leave behind. Journals, revisions and evidence always stay."""

import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct, field

from foundry_git.git.repo import Repo
from foundry_git.model.errors import Integrity, SchemaTooNew
from foundry_git.model.fold import parse_event
from foundry_git.model.head import Head
from foundry_git.model.reporter import Reporter
from foundry_git.operations.inside_step import refuse_inside_step
from foundry_git.runner.workspace import EDITED_PREFIX, warn_of_undeletable
from foundry_git.runner.workspaces import Workspaces
from foundry_git.store import leases, locations
from foundry_git.store.flush import diverged
from foundry_git.store.journal import journal_ids, local_journal
from foundry_git.store.ledger import now
from foundry_git.store.runs import Runs
from foundry_git.system import files, locks

#: A pin whose run does not exist belongs to a sealing that is under way, or that was killed.
_SEALING_S = 3600


class Pruned(Struct, rename="camel"):
    dry_run: bool
    workspaces: list[str] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    pins: list[str] = field(default_factory=list)
    lock_files: list[str] = field(default_factory=list)
    #: What stays of those runs: edits made by hand, and what could not be removed.
    kept: list[str] = field(default_factory=list)


def prune(
    runs: Runs, reporter: Reporter, *, older_than_s: float, dry_run: bool, workspaces: bool = False
) -> Pruned:
    """With `workspaces`, those of unfinished runs go too."""
    if not dry_run:
        refuse_inside_step(runs.repo, "prune runs")
    repo, done = runs.repo, Pruned(dry_run)
    # Both are listed before the runs are read, so that whatever needs them is seen.
    free = [path for path in sorted(repo.locks_dir.glob("*")) if _is_free(path)]
    pins = repo.refs.names(locations.PINS)
    heads, unsure = _survey(runs, reporter)
    _prune_pool(Workspaces(runs, "pool", reporter), older_than_s, done)
    for head in heads.values():
        is_old = not older_than_s or (now() - head.updated_at).total_seconds() >= older_than_s
        if _is_finished(repo, head) and is_old:
            _prune_run(runs, head.id, reporter, done)
        elif workspaces and is_old:
            _prune_idle_workspaces(Workspaces(runs, head.id, reporter), head, done)
    for run_id in sorted(runs.ledger.archived_ids()) if runs.ledger_path.exists() else ():
        folders = locations.logs_dir(repo.home, run_id), Workspaces(runs, run_id, reporter).root
        if any(map(Path.exists, folders)):  # another clone has archived it
            _prune_run(runs, run_id, reporter, done)
    _prune_pins(runs, pins, heads, unsure, done)
    if not unsure:  # a run that cannot be read may need any of them
        _prune_lock_files(repo, free, heads, done)
    if (heads or pins) and not dry_run:
        repo.refs.clear_stale_locks(locations.PINS)
        repo.git.output("pack-refs", "--all")
    return done


def _survey(runs: Runs, reporter: Reporter) -> tuple[dict[str, Head], set[str]]:
    """The runs whose projections can be relied on, and the ids of the rest."""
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
    """Whoever settles an effect in doubt needs its log, even after the run's end."""
    return bool(head.outcome) and not head.reserved and not leases.is_live(repo, head.lease)


def _prune_pool(workspaces: Workspaces, older_than_s: float, done: Pruned) -> None:
    """It goes first, since what it holds of a run is set aside in that run's folder."""
    slots = workspaces.every_slot()
    for slot in slots:
        try:
            if older_than_s and time.time() - slot.lock_file.stat().st_mtime < older_than_s:
                continue
            if (
                not locks.is_held(slot.lock_file)
                if done.dry_run
                else workspaces.remove_pooled(slot)
            ):
                done.workspaces.append(str(slot.folder))
        except OSError as cause:
            workspaces.reporter.warning(f"{slot.folder} could not be removed: {cause.strerror}")
    if done.dry_run:
        return
    for root in {workspaces.pool.root, *(slot.folder.parent for slot in slots)}:
        for path in root.glob(files.UNDELETABLE_PREFIX + "*"):
            try:
                files.remove_tree(path)
            except OSError:
                warn_of_undeletable(workspaces.reporter, path)
        with suppress(OSError):
            root.rmdir()
            root.parent.rmdir()


def _prune_idle_workspaces(workspaces: Workspaces, head: Head, done: Pruned) -> None:
    """The run checks its candidate out again when it goes on. What it has saved stays."""
    if not (paths := workspaces.linked()):
        return
    repo, why = workspaces.repo, None
    has_commands = locks.is_held(leases.steps_file(repo, head.id), by_sharers=True)
    if has_commands or leases.is_live(repo, head.lease):
        why = "it is running"
    elif head.reserved:
        why = f"an effect is in doubt; see git foundry status {head.id}"
    elif workspaces.owes_teardown():
        why = f"its teardown has yet to run; git foundry resume {head.id}"
    elif not done.dry_run:
        try:
            workspaces.remove(saved_too=False)
        except OSError as cause:
            why = cause.strerror
    if why:
        workspaces.reporter.warning(f"the workspaces of run {head.id} stay: {why}")
    for path in paths:
        stays = why if done.dry_run else path.exists()
        (done.kept if stays else done.workspaces).append(str(path))


def _prune_run(runs: Runs, run_id: str, reporter: Reporter, done: Pruned) -> None:
    workspaces = Workspaces(runs, run_id, reporter)
    logs = locations.logs_dir(runs.repo.home, run_id)
    for folder, remove, removed in (
        (workspaces.root, partial(workspaces.remove, saved_too=True), done.workspaces),
        (logs, partial(files.remove_tree, logs), done.logs),
    ):
        stranded = workspaces.stranded() if folder == workspaces.root else []
        if not folder.exists() and not stranded:
            continue
        if done.dry_run:
            kept = [*folder.glob(EDITED_PREFIX + "*"), *workspaces.edited()]
            kept = kept if folder == workspaces.root else []
            kept += [
                path for path in stranded if path not in kept and not workspaces.may_remove(path)
            ]
        else:
            try:
                remove()
            except OSError as cause:  # one run's leftovers must not keep all the others'
                reporter.warning(f"{folder} could not be removed: {cause.strerror}")
            kept = [*sorted(folder.glob("*")), *filter(Path.exists, stranded)]
        done.kept += map(str, kept)
        if not kept and (done.dry_run or not folder.exists()):
            removed += sorted({str(path.parent) for path in stranded}) or [str(folder)]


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
        repo.git.output("update-ref", "--stdin", stdin=os.fsencode(orders))


def _unneeded(runs: Runs, head: Head, pinned: set[str]) -> set[str]:
    """Those that the journal holds; all of them, once it is whole and nothing can follow."""
    journal = local_journal(runs.repo, head.id)
    flushed = journal.tip.seq if journal else 0
    if flushed == head.seq and head.outcome != "failed" and _is_finished(runs.repo, head):
        return pinned
    held: set[str] = set()
    for line in runs.ledger.lines(head.id, until=flushed):
        fact = parse_event(line, f"an event of run {head.id}").fact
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
            needed.add(leases.steps_file(repo, head.id))
    for path in free:
        if path in needed:
            continue
        if done.dry_run or locks.remove_if_free(path):
            done.lock_files.append(str(path))
