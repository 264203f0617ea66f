"""The workspaces of one run, in the user's cache directory: its own, and those of the pool."""

import os
import re
import threading
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from itertools import count
from pathlib import Path

from foundry_git.git.private_repository import Template
from foundry_git.git.private_worktree import PrivateWorktree, admins_dir
from foundry_git.git.repo import Repo
from foundry_git.git.worktree import Worktree
from foundry_git.model import events as ev
from foundry_git.model.errors import FoundryError, StoreIo
from foundry_git.model.fold import parse_event
from foundry_git.model.ids import digest_of, short
from foundry_git.model.reporter import Reporter
from foundry_git.model.text import some_of
from foundry_git.runner import hand_edits, included_files, moved_workspaces
from foundry_git.runner.kept_paths import KeptPaths
from foundry_git.runner.pool import MOST_POOLED, POOL_NAME, TEARDOWN_SUFFIX, Pool, Slot, unique_name
from foundry_git.runner.workspace import EDITED_PREFIX, SAVED_PREFIX, Workspace, warn_of_undeletable
from foundry_git.store.runs import Runs
from foundry_git.system import failpoints, files, locks


def workspaces_dir(repo: Repo) -> Path:
    from platformdirs import user_cache_path

    name = (repo.main_checkout or repo.common_dir).name
    # Spaces, colons and quotes in a path break shebangs, PATH and many a script.
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
    key = short(digest_of(os.fsencode(repo.common_dir)))
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))  # on macOS too
    cache = chosen if chosen.is_absolute() else user_cache_path()
    return (cache / "git-foundry").resolve() / f"{name[:40]}-{key}"


class Workspaces:
    def __init__(
        self, runs: Runs, run_id: str, reporter: Reporter, *, is_sandboxed: bool = False
    ) -> None:
        self._runs, self.repo, self.run_id, self.reporter = runs, runs.repo, run_id, reporter
        self._is_sandboxed = is_sandboxed
        self._open: dict[str, Workspace] = {}
        self._guard = threading.Lock()

    @cached_property
    def root(self) -> Path:
        return workspaces_dir(self.repo) / self.run_id

    @cached_property
    def pool(self) -> Pool:
        return Pool(self._runs, self.root.parent / POOL_NAME)

    @cached_property
    def template(self) -> Template:
        return Template(self.repo, with_credentials=not self._is_sandboxed)

    @cached_property
    def included(self) -> list[str]:
        return included_files.listed(self.repo)

    def get(self, name: str, kept: KeptPaths | None = None) -> Workspace:
        """The run's own workspace of that name; with `kept`, a private one from the pool."""
        key = f"{kept.role} {name}" if kept else name
        with self._guard:
            try:
                if key not in self._open:
                    self._open[key] = self._pooled(kept) if kept else self._linked(name)
            except OSError as cause:
                raise StoreIo(
                    f"cannot make a workspace in {self.root}: {cause.strerror}",
                    "set XDG_CACHE_HOME to a folder that you can write, and resume the run",
                ) from None
            workspace = self._open[key]
        if not workspace.has_unfinished():  # that is saved whole, edits and all
            workspace.save_edits()
        return workspace

    def _linked(self, name: str) -> Workspace:
        """It is a twin if a suspended controller still holds the first."""
        if not (self.root / f"{name}.lock").exists():  # as the first release named it
            name = unique_name(name, self.root)
        paths = (self.root / (name + f"+{number}" * (number > 1)) for number in count(1))
        locked = ((path, locks.try_lock(path.with_suffix(".lock"))) for path in paths)
        path, lock = next((path, lock) for path, lock in locked if lock is not None)
        moved_workspaces.claim(self.repo, path.with_suffix(".lock"))
        worktree = Worktree(self.repo, path, lock=lock)
        worktree.reclaim_folders()
        return Workspace(self, worktree, lock)

    def _pooled(self, kept: KeptPaths) -> Workspace:
        admins = admins_dir(self.repo)
        slot, lock = self.pool.take(
            kept.role, self.run_id, lambda slot: kept.worth(admins / slot.path.name)
        )
        with ExitStack() as unless_it_serves:
            workspace = Workspace(self, self._worktree_in(slot, lock), lock)
            unless_it_serves.callback(workspace.close)
            workspace.worktree.reclaim_folders()
            if (last := slot.last_run()) != self.run_id:
                try:
                    self._as_left(slot, workspace.worktree, lock).hand_on()
                except OSError as cause:
                    if last is None:
                        raise
                    self.reporter.warning(
                        f"{slot.folder} is passed over, since what run {last} left there cannot "
                        f"be set aside: {cause.strerror}; mend that, then run `git foundry prune`"
                    )
                    return self._pooled(kept)  # while this slot is still locked
                failpoints.reach("pool.handed_on")
                moved_workspaces.claim(self.repo, slot.owner_file)
                slot.lock_file.write_text(self.run_id)
            unless_it_serves.pop_all()
        return workspace

    def _worktree_in(self, slot: Slot, lock: int | None = None) -> Worktree:
        return PrivateWorktree(self.repo, slot.path, self.template, lock)

    def _as_left(self, slot: Slot, worktree: Worktree, lock: int) -> Workspace:
        """As the workspace of its last run, in whose folder anything of value is set aside."""
        last = Workspaces(self._runs, slot.last_run() or self.run_id, self.reporter)
        return Workspace(last, worktree, lock)

    def remove_pooled(self, slot: Slot) -> bool:
        """False if it is in use."""
        if (lock := self.pool.try_lock(slot, None)) is None:
            return False
        with closing(self._as_left(slot, self._worktree_in(slot, lock), lock)) as workspace:
            workspace.worktree.reclaim_folders()
            workspace.remove()
            slot.owner_file.unlink(missing_ok=True)
            slot.lock_file.unlink()
        return True

    def edited(self) -> dict[Path, list[str]]:
        """What a person has changed in each workspace. Changes no file of theirs."""
        every = self._own_worktrees()
        every += [self._worktree_in(s) for s in self.pool.slots() if s.last_run() == self.run_id]
        return {one.path: edits.names for one in every if (edits := self.edits_in(one))}

    def edits_in(self, worktree: Worktree) -> hand_edits.Edits | None:
        return hand_edits.find(self.repo, worktree, self._stop_after)

    def every_slot(self) -> list[Slot]:
        """Of the pool, and of those from before the repository was moved."""
        return self.pool.slots() + moved_workspaces.stranded_slots(self.repo, self.pool.root)

    def linked(self) -> list[Path]:
        """The run's own workspaces that Git lists."""
        return [one.path for one in self._own_worktrees() if one.admin.exists()]

    def _own_worktrees(self) -> list[Worktree]:
        paths = [*(lock.with_suffix("") for lock in self._lock_files()), *self.stranded()]
        return [Worktree(self.repo, path) for path in paths]

    def owes_teardown(self) -> bool:
        return any(self.root.glob("*" + TEARDOWN_SUFFIX))

    def stranded(self) -> list[Path]:
        """The workspaces from before the repository was moved."""
        return list(moved_workspaces.stranded(self.repo, self.root))

    def may_remove(self, stranded: Path) -> bool:
        is_in_this_cache = stranded.parents[2] == self.root.parents[1]
        note = stranded.with_suffix(".lock")
        return is_in_this_cache and moved_workspaces.is_claimed(self.repo, note)

    def close(self) -> None:
        has_pooled = any(" " in key for key in self._open)
        while self._open:
            self._open.popitem()[1].close()
        for slot in self.pool.slots() if has_pooled else ():
            if slot.number > MOST_POOLED:
                with suppress(FoundryError, OSError):  # prune says why
                    self.remove_pooled(slot)

    def remove(self, *, saved_too: bool) -> None:
        """Remove the workspaces that nobody is using. A person's edits always stay."""
        self.close()
        self._remove_stranded()
        if saved_too:
            for path in self.root.glob(EDITED_PREFIX + "*"):
                self.reporter.warning(f"{path} holds edits made by hand; remove it yourself")
            for path in self.root.glob(files.UNDELETABLE_PREFIX + "*"):
                try:
                    files.remove_tree(path)
                except OSError:
                    warn_of_undeletable(self.reporter, path)
        for path in self._lock_files():
            self._remove_if_free(path.with_suffix(""))
        for path in self.root.glob("*" + hand_edits.MARK_SUFFIX):
            if path.is_file() and not path.with_suffix(".lock").exists():
                path.unlink()  # an older release removed its workspace
        for path in list(self.root.glob(SAVED_PREFIX + "*")) if saved_too else ():
            warn_of_undeletable(self.reporter, files.discard(path))
        for path in filter(Path.is_symlink, list(self.root.glob("*"))):
            path.unlink()  # setup made it, for a path that leads out of the checkout
        with suppress(OSError):
            self.root.rmdir()
            self.root.parent.rmdir()

    def _remove_if_free(self, path: Path) -> None:
        if (lock := locks.try_lock(path.with_suffix(".lock"))) is None:
            return
        try:
            Workspace(self, Worktree(self.repo, path, lock=lock), lock).remove()
            path.with_suffix(".lock").unlink()
        finally:
            os.close(lock)

    def _remove_stranded(self) -> None:
        """What is kept of them goes to today's folder, where `prune` finds it."""
        old_roots = set()
        for path in self.stranded():
            if self.may_remove(path):
                self.root.mkdir(parents=True, exist_ok=True)
                self._remove_if_free(path)
                old_roots.add(path.parent)
            else:
                edits = self.edits_in(Worktree(self.repo, path))
                holds = f", with edits made by hand ({some_of(edits.names)})" if edits else ""
                self.reporter.warning(
                    f"{path} is a workspace from before this repository was moved or copied"
                    f"{holds}; if no other copy needs it, remove it and run `git worktree prune`"
                )
        for old in old_roots:
            for prefix in (SAVED_PREFIX, EDITED_PREFIX, files.UNDELETABLE_PREFIX):
                for path in list(old.glob(prefix + "*")):
                    path.rename(files.unused(self.root / path.name))
            with suppress(OSError):
                old.rmdir()
                old.parent.rmdir()

    def _stop_after(self, moment_ns: int) -> int | None:
        for line in self._runs.ledger.lines(self.run_id):
            event = parse_event(line, f"an event of run {self.run_id}")
            is_stop = isinstance(event.fact, ev.RunStopped | ev.RunFinished | ev.StepInterrupted)
            if is_stop and (at_ns := int(event.time.timestamp() * 10**9)) > moment_ns:
                return at_ns
        return None

    def _lock_files(self) -> list[Path]:
        # A saved folder is named for its step, which may end in ".lock".
        return sorted(path for path in self.root.glob("*.lock") if path.is_file())
