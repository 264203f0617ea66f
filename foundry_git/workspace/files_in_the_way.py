"""Finding the user's files that Git would overwrite without a word, because they are ignored."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from foundry_git.base.errors import CheckoutDirty
from foundry_git.base.text import some_of
from foundry_git.git.changes import PathChange
from foundry_git.git.command import Git
from foundry_git.git.objects import GITLINK


def refuse_to_overwrite(git: Git, changes: Sequence[PathChange], advice: str) -> None:
    """Raise if writing `changes` into the checkout would destroy a file that its index lacks."""
    top = git.cwd
    if not (places := sorted({place for one in changes if (place := _obstacle(top, one))})):
        return
    tracked = set(git.fields("ls-files", "-z"))
    # Where case does not count, a file that is only renamed to another case is in its own way.
    leaving = {one.path.casefold(): one.path for one in changes if not one.new_mode}

    def is_tracked(path: str) -> bool:
        old = leaving.get(path.casefold())
        return path in tracked or (old in tracked and _is_same_file(top / path, top / str(old)))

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


def _is_same_file(one: Path, other: Path) -> bool:
    first, second = _lstat(one), _lstat(other)
    return bool(first and second and os.path.samestat(first, second))


def _lstat(path: Path) -> os.stat_result | None:
    try:
        return path.lstat()
    except OSError:
        return None
