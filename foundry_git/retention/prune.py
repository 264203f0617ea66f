"""Removing what finished runs leave behind. Journals, revisions and evidence always stay."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct, field

from foundry_git.base import files, locks
from foundry_git.base.reporter import Reporter
from foundry_git.plan.head import Head
from foundry_git.retention.survey import Survey
from foundry_git.runs.local_data import EDITED_KIND, SAVED_KIND, is_trial_id, logs_dir
from foundry_git.runs.runs import Runs, facts_in, refuse_inside_step
from foundry_git.store import leases, locations
from foundry_git.store.journal import local_journal
from foundry_git.store.ledger import now
from foundry_git.workspace import saved_work
from foundry_git.workspace.linked_worktree import forget_purged
from foundry_git.workspace.pool import Slot
from foundry_git.workspace.workspace import Workspaces, warn_of_undeletable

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
    repo = runs.repo
    # Both are listed before the runs are read, so that whatever needs them is seen.
    free = [path for path in sorted(repo.locks_dir.glob("*")) if _is_free(path)]
    pins = repo.refs.names(locations.PINS)
    pruner = _Pruner(runs, reporter, older_than_s, Pruned(dry_run))
    pruner.prune_workspaces(of_unfinished=workspaces)  # first: a removal may save what one holds
    pruner.prune_logs_and_saved_work()
    pruner.prune_pins(pins)
    pruner.prune_lock_files(free)
    return pruner.done


class _Pruner:
    def __init__(self, runs: Runs, reporter: Reporter, older_than_s: float, done: Pruned) -> None:
        self._runs, self._repo, self._reporter, self.done = runs, runs.repo, reporter, done
        self._older_than_s, survey = older_than_s, Survey(runs, reporter)
        self._heads, self._unreadable = survey.verified_heads(), survey.faults
        for run_id in self._unreadable:
            reporter.warning(f"run {run_id} was left alone; see git foundry fsck")
        self._old = {
            head.id: head
            for head in self._heads.values()
            if not older_than_s or (now() - head.updated_at).total_seconds() >= older_than_s
        }
        ended = (head.id for head in self._old.values() if self._is_finished(head))
        self._finished = survey.removed_ids().union(ended)

    def _is_finished(self, head: Head) -> bool:
        """Tell whether a run has ended, with no effect in doubt. Settling one needs its log."""
        return (
            bool(head.outcome) and not head.reserved and not leases.is_live(self._repo, head.lease)
        )

    def prune_workspaces(self, *, of_unfinished: bool) -> None:
        pool, done = Workspaces(self._runs, _NO_RUN, self._reporter), self.done
        slots = pool.every_slot()

        def remove(slot: Slot) -> bool:
            return not locks.is_held(slot.lock_file) if done.dry_run else pool.remove_slot(slot)

        for slot in slots:
            run_id = slot.last_run() or _NO_RUN
            if not slot.is_linked or not (run_id in self._heads or run_id in self._unreadable):
                goes = time.time_ns() - files.written_ns(slot.lock_file) >= self._older_than_s * 1e9
            else:
                head = self._old.get(run_id) if of_unfinished else None
                goes = run_id in self._finished or bool(head and self._is_idle(slot, head))
            with self._removing(slot.path):
                if goes and remove(slot):
                    done.workspaces.append(str(slot.path))
        if done.dry_run:
            return
        for root in sorted({pool.pool.root, *(slot.folder.parent for slot in slots)}):
            for path in sorted(root.glob(files.UNDELETABLE_PREFIX + "*")):
                try:
                    files.remove_tree(path)
                except OSError:
                    warn_of_undeletable(self._reporter, path)
                    done.kept.append(str(path))
            with suppress(OSError):
                root.rmdir()
        forget_purged(self._repo, pool.pool.root.parent)

    def _is_idle(self, slot: Slot, head: Head) -> bool:
        """Tell whether the run can do without that workspace. If it cannot, warn why."""
        has_commands = locks.is_held(leases.commands_file(self._repo, head.id), by_sharers=True)
        if has_commands or leases.is_live(self._repo, head.lease):
            why = "it is running"
        elif head.reserved:
            why = f"an effect is in doubt; see git foundry status {head.id}"
        elif slot.teardown_mark.exists():
            why = f"its teardown has yet to run; git foundry resume {head.id}"
        else:
            return True
        self._reporter.warning(f"a workspace of run {head.id} stays: {why}")
        self.done.kept.append(str(slot.path))
        return False

    @contextmanager
    def _removing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as cause:  # one run's leftovers must not keep all the others'
            self._reporter.warning(f"{path} could not be removed: {cause.strerror}")
            self.done.kept.append(str(path))

    def prune_logs_and_saved_work(self) -> None:
        """Remove those of finished runs. A failed run can still go on, so it keeps both."""
        repo, done = self._repo, self.done
        over = self._finished - {head.id for head in self._old.values() if head.outcome == "failed"}
        done.kept += saved_work.places(repo, SAVED_KIND, self._finished - over)
        done.kept += saved_work.places(repo, EDITED_KIND, self._finished)
        done.saved += saved_work.places(repo, SAVED_KIND, over)
        if not done.dry_run:
            saved_work.remove(repo, SAVED_KIND, over)
        folders = sorted(logs_dir(repo.home, "").glob("*/"))
        for logs in (one for one in folders if one.name in over or self._is_of_a_dead_trial(one)):
            with self._removing(logs):
                if not done.dry_run:
                    files.remove_tree(logs)
                done.logs.append(str(logs))

    def _is_of_a_dead_trial(self, logs: Path) -> bool:
        """Tell whether a `doctor --try` that was killed left them. A live one holds a workspace."""
        name = logs.name
        if not is_trial_id(name) or name in self._heads or name in self._unreadable:
            return False
        with suppress(FileNotFoundError):
            if logs.stat().st_uid != os.geteuid():  # another user's workspaces cannot be seen
                return False
        slots = Workspaces(self._runs, _NO_RUN, self._reporter).every_slot()
        return not any(one.last_run() == name and locks.is_held(one.lock_file) for one in slots)

    def prune_pins(self, pins: list[str]) -> None:
        refs, done, by_run = self._repo.refs, self.done, dict[str, dict[str, str]]()
        for ref in pins:
            run_id, _, oid = ref.removeprefix(locations.PINS).rpartition(".")
            by_run.setdefault(run_id, {})[oid] = ref
        for run_id, pinned in by_run.items():
            if head := self._heads.get(run_id):
                done.pins += [pinned[oid] for oid in sorted(self._unneeded(head, set(pinned)))]
            elif run_id not in self._unreadable:
                done.pins += [ref for ref in pinned.values() if refs.age_s(ref) > _SEALING_S]
        if done.pins and not done.dry_run:
            orders = "".join(f"delete {ref}\n" for ref in done.pins)
            refs.run("update-ref", "--stdin", stdin=os.fsencode(orders))
        if (self._heads or pins) and not done.dry_run:
            refs.clear_stale_locks(locations.PINS)
            refs.run("pack-refs", "--all")

    def _unneeded(self, head: Head, pinned: set[str]) -> set[str]:
        """Return the pins that the journal makes needless: all, once nothing can follow."""
        journal = local_journal(self._repo, head.id)
        flushed = journal.tip.seq if journal else 0
        if flushed == head.seq and head.outcome != "failed" and self._is_finished(head):
            return pinned
        facts = facts_in(self._runs.ledger.lines(head.id, until=flushed), head.id)
        return pinned & {
            oid for one in facts for oid in (*one.commits(), *one.attachments().values())
        }

    def prune_lock_files(self, free: list[Path]) -> None:
        if self._unreadable:  # such a run may need any of them
            return
        needed = set()
        for head in self._heads.values():
            # A lease's file, there and free, is the proof that its holder is dead.
            for holder in filter(None, (head.lease, *head.reserved.values())):
                needed.add(leases.lease_file(self._repo, holder.nonce))
            if not self._is_finished(head):
                needed.add(leases.commands_file(self._repo, head.id))
        for path in free:
            if path not in needed and (self.done.dry_run or locks.remove_if_free(path)):
                self.done.lock_files.append(str(path))


def _is_free(path: Path) -> bool:
    is_lock = path.suffix in (".lease", ".steps", ".share") or path.name.startswith("ref-")
    return is_lock and locks.is_held(path, by_sharers=path.suffix == ".steps") is False
