"""One Foundry Home serves one repository, since its ledger names objects and refs of that one.

A copy of a repository keeps `foundry.home`. If it used that Home, a run could land in one of the
two and be recorded as landed in both.
"""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from foundry_git.git.repo import Repo
from foundry_git.model.errors import Hint, NotFound, Usage
from foundry_git.system import files, locks, permissions

_OWNER_FILE = "repository"


def claim_home(repo: Repo) -> None:
    """Record that the Home is this repository's, unless another still uses it."""
    ours, path = repo.common_dir.resolve(), repo.home / _OWNER_FILE
    if repo.home.resolve().is_relative_to(ours) or _owner(path) == ours:
        return
    check_home(repo)
    # A Home that cannot be written can still be read, and a write reports that itself.
    with suppress(OSError), locks.exclusive(repo.locks_dir / "home", "claiming Foundry Home"):
        check_home(repo)
        files.write_atomically(path, os.fsencode(ours) + b"\n")
        permissions.inherit(path)


def _owner(path: Path) -> Path | None:
    try:
        text = os.fsdecode(path.read_bytes()).strip("\n\0")
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Path(text) if text else None


def check_home(repo: Repo) -> None:
    """Refuse a Home that another repository still uses."""
    if (owner := _owner(repo.home / _OWNER_FILE)) is None:
        return
    try:
        other = Repo(owner, is_git_dir=True)
        if other.common_dir.samefile(repo.common_dir) or not other.home.samefile(repo.home):
            return
    except (NotFound, Usage, FileNotFoundError):  # it was moved or deleted
        return
    raise Usage(
        f"Foundry Home {repo.home} belongs to the repository {owner}, and cannot serve this one "
        "too; nothing was done",
        Hint(
            "to give this one its own, filled from its journals",
            "git config foundry.home foundry-home",
        ),
        Hint(
            "or, if this one replaces that one",
            f"git -C {shlex.quote(str(owner))} config foundry.home foundry-home",
        ),
    )
