"""The workspaces of one run: taking them from the pool, and giving them back."""

import threading
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path

from foundry_git.git.private_repository import Template
from foundry_git.git.private_worktree import PrivateWorktree
from foundry_git.git.worktree import Worktree
from foundry_git.model.errors import FoundryError, StoreIo
from foundry_git.model.reporter import Reporter
from foundry_git.model.text import some_of
from foundry_git.runner import included_files, moved_workspaces, saved_work
from foundry_git.runner.cache_folder import workspaces_dir
from foundry_git.runner.kept_paths import KeptPaths
from foundry_git.runner.pool import MOST_POOLED, Pool, Slot, linked_prefix
from foundry_git.runner.workspace import Workspace, hand_edits
from foundry_git.store.locations import SAVED_KIND
from foundry_git.store.runs import Runs
from foundry_git.system import failpoints


class Workspaces:
    def __init__(
        self, runs: Runs, run_id: str, reporter: Reporter, *, is_sandboxed: bool = False
    ) -> None:
        self._runs, self.repo, self.run_id, self.reporter = runs, runs.repo, run_id, reporter
        self._is_sandboxed = is_sandboxed
        self._open: dict[str, Workspace] = {}
        #: The names of the secrets, which no filter may see. Set it before the first step.
        self.withheld: Collection[str] = ()
        self._has_pooled = False
        self._guard = threading.Lock()

    @property
    def pool(self) -> Pool:
        """Its folder is looked at each time, since a purge may have given the name away."""
        return Pool(self._runs, workspaces_dir(self.repo))

    @cached_property
    def template(self) -> Template:
        return Template(self.repo, with_credentials=not self._is_sandboxed, withheld=self.withheld)

    @cached_property
    def included(self) -> list[str]:
        return included_files.listed(self.repo)

    def get(self, name: str, kept: KeptPaths | None = None) -> Workspace:
        """Return the run's workspace of that name, with nothing unsaved in it.

        With `kept` it is a private one, which other runs use too. Without, it is a linked worktree.
        """
        role = kept.role if kept else f"{linked_prefix(self.run_id)}-{name.partition('-')[0]}"
        key = f"{role} {name}"
        with self._guard:
            try:
                if key not in self._open:
                    self._open[key] = self._take(role, kept)
            except OSError as cause:
                raise StoreIo(
                    f"cannot make a workspace in {self.pool.root}: {cause.strerror}",
                    "set XDG_CACHE_HOME to a folder that you can write, and resume the run",
                ) from None
            workspace = self._open[key]
        workspace.save()
        return workspace

    def _take(self, role: str, kept: KeptPaths | None) -> Workspace:
        def worth(slot: Slot) -> int:
            is_warm = kept and slot.reusable_mark.exists()
            return kept.worth(self._worktree_in(slot).admin) if kept and is_warm else 0

        slot, lock = self.pool.take(role, self.run_id, worth)
        with ExitStack() as unless_it_serves:
            workspace = self._workspace(self.run_id, slot, lock)
            unless_it_serves.callback(workspace.close)
            if (last := slot.last_run()) != self.run_id:
                try:
                    self._workspace(last or self.run_id, slot, lock, workspace.worktree).hand_on()
                except OSError as cause:
                    if last is None:
                        raise
                    self.reporter.warning(
                        f"{slot.folder} is passed over, since what run {last} left there cannot "
                        f"be saved: {cause.strerror}; mend that, then run `git foundry prune`"
                    )
                    return self._take(role, kept)  # while this slot is still locked
                failpoints.reach("pool.handed_on")
            moved_workspaces.claim(self.repo, slot)
            slot.give_to(self.run_id)
            workspace.worktree.hold()
            self._has_pooled |= not slot.is_linked
            unless_it_serves.pop_all()
        return workspace

    def _workspace(
        self, run_id: str, slot: Slot, lock: int, worktree: Worktree | None = None
    ) -> Workspace:
        if worktree is None:
            worktree = self._worktree_in(slot, lock)
            worktree.reclaim_folders()
        return Workspace(self.repo, run_id, self.reporter, slot, worktree, lock)

    def _worktree_in(self, slot: Slot, lock: int | None = None) -> Worktree:
        kind = Worktree if slot.is_linked else PrivateWorktree
        return kind(self.repo, slot.path, self.template, lock=lock)

    def every_slot(self) -> list[Slot]:
        """List the repository's slots, with those from before it was moved."""
        return self.pool.slots() + [slot for slot, is_ours in self._elsewhere("*") if is_ours]

    def _elsewhere(self, role: str) -> list[tuple[Slot, bool]]:
        slots = moved_workspaces.of_other_paths(self.pool.root, role)
        known = (slot for slot in slots if self._worktree_in(slot).admin.is_dir())
        return [(slot, moved_workspaces.is_claimed(self.repo, slot)) for slot in known]

    def edited(self) -> dict[Path, list[str]]:
        """Find what a person has changed in each of the run's workspaces. Saves nothing."""
        slots = (slot for slot in self.every_slot() if slot.last_run() == self.run_id)
        found = {slot.path: hand_edits(slot, self._worktree_in(slot)).names for slot in slots}
        return {path: names for path, names in found.items() if names}

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
        for slot in self.pool.slots() if self._has_pooled else ():
            if slot.number > MOST_POOLED and not slot.is_linked:
                with suppress(FoundryError, OSError):  # prune says why
                    self.remove_slot(slot)
        self._has_pooled = False

    def remove(self) -> None:
        """Remove the run's linked workspaces that nobody is using. The pool's stay for others."""
        self.close()
        role = f"{linked_prefix(self.run_id)}-*"
        for slot in self.pool.slots(role):
            self.remove_slot(slot)
        for slot, is_ours in self._elsewhere(role):
            if is_ours:
                self.remove_slot(slot)
            elif moved_workspaces.has_lost_its_maker(slot):
                edits = hand_edits(slot, self._worktree_in(slot)).names
                holds = f", with edits made by hand ({some_of(edits)})" if edits else ""
                self.reporter.warning(
                    f"{slot.path} is a workspace from before this repository was moved or copied"
                    f"{holds}; if no other copy needs it, remove it and run `git worktree prune`"
                )

    def remove_slot(self, slot: Slot) -> bool:
        """Save what it alone holds, for its last run, and remove it. False if it is in use."""
        if (lock := self.pool.try_lock(slot, self.run_id)) is None:
            return False
        with closing(self._workspace(slot.last_run() or self.run_id, slot, lock)) as workspace:
            workspace.remove()
        return True


def remove_finished(runs: Runs, run_ids: Collection[str], reporter: Reporter) -> None:
    """Remove the linked workspaces of runs that cannot go on, and what their steps had saved."""
    run_ids = set(run_ids)
    for slot in Workspaces(runs, "", reporter).every_slot():
        if slot.is_linked and (run_id := slot.last_run()) in run_ids:
            Workspaces(runs, str(run_id), reporter).remove_slot(slot)
    saved_work.remove(runs.repo, SAVED_KIND, run_ids)
