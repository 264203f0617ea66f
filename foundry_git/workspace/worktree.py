"""A workspace's checkout: resetting it to a commit, and reading what a command left there.

This is the same at every level of isolation. The subclasses only make the command's `.git`.
"""

import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from foundry_git.base import files
from foundry_git.base.errors import FSCK_HINT, Integrity, StepFailed, StoreIo
from foundry_git.base.ids import Oid
from foundry_git.git.changes import PathChange, changes_between, stage
from foundry_git.git.command import Git, failure
from foundry_git.git.objects import GITLINK, TREE
from foundry_git.git.settings import hooks_off
from foundry_git.store.reconcile import set_aside_damage
from foundry_git.workspace import index, submodules
from foundry_git.workspace.git_folder import WORKTREE_CONFIG, Template, head_of, linked_admin
from foundry_git.workspace.inventory import Changes, Inventory, is_special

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


class _Snapshot(NamedTuple):
    tree: Oid
    index_version: bytes | None
    listing: index.Listing | None


class Worktree(ABC):
    """The folder above `path` is the step's too, so that `setup` can make `../NAME` lead on."""

    #: The names of the pipes to remove after a command, lest Git wait on them. Empty for all.
    _pipe_names: tuple[str, ...] = ()

    def __init__(
        self, template: Template, path: Path, admin: Path, *, lock: int | None, is_a_persons: bool
    ) -> None:
        self.template, self.repo, self.path = template, template.repo, path
        #: The Git folder that the controller uses for it, and the one that commands use.
        self.admin = self._own = admin
        self._index = admin / "index"
        chosen = (*_SETTINGS, *hooks_off(self.repo.settings))
        if not is_a_persons:  # in theirs, their own `core.fileMode` holds
            chosen += index.workspace_settings(self.repo.settings, path)
        self._settings = tuple(word for setting in chosen for word in ("-c", setting))
        # Named outright: a step may have deleted or replaced `.git`.
        where = (f"--git-dir={admin}", f"--work-tree={path}")
        env, fds = template.blanked | template.variables(admin), () if lock is None else (lock,)
        self.git = Git(path, (*self._settings, *where), env, fds)
        self.head = head_of(self.repo, admin, self._settings, fds)
        #: The untracked paths that the last checkout left in place.
        self.kept: list[str] = []
        self._snapshot: _Snapshot | None = None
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
    def history(self) -> tuple[Git, str]:
        """Return a `git` that can read the commits made here, and the last of them or "HEAD"."""

    @abstractmethod
    def new_commits(self, since_ns: int, held: Sequence[str]) -> list[Oid]:
        """Return the latest commit of each line of work since then, less the history of `held`."""

    @abstractmethod
    def _follow_commands_index(self, known: Oid) -> list[str]:
        """Heed what a command did to its index, which was `known`. Return paths to leave out."""

    def reclaim_folders(self) -> None:
        """Make what a command left safe to read. Call this when its processes are gone."""
        self._changes = None
        self._inventory().remove_pipes(self._pipe_names)

    def set_head(self, commit: Oid) -> None:
        """Detach HEAD at `commit`, and leave the files."""
        self.head.set(commit)

    def _finish_checkout(self, commit: Oid) -> None:
        """Give the command its repository, and fill the submodules."""
        git, repo = self.git._replace(options=self._settings), self.repo  # Git finds each folder
        clones, may_link = [repo.git_dir, repo.common_dir], self._own == self.admin
        submodules.check_out(git, clones, repo.checkout, may_link=may_link)

    def _take_back_index(self) -> None:
        """Undo what a command, whose processes are all gone, did to keep Git from seeing files."""
        if not self.path.is_dir():
            raise StepFailed("it removed its own workspace")
        (self.admin / "index.lock").unlink(missing_ok=True)
        self._disarm()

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
            # This comes first, since a stray .gitattributes would shape the files.
            done = self.git.attempt("clean", "-ffdxq", *(f"--exclude=/{path}" for path in keep))
            if done.returncode or index.UNOPENED_FOLDER.search(os.fsdecode(done.stderr)):
                raise failure("clean", done.stderr)
        if changes is not None and index.is_small(self.repo, [*changes, *missing]):
            stage(self.git, changes)
            index.write_files(self.git, changes, missing)
        else:
            self.git.output("read-tree", "--reset", "-u", commit)
        others = ("ls-files", "-z", "--others", "--directory")
        self.kept = self.git.fields(*others) if keep and (strays or changes is None) else []
        inventory.take(commit, self.template.shape, self.kept, self.gitlinks())
        self._finish_checkout(commit)

    def _prepare_admin(self) -> None:
        """Clear what commands left in its Git folder, and give it what the user's has."""
        for name in ("index.lock", "MERGE_HEAD"):  # files, however refs are stored
            (self.admin / name).unlink(missing_ok=True)
        self.head.unlock()
        self.head.forget_operations()
        for name in ("rebase-merge", "rebase-apply", "info", WORKTREE_CONFIG):
            files.remove_tree(self.admin / name)
        self.template.write_worktree_config(self.admin, self.path)
        for folder in self.repo.filter_folders:
            if not (link := self.admin / folder.name).exists():
                link.unlink(missing_ok=True)  # the repository has been moved
                link.symlink_to(folder)

    def _remove_changes(self, inventory: Inventory) -> Changes:
        """Remove what Git would overlook. Return the paths left to write, and to clean.

        Git would take a touched file for unchanged if only its mode differs, or what its filters
        drop. Nor does it clean a submodule, or a `.git` or a socket in a tracked folder.
        """
        found, self._changes = self._changes, None
        files.discard(probe := self.beside(".used"))
        probe.mkdir()  # to learn the mode of a new folder
        self.path.parent.chmod(mode := stat.S_IMODE(probe.stat().st_mode))
        probe.rmdir()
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

    def _changes_to(self, inventory: Inventory, commit: Oid) -> list[PathChange] | None:
        """List the files to write, or return None if all of them have to be written.

        Git would not write a file again only because its attributes or filters have changed.
        """
        old = inventory.commit  # `git gc` may have removed it
        if old and inventory.shape == self.template.shape and self.repo.objects.exists(old):
            changes = changes_between(self.git, old, commit)
            if all(os.path.basename(one.path) != ".gitattributes" for one in changes):
                return changes
        return None

    def release(self) -> None:
        """End its `git` process, and open its records to the group that shares the repository."""
        self.head.close()
        for path in self.admin.glob("*") if self.repo.shared_bits else ():
            if not (path.is_symlink() or path.name.startswith("config")):  # those are the user's
                files.inherit_mode(path)

    def remove(self) -> Path | None:
        """Remove it and the folder above. Return the new place of what cannot be removed."""
        self._changes = None
        self.unregister()
        files.discard(self.beside(".used"))
        return files.discard(self.path.parent)

    def detach_submodules(self) -> None:
        """Move each submodule's Git folder into its checkout. The workspace is then unusable."""
        self._disarm()
        submodules.detach(self.git, self._own)

    # Reading what a command left

    def snapshot(self, known: Oid, *, leave_out: Sequence[str], keep: Sequence[str]) -> Oid:
        """Write the tree that `git add -A` gives, less untracked `leave_out` and `keep` paths.

        `known` is the tree that the command started from. The new one is on the disk on return.
        Raises `StepFailed` if the command left what a commit cannot hold.
        """
        for _ in range(2):
            with suppress(Integrity):
                self._take_back_index()
                excluded = self._follow_commands_index(known)
                try:
                    # The step may have made the `keep` paths, and they need not be ignored.
                    index.add_all(self.git, [*leave_out, *excluded, *self._untracked(keep)])
                    tree, has_new_gitlinks = self._write_tree(known)
                    break
                finally:
                    self._disarm()  # the index may have new submodules now
            # Git takes an emptied loose object for written, so clear those away and hash again.
            set_aside_damage(self.repo, since=0)
            self.forget_index(known)
        else:
            raise Integrity("the workspace's files cannot be stored intact", FSCK_HINT)
        if has_new_gitlinks or (self.path / ".gitmodules").exists():
            inner = self.git._replace(options=(*self._settings, *submodules.EXACTLY_HERE))
            if why := submodules.unrecordable(self.git, inner, known, tree):
                raise StepFailed(why)
        return tree

    def _write_tree(self, known: Oid) -> tuple[Oid, bool]:
        """Write and sync the tree of the index. Return it, and whether it has new submodules."""
        objects, last, tree, has_new_gitlinks = self.repo.objects, self._snapshot, None, False
        listing = index.read_if_small(self._index, self.repo.formats.oid_bytes)
        if listing and last and last.listing and last.tree == known:
            tree = index.write_changed_tree(objects, known, last.listing, listing)
        if not tree:
            is_sound, has_new_gitlinks = objects.sync_new(tree := index.write_tree(self.git), known)
            if not is_sound:
                raise Integrity("a new object is damaged", FSCK_HINT)
        self._snapshot = _Snapshot(tree, self._index_version(), listing)
        return tree, has_new_gitlinks

    def forget_index(self, tree: Oid) -> None:
        """Make the next snapshot read every file again."""
        self._snapshot = None
        self.git.output("read-tree", tree)

    def changed_files(self, commit: Oid) -> list[str]:
        """List the files of `commit` that differ in the folder."""
        self._take_back_index()
        return index.changed_files(self.git, commit)

    def last_commit(self) -> Oid | None:
        """Return the commit at which HEAD was left, if it is at any."""
        git, last = self.history()
        if last == "HEAD":
            last = git.attempt("rev-parse", "-q", "--verify", last).stdout.decode().strip()
        return Oid(last) or None

    def extras(self) -> list[str]:
        """List the untracked paths, ignored or not. A folder stands for all that is in it."""
        rows = self._status("--ignore-submodules", self._may_be_extra())
        return [row[3:] for row in rows if row.startswith(("?? ", "!! "))]

    def differences(self, since_ns: int) -> list[str]:
        """List the paths that are not as in HEAD, ignored or not. A folder stands for all in it.

        Files that have not changed since that moment may be left out.
        """
        self._disarm()
        rows = self._status("--ignore-submodules=none", self._may_differ(since_ns))
        return [row[3:] for row in rows]

    def matching(self, keep: Sequence[str]) -> set[str]:
        """Return the untracked paths that `keep` names. A folder stands for all that is in it."""
        flags = ("--others", "--directory", "--ignored", *(f"--exclude=/{path}" for path in keep))
        paths = self.git.fields("ls-files", "-z", *flags) if keep else []
        return {path.removesuffix("/") for path in paths}

    def submodule_folders(self) -> dict[str, Path]:
        """Return the Git folder of each submodule, by its path."""
        paths = self.gitlinks() if (self.path / ".gitmodules").exists() else []
        return {path: linked_admin(self.path / path) for path in paths}

    def gitlinks(self) -> list[str]:
        if not (version := self._index_version()) or version != self._gitlinks[0]:
            has_any = self._index.exists() and _GITLINK_MODE in self._index.read_bytes()
            self._gitlinks = (version, [*index.with_mode(self.git, GITLINK)] if has_any else [])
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
        self._disarm()
        flags = ("--no-renames", "--untracked-files=normal", "--ignored=matching", submodules_flag)
        only = index.literal(paths) if paths and len(paths) <= index.MOST_PATHS else []
        return self.git.fields("status", "--porcelain", "-z", *flags, "--", *only)

    def _may_be_extra(self) -> set[str] | None:
        """Return the only paths that `extras` has to look at, if they are known."""
        try:
            paths = set[str]().union(*self._inventory().changes_without_git())
        except OSError:
            return None
        if tree := self._tree_of_index():
            # Most steps write only files that their snapshot holds, and then no `git` is needed.
            listing = self._snapshot and self._snapshot.listing
            find = listing.get if listing else index.entry_finder(self.repo.objects, tree)
            with suppress(Integrity):  # then Git looks at them all
                paths = {p for p in paths if not (one := find(p)) or one.mode in (TREE, GITLINK)}
        return paths

    def _may_differ(self, since_ns: int) -> set[str] | None:
        """Return the only paths that `differences` has to look at, if they are known."""
        inventory, self._changes = self._inventory(), None
        if not (inventory.commit and self.is_intact()):
            return None
        try:
            self._changes = inventory.changes(self.git)
            is_there = self.head.detached_at() == inventory.commit
            recorded = [] if is_there else changes_between(self.git, inventory.commit, "HEAD")
        except (OSError, StoreIo):  # a folder is shut, or `git gc` has removed that commit
            return None
        paths = {*self._changes.touched, *self._changes.strays, *(one.path for one in recorded)}
        return {path for path in paths if not _is_file_older_than(self.path / path, since_ns)}

    def _inventory(self) -> Inventory:
        return Inventory(self.path, self.admin)

    def _tree_of_index(self) -> Oid | None:
        """Return the tree of the last snapshot, if nothing has changed the index since."""
        last, version = self._snapshot, self._index_version()
        return last.tree if last and version and version == last.index_version else None

    def _index_version(self) -> bytes | None:
        """Return the hash with which Git ends an index, unless `index.skipHash` is set."""
        with suppress(OSError):
            if files.is_regular(self._index):
                return version if any(version := files.tail_of(self._index, 20)) else None
        return None


def latest_commits(git: Git, made: set[str], held: set[str], *held_refs: str) -> list[Oid]:
    """Return those commits that are in the history of no other, made or held."""
    if not made:
        return []
    asked = "".join([*(f"{one}\n" for one in made), *(f"^{one}\n" for one in held)]).encode()
    flags = ("--parents", "--ignore-missing", "--stdin", "--not", *held_refs, "--")
    rows = [row.split() for row in git.text("rev-list", *flags, stdin=asked).splitlines()]
    parents = {parent for row in rows for parent in row[1:]}
    return [Oid(row[0]) for row in rows if row[0] not in parents]


def _is_file_older_than(path: Path, moment_ns: int) -> bool:
    with suppress(OSError):
        found = path.lstat()
        return not stat.S_ISDIR(found.st_mode) and found.st_ctime_ns <= moment_ns
    return False
