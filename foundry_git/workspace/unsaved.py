"""Finding what a workspace holds and no candidate does: all that is younger than some moment.

Files are dated by their ctime, which no program can set back, and which `cp -p` does not keep.
"""

import os
import stat
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from foundry_git.base import files
from foundry_git.base.errors import Integrity, StepFailed, StoreIo
from foundry_git.base.ids import Oid, digest_of, short
from foundry_git.workspace.worktree import Worktree

#: Tools make these again by themselves. So they do whatever has one of `_CACHE_TAGS` in it.
_CACHE_NAMES = {
    *("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".tox", ".nox"),
    *("node_modules", ".pnpm-store", ".next", ".nuxt", ".svelte-kit", ".turbo", ".parcel-cache"),
    *(".cache", ".gradle", ".terraform", ".dart_tool", ".zig-cache", ".build", ".nyc_output"),
    *(".eslintcache", ".coverage", ".DS_Store", ".vite", ".vite-temp", ".vitest"),
}
_CACHE_ENDINGS = (".pyc", ".egg-info", ".tsbuildinfo", ".o", ".class")
_CACHE_TAGS = ("CACHEDIR.TAG", "pyvenv.cfg")
_SAVED_TYPES = (stat.S_IFREG, stat.S_IFLNK)
_SMALL_ENTRIES = 500
#: A step may have wrecked its workspace.
_GIT_CANNOT_SAY = (StoreIo, StepFailed, Integrity, OSError)


class Unsaved(NamedTuple):
    #: Files and links, from the top of the workspace.
    files: list[str]
    #: The latest commit of each line of work.
    commits: list[Oid]
    #: Those in which commits were made. Each is saved whole, with its repository.
    submodules: Sequence[str] = ()
    deleted: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        """What a message calls it. Empty if there is nothing."""
        paths = sorted({*self.files, *self.submodules, *self.deleted})
        return paths + [f"commit {short(commit)}" for commit in self.commits]


def hand_edits(worktree: Worktree, since_ns: int) -> Unsaved:
    """Find what differs from HEAD and has changed since the last command left."""
    top, paths = worktree.path, [""]  # if Git cannot say, every file counts
    if not top.is_dir() or _is_small_and_still(top, since_ns):
        paths = []
    else:
        with suppress(*_GIT_CANNOT_SAY):
            paths = worktree.differences(since_ns)
    deleted = [path for path in paths if path and _was_deleted(top, path, since_ns)]
    found = Unsaved(younger_files(top, paths, since_ns), [], deleted=deleted)
    return _with_submodules(worktree, with_commits(worktree, found, since_ns, ()), since_ns)


def unfinished_work(worktree: Worktree, since_ns: int, start: str, keep: Sequence[str]) -> Unsaved:
    """Find all that an attempt wrote. It may have hidden files from Git, so each one is dated."""
    paths, kept = [""], set[str]()
    with suppress(*_GIT_CANNOT_SAY):
        kept = matching_keep(worktree, keep)
        # A tracked file may lie in a folder that is named like a cache.
        paths += worktree.differences(since_ns)
    found = Unsaved(younger_files(worktree.path, paths, since_ns, kept), [])
    return _with_submodules(worktree, with_commits(worktree, found, since_ns, [start]), since_ns)


def left_out_files(
    worktree: Worktree, since_ns: int, keep: Sequence[str], no_work: Collection[str]
) -> dict[str, list[str]]:
    """Find the new files that a snapshot has just left out, by the path that stands for them."""
    paths = [path for path in worktree.extras() if path.endswith("/") or path not in no_work]
    paths = [path for path in paths if not _is_cache(worktree.path, path.removesuffix("/"))]
    kept = matching_keep(worktree, keep) if paths else set()
    found = {path: younger_files(worktree.path, [path], since_ns, kept) for path in paths}
    return {path: inside for path, inside in found.items() if inside}


def with_commits(worktree: Worktree, found: Unsaved, since_ns: int, held: Sequence[str]) -> Unsaved:
    """Add the commits and stashes that were made there, less the history of those `held`."""
    try:
        return found._replace(commits=worktree.new_commits(since_ns, [*filter(None, held)]))
    except _GIT_CANNOT_SAY:
        return with_raw_repository(worktree, found, since_ns)


def with_raw_repository(worktree: Worktree, found: Unsaved, since_ns: int) -> Unsaved:
    """Add the files that hold a private repository's commits, for when Git cannot copy those."""
    parts = [f".git/{name}" for name in ("objects", "refs", "packed-refs", "reftable", "logs")]
    raw = younger_files(worktree.path, parts, since_ns)
    return found._replace(files=found.files + raw, commits=[])


def younger_files(
    top: Path, paths: Iterable[str], since_ns: int, but: Collection[str] = ()
) -> list[str]:
    """List the files and links at or below `paths` that have changed since then, less caches.

    A path that cannot be looked into is listed too, so that saving it fails and says why.
    """
    starts = {path.removesuffix("/") for path in paths}
    waiting = [(path, since_ns) for path in starts if not path or files.is_direct(top, path)]
    found = set()
    while waiting:
        path, after_ns = waiting.pop()
        if path in but or (path and _is_cache(top, path)):
            continue
        try:
            entry = os.lstat(whole := os.path.join(top, path) if path else top)
            if stat.S_ISDIR(entry.st_mode):
                if path and entry.st_ctime_ns > after_ns >= entry.st_mtime_ns and _is_open(entry):
                    after_ns = 0  # it was moved here, which left the times of its files alone
                elif not _is_open(entry):
                    files.open_up(Path(whole))
                names = (name for name in os.listdir(whole) if path or name != ".git")
                waiting += [(os.path.join(path, name), after_ns) for name in names]
            elif entry.st_ctime_ns > after_ns and stat.S_IFMT(entry.st_mode) in _SAVED_TYPES:
                found.add(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            found.add(path)
    return sorted(found)


def _is_open(folder: os.stat_result) -> bool:
    return folder.st_mode & stat.S_IRWXU == stat.S_IRWXU


def _is_cache(top: Path, path: str) -> bool:
    tags = (f"{top}/{path}/{tag}" for tag in _CACHE_TAGS)
    return _has_cache_name(path) or any(map(os.path.lexists, tags))


def _has_cache_name(path: str) -> bool:
    return os.path.basename(path) in _CACHE_NAMES or path.endswith(_CACHE_ENDINGS)


def fingerprint_of_install(top: Path, paths: Iterable[str]) -> str:
    """Return a value that changes with what is installed at `paths`, but not with caches there.

    It goes by mtimes, since pnpm and uv change a file's ctime when they link it elsewhere too.
    """
    rows, waiting = [], sorted(paths)
    while waiting:
        path = waiting.pop()
        try:
            entry = os.lstat(whole := f"{top}/{path}")
            if stat.S_ISDIR(entry.st_mode):
                names = sorted(os.listdir(whole))
                is_install = os.path.basename(path) == "node_modules" or "pyvenv.cfg" in names
                if is_install or not _is_cache(top, path):
                    rows.append(path)
                    waiting += [f"{path}/{name}" for name in names]
            elif not _has_cache_name(path):
                rows.append(f"{path} {entry.st_mode} {entry.st_size} {entry.st_mtime_ns}")
        except FileNotFoundError:
            continue
        except OSError:
            return os.urandom(16).hex()
    return digest_of(os.fsencode("\0".join(rows)))


def matching_keep(worktree: Worktree, keep: Sequence[str]) -> set[str]:
    matches = worktree.untracked_paths(*(f"--exclude=/{path}" for path in keep)) if keep else []
    return {path.removesuffix("/") for path in matches}


def _with_submodules(worktree: Worktree, found: Unsaved, since_ns: int) -> Unsaved:
    with suppress(*_GIT_CANNOT_SAY):
        folders = worktree.submodule_folders().items()
        used = [path for path, folder in folders if _has_new_reflog(folder, since_ns)]
        return found._replace(submodules=used)
    return found


def _has_new_reflog(git_folder: Path, since_ns: int) -> bool:
    changed = younger_files(git_folder, ["logs", "reftable", "modules"], since_ns)
    return any({"logs", "reftable"}.intersection(path.split("/")) for path in changed)


def _was_deleted(top: Path, path: str, since_ns: int) -> bool:
    if os.path.lexists(top / path):
        return False
    while path and not os.path.lexists(top / path):  # a deletion shows in the folder above
        path = os.path.dirname(path)
    return (top / path).lstat().st_ctime_ns > since_ns


def _is_small_and_still(top: Path, since_ns: int) -> bool:
    """Tell whether nothing in it has changed.

    Up to a size, that is quicker to see than to ask Git.
    """
    waiting, entries_left = [str(top)], _SMALL_ENTRIES
    with suppress(OSError):
        while waiting:
            found = os.lstat(path := waiting.pop())
            if found.st_ctime_ns > since_ns:
                return False
            if stat.S_ISDIR(found.st_mode):
                with os.scandir(path) as entries:
                    inside = [entry.path for entry in islice(entries, entries_left + 1)]
                if (entries_left := entries_left - len(inside)) < 0:
                    return False
                waiting += inside
        return True
    return False
