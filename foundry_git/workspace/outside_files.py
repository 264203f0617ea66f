"""What a workspace needs from the user's checkout: ignored files, and paths that lead there."""

import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from foundry_git.base import files, limits
from foundry_git.base.text import some_of
from foundry_git.git.command import Git
from foundry_git.git.repo import Repo
from foundry_git.workspace import index

_INCLUDE_FILE = ".worktreeinclude"
_ENV_FILE = re.compile(r"\.env.*|.*\.env|\.dev\.vars|\.npmrc|\.pypirc")
_ASSIGNMENT = re.compile(
    r"""(?:^|(?<=\ufeff))[ \t]*+(?:export[ \t]++)?([^\s=#\ufeff]++)[ \t]*+=[ \t]*+"""
    r"""(?:"((?>(?:[^"\\]|\\.)*))"|'([^']*+)'|((?>(?:[^\n#]|(?<!\s)#)*))).*\n?""",
    re.MULTILINE,
)
_NAME = r"[\w.@+-]*[\w@+-]"
_PROJECT_FILES = (":(glob)**/pyproject.toml", ":(glob)**/setup.py")
_LINK_MODE = 0o120000


class OutsideFiles:
    def __init__(self, repo: Repo) -> None:
        self._repo = repo

    @cached_property
    def included(self) -> list[str]:
        """The ignored files that `.worktreeinclude` lists, and Git's hooks if they are ignored."""
        git, checkout, names = self._repo.git, self._repo.checkout, set[str]()
        others = ("ls-files", "-z", "--others", "-i")
        if checkout and (checkout / _INCLUDE_FILE).is_file():
            wanted = git.fields(*others, f"--exclude-from={_INCLUDE_FILE}")
            names |= index.ignored_among(git, wanted, untracked=True)
        # Git looks for a relative folder of hooks in each worktree, and husky's is ignored.
        hooks = os.path.normpath(self._repo.settings.get("core.hookspath") or "/")
        if checkout and not re.match(r"[/~]|\.\.?(/|$)", hooks):
            names.update(git.fields(*others, "--exclude-standard", "--", f":(literal){hooks}"))
        return sorted(name for name in names if not name.endswith("/"))

    def copy_to(self, top: Path, withheld: Collection[str]) -> tuple[list[str], list[Path]]:
        """Copy the included files into a workspace. A `.env` there lacks the `withheld` variables.

        Returns what was copied, and the places outside to which the links among that lead.
        """
        copied, ends = [], []
        for name in self.included:
            # The candidate may have put a link, or a file of its own, in the way.
            if files.is_direct(top, name) and not os.path.lexists(top / name):
                with suppress(FileNotFoundError, FileExistsError, NotADirectoryError):
                    _copy_without(self._repo.git.cwd / name, top / name, withheld)
                    copied.append(name)
        for name in (name for name in copied if os.path.islink(top / name)):
            link, end = top / name, Path(os.path.realpath(self._repo.git.cwd / name))
            is_inside = os.path.exists(link) and link.resolve().is_relative_to(top)
            if os.path.exists(end) and not is_inside:  # make it lead where the user's does
                link.unlink()
                link.symlink_to(end)
                ends.append(end)
        return copied, ends

    def python_variables(self, top: Path, env: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that lead a step's Python to its workspace, not to the checkout."""
        inherited = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
        entries = [self._in_workspace(top, entry) for entry in inherited]
        if not self._is_installable:
            return {"PYTHONPATH": os.pathsep.join(entries)} if entries else {}
        start, folders = Path(__file__).with_name("python_start"), (top, *checkouts_of(self._repo))
        return {
            "PYTHONPATH": os.pathsep.join([str(start), *entries]),
            "GIT_FOUNDRY_PYTHON_SOURCES": "\n".join(map(os.path.realpath, folders)),
        }

    @cached_property
    def _is_installable(self) -> bool:
        repo = self._repo
        return bool(repo.checkout and repo.git.attempt("ls-files", "--", *_PROJECT_FILES).stdout)

    def _in_workspace(self, top: Path, entry: str) -> str:
        path = Path(os.path.realpath(entry))
        checkout = next(filter(path.is_relative_to, checkouts_of(self._repo)), None)
        if not (checkout and os.path.isabs(entry)):  # a relative one starts at the workspace
            return entry
        name = path.relative_to(checkout)
        # An ignored folder holds dependencies, which a workspace lacks unless setup made them.
        if os.path.exists(top / name) or not index.ignored_among(self._repo.git, [f"{name}/"]):
            return str(top / name)
        return entry


def checkouts_of(repo: Repo) -> list[Path]:
    """Return the user's checkout. From a linked worktree, the main one counts too."""
    return [path for path in (repo.checkout, repo.main_checkout) if path]


def explanations(repo: Repo, git: Git, text: str, *, is_sandboxed: bool) -> Iterator[str]:
    """Yield likely reasons why a command failed. `text` is it, and the end of its output."""
    top = git.cwd
    if not (repo.checkout and top.is_dir()):
        return
    names = set(re.findall(rf"(?<![\w./])(?:\.\./)+{_NAME}", text))
    beside = re.escape(str(top.parent))
    names |= {f"../{name}" for name in re.findall(rf"{beside}/({_NAME})", text)}
    for name in index.with_mode(git, _LINK_MODE):  # the first name outside to which each leads
        if os.path.islink(top / name):
            end = os.path.normpath(os.path.join(os.path.dirname(name), os.readlink(top / name)))
            names.update(re.findall(r"^(?:\.\./)+[^/]+", end))
    for name in sorted(names)[:100]:
        if os.path.exists(repo.checkout / name) and not os.path.lexists(top / name):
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


def variables_in(path: Path) -> dict[str, str]:
    """Return the variables that the file sets; none if it is another kind of file."""
    return {
        name: double.replace("\\n", "\n").replace('\\"', '"') or single or bare.strip()
        for name, double, single, bare in _ASSIGNMENT.findall(
            _read_env_file(path, limits.CONFIG_BYTES)
        )
    }


def _read_env_file(path: Path, most_bytes: int = -1) -> str:
    with suppress(OSError):
        # A password manager may serve it through a pipe, which would block.
        if _ENV_FILE.fullmatch(path.name) and path.is_file():
            with path.open("rb") as file:
                return os.fsdecode(file.read(most_bytes))
    return ""


def _copy_without(source: Path, target: Path, names: Collection[str]) -> None:
    """Copy a file or link, less the lines that set those variables."""
    target.parent.mkdir(parents=True, exist_ok=True)
    text = _read_env_file(source) if names else ""
    rest = _ASSIGNMENT.sub(lambda line: "" if line[1] in names else line[0], text)
    if rest == text:
        shutil.copy2(source, target, follow_symlinks=False)
    else:
        target.touch(0o600, exist_ok=False)
        target.write_bytes(os.fsencode(rest))
        shutil.copystat(source, target)
