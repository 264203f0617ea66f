"""Telling when a user's checkout can follow its branch by a small move, with nothing to lose.

Any doubt means no. Then `git read-tree` looks at every file, and has the last word.
"""

import os
from pathlib import Path

from foundry_git.git.command import Git
from foundry_git.git.repo import Repo
from foundry_git.git.small_move import GITLINK, Change, is_small, literal
from foundry_git.model.ids import Oid


def is_plain(repo: Repo, git: Git, git_dir: Path, old: Oid, changes: list[Change]) -> bool:
    """Whether the move changes a few ordinary files, and the user has done nothing to those."""
    if not (changes and is_small(repo, changes)) or (git_dir / "info/sparse-checkout").exists():
        return False
    if any(GITLINK in (one.old_mode, one.new_mode) for one in changes):
        return False
    paths = {Path(one.path) for one in changes}
    if any(path.name == ".gitattributes" for path in paths):
        return False
    # Any other letter is for a file that Git has been told to overlook.
    if any(row[0] != "H" for row in git.fields("ls-files", "-z", "-v", "--", *literal(paths))):
        return False
    flags = ("-z", "--cached", "--name-status", "--no-renames", "--ignore-submodules=none")
    staged = git.fields("diff-index", *flags, old, "--")
    near = paths | _folders(changes) | _attributes(changes)
    if any(path in near or not paths.isdisjoint(path.parents) for path in map(Path, staged[1::2])):
        return False
    return "U" not in staged[::2] and is_untouched(git, changes)


def is_untouched(git: Git, changes: list[Change]) -> bool:
    """Whether the files to replace are as the index has them, and the new ones have room."""
    for folder in (git.cwd / name for name in _folders(changes)):
        if os.path.lexists(folder) and (folder.is_symlink() or not folder.is_dir()):
            return False
    if any(os.path.lexists(git.cwd / one.path) for one in changes if not one.old_mode):
        return False
    watched = {Path(one.path) for one in changes if one.old_mode} | _attributes(changes)
    return not git.output("diff-files", "--name-only", "--", *literal(watched))


def _folders(changes: list[Change]) -> set[Path]:
    return {folder for one in changes for folder in Path(one.path).parents}


def _attributes(changes: list[Change]) -> set[Path]:
    """The files that say how the changed ones are written."""
    return {folder / ".gitattributes" for folder in _folders(changes)}
