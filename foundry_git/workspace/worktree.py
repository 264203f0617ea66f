"""Detached linked worktrees, which Foundry makes and removes without touching the user's own."""

import os
import re
import shutil
import stat
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, suppress
from itertools import count
from pathlib import Path

from foundry_git.base import failpoints, files, locks, permissions
from foundry_git.base.errors import StepFailed
from foundry_git.base.ids import Oid, digest_of, short
from foundry_git.base.text import some_of
from foundry_git.git import hooks, small_move
from foundry_git.git.changes import index_changes
from foundry_git.git.command import Git, failure, nul_list, said
from foundry_git.git.repo import Repo
from foundry_git.workspace import index as file_modes
from foundry_git.workspace import index as index_flags
from foundry_git.workspace import (
    pipes,
    private_commits,
    private_repository,
    submodules,
    worktree_settings,
)
from foundry_git.workspace import submodules as submodule_work
from foundry_git.workspace.private_repository import Template
from foundry_git.workspace.worktree_head import head_of, linked_admin, listed_checkout, write_shared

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
_WHY_LOCKED = b"git foundry is using it; if it was killed, resume the run or git foundry prune\n"
_PATHS_AT_ONCE = 100
_OPENED_BY_GIT = (".gitignore", ".gitattributes", ".gitmodules")
# What `git add` says when the files are at fault, and not the disk.
_FILES_AT_FAULT = re.compile(
    rb"does not have a commit checked out|invalid path|can only add regular files"
    rb'|unsupported file type|would be replaced by|"\): Permission denied|unable to stat '
    rb"|Ignoring path |is a directory - add"
)
_PASSED_OVER = re.compile(rb"^Ignoring path ", re.M)
# Git only warns of these, and goes on without them.
_UNOPENED_FOLDER = re.compile(r"^warning: could not open directory '(.*?)': ", re.M | re.S)
_UNREACHED_FILE = re.compile(r"^(.*): Permission denied$", re.M)


def worktree_list_lock(repo: Repo) -> AbstractContextManager[int]:
    """Git fails if a worktree goes away while it lists them."""
    return locks.exclusive(repo.locks_dir / "worktrees", "changing the list of worktrees")


def ignored_among(git: Git, paths: Sequence[str], *, untracked: bool = False) -> set[str]:
    """Unless they are known to be `untracked`, Git looks for each among all tracked files."""
    flags = ["-z", "--stdin"] + ["--no-index"] * untracked
    # "./" keeps a name that starts with a colon from being read as a pathspec.
    asked = git.ask("check-ignore", *flags, stdin=nul_list([f"./{p}" for p in paths]))
    return {path.removeprefix("./") for path in os.fsdecode(asked or b"").split("\0") if path}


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
                    Worktree(repo, path, template, admin=record.parent)._unregister()


class Worktree:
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
        self._repo, self.path, self._template = repo, path, template
        name = admin.name if admin else _name_for(path)
        self._admin = admin or repo.common_dir / "worktrees" / name
        self._staging = repo.common_dir / "foundry" / "staging" / name
        chosen = (*_SETTINGS, *hooks.turned_off(repo.settings))
        if not is_a_persons:  # in theirs, their own `core.fileMode` holds
            chosen += file_modes.workspace_settings(repo.settings, path)
        self._settings = tuple(word for setting in chosen for word in ("-c", setting))
        # Named outright: a step may have deleted or replaced the `.git` file.
        where = (f"--git-dir={self._admin}", f"--work-tree={path}")
        self._variables = worktree_settings.variables(repo, self._admin)
        env, fds = template.blanked | self._variables, () if lock is None else (lock,)
        self.git = Git(path, (*self._settings, *where), env, fds)
        self._is_held = False
        self.head = head_of(repo, self._admin, self._settings, self.git.pass_fds)
        #: The untracked paths that the last checkout left in a private workspace.
        self.kept: list[str] = []
        #: The version of the index that the last snapshot left, which overlooks no file.
        self._unmarked: bytes | None = None

    @property
    def admin(self) -> Path:
        """Its own Git folder."""
        return self._admin

    @property
    def variables(self) -> dict[str, str]:
        """Those that give a command's Git the settings of the user's checkout."""
        return self._variables if (self._admin / worktree_settings.FILE).exists() else {}

    def beside(self, suffix: str) -> Path:
        """The path for a file of the controller's about a workspace, out of a step's reach."""
        return self.path.parent.with_suffix(suffix)

    def hold(self) -> None:
        """Keep it from the `git worktree prune` of a user who cannot see its folder."""
        self._is_held = True
        if self._admin.is_dir():
            write_shared(self._admin / "locked", _WHY_LOCKED)

    def release(self) -> None:
        """Undo `hold`, and open its records to the group that shares the repository."""
        self.head.close()
        if self._is_held:
            (self._admin / "locked").unlink(missing_ok=True)
        for path in self._admin.glob("*") if self._repo.shared_bits else ():
            if not (path.is_symlink() or path.name.startswith("config")):  # those are the user's
                permissions.inherit(path)

    def is_linked(self) -> bool:
        """Whether `create` has begun in this folder."""
        with suppress(OSError):
            return linked_admin(self.path) == self._admin.resolve()
        return False

    def is_intact(self) -> bool:
        return self._admin.is_dir() and self.is_linked()

    def create(self, commit: Oid) -> None:
        """An empty worktree at `commit`, where there are no files.

        A killed `git worktree add` leaves files that break fetch, gc and fsck for the whole
        repository. So the files of gitrepository-layout(5) appear here in one rename.
        """
        self._unregister()
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / ".git").write_bytes(b"gitdir: %s\n" % os.fsencode(self._admin))
        permissions.make_folder(self._staging)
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
                    self._staging.rename(self._admin)
                    break
                except (FileNotFoundError, FileExistsError):
                    if not tries_left:  # `git gc` removes that folder while it is empty
                        raise
        failpoints.reach("worktree.created")

    def check_out(self, commit: Oid, *, keep: Sequence[str]) -> None:
        """Make the folder hold `commit` and nothing else, but for the `keep` paths."""
        self._prepare_admin()
        self.set_head(commit)
        if index_flags.marked(self.git):  # a reset would leave them as some command made them
            self.forget_index(commit)
        self.git.output("read-tree", "--reset", "-u", commit)
        self._clean(keep)
        repo = self._repo
        submodules.check_out(self._unbound(), [repo.git_dir, repo.common_dir], repo.checkout)

    def unrecordable(self, old: Oid, new: Oid) -> str | None:
        return submodule_work.unrecordable(self.git, self._unbound(), old, new)

    def reclaim_folders(self) -> None:
        """Call this when a command's processes are gone, before anything reads what it left."""
        pipes.remove(self.path, named=_OPENED_BY_GIT)

    def history(self) -> tuple[Git, str]:
        """How to read the commits that a command made here, and the last of them."""
        return self.git, self.head.detached_at() or "HEAD"

    def last_commit(self) -> str:
        """Return the commit at which a command left HEAD; empty if that is none."""
        git, last = self.history()
        if last == "HEAD":
            return git.attempt("rev-parse", "-q", "--verify", last).stdout.decode().strip()
        return last

    def new_commits(self, since_ns: int, held: Sequence[str]) -> list[Oid]:
        """Return the latest commit of each line of work since then, less the history of `held`.

        Branches and the stash are the user's own here, so only HEAD's reflog goes with it.
        """
        moves = self.head.moves_since(since_ns)
        made = {commit for commit, why in moves if not why.startswith(("checkout:", "reset:"))}
        return private_commits.latest_of(self._repo.git, made, set(held))

    def bring_home(self, commits: Sequence[Oid]) -> None:
        """Make sure that the user's repository has the objects of those commits."""

    def set_head(self, commit: Oid) -> None:
        self.head.set(commit)

    def snapshot(self, *, leave_out: Sequence[str], keep: Sequence[str]) -> Oid:
        """The tree that `git add -A` gives, less untracked paths: `leave_out`, and `keep` ones."""
        self._take_back_index()
        if keep:  # the step may have made them, and nothing says that they are ignored
            leave_out = [*leave_out, *self.untracked(*keep)]
        if leave_out:
            self._add_all_but({path.removesuffix("/") for path in leave_out})
        else:
            self._read_files(set(), "add", "-A")
        tree = Oid(self.git.text("write-tree"))
        self._unmarked = self._index_version()
        return tree

    def follow_staged_modes(self, known: Oid) -> None:
        """Let the next snapshot keep what `git add --chmod` has changed since that tree."""
        self._take_back_index()
        if index := self._commands_index():
            file_modes.follow_index(self.git, index, known)

    def _commands_index(self) -> Path | None:
        """Return the index that a command's own `git` uses here."""
        return self._admin / "index"

    def is_direct(self, path: str) -> bool:
        """Whether no symbolic link lies on the way to `path`."""
        return files.is_direct(self.path, path)

    def forget_index(self, commit: Oid) -> None:
        """Make the next snapshot read every file again."""
        self.git.output("read-tree", commit)

    def changed_files(self, commit: Oid) -> list[str]:
        """The files of `commit` that differ in the folder."""
        flags = ("--diff-filter=a", "--ignore-submodules=untracked")
        self._take_back_index()
        if rows := index_changes(self.git, commit, *flags):  # some may only be touched
            self.git.ask("update-index", "-q", "--unmerged", "--refresh")
            rows = index_changes(self.git, commit, *flags)
        changes = {one.path: one.old_oid for one in rows}
        # Git calls an untouched file modified if it was committed against its own attributes.
        doubtful = [r.path for r in rows if r.old_mode == r.new_mode and stat.S_ISREG(r.old_mode)]
        for start in range(0, len(doubtful), _PATHS_AT_ONCE):
            paths = doubtful[start : start + _PATHS_AT_ONCE]
            # A file that cannot be hashed stays among the changed ones.
            hashed = self.git.attempt("hash-object", "--no-filters", "--", *paths).stdout
            for path, oid in zip(paths, hashed.decode().split(), strict=False):
                if oid == changes[path]:
                    del changes[path]
        return list(changes)

    def extras(self) -> list[str]:
        """Untracked paths, ignored or not; a folder stands for everything in it."""
        flags = ("--untracked-files=normal", "--ignored=matching", "--ignore-submodules")
        rows = self._status(flags, self._may_be_extra())
        return [row[3:] for row in rows if row.startswith(("?? ", "!! "))]

    def differences(self, since_ns: int) -> list[str]:
        """The paths that are not as in HEAD, ignored or not; a folder stands for all in it.

        Files that have not changed since that moment may be left out.
        """
        flags = ("--untracked-files=normal", "--ignored=matching", "--ignore-submodules=none")
        return [row[3:] for row in self._status(flags, self._may_differ(since_ns))]

    def gitlinks(self) -> list[str]:
        return private_repository.gitlinks(self.git)

    def untracked_paths(self, *excludes: str) -> list[str]:
        """All, or those that the `--exclude` options match; a folder stands for all in it."""
        only = ("--ignored", *excludes) if excludes else ()
        return self.git.fields("ls-files", "-z", "--others", "--directory", *only)

    def untracked(self, *globs: str) -> list[str]:
        """Untracked paths that match and are not ignored; a folder stands for everything in it."""
        flags = ("--others", "--exclude-standard", "--directory", "--no-empty-directory")
        # Without the second form, Git does not look for a match inside an untracked folder.
        pathspecs = (f":(glob){glob.rstrip('/')}{end}" for glob in globs for end in ("", "/**"))
        return self.git.fields("ls-files", "-z", *flags, "--", *pathspecs)

    def submodule_folders(self) -> dict[str, Path]:
        """Return the Git folder of each submodule, by its path."""
        paths = self.gitlinks() if (self.path / ".gitmodules").exists() else []
        return {path: linked_admin(self.path / path) for path in paths}

    def detach_submodules(self) -> None:
        """Move each submodule's Git folder into its checkout. The workspace is then unusable."""
        submodule_work.detach(self.git, self._admin)

    def remove(self) -> Path | None:
        """Remove it and the folder above. Returns where that left what cannot be removed."""
        self._unregister()
        return files.discard(self.path.parent)

    def _status(self, flags: Sequence[str], paths: set[str] | None) -> list[str]:
        if paths == set():
            return []
        only = small_move.literal(paths) if paths and len(paths) <= small_move.MOST_PATHS else []
        return self.git.fields("status", "--porcelain", "-z", "--no-renames", *flags, "--", *only)

    def _may_be_extra(self) -> set[str] | None:
        """The only paths that `extras` has to look at, if they are known."""
        return None

    def _may_differ(self, since_ns: int) -> set[str] | None:
        """The only paths that `differences` has to look at, if they are known."""
        return None

    def _clean(self, keep: Sequence[str]) -> None:
        done = self.git.attempt("clean", "-ffdxq", *(f"--exclude=/{path}" for path in keep))
        if done.returncode or _UNOPENED_FOLDER.search(os.fsdecode(done.stderr)):
            raise failure("clean", done.stderr)

    def _prepare_admin(self) -> None:
        """Clear what commands left in its Git folder, and give it what the user's has."""
        for name in ("index.lock", "MERGE_HEAD"):  # files, however refs are stored
            (self._admin / name).unlink(missing_ok=True)
        self.head.unlock()
        self.head.forget_operations()
        for name in ("rebase-merge", "rebase-apply", "info", worktree_settings.FILE):
            files.remove_tree(self._admin / name)
        worktree_settings.write(self._repo, self._admin, self.path, self._template.settings)
        for folder in self._repo.filter_folders:
            if not (link := self._admin / folder.name).exists():
                link.unlink(missing_ok=True)  # the repository has been moved
                link.symlink_to(folder)

    def _take_back_index(self) -> None:
        """Undo what a command, whose processes are all gone, did to keep Git from seeing files."""
        if not os.access(self.path, os.R_OK | os.X_OK):
            raise StepFailed("it made its own workspace unreadable")
        (self._admin / "index.lock").unlink(missing_ok=True)
        self.head.unlock()
        if not self._unmarked or self._index_version() != self._unmarked:
            index_flags.clear(self.git)

    def _index_version(self) -> bytes | None:
        """Git ends an index with a hash of all before, unless `index.skipHash` is set."""
        with suppress(OSError):
            if files.is_regular(index := self._admin / "index"):
                return version if any(version := files.tail_of(index, 20)) else None
        return None

    def _add_all_but(self, left_out: set[str]) -> None:
        """They are picked out here, since Git would match each of them against each file."""
        if added := [path for path in self.git.fields("ls-files", "-z") if _is_in(path, left_out)]:
            listed = nul_list(added[::-1])  # the last entry is the quickest to remove
            self.git.output("update-index", "--force-remove", "-z", "--stdin", stdin=listed)
        self._read_files(left_out, "add", "-u")
        others = self._read_files(left_out, "ls-files", "-z", "--others", "--exclude-standard")
        paths = (path.removesuffix("/") for path in os.fsdecode(others).split("\0")[:-1])
        if new := nul_list([path for path in paths if not _is_in(path, left_out)]):
            flags = ("--add", "--replace", "-z", "--stdin")
            self._read_files(left_out, "update-index", *flags, stdin=new)

    def _read_files(self, left_out: set[str], *args: str, stdin: bytes = b"") -> bytes:
        """Run a command that reads what a step left, and blame the step where that is due."""
        done = self.git.attempt(*args, stdin=stdin)
        has_failed = done.returncode or _PASSED_OVER.search(done.stderr)
        if has_failed and _FILES_AT_FAULT.search(done.stderr):
            raise StepFailed(f"it left what a commit cannot hold: {said(done.stderr)}")
        if has_failed:
            raise failure(args[0], done.stderr)
        warnings = os.fsdecode(done.stderr)
        unread = _UNOPENED_FOLDER.findall(warnings)
        unread += [path for path in _UNREACHED_FILE.findall(warnings) if self._is_shut_in(path)]
        if unread := [path for path in unread if not _is_in(path, left_out)]:
            raise StepFailed(f"it left what Git cannot read ({some_of(unread)})")
        return done.stdout

    def _is_shut_in(self, path: str) -> bool:
        """Whether a folder on the way to `path` cannot be entered."""
        try:
            (self.path / path).lstat()
        except OSError as cause:
            return isinstance(cause, PermissionError)
        return False

    def _make_list_of_worktrees(self) -> None:
        if not self._admin.parent.is_dir():
            self._admin.parent.mkdir()
            if self._repo.shared_bits:
                shutil.copymode(self._staging, self._admin.parent)

    def _unregister(self) -> None:
        files.discard(self._staging)
        if self._admin.exists():
            permissions.make_folder(self._staging.parent)
            with worktree_list_lock(self._repo):
                self._admin.rename(self._staging)
            failpoints.reach("worktree.unregistered")
            files.discard(self._staging)
        self.head.remove()

    def _unbound(self) -> Git:
        """For submodules, where Git must find the repository from the folder."""
        return self.git._replace(options=self._settings)


def _is_in(path: str, places: set[str]) -> bool:
    """Whether it is one of them, or below one."""
    while path and path not in places:
        path = path.rpartition("/")[0]
    return bool(path)
