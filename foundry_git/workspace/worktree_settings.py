"""Giving a linked worktree the settings that Git applies only to the user's own checkout.

Those are the checkout's `config.worktree`, and includes whose condition names its folder or branch.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from foundry_git.base import files
from foundry_git.git import settings
from foundry_git.git.command import Git
from foundry_git.git.repo import Repo
from foundry_git.git.settings import Setting

FILE = "config.worktree"
#: They describe the user's own checkout.
_NOT_COPIED = re.compile(
    r"core\.(worktree|bare|sparsecheckout\w*)\Z|index\.sparse\Z|(extensions|include|includeif)\."
)


def write(repo: Repo, admin: Path, checkout: Path, users: Sequence[Setting]) -> None:
    """Write those of the `users` settings that the worktree would lack, if there are any."""
    if not (_git_reads_it(repo) or any(one.key.startswith("includeif.") for one in users)):
        return
    present = settings.read(Git(repo.common_dir, (f"--git-dir={admin}",)))
    chosen = [one for one in settings.lacking(users, present) if not _NOT_COPIED.match(one.key)]
    if _git_reads_it(repo):  # then these two, in the common config, hold for every worktree
        chosen.append(Setting("core.bare", "false"))
        if settings.last(present, "core.worktree"):
            chosen.append(Setting("core.worktree", str(checkout)))
    if chosen:  # they may hold a credential
        files.write_atomically(admin / FILE, settings.as_file(chosen), mode=0o600)


def variables(repo: Repo, admin: Path) -> dict[str, str]:
    """Return the variables that make Git read that file, in this worktree and no other."""
    if _git_reads_it(repo):
        return {}
    pattern = re.sub(r"[*?[\\]", r"\\\g<0>", str(admin))
    return settings.as_variables([(f"includeIf.gitdir:{pattern}.path", str(admin / FILE))])


def _git_reads_it(repo: Repo) -> bool:
    value = repo.settings.get("extensions.worktreeconfig", "false")
    return value.lower() not in ("false", "no", "off", "0")
