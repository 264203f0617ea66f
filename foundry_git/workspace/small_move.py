"""Taking an index and its files from one tree to another, by the few paths that differ.

`git read-tree -u` does the same for any two trees, but looks at every tracked file.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from foundry_git.git.changes import PathChange
from foundry_git.git.command import Git, nul_list
from foundry_git.git.repo import Repo

#: Git matches each path that it is given against each tracked one, so more are slower than all.
MOST_PATHS = 200


def is_small(repo: Repo, paths: Collection[object]) -> bool:
    """Tell whether these paths are quicker to write one by one.

    In a partial clone they never are: `read-tree` fetches what is missing in one go.
    """
    return len(paths) <= MOST_PATHS and not any(repo.common_dir.glob("objects/pack/*.promisor"))


def write(git: Git, changes: list[PathChange], also: Collection[str] = ()) -> None:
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


def literal(paths: Collection[str | Path]) -> list[str]:
    return [f":(literal){path}" for path in paths]
