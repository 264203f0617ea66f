"""The user's ignored files that a workspace needs: those of `.worktreeinclude`, and Git's hooks."""

import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from foundry_git.base import files
from foundry_git.git.repo import Repo
from foundry_git.workspace import env_files
from foundry_git.workspace.index import ignored_among

INCLUDE_FILE = ".worktreeinclude"


def listed(repo: Repo) -> list[str]:
    git, checkout, names = repo.git, repo.checkout, set[str]()
    others = ("ls-files", "-z", "--others", "-i")
    if checkout and (checkout / INCLUDE_FILE).is_file():
        wanted = git.fields(*others, f"--exclude-from={INCLUDE_FILE}")
        names |= ignored_among(git, wanted, untracked=True)
    # Git looks for a relative folder of hooks in each worktree, and husky's is ignored.
    hooks = os.path.normpath(repo.settings.get("core.hookspath") or "/")
    if checkout and not re.match(r"[/~]|\.\.?(/|$)", hooks):
        names.update(git.fields(*others, "--exclude-standard", "--", f":(literal){hooks}"))
    return sorted(name for name in names if not name.endswith("/"))


def copy(repo: Repo, names: list[str], top: Path, withheld: Collection[str]) -> list[str]:
    """Copy those files of the user's into the workspace at `top`, and list what was copied.

    The copy of a `.env` lacks the `withheld` variables.
    """
    copied = []
    for name in names:
        source, target = repo.git.cwd / name, top / name
        # The candidate may have put a link, or a file of its own, in the way.
        if files.is_direct(top, name) and not os.path.lexists(target):
            with suppress(FileNotFoundError, FileExistsError, NotADirectoryError):
                target.parent.mkdir(parents=True, exist_ok=True)
                if not env_files.copy_without(source, target, withheld):
                    shutil.copy2(source, target, follow_symlinks=False)
                copied.append(name)
    return copied


def mend_links(repo: Repo, copied: list[str], top: Path) -> list[Path]:
    """Make each link that leads out of the workspace lead where the user's does. Returns where."""
    ends = []
    for name in copied:
        link, end = top / name, Path(os.path.realpath(repo.git.cwd / name))
        if not link.is_symlink() or not os.path.exists(end):
            continue
        if not (os.path.exists(link) and link.resolve().is_relative_to(top)):
            link.unlink()
            link.symlink_to(end)
            ends.append(end)
    return ends
