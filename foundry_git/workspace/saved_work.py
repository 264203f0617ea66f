"""Work that no candidate holds: files in Foundry Home, and commits under refs that stay here."""

import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from foundry_git.base import failpoints, files
from foundry_git.base.ids import Oid, short
from foundry_git.git.bulk import Move, delete_refs, move_refs
from foundry_git.git.command import Git, nul_list
from foundry_git.git.repo import Repo
from foundry_git.runs.local_data import SavedKind, saved_dir, saved_refs
from foundry_git.workspace import disarm


def save_commits(repo: Repo, kind: SavedKind, run_id: str, commits: list[Oid]) -> list[str]:
    """Give each commit a ref, and return the refs. They are on the disk on return."""
    refs = {f"{saved_refs(kind)}{run_id}/{short(one)}": one for one in commits}
    move_refs(repo, {ref: Move(None, commit) for ref, commit in refs.items()})
    return list(refs)


def save_files(folder: Path, sources: Mapping[str, Path]) -> dict[str, OSError]:
    """Copy each file or link to its name in the new `folder`. All is on the disk on return.

    Returns those that cannot be read or named there. Trouble with the disk is raised.
    """
    files.make_folder(folder)
    made, refused = {""}, {}
    for name, source in sources.items():
        try:
            _make_parents(folder, name, made)
            _copy(source, folder / name)
        except FileNotFoundError:
            continue
        except OSError as cause:
            if cause.errno not in files.BAD_PATH:
                raise
            refused[name] = cause
    for name in sources.keys() - refused.keys():
        if name.endswith("/.git/HEAD"):
            _disarm((folder / name).parents[1])
    for path in (*(folder / name for name in made), *folder.parents[:3]):
        files.sync(path)
    files.flush_drive(folder)
    failpoints.reach("workspace.saved")
    return refused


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
    """Remove the programs that a step named in a repository's config and hooks.

    A person will run Git there.
    """
    for name in ("objects", "refs"):  # empty folders were not copied, and Git needs these
        with suppress(FileExistsError):
            (checkout / ".git" / name).mkdir()
    disarm.repository(checkout, checkout, with_credentials=False)
    files.remove_tree(checkout / ".git/hooks")
