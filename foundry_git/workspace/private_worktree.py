"""A folder that has two Git folders: the step's `.git`, and one that only the controller uses.

The controller's is a linked worktree's, which Git's list of worktrees lacks. So a checkout or a
snapshot has the user's objects, filters and LFS store, and nothing that a step could write.
"""

import os
import re
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from foundry_git.base import failpoints, files, permissions
from foundry_git.base.errors import StepFailed, StoreIo
from foundry_git.base.ids import Oid
from foundry_git.git import small_move
from foundry_git.git.changes import PathChange, changes_between
from foundry_git.git.command import Git, nul_list, said
from foundry_git.git.objects import GITLINK
from foundry_git.git.repo import Repo
from foundry_git.workspace import index as index_flags
from foundry_git.workspace import private_commits, private_repository, submodules
from foundry_git.workspace import submodules as submodule_work
from foundry_git.workspace.inventory import Changes, Inventory, is_special
from foundry_git.workspace.private_repository import Template
from foundry_git.workspace.worktree import Worktree

#: What `setup` may have arranged in `.git`, and more work in the same checkout still needs.
_LASTING = ("config", "hooks", "modules", "lfs")
#: Every version of the index stores a submodule's mode as these bytes.
_GITLINK_MODE = GITLINK.to_bytes(4, "big")
_LEADS_ELSEWHERE = re.compile(r"(?i)(\A|/)(\.\.|\.git|)(/|\Z)")
_TRACKED_THOUGH_IGNORED = ("ls-files", "-z", "--cached", "--ignored", "--exclude-standard")


def admins_dir(repo: Repo) -> Path:
    """In the user's Git folder, where the user's conditional includes apply."""
    return repo.common_dir / "foundry" / "pool"


class PrivateWorktree(Worktree):
    """The folder above `path` is the step's too, so that `setup` can make `../NAME` lead on."""

    def __init__(
        self, repo: Repo, path: Path, template: Template, *, lock: int | None = None
    ) -> None:
        super().__init__(repo, path, template, lock=lock, admin=admins_dir(repo) / path.name)
        self._own = path / ".git"
        #: What the search for hand edits found, which the checkout after it need not find again.
        self._changes: Changes | None = None
        self._gitlinks: tuple[bytes | None, list[str]] = (None, [])
        # After a power cut the index is restored from the inventory, so syncing it is no use.
        self.git = self.git.with_config("core.fsync=committed,reference")

    @property
    def variables(self) -> dict[str, str]:
        return {}  # its own config has them

    def hold(self) -> None:
        """Git does not list it, so nothing prunes it."""

    def is_intact(self) -> bool:
        return (self._admin / "commondir").exists() and self.head.exists() and _is_folder(self.path)

    def create(self, commit: Oid) -> None:
        self._unregister()
        self._changes = None
        self.path.mkdir(parents=True)
        permissions.make_folder(self._admin)
        files.write_atomically(self._admin / "commondir", b"../../..\n")
        failpoints.reach("worktree.staged")
        self.head.create(commit)
        failpoints.reach("worktree.created")

    def check_out(self, commit: Oid, *, keep: Sequence[str]) -> None:
        self._prepare_admin()
        super().set_head(commit)
        inventory = self._inventory()
        missing, strays = self._remove_changes(inventory)
        changes = self._changes_to(inventory, commit)
        if changes is None and inventory.commit:
            self.forget_index(commit)
        if changes is None or not strays <= set(keep):
            self._clean(keep)  # first, since a stray .gitattributes would shape the files
        if changes is not None and small_move.is_small(self._repo, [*changes, *missing]):
            small_move.stage(self.git, changes)
            small_move.write(self.git, changes, missing)
        else:
            self.git.output("read-tree", "--reset", "-u", commit)
        self.kept = self.untracked_paths() if keep and (strays or changes is None) else []
        inventory.take(commit, self._template.shape, self.kept, self.gitlinks())
        self._give_repository(commit)
        if (self.path / ".gitmodules").exists():
            repo = self._repo
            homes = [repo.git_dir, repo.common_dir]
            submodules.check_out(self._unbound(), homes, repo.checkout, may_link=False)
            self._disarm()

    def reclaim_folders(self) -> None:
        self._changes = None
        self._open_up()
        self._inventory().remove_pipes()

    def gitlinks(self) -> list[str]:
        index = self._admin / "index"
        if not index.exists():
            return []
        if not (version := self._index_version()) or version != self._gitlinks[0]:
            has_any = _GITLINK_MODE in index.read_bytes()
            self._gitlinks = (version, super().gitlinks() if has_any else [])
        return self._gitlinks[1]

    def _inventory(self) -> Inventory:
        return Inventory(self.path, self._admin)

    def _open_up(self) -> None:
        scratch = self.beside(".io")
        for path in (self.path.parent, self.path, self._own, scratch, scratch / "out"):
            if path != self._own and os.path.islink(path):
                path.unlink()  # the controller would follow it where the step cannot go
            files.open_up(path)

    def _disarm(self) -> None:
        """Before any Git command that enters submodules, once a step has run here."""
        self._open_up()
        if self.is_intact() and self.gitlinks():
            allowed = self._template.with_credentials
            private_repository.disarm_all(self.git, self.path, with_credentials=allowed)

    def set_head(self, commit: Oid) -> None:
        if not self.is_intact():
            return
        super().set_head(commit)
        files.discard(old := self.beside(".used"))
        if _is_folder(self._own):
            self._own.chmod(0o700)
            self._own.rename(old)
        self._give_repository(commit)
        # A config that names another way to store refs would hide those that were just written.
        for name in () if os.path.lexists(old / "reftable") else _LASTING:
            if os.path.lexists(old / name):
                files.remove_tree(self._own / name)
                with suppress(OSError):
                    (old / name).rename(self._own / name)
        files.discard(old)

    def history(self) -> tuple[Git, str]:
        head = self._read("HEAD").strip()
        if ref := re.fullmatch(r"ref: (refs/[^\0]+)", head):
            packed = re.search(rf"(?m)^(\w+) {re.escape(ref[1])}$", self._read("packed-refs"))
            head = self._read(ref[1]).strip() or (packed[1] if packed else "")
        borrowing = private_commits.borrowing(self.git, self._own)
        is_oid = re.fullmatch(f"[0-9a-f]{{{2 * self._repo.formats.oid_bytes}}}", head)
        return borrowing, head if is_oid else "HEAD"

    def new_commits(self, since_ns: int, held: Sequence[str]) -> list[Oid]:
        start = self.head.detached_at() if self.is_intact() else None
        held = [*held, start] if start else held
        return private_commits.find(self._repo, self._own, since_ns, held)

    def bring_home(self, commits: Sequence[Oid]) -> None:
        private_commits.bring_home(self._repo, self._own, commits)

    def snapshot(self, *, leave_out: Sequence[str], keep: Sequence[str]) -> Oid:
        self._take_back_index()
        self._undo_sparse_checkout()
        self._follow_forced_paths()
        try:
            return super().snapshot(leave_out=leave_out, keep=keep)
        finally:
            self._disarm()  # the index may have new submodules now

    def unrecordable(self, old: Oid, new: Oid) -> str | None:
        inner = self.git._replace(options=(*self._settings, *private_repository.EXACTLY_HERE))
        return submodule_work.unrecordable(self.git, inner, old, new)

    def differences(self, since_ns: int) -> list[str]:
        self._disarm()
        return super().differences(since_ns)

    def _may_differ(self, since_ns: int) -> set[str] | None:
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

    def _may_be_extra(self) -> set[str] | None:
        with suppress(OSError):
            touched, strays = self._inventory().changes_without_git()
            return touched | strays
        return None

    def extras(self) -> list[str]:
        self._disarm()
        return super().extras()

    def submodule_folders(self) -> dict[str, Path]:
        found = super().submodule_folders()
        return {path: one for path, one in found.items() if one.is_relative_to(self.path)}

    def detach_submodules(self) -> None:
        self._disarm()
        submodule_work.detach(self.git, self._own)

    def remove(self) -> Path | None:
        files.discard(self.beside(".used"))
        return super().remove()

    def _take_back_index(self) -> None:
        if not self.path.is_dir():
            raise StepFailed("it removed its own workspace")
        (self._admin / "index.lock").unlink(missing_ok=True)
        self._disarm()

    def _commands_index(self) -> Path | None:
        return self._own / "index" if _is_folder(self._own) else None

    def _unregister(self) -> None:
        (self._admin / "commondir").unlink(missing_ok=True)
        files.discard(self._admin)
        self.head.remove()

    def _give_repository(self, commit: Oid) -> None:
        files.remove_tree(self._own)
        self._template.write(self._own, commit)
        shutil.copy2(self._admin / "index", self._own / "index")

    def _read(self, name: str) -> str:
        path = self._own / name
        with suppress(OSError):
            if self.is_direct(f".git/{name}") and files.is_regular(path):
                return os.fsdecode(files.tail_of(path, 64 * files.CHUNK_BYTES))
        return ""

    def _undo_sparse_checkout(self) -> None:
        """Write the files that a step's sparse checkout left out, so none counts as deleted."""
        index = self._own / "index"
        if not (self._read("info/sparse-checkout") and files.is_regular(index)):
            return
        theirs = private_commits.borrowing(self.git, self._own).with_index(index)
        with suppress(StoreIo):  # `_follow_forced_paths` says what is wrong with that index
            skipped = [path for path, mark in index_flags.marked(theirs).items() if mark in "Ss"]
            inside = (path for path in skipped if not _LEADS_ELSEWHERE.search(path))
            absent = nul_list([path for path in inside if not os.path.lexists(self.path / path)])
            flags = ("--ignore-skip-worktree-bits", "-z", "--stdin")
            if theirs.attempt("checkout-index", *flags, stdin=absent).returncode:
                raise StepFailed("it left a sparse checkout whose other files cannot be restored")

    def _follow_forced_paths(self) -> None:
        """The step's `git add -f` and `git rm --cached` decide whether an ignored file is work."""
        index = self._own / "index"
        if not (_is_folder(self._own) and files.is_regular(index)):
            return
        with suppress(OSError):
            if _is_same(index, self._admin / "index"):
                return
        done = self.git.with_index(index).attempt(*_TRACKED_THOUGH_IGNORED)
        if done.returncode:
            raise StepFailed(f"it left an index that Git cannot read: {said(done.stderr)}")
        theirs = set(os.fsdecode(done.stdout).split("\0")[:-1])
        ours = set(self.git.fields(*_TRACKED_THOUGH_IGNORED))
        added = [p for p in theirs - ours if self.is_direct(p) and os.path.lexists(self.path / p)]
        for flag, paths in (("--force-remove", ours - theirs), ("--add", added)):
            if paths:
                listed = nul_list(sorted(paths))
                self.git.output("update-index", flag, "--replace", "-z", "--stdin", stdin=listed)
        if added:
            self._disarm()

    def _remove_changes(self, inventory: Inventory) -> Changes:
        """Remove what Git would overlook. Returns the paths left to write, and to clean.

        Git would take a touched file for unchanged if only its mode differs, or what its filters
        drop. Nor does it clean a submodule, or a `.git` or a socket in a tracked folder.
        """
        found, self._changes = self._changes, None
        self.path.parent.chmod(mode := self._new_folder_mode())
        for beside in set(self.path.parent.iterdir()) - {self.path}:
            files.remove_tree(beside)
        inventory.set_folder_modes(mode)
        files.remove_tree(self._own)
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
        """None if every file has to be written. Git would not, whatever its attributes become."""
        old = inventory.commit  # `git gc` may have removed it
        if old and inventory.shape == self._template.shape and self._repo.objects.exists(old):
            changes = changes_between(self.git, old, commit)
            if all(os.path.basename(one.path) != ".gitattributes" for one in changes):
                return changes
        return None


def _is_same(one: Path, other: Path) -> bool:
    return one.stat().st_size == other.stat().st_size and one.read_bytes() == other.read_bytes()


def _is_file_older_than(path: Path, moment_ns: int) -> bool:
    with suppress(OSError):
        found = path.lstat()
        return not stat.S_ISDIR(found.st_mode) and found.st_ctime_ns <= moment_ns
    return False


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
