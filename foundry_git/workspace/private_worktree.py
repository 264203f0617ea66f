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

from foundry_git.base import failpoints, files
from foundry_git.base.errors import StepFailed, StoreIo
from foundry_git.base.ids import Oid
from foundry_git.git.command import Git, nul_list, said
from foundry_git.git.repo import Repo
from foundry_git.workspace import (
    disarm,
    index,
    private_commits,
    submodules,
)
from foundry_git.workspace.private_repository import Template
from foundry_git.workspace.worktree import Worktree

#: What `setup` may have arranged in `.git`, and more work in the same checkout still needs.
_LASTING = ("config", "hooks", "modules", "lfs")
_EXCLUDE = "info/exclude"
_LEADS_ELSEWHERE = re.compile(r"(?i)(\A|/)(\.\.|\.git|)(/|\Z)")
_TRACKED_THOUGH_IGNORED = ("ls-files", "-z", "--cached", "--ignored", "--exclude-standard")


class PrivateWorktree(Worktree):
    def __init__(
        self, repo: Repo, path: Path, template: Template, *, lock: int | None = None
    ) -> None:
        # In the user's Git folder, where the user's conditional includes apply.
        admin = repo.common_dir / "foundry" / "pool" / path.name
        super().__init__(repo, path, admin, template, lock=lock)
        self._own = path / ".git"
        #: Fingerprints of the step's repository as it was made, and of what it was copied from.
        self._given: tuple[str, str] | None = None
        # After a power cut the index and HEAD are restored by a checkout, so syncing is no use.
        self.git = self.git.with_config("core.fsync=committed,reference")
        self.head.is_synced = False

    def is_intact(self) -> bool:
        return (self.admin / "commondir").exists() and self.head.exists() and _is_folder(self.path)

    def create(self, commit: Oid) -> None:
        self.unregister()
        self._changes = None
        self.path.mkdir(parents=True)
        files.make_folder(self.admin)
        files.write_atomically(self.admin / "commondir", b"../../..\n")
        failpoints.reach("worktree.staged")
        self.head.create(commit)
        failpoints.reach("worktree.created")

    def unregister(self) -> None:
        (self.admin / "commondir").unlink(missing_ok=True)
        files.discard(self.admin)
        self.head.remove()

    def check_out(self, commit: Oid, *, keep: Sequence[str]) -> None:
        files.open_up(self.path)
        files.remove_tree(self._own)
        super().check_out(commit, keep=keep)

    def _finish_checkout(self, commit: Oid) -> None:
        self._give_repository(commit)
        if (self.path / ".gitmodules").exists():
            self._fill_submodules(may_link=False)
            self._disarm()

    def set_head(self, commit: Oid) -> None:
        if not self.is_intact():
            return
        self.head.set(commit)
        sources = self._template.fingerprint()
        if self._given == (files.fingerprint([self._own]), sources):  # a new one would be the same
            self._point_repository_at(commit, sources)
            return
        excluded = self._own_excludes()
        files.discard(old := self.beside(".used"))
        if _is_folder(self._own):
            self._own.chmod(0o700)
            self._own.rename(old)
        self._give_repository(commit)
        if excluded:  # or the next work would take in what this has left out
            (self._own / _EXCLUDE).write_bytes(excluded)
        # A config that names another way to store refs would hide those that were just written.
        for name in () if os.path.lexists(old / "reftable") else _LASTING:
            if os.path.lexists(old / name):
                files.remove_tree(self._own / name)
                with suppress(OSError):
                    (old / name).rename(self._own / name)
        self._given = (files.fingerprint([self._own]), sources)
        files.discard(old)

    def snapshot(self, known: Oid, *, leave_out: Sequence[str], keep: Sequence[str]) -> Oid:
        """Leave out what a command has listed in its own `info/exclude` too."""
        if self._own_excludes():
            self._take_back_index()
            theirs = self._own / "index"  # it has what `git add -f` took in
            git = self.git.with_index(theirs) if files.is_regular(theirs) else self.git
            rules = (f"--exclude-from={self._own / _EXCLUDE}", "--exclude-per-directory=.gitignore")
            with suppress(StoreIo):  # `_follow_forced_paths` says what is wrong with that index
                excluded = git.fields("ls-files", "-z", "--others", "--ignored", *rules)
                leave_out = [*leave_out, *excluded]
        return super().snapshot(known, leave_out=leave_out, keep=keep)

    def _own_excludes(self) -> bytes:
        """Return the step's `info/exclude`; nothing if it is the same as the user's."""
        own = os.fsencode(self._read(_EXCLUDE))
        with suppress(OSError):
            if own == (self._repo.common_dir / _EXCLUDE).read_bytes():
                return b""
        return own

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

    def reclaim_folders(self) -> None:
        self._changes = None
        self._open_up()
        self._inventory().remove_pipes()

    def submodule_folders(self) -> dict[str, Path]:
        found = super().submodule_folders()
        return {path: one for path, one in found.items() if one.is_relative_to(self.path)}

    def detach_submodules(self) -> None:
        self._disarm()
        submodules.detach(self.git, self._own)

    def _give_repository(self, commit: Oid) -> None:
        sources = self._template.fingerprint()  # first, so that a change meanwhile shows next time
        files.remove_tree(self._own)
        self._template.write(self._own)
        self._point_repository_at(commit, sources)

    def _point_repository_at(self, commit: Oid, sources: str) -> None:
        for name in ("HEAD", "index"):  # on ext4, writing over a file would flush it
            (self._own / name).unlink(missing_ok=True)
        shutil.copy2(self.admin / "index", self._own / "index")
        (self._own / "HEAD").write_text(f"{commit}\n")
        self._given = (files.fingerprint([self._own]), sources)

    def _open_up(self) -> None:
        scratch = self.beside(".io")
        for path in (self.path.parent, self.path, self._own, scratch, scratch / "out"):
            if path != self._own and os.path.islink(path):
                path.unlink()  # the controller would follow it where the step cannot go
            files.open_up(path)

    def _disarm(self) -> None:
        self._open_up()
        if self.is_intact() and self.gitlinks():
            allowed = self._template.with_credentials
            disarm.submodules(self.git, self.path, with_credentials=allowed)

    def _take_back_index(self) -> None:
        if not self.path.is_dir():
            raise StepFailed("it removed its own workspace")
        (self.admin / "index.lock").unlink(missing_ok=True)
        self._disarm()

    def _follow_commands_index(self, known: Oid) -> None:
        theirs = self._own / "index"
        if not (_is_folder(self._own) and files.is_regular(theirs)):
            return
        with suppress(OSError):
            if _is_same(theirs, self.admin / "index"):
                return
        index.follow_modes(self.git, theirs, known)
        if self._read("info/sparse-checkout"):
            self._undo_sparse_checkout(theirs)
        self._follow_forced_paths(theirs)

    def _undo_sparse_checkout(self, their_index: Path) -> None:
        """Write the files that a step's sparse checkout left out, so none counts as deleted."""
        theirs = private_commits.borrowing(self.git, self._own).with_index(their_index)
        with suppress(StoreIo):  # `_follow_forced_paths` says what is wrong with that index
            skipped = [path for path, mark in index.marked(theirs).items() if mark in "Ss"]
            inside = (path for path in skipped if not _LEADS_ELSEWHERE.search(path))
            absent = nul_list([path for path in inside if not os.path.lexists(self.path / path)])
            flags = ("--ignore-skip-worktree-bits", "-z", "--stdin")
            if theirs.attempt("checkout-index", *flags, stdin=absent).returncode:
                raise StepFailed("it left a sparse checkout whose other files cannot be restored")

    def _follow_forced_paths(self, their_index: Path) -> None:
        """Let the step's `git add -f` and `git rm --cached` decide if an ignored file is work."""
        done = self.git.with_index(their_index).attempt(*_TRACKED_THOUGH_IGNORED)
        if done.returncode:
            raise StepFailed(f"it left an index that Git cannot read: {said(done.stderr)}")
        theirs = set(os.fsdecode(done.stdout).split("\0")[:-1])
        ours = set(self.git.fields(*_TRACKED_THOUGH_IGNORED))
        added = [
            p
            for p in theirs - ours
            if files.is_direct(self.path, p) and os.path.lexists(self.path / p)
        ]
        for flag, paths in (("--force-remove", ours - theirs), ("--add", added)):
            if paths:
                listed = nul_list(sorted(paths))
                self.git.output("update-index", flag, "--replace", "-z", "--stdin", stdin=listed)
        if added:
            self._disarm()

    def _read(self, name: str) -> str:
        path = self._own / name
        with suppress(OSError):
            if files.is_direct(self.path, f".git/{name}") and files.is_regular(path):
                return os.fsdecode(files.tail_of(path, 64 * files.CHUNK_BYTES))
        return ""


def _is_same(one: Path, other: Path) -> bool:
    return one.stat().st_size == other.stat().st_size and one.read_bytes() == other.read_bytes()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
