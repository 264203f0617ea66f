"""Checkouts whose `.git` is a linked worktree's, which shares the user's refs and settings.

Effects run in one, and `git foundry checkout` gives one to a person.
"""

import os
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, suppress
from itertools import count
from pathlib import Path

from foundry_git.base import failpoints, files, locks
from foundry_git.base.errors import StepFailed, Usage
from foundry_git.base.ids import Oid, digest_of, short
from foundry_git.git.changes import changes_between
from foundry_git.git.command import Git
from foundry_git.git.repo import Repo
from foundry_git.workspace import index
from foundry_git.workspace.git_folder import (
    WORKTREE_CONFIG,
    Template,
    head_of,
    linked_admin,
    listed_checkout,
    write_shared,
)
from foundry_git.workspace.worktree import Worktree, latest_commits

_WHY_LOCKED = b"git foundry is using it; if it was killed, resume the run or git foundry prune\n"
_RECORD = "foundry-edit"


def worktree_list_lock(repo: Repo) -> AbstractContextManager[int]:
    """Lock the list of worktrees. Git fails if one goes away while it reads that list."""
    return locks.exclusive(repo.locks_dir / "worktrees", "changing the list of worktrees")


def _admin_for(repo: Repo, path: Path) -> Path:
    return repo.common_dir / "worktrees" / f"foundry-{short(digest_of(os.fsencode(path)))}"


def forget_purged(repo: Repo, cache: Path) -> None:
    """Unregister the worktrees in `cache` whose folders are gone, even if they were left locked."""
    for record in repo.common_dir.glob("worktrees/foundry-*/gitdir"):
        with suppress(OSError):
            path = listed_checkout(record.parent)
            if path.is_relative_to(cache) and not os.path.lexists(path.parent.with_suffix(".lock")):
                template = Template(repo, with_credentials=False)
                if not path.exists():
                    LinkedWorktree(template, path, admin=record.parent).unregister()


class LinkedWorktree(Worktree):
    _pipe_names = (".gitignore", ".gitattributes", ".gitmodules")

    def __init__(
        self,
        template: Template,
        path: Path,
        *,
        lock: int | None = None,
        admin: Path | None = None,
        is_a_persons: bool = False,
    ) -> None:
        admin = admin or _admin_for(template.repo, path)
        super().__init__(template, path, admin, lock=lock, is_a_persons=is_a_persons)
        self._staging = self.repo.common_dir / "foundry" / "staging" / admin.name
        self._is_held = False

    @property
    def variables(self) -> dict[str, str]:
        return (
            self.template.variables(self.admin) if (self.admin / WORKTREE_CONFIG).exists() else {}
        )

    def hold(self) -> None:
        """Keep it from the `git worktree prune` of a user who cannot see its folder."""
        self._is_held = True
        if self.admin.is_dir():
            write_shared(self.admin / "locked", _WHY_LOCKED)

    def release(self) -> None:
        if self._is_held:
            (self.admin / "locked").unlink(missing_ok=True)
        super().release()

    def _is_linked(self) -> bool:
        """Tell whether `create` has begun in this folder."""
        with suppress(OSError):
            return linked_admin(self.path) == self.admin.resolve()
        return False

    def is_intact(self) -> bool:
        return self.admin.is_dir() and self._is_linked()

    def create(self, commit: Oid) -> None:
        """Make a worktree with HEAD at `commit`, and no files.

        A killed `git worktree add` leaves files that break fetch, gc and fsck for the whole
        repository. So the files of gitrepository-layout(5) appear here in one rename.
        """
        self.unregister()
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / ".git").write_bytes(b"gitdir: %s\n" % os.fsencode(self.admin))
        files.make_folder(self._staging)
        (self._staging / "commondir").write_bytes(b"../../..\n")  # until it is moved
        with closing(head_of(self.repo, self._staging, self._settings, ())) as staged:
            staged.create(commit)
        for name, text in (("commondir", "../.."), ("gitdir", self.path / ".git")):
            write_shared(self._staging / name, os.fsencode(text) + b"\n")
        if self._is_held:
            write_shared(self._staging / "locked", _WHY_LOCKED)
        failpoints.reach("worktree.staged")
        with worktree_list_lock(self.repo):
            for tries_left in reversed(range(5)):
                try:
                    if not self.admin.parent.is_dir():
                        self.admin.parent.mkdir()
                        if self.repo.shared_bits:
                            shutil.copymode(self._staging, self.admin.parent)
                    self._staging.rename(self.admin)
                    break
                except (FileNotFoundError, FileExistsError):
                    if not tries_left:  # `git gc` removes that folder while it is empty
                        raise
        failpoints.reach("worktree.created")

    def unregister(self) -> None:
        files.discard(self._staging)
        if self.admin.exists():
            files.make_folder(self._staging.parent)
            with worktree_list_lock(self.repo):
                self.admin.rename(self._staging)
            failpoints.reach("worktree.unregistered")
            files.discard(self._staging)
        self.head.remove()

    def history(self) -> tuple[Git, str]:
        return self.git, self.head.detached_at() or "HEAD"

    def new_commits(self, since_ns: int, held: Sequence[str]) -> list[Oid]:
        # Branches and the stash are the user's own here, so only HEAD's reflog counts.
        moves = self.head.moves_since(since_ns)
        made = {commit for commit, why in moves if not why.startswith(("checkout:", "reset:"))}
        return latest_commits(self.repo.git, made, set(held))

    def _follow_commands_index(self, known: Oid) -> list[str]:
        if self._tree_of_index() != known:
            index.follow_modes(self.git, self._index, known)
        return []

    def _take_back_index(self) -> None:
        super()._take_back_index()
        if not os.access(self.path, os.R_OK | os.X_OK):
            raise StepFailed("it made its own workspace unreadable")
        self.head.unlock()
        if not self._tree_of_index():  # a snapshot leaves no file marked to be overlooked
            index.clear(self.git)


class EditCheckout(LinkedWorktree):
    """A person's checkout of a candidate. It remembers the commit that their edits are made on."""

    def __init__(self, repo: Repo, path: Path, admin: Path | None = None) -> None:
        # The usual name may still serve a checkout that was moved away from `path`.
        first, own = _admin_for(repo, path), linked_admin(path)
        names = (first.with_name(f"{first.name}-{n}") if n > 1 else first for n in count(1))
        admin = admin or next(one for one in names if not one.exists() or one.resolve() == own)
        super().__init__(
            Template(repo, with_credentials=True), path, admin=admin, is_a_persons=True
        )

    @classmethod
    def at(cls, repo: Repo, path: Path) -> "EditCheckout | None":
        """Return the checkout in that folder, moved or not, if `make` made it for `repo`."""
        admin = linked_admin(path)
        is_ours = admin.parent == (repo.common_dir / "worktrees").resolve()
        return cls(repo, path, admin) if is_ours and (admin / _RECORD).is_file() else None

    def make(self, run: str, commit: Oid, files_of: Oid) -> None:
        """Make it in a folder that is new or empty, or is what a kill left of this same call."""
        names = os.listdir(self.path) if self.path.is_dir() else []
        # Without a record, nobody has been told of the folder. If Git has forgotten it, they were.
        if self._is_linked() and (self.admin.is_dir() or names == [".git"]):
            files.remove_tree(self.path)
        elif names or self.path.is_file():
            raise Usage(
                f"{self.path} exists, and is not empty; nothing was written", "name a new folder"
            )
        self.create(commit)
        self._prepare_admin()
        self.git.output("read-tree", "--reset", "-u", commit)
        self._finish_checkout(commit)
        self.show(run, commit, files_of)

    def show(self, run: str, commit: Oid, files_of: Oid) -> None:
        """Replace the tracked files. Ignored ones, such as a virtual environment, stay."""
        changes = changes_between(self.git, index.write_tree(self.git), files_of)
        index.refuse_to_overwrite(self.git, changes, "move those aside, or name a new folder")
        self.git.output("read-tree", "--reset", "-u", files_of)
        self._remember(run, commit, detach=True)

    @property
    def record(self) -> tuple[str, Oid]:
        """The run, and the commit that the edits are made on."""
        run, _, commit = (self.admin / _RECORD).read_text().strip().partition(" ")
        return run, Oid(commit)

    def edited_tree(self) -> Oid:
        """Write the tree of its files, committed or not, less the ignored ones."""
        known = self.repo.objects.commit(self.record[1]).tree
        try:
            return self.snapshot(known, leave_out=(), keep=())
        except StepFailed as error:
            raise Usage(
                f"the edit in {self.path} cannot be taken: {error.message}",
                "mend that, and run the command again",
            ) from None

    def taken(self, edit: Oid) -> None:
        """Note that later edits are made on `edit`. A branch that the person is on stays put."""
        self._remember(self.record[0], edit, detach=bool(self.head.detached_at()))

    def _remember(self, run: str, commit: Oid, *, detach: bool) -> None:
        if detach:
            with closing(self.head):
                self.head.set(commit)
        failpoints.reach("edit.remembering")
        write_shared(self.admin / _RECORD, f"{run} {commit}\n".encode())
