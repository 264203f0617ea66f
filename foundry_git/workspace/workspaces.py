"""The workspaces of one run: taking them from the pool, and giving them back."""

import json
import os
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path

from foundry_git.base import failpoints
from foundry_git.base.errors import FoundryError, StoreIo
from foundry_git.base.files import FileIdentity, identify
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import some_of
from foundry_git.git.repo import Repo
from foundry_git.runs.local_data import SAVED_KIND
from foundry_git.runs.runs import Runs
from foundry_git.workspace import included_files, saved_work
from foundry_git.workspace.declared_secrets import declared_for_any
from foundry_git.workspace.kept_paths import KeptPaths
from foundry_git.workspace.linked_worktree import LinkedWorktree
from foundry_git.workspace.pool import (
    MOST_POOLED,
    Pool,
    Slot,
    linked_prefix,
    slots_in,
    workspaces_dir,
)
from foundry_git.workspace.private_repository import Template
from foundry_git.workspace.private_worktree import PrivateWorktree
from foundry_git.workspace.workspace import Workspace, hand_edits
from foundry_git.workspace.worktree import Worktree


class Workspaces:
    def __init__(
        self, runs: Runs, run_id: str, reporter: Reporter, *, is_sandboxed: bool = False
    ) -> None:
        self._runs, self.repo, self.run_id, self.reporter = runs, runs.repo, run_id, reporter
        self._is_sandboxed = is_sandboxed
        self._open: dict[str, Workspace] = {}
        #: The names of the secrets, which no filter may see. A controller sets it before a step.
        self.withheld: Collection[str] | None = None
        self._has_pooled = False
        self._guard = threading.Lock()

    @property
    def pool(self) -> Pool:
        """Its folder is looked at each time, since a purge may have given the name away."""
        return Pool(self._runs, workspaces_dir(self.repo))

    @cached_property
    def template(self) -> Template:
        withheld = self._secrets_of_every_slot() if self.withheld is None else self.withheld
        return Template(self.repo, with_credentials=not self._is_sandboxed, withheld=withheld)

    def _secrets_of_every_slot(self) -> Iterator[str]:
        """Yield what to withhold in a command, such as `prune`, that may look at any workspace."""
        slots = [*self.pool.slots(), *of_other_paths(self.pool.root, "*")]
        yield from declared_for_any(self._runs, filter(None, map(Slot.last_run, slots)))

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
            claim(self.repo, slot)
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
        kind = LinkedWorktree if slot.is_linked else PrivateWorktree
        return kind(self.repo, slot.path, self.template, lock=lock)

    def every_slot(self) -> list[Slot]:
        """List the repository's slots, with those from before it was moved."""
        return self.pool.slots() + [slot for slot, is_ours in self._elsewhere("*") if is_ours]

    def _elsewhere(self, role: str) -> list[tuple[Slot, bool]]:
        slots = of_other_paths(self.pool.root, role)
        known = (slot for slot in slots if self._worktree_in(slot).admin.is_dir())
        return [(slot, is_claimed(self.repo, slot)) for slot in known]

    def edited(self) -> dict[Path, list[str]]:
        """Find what a person has changed in each of the run's workspaces. Saves nothing."""
        slots = (slot for slot in self.every_slot() if slot.last_run() == self.run_id)
        found = {slot.path: hand_edits(slot, self._worktree_in(slot)).names for slot in slots}
        return {path: names for path, names in found.items() if names}

    def save_unfinished(self) -> None:
        """Save the attempts that a killed controller of the run has left in its workspaces."""
        for slot in self.every_slot():
            is_due = slot.last_run() == self.run_id and slot.attempt_mark.exists()
            if is_due and (lock := self.pool.try_lock(slot, self.run_id)) is not None:
                with closing(self._workspace(self.run_id, slot, lock)) as workspace:
                    workspace.save()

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
            elif has_lost_its_maker(slot):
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


def claim(repo: Repo, slot: Slot) -> None:
    """Note which Git folder made the workspace, so that it is found after the repository moves.

    A copy of the repository has Git's records of it too. The note names the folder in a way that a
    rename keeps and a copy does not.
    """
    with suppress(OSError):  # without it, the workspace is not found after a move
        slot.owner_file.write_text(json.dumps([str(repo.common_dir), _identity(repo)]))


def is_claimed(repo: Repo, slot: Slot) -> bool:
    maker = _maker(slot)
    return maker is not None and maker[1].is_same_file(_identity(repo))


def has_lost_its_maker(slot: Slot) -> bool:
    maker = _maker(slot)
    return maker is not None and not maker[0].exists()


def of_other_paths(pool: Path, role: str) -> list[Slot]:
    """List the slots of all the user's repositories but the one whose pool this is."""
    others = (folder for folder in sorted(pool.parent.glob("*/")) if folder != pool)
    return [slot for folder in others for slot in slots_in(folder, role)]


def _maker(slot: Slot) -> tuple[Path, FileIdentity] | None:
    with suppress(OSError, ValueError, TypeError):
        path, identity = json.loads(slot.owner_file.read_bytes())
        return Path(path), FileIdentity(*identity)
    return None


def _identity(repo: Repo) -> FileIdentity:
    descriptor = os.open(repo.common_dir, os.O_RDONLY)
    try:
        return identify(descriptor)
    finally:
        os.close(descriptor)
