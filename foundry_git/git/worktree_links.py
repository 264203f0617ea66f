"""The two files by which a checkout and its Git folder name each other."""

import os
from pathlib import Path

from foundry_git.system import files


def linked_admin(checkout: Path) -> Path:
    """The folder that its `.git` file names. `git worktree repair` may have made that relative."""
    if not (link := checkout / ".git").is_file():
        return link
    said = os.fsdecode(files.tail_of(link, 8192)).partition("\0")[0]
    return Path(os.path.realpath(checkout / said.removeprefix("gitdir: ").removesuffix("\n")))


def listed_checkout(admin: Path) -> Path:
    """The way back from there."""
    link = os.fsdecode((admin / "gitdir").read_bytes()).removesuffix("\n")
    return (admin / link).parent.resolve()
