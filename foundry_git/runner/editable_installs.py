"""The ways by which Python in a workspace would import the user's checkout, not the candidate."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from foundry_git.git.repo import Repo
from foundry_git.git.worktree import ignored_among
from foundry_git.model.kinds.test import Test
from foundry_git.model.plan import Plan

_PROJECT_FILES = (":(glob)**/pyproject.toml", ":(glob)**/setup.py")
_INSTALL_FILES = ("*.pth", "*.egg-link", "__editable__*.py", "_editable_impl_*.py")
_OWN_ENVIRONMENT = re.compile(r"\b(venv|virtualenv|uv|tox|nox|hatch)\b")
_ASK = "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\\n')"


def editable_warning(repo: Repo, plan: Plan) -> str | None:
    """A warning, if the `python` that steps will find imports code from the user's checkout."""
    python = shutil.which("python") or shutil.which("python3")
    # An environment that `setup` makes is no help to a test that does not use it.
    tests = plan.steps_of(Test)
    if not python or all(_OWN_ENVIRONMENT.search(f"{test.run} {test.env}") for test in tests):
        return None
    if not (repo.checkout and repo.git.attempt("ls-files", "--", *_PROJECT_FILES).stdout):
        return None
    for path in _install_files(python):
        for checkout in _checkouts(repo):
            if _points_into(path, checkout):
                return (
                    f"{path} makes Python import from {checkout}, so tests may check that "
                    "code and not the candidate; give the profile a `setup` that installs "
                    "the project into a virtual environment inside the workspace, and start the "
                    "test command with `. .venv/bin/activate &&`"
                )
    return None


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


def python_path_for(repo: Repo, workspace: Path, inherited: str) -> str:
    """PYTHONPATH, with each folder of the user's checkout replaced by that of the workspace."""
    entries = inherited.split(os.pathsep)
    return os.pathsep.join(_in_workspace(repo, workspace, entry) for entry in entries)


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
    """The user's checkout. From a linked worktree, the main one counts too."""
    return [path for path in (repo.checkout, repo.main_checkout) if path]


def _install_files(python: str) -> list[Path]:
    with suppress(OSError, subprocess.SubprocessError):
        asked = subprocess.run(
            [os.path.abspath(python), "-c", _ASK],
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=10,
        )
        folders = map(Path, os.fsdecode(asked.stdout).splitlines())
        found = (path for at in folders for name in _INSTALL_FILES for path in at.glob(name))
        return [path for path in found if path.is_file() and os.access(path, os.R_OK)]
    return []


def _points_into(path: Path, checkout: Path) -> bool:
    text, top = path.read_bytes() + b"\n", os.fsencode(checkout)
    return any(top + end in text for end in (b"/", b"\n", b"'", b'"'))
