"""Telling what a person changed in a workspace from what its commands left there.

When a command is done, a small file beside the workspace notes the moment by its own time stamp.
An edit is a commit, or a difference from HEAD, that is younger. So leaving costs one write.
An older release writes no such mark. After its commands, the run's events give the moment.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from foundry_git.git.repo import Repo
from foundry_git.git.worktree import Worktree
from foundry_git.model.errors import Integrity, StepFailed, StoreIo
from foundry_git.model.ids import short
from foundry_git.system import files

MARK_SUFFIX = ".left"
_SMALL_ENTRIES = 500
#: When the run's controller first stopped after a given moment, if it has. Both in nanoseconds.
StopAfter = Callable[[int], int | None]


class Edits(NamedTuple):
    #: The changed paths, or else the commits, for a message.
    names: list[str]
    #: The latest commit of each line of work.
    commits: list[str]


def watch(worktree: Worktree) -> None:
    worktree.head.forget_log()  # a step's own commits are no edits
    _mark(worktree).touch()
    os.truncate(_mark(worktree), 1)  # a size, with no block for the disk to allot and free


def stop_watching(worktree: Worktree) -> None:
    with suppress(FileNotFoundError):  # the cache was deleted
        _mark(worktree).write_bytes(b"")


def forget(worktree: Worktree) -> None:
    _mark(worktree).unlink(missing_ok=True)


def find(repo: Repo, worktree: Worktree, stop_after: StopAfter) -> Edits | None:
    """What has been edited since the last command there. Changes nothing."""
    since_ns = _left_ns(worktree, stop_after)
    if since_ns is None:
        return None
    names, commits = _edited_files(worktree, since_ns), _commits(repo, worktree, since_ns)
    if commits:
        flags = ("--stdin", "-r", "-z", "-m", "--root", "--name-only", "--no-commit-id")
        names += repo.git.fields("diff-tree", *flags, stdin="\n".join([*commits, ""]).encode())
        commits = repo.git.text("merge-base", "--independent", *commits).split()
    names = sorted(set(names)) or [f"commit {short(commit)}" for commit in commits]
    return Edits(names, commits) if names else None


def _left_ns(worktree: Worktree, stop_after: StopAfter) -> int | None:
    """When the last command left; None while one may be at work."""
    # Every release writes this file anew for each command.
    began_ns = files.written_ns(worktree.beside(".io") / "story.md")
    marked_ns = files.written_ns(_mark(worktree))
    if began_ns > marked_ns:
        return stop_after(began_ns)
    with suppress(FileNotFoundError):
        return marked_ns if _mark(worktree).stat().st_size else None
    return None


def _edited_files(worktree: Worktree, since_ns: int) -> list[str]:
    top = worktree.path
    if _is_small_and_still(top, since_ns):
        return []
    with suppress(StoreIo, StepFailed, Integrity, OSError):
        return [p for p in worktree.differences(since_ns) if _is_younger(top, top / p, since_ns)]
    # Git cannot say, so every file counts.
    return [str(p.relative_to(top)) for p in _files_in(top) if _changed_ns(p) > since_ns]


def _is_small_and_still(top: Path, since_ns: int) -> bool:
    """Whether nothing in it has changed. Up to a size, that is quicker to see than to ask Git."""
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


def _commits(repo: Repo, worktree: Worktree, since_ns: int) -> list[str]:
    """Those that were made in the workspace, wherever its HEAD has gone since."""
    moves = worktree.head.moves_since(since_ns)
    made = [commit for commit, why in moves if not why.startswith(("checkout:", "reset:"))]
    if not made:
        return []
    return repo.git.text("rev-list", "--no-walk", "--ignore-missing", *made, "--").split()


def _mark(worktree: Worktree) -> Path:
    return worktree.beside(MARK_SUFFIX)


def _is_younger(top: Path, path: Path, since_ns: int) -> bool:
    if os.path.isdir(path) and not os.path.islink(path):  # a repository inside this one
        return any(_changed_ns(file) > since_ns for file in _files_in(path))
    while path != top and not os.path.lexists(path):  # a deletion shows in the folder above
        path = path.parent
    return _changed_ns(path) > since_ns


def _files_in(top: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(top):
        folders[:] = [name for name in folders if name != ".git"]
        yield from (Path(parent, name) for name in names if name != ".git")


def _changed_ns(path: Path) -> int:
    with suppress(OSError):
        return path.lstat().st_ctime_ns  # unlike mtime, `mv` and `cp -p` do not keep this
    return 0
