"""Keeping a checkout's index and files in step: reading files in, and writing a few of them out."""

import os
import re
import stat
import struct
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path

from foundry_git.base import files
from foundry_git.base.errors import FSCK_HINT, CheckoutDirty, Integrity, StepFailed
from foundry_git.base.ids import Oid
from foundry_git.base.text import some_of
from foundry_git.git.changes import PathChange, index_changes, parse_raw
from foundry_git.git.command import Git, failure, nul_list, said
from foundry_git.git.objects import EXECUTABLE, FILE, GITLINK, TREE, Entry, Objects
from foundry_git.git.repo import Repo

#: Git matches each path that it is given against each tracked one, so more are slower than all.
MOST_PATHS = 200
#: Up to this size, an index is read here in less time than Git takes to start.
_SMALL_INDEX_BYTES = 64 * 1024
_SHORT_PATH_BYTES = 500
#: By the old and the new mode.
_CHANGES = {(0, EXECUTABLE): "+x", (FILE, EXECUTABLE): "+x", (EXECUTABLE, FILE): "-x"}
_PATHS_AT_ONCE = 100
# What `git add` says when the files are at fault, and not the disk.
_FILES_AT_FAULT = re.compile(
    rb"does not have a commit checked out|invalid path|can only add regular files"
    rb'|unsupported file type|would be replaced by|"\): Permission denied|unable to stat '
    rb"|Ignoring path |is a directory - add"
)
_PASSED_OVER = re.compile(rb"^Ignoring path ", re.M)
# Git only warns of these, and goes on without them.
UNOPENED_FOLDER = re.compile(r"^warning: could not open directory '(.*?)': ", re.M | re.S)
_UNREACHED_FILE = re.compile(r"^(.*): Permission denied$", re.M)
# In `ls-files -v`, S is skip-worktree, and a lower-case letter is assume-unchanged.
_MARKED = re.compile(rb"\0([a-zS]) ([^\0]+)")

#: The paths of an index, in its order.
Listing = dict[str, Entry]


def is_on(setting: str) -> bool:
    return setting.lower() not in ("false", "no", "off", "0")


def literal(paths: Collection[str | Path]) -> list[str]:
    return [f":(literal){path}" for path in paths]


def with_mode(git: Git, mode: int) -> dict[str, str]:
    """Return the id of each submodule, or of each link, in the index, by path."""
    listed = b"\0" + git.output("ls-files", "-z", "--stage")
    rows = re.findall(rb"\x00%o (\w+) \d\t([^\0]+)" % mode, listed)
    return {os.fsdecode(path): oid.decode() for oid, path in rows}


def ignored_among(git: Git, paths: Sequence[str], *, untracked: bool = False) -> set[str]:
    """Return the paths that Git ignores. It is quicker if they are known to be `untracked`."""
    flags = ("-z", "--stdin", "--no-index") if untracked else ("-z", "--stdin")
    # "./" keeps a name that starts with a colon from being read as a pathspec.
    asked = git.ask("check-ignore", *flags, stdin=nul_list([f"./{p}" for p in paths]))
    return {path.removeprefix("./") for path in os.fsdecode(asked or b"").split("\0") if path}


def workspace_settings(settings: Mapping[str, str], path: Path) -> tuple[str, ...]:
    """Return what makes Git heed modes in a workspace at `path`, if its file system keeps them.

    The user's `core.fileMode = false` is about their own checkout, which may be on another disk.
    """
    if is_on(settings.get("core.filemode", "true")):
        return ()
    folder = next(one for one in path.parents if os.path.isdir(one))
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as probe:
        before = os.fstat(probe.fileno()).st_mode
        os.fchmod(probe.fileno(), 0o700)
        if os.fstat(probe.fileno()).st_mode & ~before & stat.S_IXUSR:
            return ("core.fileMode=true",)
    return ()


# From the files to the index, and on to a tree


def follow_modes(git: Git, index: Path, known: str) -> None:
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


def marked(git: Git) -> dict[str, str]:
    """Return the paths that Git is told to overlook, each with its letter in `ls-files -v`."""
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


def add_all(git: Git, leave_out: Sequence[str]) -> None:
    """Do what `git add -A` does, but for the untracked paths in `leave_out`."""
    if not (left_out := {path.removesuffix("/") for path in leave_out}):
        _read_files(git, left_out, "add", "-A")
        return
    # They are picked out here, since Git would match each of them against each file.
    if added := [path for path in git.fields("ls-files", "-z") if _is_in(path, left_out)]:
        listed = nul_list(added[::-1])  # the last entry is the quickest to remove
        git.output("update-index", "--force-remove", "-z", "--stdin", stdin=listed)
    _read_files(git, left_out, "add", "-u")
    others = _read_files(git, left_out, "ls-files", "-z", "--others", "--exclude-standard")
    paths = (path.removesuffix("/") for path in os.fsdecode(others).split("\0")[:-1])
    if new := nul_list([path for path in paths if not _is_in(path, left_out)]):
        flags = ("--add", "--replace", "-z", "--stdin")
        _read_files(git, left_out, "update-index", *flags, stdin=new)


def _read_files(git: Git, left_out: set[str], *args: str, stdin: bytes = b"") -> bytes:
    """Run a command that reads what a step left, and blame the step where that is due."""
    done = git.attempt(*args, stdin=stdin)
    has_failed = done.returncode or _PASSED_OVER.search(done.stderr)
    if has_failed and _FILES_AT_FAULT.search(done.stderr):
        raise StepFailed(f"it left what a commit cannot hold: {said(done.stderr)}")
    if has_failed:
        raise failure(args[0], done.stderr)
    warnings = os.fsdecode(done.stderr)
    unread = UNOPENED_FOLDER.findall(warnings)
    unread += [path for path in _UNREACHED_FILE.findall(warnings) if _is_shut_in(git.cwd / path)]
    if unread := [path for path in unread if not _is_in(path, left_out)]:
        raise StepFailed(f"it left what Git cannot read ({some_of(unread)})")
    return done.stdout


def _is_shut_in(path: Path) -> bool:
    """Tell whether a folder on the way to `path` cannot be entered."""
    try:
        path.lstat()
    except OSError as cause:
        return isinstance(cause, PermissionError)
    return False


def _is_in(path: str, places: set[str]) -> bool:
    """Tell whether `path` is one of `places`, or below one."""
    while path and path not in places:
        path = path.rpartition("/")[0]
    return bool(path)


def changed_files(git: Git, commit: str) -> list[str]:
    """List the files of `commit` that differ in the checkout."""
    flags = ("--diff-filter=a", "--ignore-submodules=untracked")
    if rows := index_changes(git, commit, *flags):  # some may only be touched
        git.ask("update-index", "-q", "--unmerged", "--refresh")
        rows = index_changes(git, commit, *flags)
    changes = {one.path: one.old_oid for one in rows}
    # Git calls an untouched file modified if it was committed against its own attributes.
    doubtful = [r.path for r in rows if r.old_mode == r.new_mode and stat.S_ISREG(r.old_mode)]
    for start in range(0, len(doubtful), _PATHS_AT_ONCE):
        paths = doubtful[start : start + _PATHS_AT_ONCE]
        # A file that cannot be hashed stays among the changed ones.
        hashed = git.attempt("hash-object", "--no-filters", "--", *paths).stdout
        for path, oid in zip(paths, hashed.decode().split(), strict=False):
            if oid == changes[path]:
                del changes[path]
    return list(changes)


def read_if_small(index: Path, oid_bytes: int) -> Listing | None:
    """Read an index of the plainest kind in gitformat-index(5). None for any other."""
    if not 0 < (index.stat().st_size if index.exists() else 0) <= _SMALL_INDEX_BYTES:
        return None
    data, row = index.read_bytes(), struct.Struct(f">24xI12x{oid_bytes}sH")
    if not data.startswith(b"DIRC\0\0\0\2"):  # later versions have marks, or shortened paths
        return None
    listing, at = {}, 12
    for _ in range(int.from_bytes(data[8:12], "big")):
        mode, oid, flags = row.unpack_from(data, at)
        if flags > _SHORT_PATH_BYTES:  # with no flag set, this is the length of the path
            return None
        listing[os.fsdecode(data[at + row.size : at + row.size + flags])] = Entry(mode, oid.hex())
        at += (row.size + flags + 8) & ~7
    while at < len(data) - oid_bytes:
        if data[at : at + 1].islower():  # an extension that readers must heed, as in a split index
            return None
        at += 8 + int.from_bytes(data[at + 4 : at + 8], "big")
    return listing


def write_tree(git: Git) -> Oid:
    done = git.attempt("write-tree")
    if b"invalid object" in done.stderr:  # as when `git gc` has pruned a file that was just added
        raise Integrity(f"git write-tree failed: {said(done.stderr)}", FSCK_HINT)
    if done.returncode:
        raise failure("write-tree", done.stderr)
    return Oid(done.stdout.decode().strip())


def write_changed_tree(objects: Objects, known: Oid, old: Listing, new: Listing) -> Oid | None:
    """Write and sync the tree of `new`, given that `old` is that of `known`.

    Returns None, for Git to take over, if a new entry is a submodule, missing or damaged.
    """
    changed, known_entry = dict(old.items() ^ new.items()), entry_finder(objects, known)
    folders = {path[:at] for path in changed for at, sign in enumerate(path) if sign == "/"}

    def write(prefix: str, paths: Iterable[str]) -> Oid:
        entries = {}
        for (name, slash), inside in groupby(paths, lambda p: p[len(prefix) :].partition("/")[:2]):
            entry = known_entry(prefix + name) if slash else new[prefix + name]
            if not entry or (slash and prefix + name in folders):
                entry = Entry(TREE, write(f"{prefix}{name}/", inside))
            entries[name] = entry
        return objects.write_tree(entries)

    tree = write("", new) if changed else known
    for mode, oid in (new[path] for path in changed if path in new):
        if mode == GITLINK or not (objects.sync_if_sound(oid) and objects.exists(oid)):
            return None
    return tree


def entry_finder(objects: Objects, tree: Oid) -> Callable[[str], Entry | None]:
    """Return a function that looks paths up in `tree`, and reads each folder only once."""
    entries = cache(objects.entries)

    def find(path: str) -> Entry | None:
        entry: Entry | None = Entry(TREE, tree)
        for name in path.removesuffix("/").split("/"):
            entry = entries(entry.oid).get(name) if entry and entry.mode == TREE else None
        return entry

    return find


# From a tree to the files


def is_small(repo: Repo, paths: Collection[object]) -> bool:
    """Tell whether `write_files` is quicker than `git read-tree -u`, which looks at every file.

    In a partial clone it never is: `read-tree` fetches what is missing in one go.
    """
    return len(paths) <= MOST_PATHS and not any(repo.common_dir.glob("objects/pack/*.promisor"))


def write_files(git: Git, changes: list[PathChange], also: Collection[str] = ()) -> None:
    """Make the files follow `stage`, whatever is in their place. Write the `also` again."""
    deleted = {one.path for one in changes if not one.new_mode}
    for path in map(Path, deleted):
        with suppress(FileNotFoundError, NotADirectoryError):
            (git.cwd / path).unlink()
        for folder in path.parents[:-1]:
            with suppress(OSError):
                (git.cwd / folder).rmdir()
    if paths := sorted({*also, *(one.path for one in changes)} - deleted):
        git.output("checkout-index", "--force", "--index", "-z", "--stdin", stdin=nul_list(paths))


def refuse_to_overwrite(git: Git, changes: Sequence[PathChange], advice: str) -> None:
    """Raise if writing `changes` into the checkout would destroy a file that its index lacks."""
    top = git.cwd
    if not (places := sorted({place for one in changes if (place := _obstacle(top, one))})):
        return
    tracked = set(git.fields("ls-files", "-z"))
    # Where case does not count, a file that is only renamed to another case is in its own way.
    leaving = {one.path.casefold(): one.path for one in changes if not one.new_mode}

    def is_tracked(path: str) -> bool:
        if path in tracked or (old := leaving.get(path.casefold(), "")) not in tracked:
            return path in tracked
        first, second = _lstat(top / path), _lstat(top / old)
        return bool(first and second and os.path.samestat(first, second))

    if found := [one for one in places if not all(map(is_tracked, _files_at(top, one)))]:
        raise CheckoutDirty(
            f"the checkout at {top} has ignored or untracked files in the way: {some_of(found)}",
            advice,
        )


def _obstacle(top: Path, change: PathChange) -> str | None:
    """Return the path that has to be removed before this one can be written, if any."""
    if not change.new_mode:
        return None
    for folder in reversed(Path(change.path).parents[:-1]):
        if not (found := _lstat(top / folder)):
            return None
        if not stat.S_ISDIR(found.st_mode):
            return str(folder)
    if not (found := _lstat(top / change.path)):
        return None
    if stat.S_ISDIR(found.st_mode):
        return None if change.new_mode == GITLINK else change.path
    return None if change.old_mode else change.path  # Git looks at a tracked file itself


def _files_at(top: Path, path: str) -> Iterator[str]:
    """Yield the path, or else all below it but the folders that can be read."""
    pending = [path]
    while pending:
        place = top / (path := pending.pop())
        if place.is_symlink() or not place.is_dir() or not os.access(place, os.R_OK | os.X_OK):
            yield path
        else:
            pending += [f"{path}/{name}" for name in os.listdir(place)]


def _lstat(path: Path) -> os.stat_result | None:
    try:
        return path.lstat()
    except OSError:
        return None
