"""A folder that has two Git folders: the step's `.git`, and one that only the controller uses.

The controller's is a linked worktree's, which Git's list of worktrees lacks. So a checkout or a
snapshot has the user's objects, filters and LFS store, and nothing that a step could write.
"""

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from foundry_git.git import nested_repositories, submodule_work, submodules
from foundry_git.git.command import Git, nul_list, said
from foundry_git.git.private_repository import Template
from foundry_git.git.repo import Repo
from foundry_git.git.worktree import Worktree
from foundry_git.model.errors import StepFailed, StoreIo
from foundry_git.model.ids import Oid
from foundry_git.system import failpoints, files, permissions

#: What `setup` may have arranged in `.git`, and more work in the same checkout still needs.
_LASTING = ("config", "hooks", "modules", "lfs")
_TRACKED_THOUGH_IGNORED = ("ls-files", "-z", "--cached", "--ignored", "--exclude-standard")


def admins_dir(repo: Repo) -> Path:
    """In the user's Git folder, where the user's conditional includes apply."""
    return repo.common_dir / "foundry" / "pool"


class PrivateWorktree(Worktree):
    """The folder above `path` is the step's too, so that `setup` can make `../NAME` lead on."""

    def __init__(self, repo: Repo, path: Path, template: Template, lock: int | None = None) -> None:
        super().__init__(repo, path, lock=lock, admin=admins_dir(repo) / path.name)
        self._template, self._own = template, path / ".git"

    def beside(self, suffix: str) -> Path:
        return self.path.parent.with_suffix(suffix)

    def is_intact(self) -> bool:
        return (self._admin / "commondir").exists() and self.head.exists() and _is_folder(self.path)

    def create(self, commit: Oid) -> None:
        self._unregister()
        self.path.mkdir(parents=True)
        permissions.make_folder(self._admin)
        files.write_atomically(self._admin / "commondir", b"../../..\n")
        failpoints.reach("worktree.staged")
        self.head.create(commit)
        failpoints.reach("worktree.created")

    def check_out(self, commit: Oid, *, keep: Sequence[str]) -> None:
        self._forget_operations()
        self.path.parent.chmod(self._admin.stat().st_mode)
        self._share_filter_folders()
        super().set_head(commit)
        for path in list(self.path.parent.iterdir()):
            if path != self.path:
                files.remove_tree(path)
        self._remove_what_git_overlooks()
        if self._would_be_written_otherwise(commit):
            self.forget_index(commit)
        self._clean(keep)  # first, since a stray .gitattributes would shape the files
        self.git.output("read-tree", "--reset", "-u", commit)
        (self._admin / "shape").write_text(self._template.shape)
        self._give_repository(commit)
        if (self.path / ".gitmodules").exists():
            repo = self._repo
            homes = [repo.git_dir, repo.common_dir]
            submodules.check_out(self._unbound(), homes, repo.checkout, may_link=False)
            self._disarm()

    def reclaim_folders(self) -> None:
        self._open_up()
        files.remove_pipes(self.path)

    def _open_up(self) -> None:
        scratch = self.beside(".io")
        for path in (self.path.parent, self.path, self._own, scratch, scratch / "out"):
            if path != self._own and os.path.islink(path):
                path.unlink()  # the controller would follow it where the step cannot go
            files.open_up(path)

    def _disarm(self) -> None:
        """Before any Git command that enters submodules, once a step has run here."""
        self._open_up()
        if self.is_intact():
            allowed = self._template.with_credentials
            nested_repositories.disarm_all(self.git, self.path, with_credentials=allowed)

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
        borrowing = self.git._replace(env={"GIT_ALTERNATE_OBJECT_DIRECTORIES": ".git/objects"})
        is_oid = re.fullmatch(f"[0-9a-f]{{{2 * self._repo.formats.oid_bytes}}}", head)
        return borrowing, head if is_oid else "HEAD"

    def snapshot(self, *, leave_out: Sequence[str], keep: Sequence[str]) -> Oid:
        self._take_back_index()
        self._follow_forced_paths()
        try:
            return super().snapshot(leave_out=leave_out, keep=keep)
        finally:
            self._disarm()  # the index may have new submodules now

    def unrecordable(self, old: Oid, new: Oid) -> str | None:
        inner = self.git._replace(options=(*self._settings, *nested_repositories.EXACTLY_HERE))
        return submodule_work.unrecordable(self.git, inner, old, new)

    def differences(self) -> list[str]:
        self._disarm()
        has_commits = _is_folder(self._own) and any(self._own.glob("objects/??"))
        return super().differences() + [".git/objects"] * has_commits

    def extras(self) -> list[str]:
        self._disarm()
        return super().extras()

    def save_as(self, destination: Path) -> None:
        """Its repository goes along, with the commits and stashes that were made there."""
        with suppress(OSError, StepFailed, StoreIo):  # the files matter most
            self._disarm()
        with suppress(OSError):
            nested_repositories.disarm(self.path, self.path, with_credentials=False)
            if _is_folder(self._own):
                files.remove_tree(self._own / "hooks")
        self._unregister()
        self.path.rename(destination)

    def remove(self) -> Path | None:
        self._unregister()
        files.discard(self.beside(".used"))
        return files.discard(self.path.parent)

    def _take_back_index(self) -> None:
        if not self.path.is_dir():
            raise StepFailed("it removed its own workspace")
        (self._admin / "index.lock").unlink(missing_ok=True)
        self._disarm()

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

    def _follow_forced_paths(self) -> None:
        """The step's `git add -f` and `git rm --cached` decide whether an ignored file is work."""
        index = self._own / "index"
        if not (_is_folder(self._own) and files.is_regular(index)):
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

    def _would_be_written_otherwise(self, commit: Oid) -> bool:
        """Git does not write an unchanged file again, whatever its attributes have become."""
        with suppress(FileNotFoundError):
            if (self._admin / "shape").read_text() == self._template.shape:
                flags = ("--cached", "--name-only", commit, "--", ":(glob)**/.gitattributes")
                if not self.git.output("diff-index", *flags):
                    return False
            (self._admin / "shape").unlink()
        return True

    def _remove_what_git_overlooks(self) -> None:
        """Submodules; in tracked folders each `.git` and socket; and each file that was touched.

        Git would take one for unchanged if only its mode differs, or what its filters drop.
        """
        checked_out_ns, mode = 0, self._admin.stat().st_mode
        with suppress(FileNotFoundError):
            checked_out_ns = (self._admin / "shape").stat().st_mtime_ns
        for name in filter(self.is_direct, nested_repositories.gitlinks(self.git)):
            files.remove_tree(self.path / name)
        tracked = set(self.git.fields("ls-files", "-z"))
        folders = {""}
        for name in {name.rpartition("/")[0] for name in tracked}:
            while name not in folders:
                folders.add(name)
                name = name.rpartition("/")[0]
        waiting = [""]
        while waiting:
            folder = waiting.pop()
            (self.path / folder).chmod(mode)
            for entry in files.entries_of(self.path / folder):
                if entry.name == ".git":
                    files.remove_tree(self.path / folder / ".git")
                elif entry.is_file(follow_symlinks=False):
                    is_touched = entry.stat().st_ctime_ns >= checked_out_ns
                    if is_touched and (name := os.path.join(folder, entry.name)) in tracked:
                        (self.path / name).unlink()
                elif entry.is_dir(follow_symlinks=False):
                    name = os.path.join(folder, entry.name)
                    waiting += [name] * (name in folders)
                elif not entry.is_symlink():
                    (self.path / folder / entry.name).unlink()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
