"""What differs between two trees, or a tree and an index: the one reader of Git's raw diffs."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from foundry_git.base.ids import Oid
from foundry_git.git.command import Git, failure, nul_list


class PathChange(NamedTuple):
    path: str
    old_mode: int  # 0 where there is no such path
    new_mode: int
    old_oid: Oid
    new_oid: Oid
    status: str  # Git's letter, such as "A", "D", "M", "R" or "U"
    old_path: str | None  # where it was renamed or copied from


def changes_between(
    git: Git, old: str, new: str, *flags: str, paths: Sequence[str] = ()
) -> list[PathChange]:
    """List the files and submodules that differ. A rename is a deletion and an addition."""
    always = ("-r", "-z", "--no-renames", "--ignore-submodules=none")
    git = git.with_index(Path("/nonexistent"))  # Git would load the index, to no purpose
    return parse_raw(git.fields("diff-tree", *always, *flags, old, new, "--", *paths))


def index_changes(git: Git, tree: str, *flags: str) -> list[PathChange]:
    """List how the checkout differs from `tree`; with `--cached`, how its index does."""
    return parse_raw(git.fields("diff-index", "-z", "--no-renames", *flags, tree, "--"))


def stage(git: Git, changes: list[PathChange]) -> None:
    """Apply the changes to the index, and to no file."""
    if changes:
        rows = nul_list([f"{one.new_mode:o} {one.new_oid}\t{one.path}" for one in changes])
        done = git.attempt("update-index", "-z", "--index-info", stdin=rows)
        if done.returncode or b"Ignoring path" in done.stderr:  # as one that is named .git
            raise failure("update-index", done.stderr)


def parse_raw(fields: Iterable[str]) -> list[PathChange]:
    """Parse the fields that a diff command prints for `--raw -z`."""
    found, rest = [], iter(fields)
    for facts in rest:
        old_mode, new_mode, old, new, status = facts.removeprefix(":").split()
        old_path = next(rest) if status[0] in "RC" else None
        modes = int(old_mode, 8), int(new_mode, 8)
        found.append(PathChange(next(rest), *modes, Oid(old), Oid(new), status[0], old_path))
    return found
