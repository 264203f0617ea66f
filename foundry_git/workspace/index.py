"""What an index hides from a snapshot: executable bits, and files that Git is told to overlook."""

import os
import re
import stat
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from foundry_git.base import files
from foundry_git.git.changes import parse_raw
from foundry_git.git.command import Git, nul_list
from foundry_git.git.objects import EXECUTABLE, FILE

#: By the old and the new mode.
_CHANGES = {(0, EXECUTABLE): "+x", (FILE, EXECUTABLE): "+x", (EXECUTABLE, FILE): "-x"}


def workspace_settings(settings: Mapping[str, str], path: Path) -> tuple[str, ...]:
    """Return what makes Git heed modes in a workspace at `path`, if its file system keeps them.

    The user's `core.fileMode = false` is about their own checkout, which may be on another disk.
    """
    if settings.get("core.filemode", "true").lower() not in ("false", "no", "off", "0"):
        return ()
    folder = next(one for one in path.parents if os.path.isdir(one))
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as probe:
        before = os.fstat(probe.fileno()).st_mode
        os.fchmod(probe.fileno(), 0o700)
        if os.fstat(probe.fileno()).st_mode & ~before & stat.S_IXUSR:
            return ("core.fileMode=true",)
    return ()


def follow_index(git: Git, index: Path, known: str) -> None:
    """Give files the modes that `git add --chmod` gave them in `index`, where `known` has others.

    Call it before `git add -A`, which would go by the files. `index` need not be that of `git`.
    """
    if not files.is_regular(index):
        return
    flags = ("--cached", "--ignore-submodules", "--diff-filter=AM")
    done = git.with_index(index).attempt("diff-index", "-z", "--no-renames", *flags, known, "--")
    if done.returncode:  # the snapshot says what is wrong with that index
        return
    staged = parse_raw(os.fsdecode(done.stdout).split("\0")[:-1])
    changed: dict[str, list[str]] = {"+x": [], "-x": []}
    for path, old_mode, new_mode, *_ in staged:
        change = _CHANGES.get((old_mode, new_mode))
        if change and files.is_direct(git.cwd, path) and files.is_regular(git.cwd / path):
            changed[change].append(path)
    if not any(changed.values()):
        return
    heeds_files = git.ask("config", "--type=bool", "core.fileMode") != b"false\n"
    staged_ns = index.stat().st_mtime_ns
    for change, paths in changed.items():
        for path in paths:
            # Where Git heeds the files, a `chmod` since then has the last word.
            if not heeds_files or (git.cwd / path).stat().st_ctime_ns <= staged_ns:
                set_executable(git.cwd / path, wanted=change == "+x")
        if paths and not heeds_files:
            adding = ("--add", "--replace", f"--chmod={change}", "-z", "--stdin")
            git.output("update-index", *adding, stdin=nul_list(paths))


def set_executable(path: Path, *, wanted: bool) -> None:
    """Let those who may read the file run it, or nobody, if its file system allows."""
    mode = stat.S_IMODE(path.stat().st_mode)
    if bool(mode & stat.S_IXUSR) != wanted:
        with suppress(OSError):
            path.chmod(mode | (mode & 0o444) >> 2 if wanted else mode & ~0o111)


# In `ls-files -v`, S is skip-worktree, and a lower-case letter is assume-unchanged.
_MARKED = re.compile(rb"\0([a-zS]) ([^\0]+)")


def marked(git: Git) -> dict[str, str]:
    """The letter of each marked path."""
    rows = _MARKED.findall(b"\0" + git.output("ls-files", "-z", "-v"))
    return {os.fsdecode(path): letter.decode() for letter, path in rows}


def clear(git: Git) -> None:
    """Make Git look at every file, but for those that a sparse checkout has left out."""
    if not (letters := marked(git)):
        return
    is_sparse = os.path.exists(
        git.cwd / git.text("rev-parse", "--git-path", "info/sparse-checkout")
    )
    paths = [
        path
        for path, letter in letters.items()
        if not (is_sparse and letter in "Ss") or os.path.lexists(git.cwd / path)
    ]
    for flag in ("--no-assume-unchanged", "--no-skip-worktree"):  # Git takes one at a time
        git.output("update-index", flag, "-z", "--stdin", stdin=nul_list(paths))
