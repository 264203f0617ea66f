"""Work that a workspace holds and no candidate does: finding it, and saving it out of the cache.

Files go to Foundry Home, and commits get refs that are never pushed. Files are dated by their
ctime, which no program can set back, and which `cp -p` does not keep.
"""

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from foundry_git.base import failpoints, files
from foundry_git.base.errors import FoundryError, Integrity, StepFailed, StoreIo
from foundry_git.base.ids import Oid, short
from foundry_git.base.text import some_of
from foundry_git.git.bulk import Move, delete_refs, move_refs
from foundry_git.git.command import Git, nul_list
from foundry_git.git.repo import Repo
from foundry_git.runs.local_data import SavedKind, saved_dir, saved_refs
from foundry_git.workspace.submodules import disarm_repository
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
#: A step may have wrecked its workspace.
_GIT_CANNOT_SAY = (StoreIo, StepFailed, Integrity, OSError)


class Unsaved:
    """What has been found in a workspace, among all that is younger than `since_ns`."""

    def __init__(self, worktree: Worktree, since_ns: int) -> None:
        self._worktree, self._top, self._since_ns = worktree, worktree.path, since_ns
        #: Files and links, by the path that stands for them in a message. A deleted one has none.
        self._files: dict[str, list[str]] = {}
        #: The latest commit of each line of work.
        self._commits: list[Oid] = []
        #: Those in which commits were made. Each is saved whole, with its repository.
        self._submodules: list[str] = []

    @property
    def names(self) -> list[str]:
        """What a message calls it. Empty if there is nothing."""
        commits = [f"commit {short(commit)}" for commit in self._commits]
        return sorted({*self._files, *self._submodules}) + commits

    def with_hand_edits(self) -> Self:
        """Find what differs from HEAD."""
        paths = [""]  # if Git cannot say, every file counts
        with suppress(*_GIT_CANNOT_SAY):
            paths = self._worktree.differences(self._since_ns) if self._top.is_dir() else []
        self._files = {path: [] for path in paths if path and self._was_deleted(path)}
        self._files |= {path: [path] for path in self._younger(paths)}
        return self.with_commits()._with_submodules()

    def with_whole_attempt(self, start: str, keep: Sequence[str]) -> Self:
        """Find all that an attempt wrote. It may have hidden files from Git, so each is dated."""
        paths, kept = [""], set[str]()
        with suppress(*_GIT_CANNOT_SAY):
            kept = self._worktree.matching(keep)
            # A tracked file may lie in a folder that is named like a cache.
            paths += self._worktree.differences(self._since_ns)
        self._files = {path: [path] for path in self._younger(paths, kept)}
        return self.with_commits(start)._with_submodules()

    def with_left_out(self, keep: Sequence[str], no_work: Collection[str]) -> Self:
        """Find the new files that a snapshot has just left out."""
        paths = [path for path in self._worktree.extras() if path[-1] == "/" or path not in no_work]
        paths = [path for path in paths if not is_cache(self._top, path.removesuffix("/"))]
        kept = self._worktree.matching(keep) if paths else set()
        self._files = {path: inside for path in paths if (inside := self._younger([path], kept))}
        return self

    def with_commits(self, *held: str | None) -> Self:
        """Add the commits and stashes that were made there, less the history of those `held`."""
        try:
            self._commits = self._worktree.new_commits(self._since_ns, [*filter(None, held)])
        except _GIT_CANNOT_SAY:
            self._take_raw_repository()
        return self

    def save(
        self,
        kind: SavedKind,
        run_id: str,
        name: str,
        warn: Callable[[str], None],
        out: Path | None = None,
    ) -> str:
        """Copy it, and the files in `out`. Return where that is now, in words, if anywhere."""
        repo, above, refs = self._worktree.repo, self._top.parent, self._save_commits(kind, run_id)
        if self._submodules:
            with suppress(FoundryError, OSError):  # the files matter most
                self._worktree.detach_submodules()
        paths = {path for inside in self._files.values() for path in inside}
        paths.update(younger_files(self._top, self._submodules, 0))
        if refs:  # those commits hold only pointers to large files
            paths.update(self._younger([".git/lfs/objects"]))
        # A step may make a worktree or a clone beside its own, as `../NAME`.
        others = [one.name for one in above.glob("*") if one != self._top and not one.is_symlink()]
        parts = [
            ("", self._top, sorted(paths)),
            (".beside", above, younger_files(above, others, self._since_ns)),
        ]
        parts += [(".out", out, younger_files(out, [""], 0))] if out else []
        folders = []
        for suffix, top, inside in (part for part in parts if part[2]):
            folders.append(files.unused(saved_dir(repo.home, run_id, kind) / (name + suffix)))
            if refused := save_files(folders[-1], top, inside):
                why = next(iter(refused.values())).strerror
                warn(f"{some_of([path[:100] for path in refused])} in {top} cannot be saved: {why}")
        return " and ".join([*map(str, folders), *refs])

    def _save_commits(self, kind: SavedKind, run_id: str) -> list[str]:
        """Give each commit a ref, and return the refs. They are on the disk on return."""
        if not self._commits:
            return []
        try:
            self._worktree.bring_home(self._commits)
        except (StoreIo, Integrity):
            self._take_raw_repository()
        refs = {f"{saved_refs(kind)}{run_id}/{short(one)}": one for one in self._commits}
        move_refs(self._worktree.repo, {ref: Move(None, commit) for ref, commit in refs.items()})
        return list(refs)

    def _take_raw_repository(self) -> None:
        """Add the files that hold a private repository's commits, since Git cannot copy those."""
        parts = [f".git/{name}" for name in ("objects", "refs", "packed-refs", "reftable", "logs")]
        self._commits = []
        if raw := self._younger(parts):
            self._files[".git/"] = raw

    def _with_submodules(self) -> Self:
        with suppress(*_GIT_CANNOT_SAY):
            for path, folder in self._worktree.submodule_folders().items():
                changed = younger_files(folder, ["logs", "reftable", "modules"], self._since_ns)
                if any({"logs", "reftable"}.intersection(one.split("/")) for one in changed):
                    self._submodules.append(path)
        return self

    def _younger(self, paths: Iterable[str], but: Collection[str] = ()) -> list[str]:
        return younger_files(self._top, paths, self._since_ns, but)

    def _was_deleted(self, path: str) -> bool:
        there = path
        while there and not os.path.lexists(self._top / there):
            there = os.path.dirname(there)  # a deletion shows in the folder above
        return there != path and (self._top / there).lstat().st_ctime_ns > self._since_ns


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
        if path in but or (path and is_cache(top, path)):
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


def is_cache(top: Path, path: str) -> bool:
    tags = (f"{top}/{path}/{tag}" for tag in _CACHE_TAGS)
    return has_cache_name(path) or any(map(os.path.lexists, tags))


def has_cache_name(path: str) -> bool:
    return os.path.basename(path) in _CACHE_NAMES or path.endswith(_CACHE_ENDINGS)


def save_files(folder: Path, top: Path, names: list[str]) -> dict[str, OSError]:
    """Copy those files and links from `top` to the new `folder`. All is on the disk on return.

    Returns those that cannot be read or named there. Trouble with the disk is raised.
    """
    files.make_folder(folder)
    made, refused = {""}, {}
    for name in names:
        try:
            _make_parents(folder, name, made)
            _copy(top / name, folder / name)
        except FileNotFoundError:
            continue
        except OSError as cause:
            if cause.errno not in files.BAD_PATH:
                raise
            refused[name] = cause
    for name in set(names) - refused.keys():
        if name.endswith("/.git/HEAD"):
            _disarm((folder / name).parents[1])
    for path in (*(folder / name for name in made), *folder.parents[:3]):
        files.sync(path)
    files.flush_drive(folder)
    failpoints.reach("workspace.saved")
    return refused


def _make_parents(top: Path, name: str, made: set[str]) -> None:
    """Make the folders above `name`. `Path.mkdir` recurses, and so fails for a very deep path."""
    missing = []
    while (name := os.path.dirname(name)) not in made:
        missing.append(name)
    for parent in reversed(missing):
        (top / parent).mkdir()
        files.inherit_mode(top / parent)
        made.add(parent)


def _copy(source: Path, target: Path) -> None:
    mode = source.lstat().st_mode
    if stat.S_ISLNK(mode):
        target.symlink_to(os.readlink(source))
    elif source.name != ".git":  # it names a Git folder that is about to go
        if not mode & stat.S_IRUSR:
            source.chmod(mode | stat.S_IRUSR)
        shutil.copyfile(source, target)
        target.chmod(mode & 0o777 | stat.S_IRUSR)
        files.sync(target)


def _disarm(checkout: Path) -> None:
    """Remove the programs that a step named in a repository, since a person will run Git there."""
    for name in ("objects", "refs"):  # empty folders were not copied, and Git needs these
        with suppress(FileExistsError):
            (checkout / ".git" / name).mkdir()
    disarm_repository(checkout, checkout, with_credentials=False)
    files.remove_tree(checkout / ".git/hooks")


def tree_of_attempt(repo: Repo, run_id: str, name: str, start: Oid) -> Oid | None:
    """Write the tree of `start` with an attempt's saved files over it, less the ignored ones."""
    above = saved_dir(repo.home, run_id)
    if not (copies := [*above.glob(name), *above.glob(f"{name}+*")]):
        return None
    folder = max(copies, key=lambda path: (len(path.name), path.name))  # the last that was made
    with tempfile.TemporaryDirectory() as scratch:
        git = Git(folder, (f"--git-dir={repo.git_dir}", f"--work-tree={folder}"))
        git = git.with_config("core.sparseCheckout=false", "core.fsmonitor=false")
        git = git.with_index(Path(scratch, "index"))
        git.output("read-tree", start)
        # Git reads a missing `.gitignore` from the index only if it has this mark.
        rules = git.fields("ls-files", "-z", "--deleted", "--", "*.gitignore")
        git.output("update-index", "--skip-worktree", "-z", "--stdin", stdin=nul_list(rules))
        git.attempt("add", "--ignore-removal", "--ignore-errors", ".")  # as much as it can hold
        return Oid(git.text("write-tree"))


def places(repo: Repo, kind: SavedKind, run_ids: Collection[str]) -> list[str]:
    """List the folders and refs that hold that kind of work for those runs."""
    folders = (path for run in _folders(repo, kind, run_ids) for path in sorted(run.iterdir()))
    return [*map(str, folders), *_refs(repo, kind, run_ids)]


def remove(repo: Repo, kind: SavedKind, run_ids: Collection[str]) -> None:
    delete_refs(repo, _refs(repo, kind, run_ids))
    for folder in _folders(repo, kind, run_ids):
        files.remove_tree(folder)


def _folders(repo: Repo, kind: SavedKind, run_ids: Collection[str]) -> list[Path]:
    return sorted(path for path in (repo.home / kind).glob("*/") if path.name in run_ids)


def _refs(repo: Repo, kind: SavedKind, run_ids: Collection[str]) -> dict[str, Oid]:
    every = repo.list_refs(saved_refs(kind))
    return {ref: tip for ref, tip in every.items() if ref.split("/")[3] in run_ids}
