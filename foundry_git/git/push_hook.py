"""Running the user's pre-push hook where it cannot change the user's files.

Git would run it in the checkout, and many hooks rewrite what they find there. So Foundry pushes
with `--no-verify`, and runs the hook first, in a throwaway checkout of HEAD. That is never one of
the candidate: a hook runs scripts from its checkout, and nobody may have read the candidate's yet.
"""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from foundry_git.base import files
from foundry_git.base.ids import Oid
from foundry_git.git import settings
from foundry_git.git.bounded import has_terminal, run_bounded
from foundry_git.git.command import Git
from foundry_git.git.repo import Repo
from foundry_git.git.settings import configured_hooks, hooks_off

SHIM_MARK = b"# git-foundry-shim:"

_HOOK = "pre-push"
_STOCK_LFS = re.compile(
    rb'#!/bin/sh\ncommand -v git-lfs [^\n]*exit 2; }\ngit lfs pre-push "\$@"\n?'
)
#: Ignored folders that hold the programs which hooks call.
_TOOL_FOLDERS = ("node_modules", ".venv", "venv", "vendor")
_PER_CHECKOUT = re.compile(r"core\.(worktree|bare)\Z|(extensions|include|includeif)\.")


def run(
    repo: Repo, remote: str, url: str, ref: str, *, old: Oid | None, new: Oid, timeout_s: float
) -> subprocess.CompletedProcess[bytes] | None:
    """Give the hooks what Git would give them for this push. None if there are none."""
    folder = repo.hooks_dir()
    script, configured = folder / _HOOK, configured_hooks(repo.git, _HOOK)
    if not configured and not os.access(script, os.X_OK):
        return None
    top = Path(tempfile.mkdtemp(prefix="foundry-pre-push-")).resolve()
    stashed: list[str] = []
    try:
        git = repo.git
        if repo.checkout and not (configured <= {"foundry"} and _only_reads(script)):
            stashed = _stash(repo)
            is_new_journal = old is None and ref.startswith("refs/foundry/")
            git = _check_out(repo, top / repo.checkout.name, folder, is_new_journal=is_new_journal)
        line = os.fsencode(f"{new} {new} {ref} {old or '0' * len(new)}\n")
        if configured:
            (top / ".input").write_bytes(line)
            args = ["hook", "run", "--ignore-missing", f"--to-stdin={top / '.input'}", _HOOK, "--"]
        else:  # `git hook run` passes no input before Git 2.40
            args = ["-c", f"alias.foundry-hook=!{shlex.quote(str(script))}", "foundry-hook"]
        unattended = not has_terminal()
        if unattended:
            git = git._replace(env={**git.env, "GIT_TERMINAL_PROMPT": "0"})
        return run_bounded(
            git, [*args, remote, url], line, timeout_s=timeout_s, unattended=unattended
        )
    finally:
        _restore_stash(repo, stashed)
        files.discard(top)


def _stash(repo: Repo) -> list[str]:
    """List the entries of the user's stash, the oldest first."""
    if not repo.find("refs/stash"):
        return []
    flags = ("--walk-reflogs", "-z", "--no-show-signature", "--format=%H %gs")
    return repo.git.fields("log", *flags, "refs/stash", "--")[::-1]


def _restore_stash(repo: Repo, before: list[str]) -> None:
    """Put back the stash entries that a hook took.

    In a clean checkout, its `git stash` saves nothing, and its `pop` takes the user's.
    """
    left = _stash(repo) if before else []
    for oid, _, message in (entry.partition(" ") for entry in before if entry not in left):
        repo.git.output("update-ref", "--create-reflog", "-m", message, "refs/stash", oid)


def _only_reads(script: Path) -> bool:
    """Tell whether the hook is Foundry's own or that of Git LFS, which need no checkout."""
    if not script.is_file():
        return True
    with script.open("rb") as file:
        text = file.read(4096)
    if SHIM_MARK in text:
        return _only_reads(Path(f"{script.parent}.before-foundry.{_HOOK}", _HOOK))
    return bool(_STOCK_LFS.fullmatch(text))


def _check_out(repo: Repo, path: Path, folder: Path, *, is_new_journal: bool) -> Git:
    """Make a worktree that is registered nowhere, so that a kill leaves nothing behind.

    Its `.git` is a folder. With a file there, Git would export GIT_DIR, and a test suite that the
    hook starts would take the user's repository for the ones that it makes.
    """
    own = path / ".git"
    head = repo.find("HEAD")
    (own / "info").mkdir(parents=True)
    (own / "reftable").mkdir()  # where HEAD is kept, in a repository of that kind
    (own / "commondir").write_bytes(os.fsencode(repo.common_dir) + b"\n")
    (own / "HEAD").write_text(f"{head}\n" if head else "ref: refs/heads/.invalid\n")
    with suppress(FileNotFoundError):
        shutil.copyfile(repo.git_dir / "info/sparse-checkout", own / "info/sparse-checkout")
    for state in repo.filter_folders:
        (own / state.name).symlink_to(state)
    git = Git(path, env=_missing_settings(repo, path, folder))
    # Named outright, since the user's `core.worktree` must not lead these to the user's files.
    quiet = git._replace(
        options=(f"--git-dir={own}", f"--work-tree={path}"),
        env={**git.env, "GIT_LFS_SKIP_SMUDGE": "1"},
    ).with_config(*hooks_off(repo.settings), "core.fsmonitor=false", "core.splitIndex=false")
    if head:
        quiet.output("update-ref", "--no-deref", "HEAD", head)
        quiet.output("read-tree", "--reset", "-u", "--no-recurse-submodules", head)
    _lend_tools(repo, path)
    if is_new_journal and (path / ".pre-commit-config.yaml").exists():
        # A journal starts with a root commit. For that, pre-commit checks every file in the index,
        # and would refuse the run for old faults in files that are not being pushed.
        quiet.output("read-tree", "--empty")
    return git


def _missing_settings(repo: Repo, path: Path, folder: Path) -> dict[str, str]:
    """Return, as variables, the settings that Git reads only in the user's checkout.

    A job's credential is one.
    """
    there = {one[:2] for one in settings.read(Git(path))}
    missing = [
        (one.key, "true" if one.value is None else one.value)
        for one in settings.read(repo.git)
        if one[:2] not in there and not _PER_CHECKOUT.match(one.key)
    ]
    if "core.hookspath" in repo.settings:  # it may be relative, and its folder not committed
        missing.append(("core.hookspath", str(folder)))
    return settings.as_variables(missing)


def _lend_tools(repo: Repo, path: Path) -> None:
    """Link the installed tools, and copy the hooks' settings that are not committed."""
    assert repo.checkout is not None
    for name in repo.git.fields("ls-files", "-z", "--others", "--directory"):
        source, target = repo.checkout / name, path / name
        if os.path.lexists(target) or not target.parent.is_dir():
            continue
        if source.name in _TOOL_FOLDERS and source.is_dir():
            target.symlink_to(source)
        elif "/" not in name and name.startswith((".", "lefthook")) and source.is_file():
            shutil.copy(source, target)
