"""Keeping a step's Python from importing the user's checkout in place of the candidate."""

import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from foundry_git.git.repo import Repo
from foundry_git.git.worktree import ignored_among

_PROJECT_FILES = (":(glob)**/pyproject.toml", ":(glob)**/setup.py")


def python_variables(repo: Repo, workspace: Path, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that lead a step's Python to `workspace`, and not to the checkout."""
    inherited = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    entries = [_in_workspace(repo, workspace, entry) for entry in inherited]
    if not _is_installable(repo):
        return {"PYTHONPATH": os.pathsep.join(entries)} if entries else {}
    folders = (workspace, *_checkouts(repo))
    return {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).with_name("python_start")), *entries]),
        "GIT_FOUNDRY_PYTHON_SOURCES": "\n".join(map(os.path.realpath, folders)),
    }


@lru_cache(maxsize=1)
def _is_installable(repo: Repo) -> bool:
    return bool(repo.checkout and repo.git.attempt("ls-files", "--", *_PROJECT_FILES).stdout)


def _in_workspace(repo: Repo, workspace: Path, entry: str) -> str:
    if not os.path.isabs(entry):  # it starts at the workspace already
        return entry
    path = Path(os.path.realpath(entry))
    for checkout in _checkouts(repo):
        if path.is_relative_to(checkout):
            name = path.relative_to(checkout)
            # An ignored folder holds dependencies, which a workspace lacks unless setup made them.
            if os.path.exists(workspace / name) or not ignored_among(repo.git, [f"{name}/"]):
                return str(workspace / name)
            break
    return entry


def _checkouts(repo: Repo) -> list[Path]:
    """Return the user's checkout. From a linked worktree, the main one counts too."""
    return [path for path in (repo.checkout, repo.main_checkout) if path]
