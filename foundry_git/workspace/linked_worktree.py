"""A workspace whose `.git` is a linked worktree's, which shares the user's refs and settings."""

import os
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, suppress
from itertools import count
from pathlib import Path

from foundry_git.base import failpoints, files, locks
from foundry_git.base.errors import StepFailed
from foundry_git.base.ids import Oid, digest_of, short
from foundry_git.git.command import Git
from foundry_git.git.repo import Repo
from foundry_git.workspace import index, inventory, private_commits, submodules, worktree_settings
from foundry_git.workspace.private_repository import Template
from foundry_git.workspace.worktree import Worktree
from foundry_git.workspace.worktree_head import head_of, linked_admin, listed_checkout, write_shared

_WHY_LOCKED = b"git foundry is using it; if it was killed, resume the run or git foundry prune\n"
_OPENED_BY_GIT = (".gitignore", ".gitattributes", ".gitmodules")


def worktree_list_lock(repo: Repo) -> AbstractContextManager[int]:
    """Lock the list of worktrees. Git fails if one goes away while it reads that list."""
    return locks.exclusive(repo.locks_dir / "worktrees", "changing the list of worktrees")


def _name_for(path: Path) -> str:
    return f"foundry-{short(digest_of(os.fsencode(path)))}"


def free_admin(repo: Repo, path: Path) -> Path:
    """Return a Git folder for a new worktree at `path`: none that serves one moved from there."""
    first = repo.common_dir / "worktrees" / _name_for(path)
    choices = (first.with_name(f"{first.name}-{n}") if n > 1 else first for n in count(1))
    return next(one for one in choices if not one.exists() or linked_admin(path) == one.resolve())


def forget_purged(repo: Repo, cache: Path) -> None:
    """Unregister the worktrees in `cache` whose folders are gone, even if they were left locked."""
    for record in repo.common_dir.glob("worktrees/foundry-*/gitdir"):
        with suppress(OSError):
            path = listed_checkout(record.parent)
            if path.is_relative_to(cache) and not os.path.lexists(path.parent.with_suffix(".lock")):
                template = Template(repo, with_credentials=False)
                if not path.exists():
                    LinkedWorktree(repo, path, template, admin=record.parent).unregister()


class LinkedWorktree(Worktree):
    def __init__(
        self,
        repo: Repo,
        path: Path,
        template: Template,
        *,
        lock: int | None = None,
        admin: Path | None = None,
        is_a_persons: bool = False,
    ) -> None:
        admin = admin or repo.common_dir / "worktrees" / _name_for(path)
        super().__init__(repo, path, admin, template, lock=lock, is_a_persons=is_a_persons)
        self._staging = repo.common_dir / "foundry" / "staging" / admin.name
        self._is_held = False

    @property
    def variables(self) -> dict[str, str]:
        return self._variables if (self.admin / worktree_settings.FILE).exists() else {}

    def hold(self) -> None:
        """Keep it from the `git worktree prune` of a user who cannot see its folder."""
        self._is_held = True
        if self.admin.is_dir():
            write_shared(self.admin / "locked", _WHY_LOCKED)

    def release(self) -> None:
        if self._is_held:
            (self.admin / "locked").unlink(missing_ok=True)
        super().release()

    def is_linked(self) -> bool:
        """Tell whether `create` has begun in this folder."""
        with suppress(OSError):
            return linked_admin(self.path) == self.admin.resolve()
        return False

    def is_intact(self) -> bool:
        return self.admin.is_dir() and self.is_linked()

    def create(self, commit: Oid) -> None:
        """Make a worktree with HEAD at `commit`, and no files.

        A killed `git worktree add` leaves files that break fetch, gc and fsck for the whole
        repository. So the files of gitrepository-layout(5) appear here in one rename.
        """
        self.unregister()
        self._changes = None
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / ".git").write_bytes(b"gitdir: %s\n" % os.fsencode(self.admin))
        files.make_folder(self._staging)
        (self._staging / "commondir").write_bytes(b"../../..\n")  # until it is moved
        with closing(head_of(self._repo, self._staging, self._settings, ())) as staged:
            staged.create(commit)
        for name, text in (("commondir", "../.."), ("gitdir", self.path / ".git")):
            write_shared(self._staging / name, os.fsencode(text) + b"\n")
        if self._is_held:
            write_shared(self._staging / "locked", _WHY_LOCKED)
        failpoints.reach("worktree.staged")
        with worktree_list_lock(self._repo):
            for tries_left in reversed(range(5)):
                try:
                    self._make_list_of_worktrees()
                    self._staging.rename(self.admin)
                    break
                except (FileNotFoundError, FileExistsError):
                    if not tries_left:  # `git gc` removes that folder while it is empty
                        raise
        failpoints.reach("worktree.created")

    def _make_list_of_worktrees(self) -> None:
        if not self.admin.parent.is_dir():
            self.admin.parent.mkdir()
            if self._repo.shared_bits:
                shutil.copymode(self._staging, self.admin.parent)

    def unregister(self) -> None:
        files.discard(self._staging)
        if self.admin.exists():
            files.make_folder(self._staging.parent)
            with worktree_list_lock(self._repo):
                self.admin.rename(self._staging)
            failpoints.reach("worktree.unregistered")
            files.discard(self._staging)
        self.head.remove()

    def fill(self, commit: Oid) -> None:
        """Write the files of a new checkout for a person. Nothing beside it is touched."""
        self._prepare_admin()
        self.git.output("read-tree", "--reset", "-u", commit)
        self._finish_checkout(commit)

    def set_head(self, commit: Oid) -> None:
        self.head.set(commit)

    def history(self) -> tuple[Git, str]:
        return self.git, self.head.detached_at() or "HEAD"

    def new_commits(self, since_ns: int, held: Sequence[str]) -> list[Oid]:
        # Branches and the stash are the user's own here, so only HEAD's reflog counts.
        moves = self.head.moves_since(since_ns)
        made = {commit for commit, why in moves if not why.startswith(("checkout:", "reset:"))}
        return private_commits.latest_of(self._repo.git, made, set(held))

    def reclaim_folders(self) -> None:
        self._changes = None
        inventory.remove_pipes_below(self.path, named=_OPENED_BY_GIT)

    def detach_submodules(self) -> None:
        submodules.detach(self.git, self.admin)

    def _finish_checkout(self, commit: Oid) -> None:
        self._fill_submodules(may_link=True)

    def _follow_commands_index(self, known: Oid) -> None:
        if self._tree_of_index() != known:
            index.follow_modes(self.git, self.admin / "index", known)

    def _take_back_index(self) -> None:
        if not os.access(self.path, os.R_OK | os.X_OK):
            raise StepFailed("it made its own workspace unreadable")
        (self.admin / "index.lock").unlink(missing_ok=True)
        self.head.unlock()
        if not self._tree_of_index():  # a snapshot leaves no file marked to be overlooked
            index.clear(self.git)
