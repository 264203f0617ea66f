"""Where a branch is checked out.

Git's list of worktrees is only what was true once. A listed folder may since have been deleted or
moved, and in a copy of a repository it belongs to the original. So each folder is asked.
"""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

from foundry_git.base.errors import CheckoutDirty, Hint
from foundry_git.git.command import Git
from foundry_git.git.repo import Repo
from foundry_git.workspace.git_folder import listed_checkout
from foundry_git.workspace.linked_worktree import worktree_list_lock


class CheckoutDirs(NamedTuple):
    path: Path
    git_dir: Path
    common_dir: Path


def find_checkouts(repo: Repo, ref: str) -> tuple[list[CheckoutDirs], CheckoutDirty | None]:
    """Return this repository's checkouts of `ref`, and a refusal if there may be one more."""
    with worktree_list_lock(repo):
        listed = repo.git.text("worktree", "list", "--porcelain", "-z")
    records = [record.split("\0") for record in listed.split("\0\0")]
    records = [fields for fields in records if f"branch {ref}" in fields]
    found: dict[Path, CheckoutDirs] = {}
    missing: list[list[str]] = []
    for fields in records:
        place = _place_at(_path_of(fields), repo)
        if place and place.common_dir == repo.common_dir.resolve() and _is_on(place, ref):
            found[place.git_dir] = place
        elif not (_is_the_originals(place, repo) if place else _is_bare(_path_of(fields), repo)):
            missing.append(fields)
    if here := _here(repo, ref):
        if here.git_dir not in found:  # it was moved, or has a separate Git folder
            found[here.git_dir] = here
            missing = [f for f in missing if _path_of(f) != _listed_path(here)]
        elif not here.path.samefile(twin := found[here.git_dir].path):
            return list(found.values()), CheckoutDirty(
                f"{here.path} is a copy of the checkout at {twin}, and they share one index",
                f"remove the copy, and work in {twin}",
            )
    return list(found.values()), _not_found(repo, ref, missing[0]) if missing else None


def _path_of(fields: list[str]) -> Path:
    return Path(fields[0].removeprefix("worktree ")).resolve()


def _listed_path(place: CheckoutDirs) -> Path:
    """Return the path under which Git lists that checkout."""
    if place.git_dir == place.common_dir:
        return place.git_dir.parent if place.git_dir.name == ".git" else place.git_dir
    return listed_checkout(place.git_dir)


def _here(repo: Repo, ref: str) -> CheckoutDirs | None:
    """Return the checkout that the command was started in, if it is on `ref`."""
    if repo.checkout is None:
        return None
    here = CheckoutDirs(repo.checkout, repo.git_dir.resolve(), repo.common_dir.resolve())
    if not _is_on(here, ref):
        return None
    # In a copy, `core.worktree` may still name the original's folder.
    is_others = (here.path / ".git").exists() and _place_at(here.path, repo) != here
    return None if is_others else here


def _place_at(path: Path, repo: Repo) -> CheckoutDirs | None:
    """Return the checkout whose top is `path`, as Git sees it from there."""
    if not os.path.isdir(path):  # or it is in another user's home
        return None
    is_git_dir = path == repo.common_dir.resolve()
    flags = ("--path-format=absolute", "--show-toplevel", "--git-dir", "--git-common-dir")
    # With `safe.bareRepository`, a Git folder has to be named.
    named = (f"--git-dir={path}",) if is_git_dir and repo.config("core.worktree") else ()
    done = Git(path, named).attempt("rev-parse", *flags)
    lines = os.fsdecode(done.stdout).split("\n")[:-1]
    if done.returncode or len(lines) < 3:
        return None
    top = "\n".join(lines[:-2])  # a folder's name may hold a line break
    place = CheckoutDirs(*(Path(line).resolve() for line in (top, *lines[-2:])))
    if place.path.is_dir() and place.path.samefile(path):
        return place
    # A submodule is listed by its Git folder, which names the checkout.
    return _place_at(place.path, repo) if is_git_dir else None


def _is_on(place: CheckoutDirs, ref: str) -> bool:
    git = Git(place.git_dir, (f"--git-dir={place.git_dir}",))
    return git.ask("symbolic-ref", "-q", "HEAD") == os.fsencode(ref) + b"\n"


def _is_bare(path: Path, repo: Repo) -> bool:
    """Return whether `path` is the bare repository, which Git may list as a checkout."""
    common = repo.common_dir.resolve()
    if path != _listed_path(CheckoutDirs(common, common, common)):
        return False
    return Git(common, (f"--git-dir={common}",)).text("rev-parse", "--is-bare-repository") == "true"


def _is_the_originals(place: CheckoutDirs, repo: Repo) -> bool:
    """Return whether our record of this worktree was copied from another repository."""
    ours = place._replace(git_dir=repo.common_dir / "worktrees" / place.git_dir.name)
    return (
        place.common_dir not in (place.git_dir, repo.common_dir.resolve())
        and (ours.git_dir / "gitdir").is_file()
        and _listed_path(ours) == place.path
    )


def _is_another_users(path: Path, repo: Repo) -> bool:
    try:
        return bool(repo.shared_bits) and (path / ".git").stat().st_uid != os.geteuid()
    except OSError as cause:
        return isinstance(cause, PermissionError)


def _not_found(repo: Repo, ref: str, fields: list[str]) -> CheckoutDirty:
    path = _path_of(fields)
    message = f"{ref} is checked out in a worktree that Git cannot find at {path}"
    if path == repo.common_dir.resolve():
        return CheckoutDirty(message, "run the command in the main checkout")
    if _is_another_users(path, repo):
        return CheckoutDirty(
            f"{ref} is checked out in another user's worktree at {path}",
            "have them switch to another branch there, or resume the run themselves",
        )
    forget = "git worktree prune"
    if any(field.partition(" ")[0] == "locked" for field in fields):
        forget = f"git worktree unlock {shlex.quote(str(path))} && {forget}"
    hints = [Hint("if it was moved", "git worktree repair NEW-PATH")]
    if not os.path.lexists(path / ".git"):
        hints.append(Hint("if it was deleted", forget))
    elif _place_at(path, repo) is None:
        hints = [Hint("if this repository was moved", "git worktree repair")]
    else:
        hints.append(Hint(f"if it was deleted, move {path} aside for a moment, and", forget))
    return CheckoutDirty(message, *hints)
