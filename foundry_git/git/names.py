"""What Git takes a name to mean, and which remote and branch it takes when none is named."""

import os

from foundry_git.git.repo import Repo, could_be_revision

USUAL_BRANCHES = ("main", "master")
_HEADS = "refs/heads/"


def branch_at(repo: Repo, symbolic_ref: str, prefix: str = _HEADS) -> str | None:
    """Return the branch under `prefix` that a symbolic ref names, even one with no commit yet."""
    target = os.fsdecode(repo.git.attempt("symbolic-ref", "-q", symbolic_ref).stdout).strip()
    return target.removeprefix(prefix) if target.startswith(prefix) else None


def usual_remote(repo: Repo, *, pushing: bool) -> str:
    """Return the remote that `git push`, or else `git fetch`, uses when it is given none."""
    branch = branch_at(repo, "HEAD")
    keys = [branch and f"branch.{branch}.pushRemote", "remote.pushDefault"] if pushing else []
    for key in filter(None, [*keys, branch and f"branch.{branch}.remote"]):
        # "." is a branch that follows another of this repository's.
        if (chosen := repo.config(key)) and chosen != ".":
            return chosen
    known = repo.remote_names()
    return known[0] if len(known) == 1 else "origin"


def home_remote(repo: Repo) -> str:
    """Return the remote that this is a clone of. It does not change with the branch that is out."""
    known = repo.remote_names()
    if "origin" in known or not known:
        return "origin"
    chosen = repo.config("clone.defaultRemoteName")
    if chosen and chosen in known:
        return chosen
    return next((name for name in known if _head_of(repo, name)), known[0])


def default_branch_name(repo: Repo, remote: str | None = None) -> str | None:
    """Return the default branch of `remote`, or of the home remote, as this clone knows it."""
    theirs = remote or home_remote(repo)
    if named := _head_of(repo, theirs):
        return named
    own = None if repo.checkout else branch_at(repo, "HEAD")
    likely = [name for name in (own, *USUAL_BRANCHES, repo.config("init.defaultBranch")) if name]
    prefixes = (f"refs/remotes/{theirs}/", _HEADS)
    refs = repo.list_refs(*prefixes)
    found = [[ref.removeprefix(at) for ref in refs if ref.startswith(at)] for at in prefixes]
    known = (name for name in likely if any(name in branches for branches in found))
    return next(known, None) or next((names[0] for names in found if len(names) == 1), None)


def as_branch(repo: Repo, revision: str) -> str:
    """Make an ambiguous name mean the branch and not the tag, as `git switch` does."""
    if not _is_ambiguous(repo, revision):
        return revision
    repo.warn(f"{revision} is ambiguous; taking the branch, not the tag refs/tags/{revision}")
    return _HEADS + revision


def warn_if_ambiguous(repo: Repo, revision: str) -> None:
    """Warn if a name is both a branch and a tag. As in `git log`, the tag is taken."""
    if _is_ambiguous(repo, revision):
        repo.warn(f"{revision} is ambiguous; taking the tag, not the branch {_HEADS}{revision}")


def _is_ambiguous(repo: Repo, name: str) -> bool:
    both = (_HEADS + name, f"refs/tags/{name}")
    return name != "HEAD" and could_be_revision(name) and repo.list_refs(*both).keys() >= set(both)


def _head_of(repo: Repo, remote: str) -> str | None:
    """Return the branch that a remote's HEAD names; None too if that branch has gone since."""
    prefix = f"refs/remotes/{remote}/"
    named = branch_at(repo, f"{prefix}HEAD", prefix)
    return named if named and prefix + named in repo.list_refs(prefix + named) else None
