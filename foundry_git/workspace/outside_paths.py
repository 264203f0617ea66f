"""Paths that lead out of a workspace: Python's imports, and what a failed command missed."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from weakref import WeakKeyDictionary

from foundry_git.base.text import some_of
from foundry_git.git.repo import Repo
from foundry_git.workspace.index import ignored_among
from foundry_git.workspace.workspace import Workspace

_NAME = r"[\w.@+-]*[\w@+-]"


def explanations(repo: Repo, workspace: Workspace, text: str, is_sandboxed: bool) -> Iterator[str]:
    """Yield likely reasons why a command failed.

    `text` is the command, and the end of its output.
    """
    if not (repo.checkout and workspace.path.is_dir()):
        return
    names = set(re.findall(rf"(?<![\w./])(?:\.\./)+{_NAME}", text))
    beside = re.escape(str(workspace.path.parent))
    names |= {f"../{name}" for name in re.findall(rf"{beside}/({_NAME})", text)}
    for name in sorted(names | set(_link_ends(workspace)))[:100]:
        if os.path.exists(repo.checkout / name) and not os.path.lexists(workspace.path / name):
            link = f'ln -sfn "$GIT_FOUNDRY_CHECKOUT/{name}" {name}'
            mend = f"add `{link}` to setup"
            if not re.fullmatch(rf"\.\./{_NAME}", name):
                mend = 'reach it from "$GIT_FOUNDRY_CHECKOUT"'
            yield f"{name} leads out of your checkout, and the workspace lacks it; {mend}"
    if is_sandboxed and f"{repo.checkout}/" in text:
        yield (
            f"the sandbox hides {repo.checkout}; list what the step needs from there in "
            ".worktreeinclude, or make it in setup"
        )
    lines = re.findall(r"(?im)^.*read-only file system.*$", text) if is_sandboxed else []
    if paths := sorted({p for line in lines for p in re.findall(r"/[^\s'\"`\u2019:]+", line)[-1:]}):
        yield f"the sandbox kept it from writing {some_of(paths)}; if it should, see `writable`"


def _link_ends(workspace: Workspace) -> Iterator[str]:
    """Yield the first name outside the workspace to which each tracked link leads."""
    for row in workspace.worktree.git.fields("ls-files", "-z", "--stage"):
        name = row.partition("\t")[2]
        if row.startswith("120000") and os.path.islink(link := workspace.path / name):
            end = os.path.normpath(os.path.join(os.path.dirname(name), os.readlink(link)))
            yield from re.findall(r"^(?:\.\./)+[^/]+", end)


_PROJECT_FILES = (":(glob)**/pyproject.toml", ":(glob)**/setup.py")
# Weak, since a repository that stays alive keeps its `git` processes running.
_installable: WeakKeyDictionary[Repo, bool] = WeakKeyDictionary()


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


def _is_installable(repo: Repo) -> bool:
    if repo not in _installable:
        listed = repo.checkout and repo.git.attempt("ls-files", "--", *_PROJECT_FILES).stdout
        _installable[repo] = bool(listed)
    return _installable[repo]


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
