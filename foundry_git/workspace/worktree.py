"""A workspace's checkout: resetting it to a commit, and reading what a command left there.

This is the same at every level of isolation. The subclasses only make the command's `.git`.
"""

import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from foundry_git.base import files
from foundry_git.base.errors import Integrity, StoreIo
from foundry_git.base.ids import Oid
from foundry_git.git.changes import PathChange, changes_between, stage
from foundry_git.git.command import Git, failure
from foundry_git.git.objects import GITLINK, TREE, Entry
from foundry_git.git.repo import Repo
from foundry_git.git.settings import hooks_off
from foundry_git.workspace import (
    disarm,
    index,
    small_move,
    submodules,
    worktree_settings,
)
from foundry_git.workspace.inventory import Changes, Inventory, is_special
from foundry_git.workspace.private_repository import Template
from foundry_git.workspace.worktree_head import head_of, linked_admin

_SETTINGS = (
    "core.fsmonitor=false",
    "core.sparseCheckout=false",  # a test result is for the whole tree
    "core.splitIndex=false",
    "index.skipHash=false",
    "core.ignoreStat=false",
    "core.checkStat=default",
    "core.trustctime=true",
    "submodule.recurse=false",
)
#: Every version of the index stores a submodule's mode as these bytes.
_GITLINK_MODE = GITLINK.to_bytes(4, "big")


class Worktree(ABC):
    """The folder above `path` is the step's too, so that `setup` can make `../NAME` lead on."""

    def __init__(
        self,
        repo: Repo,
        path: Path,
        admin: Path,
        template: Template,
        *,
        lock: int | None,
        is_a_persons: bool = False,
    ) -> None:
        self._repo, self.path, self._template = repo, path, template
        #: The Git folder that the controller uses for it.
        self.admin = admin
        chosen = (*_SETTINGS, *hooks_off(repo.settings))
        if not is_a_persons:  # in theirs, their own `core.fileMode` holds
            chosen += index.workspace_settings(repo.settings, path)
        self._settings = tuple(word for setting in chosen for word in ("-c", setting))
        # Named outright: a step may have deleted or replaced `.git`.
        where = (f"--git-dir={admin}", f"--work-tree={path}")
        self._variables = worktree_settings.variables(repo, admin)
        env, fds = template.blanked | self._variables, () if lock is None else (lock,)
        self.git = Git(path, (*self._settings, *where), env, fds)
        self.head = head_of(repo, admin, self._settings, fds)
        #: The untracked paths that the last checkout left in place.
        self.kept: list[str] = []
        #: The version of the index that the last snapshot left, and that snapshot's tree.
        self._snapshot: tuple[bytes | None, Oid] | None = None
        #: What the search for hand edits found, which the checkout after it need not find again.
        self._changes: Changes | None = None
        self._gitlinks: tuple[bytes | None, list[str]] = (None, [])

    # What depends on how the command's `.git` is made

    @abstractmethod
    def is_intact(self) -> bool:
        """Tell whether `create` has ended, and no command has wrecked what it made."""

    @abstractmethod
    def create(self, commit: Oid) -> None:
        """Make a worktree with HEAD at `commit`, and no files."""

    @abstractmethod
    def unregister(self) -> None:
        """Remove the controller's Git folder."""

    @abstractmethod
    def set_head(self, commit: Oid) -> None:
        """Detach HEAD at `commit`, and leave the files."""

    @abstractmethod
    def history(self) -> tuple[Git, str]:
        """Return a `git` that can read the commits made here, and the last of them."""

    @abstractmethod
    def new_commits(self, since_ns: int, held: Sequence[str]) -> list[Oid]:
        """Return the latest commit of each line of work since then, less the history of `held`."""

    @abstractmethod
    def reclaim_folders(self) -> None:
        """Make what a command left safe to read. Call this when its processes are gone."""

    @abstractmethod
    def detach_submodules(self) -> None:
        """Move each submodule's Git folder into its checkout. The workspace is then unusable."""

    @abstractmethod
    def _finish_checkout(self, commit: Oid) -> None:
        """Give the command its repository, and fill the submodules."""

    @abstractmethod
    def _follow_commands_index(self, known: Oid) -> None:
        """Heed what a command did to its index, which started as the tree `known`."""

    @abstractmethod
    def _take_back_index(self) -> None:
        """Undo what a command, whose processes are all gone, did to keep Git from seeing files."""

    @property
    def variables(self) -> dict[str, str]:
        """The variables that give a command's Git the settings of the user's checkout."""
        return {}

    def hold(self) -> None:  # noqa: B027
        """Keep Git from pruning it, until `release`."""

    def bring_home(self, commits: Sequence[Oid]) -> None:  # noqa: B027
        """Make sure that the user's repository has the objects of those commits."""

    def _disarm(self) -> None:  # noqa: B027
        """Make the submodules safe for the controller's Git to enter."""

    # Resetting and removing

    def check_out(self, commit: Oid, *, keep: Sequence[str]) -> None:
        """Make the folder hold `commit` and nothing else, but for the `keep` paths."""
        self._prepare_admin()
        self.head.set(commit)
        inventory = self._inventory()
        missing, strays = self._remove_changes(inventory)
        changes = self._changes_to(inventory, commit)
        if changes is None and inventory.commit:
            self.forget_index(commit)
        if changes is None or not strays <= set(keep):
            self._clean(keep)  # first, since a stray .gitattributes would shape the files
        if changes is not None and small_move.is_small(self._repo, [*changes, *missing]):
            stage(self.git, changes)
            small_move.write(self.git, changes, missing)
        else:
            self.git.output("read-tree", "--reset", "-u", commit)
        self.kept = self.untracked_paths() if keep and (strays or changes is None) else []
        inventory.take(commit, self._template.shape, self.kept, self.gitlinks())
        self._finish_checkout(commit)

    def _prepare_admin(self) -> None:
        """Clear what commands left in its Git folder, and give it what the user's has."""
        for name in ("index.lock", "MERGE_HEAD"):  # files, however refs are stored
            (self.admin / name).unlink(missing_ok=True)
        self.head.unlock()
        self.head.forget_operations()
        for name in ("rebase-merge", "rebase-apply", "info", worktree_settings.FILE):
            files.remove_tree(self.admin / name)
        worktree_settings.write(self._repo, self.admin, self.path, self._template.settings)
        for folder in self._repo.filter_folders:
            if not (link := self.admin / folder.name).exists():
                link.unlink(missing_ok=True)  # the repository has been moved
                link.symlink_to(folder)

    def _remove_changes(self, inventory: Inventory) -> Changes:
        """Remove what Git would overlook. Return the paths left to write, and to clean.

        Git would take a touched file for unchanged if only its mode differs, or what its filters
        drop. Nor does it clean a submodule, or a `.git` or a socket in a tracked folder.
        """
        found, self._changes = self._changes, None
        self.path.parent.chmod(mode := self._new_folder_mode())
        for beside in set(self.path.parent.iterdir()) - {self.path}:
            files.remove_tree(beside)
        inventory.set_folder_modes(mode)
        touched, strays = found or inventory.changes(self.git)
        for path in sorted(touched):  # a link in a folder's place goes before the paths behind it
            files.remove_tree(self.path / path)
        inventory.restore_index()
        gitlinks = inventory.gitlinks
        overlooked = {p for p in strays if Path(p).name == ".git" or is_special(self.path / p)}
        for path in overlooked.union(gitlinks):
            files.remove_tree(self.path / path)
        # A link that stood in for a folder is no file to write.
        folders = {str(folder) for path in (*touched, *gitlinks) for folder in Path(path).parents}
        return Changes(touched.union(gitlinks) - folders, strays.difference(overlooked, gitlinks))

    def _new_folder_mode(self) -> int:
        probe = self.beside(".used")
        files.discard(probe)
        probe.mkdir()
        mode = stat.S_IMODE(probe.stat().st_mode)
        probe.rmdir()
        return mode

    def _changes_to(self, inventory: Inventory, commit: Oid) -> list[PathChange] | None:
        """List the files to write, or return None if all of them have to be written.

        Git would not write a file again only because its attributes or filters have changed.
        """
        old = inventory.commit  # `git gc` may have removed it
        if old and inventory.shape == self._template.shape and self._repo.objects.exists(old):
            changes = changes_between(self.git, old, commit)
            if all(os.path.basename(one.path) != ".gitattributes" for one in changes):
                return changes
        return None

    def _clean(self, keep: Sequence[str]) -> None:
        done = self.git.attempt("clean", "-ffdxq", *(f"--exclude=/{path}" for path in keep))
        if done.returncode or index.UNOPENED_FOLDER.search(os.fsdecode(done.stderr)):
            raise failure("clean", done.stderr)

    def release(self) -> None:
        """End its `git` process, and open its records to the group that shares the repository."""
        self.head.close()
        for path in self.admin.glob("*") if self._repo.shared_bits else ():
            if not (path.is_symlink() or path.name.startswith("config")):  # those are the user's
                files.inherit_mode(path)

    def remove(self) -> Path | None:
        """Remove it and the folder above. Return the new place of what cannot be removed."""
        self.unregister()
        files.discard(self.beside(".used"))
        return files.discard(self.path.parent)

    # Reading what a command left

    def snapshot(self, known: Oid, *, leave_out: Sequence[str], keep: Sequence[str]) -> Oid:
        """Write the tree that `git add -A` gives, less untracked `leave_out` and `keep` paths.

        `known` is the tree that the command started from.
        """
        self._take_back_index()
        self._follow_commands_index(known)
        try:
            # The step may have made the `keep` paths, and nothing says that they are ignored.
            index.add_all(self.git, [*leave_out, *self._untracked(keep)])
            tree = Oid(self.git.text("write-tree"))
            self._snapshot = (self._index_version(), tree)
        finally:
            self._disarm()  # the index may have new submodules now
        return tree

    def unrecordable(self, old: Oid, new: Oid) -> str | None:
        """Say why the snapshot `new` would lose work in a repository inside this one, if so."""
        inner = self.git._replace(options=(*self._settings, *disarm.EXACTLY_HERE))
        return submodules.unrecordable(self.git, inner, old, new)

    def forget_index(self, commit: Oid) -> None:
        """Make the next snapshot read every file again."""
        self.git.output("read-tree", commit)

    def changed_files(self, commit: Oid) -> list[str]:
        """List the files of `commit` that differ in the folder."""
        self._take_back_index()
        return index.changed_files(self.git, commit)

    def last_commit(self) -> str:
        """Return the commit at which a command left HEAD; empty if that is none."""
        git, last = self.history()
        if last == "HEAD":
            return git.attempt("rev-parse", "-q", "--verify", last).stdout.decode().strip()
        return last

    def extras(self) -> list[str]:
        """List the untracked paths, ignored or not. A folder stands for all that is in it."""
        self._disarm()
        rows = self._status("--ignore-submodules", self._may_be_extra())
        return [row[3:] for row in rows if row.startswith(("?? ", "!! "))]

    def differences(self, since_ns: int) -> list[str]:
        """List the paths that are not as in HEAD, ignored or not. A folder stands for all in it.

        Files that have not changed since that moment may be left out.
        """
        self._disarm()
        return [
            row[3:] for row in self._status("--ignore-submodules=none", self._may_differ(since_ns))
        ]

    def untracked_paths(self, *excludes: str) -> list[str]:
        """List all, or those that the `--exclude` options match. A folder stands for all in it."""
        only = ("--ignored", *excludes) if excludes else ()
        return self.git.fields("ls-files", "-z", "--others", "--directory", *only)

    def submodule_folders(self) -> dict[str, Path]:
        """Return the Git folder of each submodule, by its path."""
        paths = self.gitlinks() if (self.path / ".gitmodules").exists() else []
        return {path: linked_admin(self.path / path) for path in paths}

    def gitlinks(self) -> list[str]:
        path = self.admin / "index"
        if not path.exists():
            return []
        if not (version := self._index_version()) or version != self._gitlinks[0]:
            has_any = _GITLINK_MODE in path.read_bytes()
            self._gitlinks = (version, disarm.gitlinks(self.git) if has_any else [])
        return self._gitlinks[1]

    def beside(self, suffix: str) -> Path:
        """Return the path for a file of the controller's about it, out of a step's reach."""
        return self.path.parent.with_suffix(suffix)

    def _untracked(self, globs: Sequence[str]) -> list[str]:
        """List the untracked paths that match and are not ignored."""
        flags = ("--others", "--exclude-standard", "--directory", "--no-empty-directory")
        # Without the second form, Git does not look for a match inside an untracked folder.
        pathspecs = (f":(glob){glob.rstrip('/')}{end}" for glob in globs for end in ("", "/**"))
        return self.git.fields("ls-files", "-z", *flags, "--", *pathspecs) if globs else []

    def _status(self, submodules_flag: str, paths: set[str] | None) -> list[str]:
        """Run `git status` on those paths; for None, on all."""
        if paths == set():
            return []
        flags = ("--no-renames", "--untracked-files=normal", "--ignored=matching", submodules_flag)
        only = small_move.literal(paths) if paths and len(paths) <= small_move.MOST_PATHS else []
        return self.git.fields("status", "--porcelain", "-z", *flags, "--", *only)

    def _may_be_extra(self) -> set[str] | None:
        """Return the only paths that `extras` has to look at, if they are known."""
        try:
            touched, strays = self._inventory().changes_without_git()
        except OSError:
            return None
        if not (tree := self._tree_of_index()):
            return touched | strays
        # Most steps write only files that their snapshot holds, and then no `git` need be asked.
        objects = self._repo.objects

        @cache
        def entries(folder: str) -> dict[str, Entry]:
            found = entry(folder) if folder else Entry(TREE, tree)
            return objects.entries(found.oid) if found and found.mode == TREE else {}

        def entry(path: str) -> Entry | None:
            folder, _, name = path.rpartition("/")
            return entries(folder).get(name)

        paths = touched | strays
        with suppress(Integrity, RecursionError):  # then Git looks at them all
            paths = {p for p in paths if not (one := entry(p)) or one.mode in (TREE, GITLINK)}
        return paths

    def _may_differ(self, since_ns: int) -> set[str] | None:
        """Return the only paths that `differences` has to look at, if they are known."""
        inventory, self._changes = self._inventory(), None
        if not (inventory.commit and self.is_intact()):
            return None
        try:
            self._changes = inventory.changes(self.git)
            recorded = changes_between(self.git, inventory.commit, "HEAD")
        except (OSError, StoreIo):  # a folder is shut, or `git gc` has removed that commit
            return None
        paths = {*self._changes.touched, *self._changes.strays, *(one.path for one in recorded)}
        return {path for path in paths if not _is_file_older_than(self.path / path, since_ns)}

    def _inventory(self) -> Inventory:
        return Inventory(self.path, self.admin)

    def _tree_of_index(self) -> Oid | None:
        """Return the tree of the last snapshot, if nothing has changed the index since."""
        version, tree = self._snapshot or (None, None)
        return tree if version and version == self._index_version() else None

    def _index_version(self) -> bytes | None:
        """Return the hash with which Git ends an index, unless `index.skipHash` is set."""
        with suppress(OSError):
            if files.is_regular(path := self.admin / "index"):
                return version if any(version := files.tail_of(path, 20)) else None
        return None

    def _fill_submodules(self, *, may_link: bool) -> None:
        git, repo = self.git._replace(options=self._settings), self._repo  # Git finds each folder
        submodules.check_out(git, [repo.git_dir, repo.common_dir], repo.checkout, may_link=may_link)


def _is_file_older_than(path: Path, moment_ns: int) -> bool:
    with suppress(OSError):
        found = path.lstat()
        return not stat.S_ISDIR(found.st_mode) and found.st_ctime_ns <= moment_ns
    return False
