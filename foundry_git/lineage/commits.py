"""The commits to be judged, and what their messages claim. This needs only the `git` command."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import NamedTuple

from foundry_git.git.command import git_environment
from foundry_git.git.repo import Repo
from foundry_git.model.ids import Oid
from foundry_git.model.plan import PLAN_TRAILER, RUN_TRAILER

# Anywhere in the body and in any case: forges move trailers about, and Git ignores their case.
_TRAILER = re.compile(rf"^({RUN_TRAILER}|{PLAN_TRAILER})[ \t]*:(.*)$", re.IGNORECASE | re.MULTILINE)


class Commit(NamedTuple):
    oid: Oid
    tree: Oid
    parents: tuple[Oid, ...]  # as stored, even where a shallow clone hides them
    subject: str
    runs: tuple[str, ...]
    plans: tuple[str, ...]
    cut: bool  # the clone lacks history behind it that the question needs


class History(Repo):
    """A repository that reads each committed file once, since one check asks for it many times."""

    def read_file(self, commit: Oid, path: str, limit_bytes: int) -> bytes | None:
        return self._read_file(commit, path, limit_bytes)

    @cached_property
    def _read_file(self) -> Callable[[Oid, str, int], bytes | None]:
        return cache(super().read_file)


def one(repo: Repo, oid: Oid) -> Commit:
    (commit,) = _listed(repo, "--max-count=1", oid)
    return commit._replace(cut=commit.cut and not repo.find(commit.parents[0]))


def between(repo: Repo, old: Oid | None, new: Oid, *flags: str) -> list[Commit]:
    """What `new` has and `old` lacks, newest first, through every parent."""
    commits = _listed(repo, *flags, new, *([f"^{old}"] if old else []))
    seen = {old, *(commit.oid for commit in commits)}
    return [c._replace(cut=c.cut and not seen.issuperset(c.parents)) for c in commits]


def first_parent_line(repo: Repo, old: Oid | None, new: Oid) -> list[Commit]:
    """The first parents from `new` back to where they meet those of `old`, newest first."""
    return between(repo, old, new, "--first-parent", "--exclude-first-parent-only")


def patch_ids(repo: Repo, changes: Iterable[tuple[Oid, Oid]]) -> dict[Oid, str]:
    """The patch id of each (old, new) pair, by `new`, from two processes however many there are."""
    flags = ("--stdin", "-p", "--full-index", "--no-renames")
    git, env = repo.git, git_environment()
    with tempfile.TemporaryFile() as pairs:
        pairs.writelines(f"{new} {old}\n".encode() for old, new in changes)
        pairs.seek(0)
        with subprocess.Popen(
            git.argv(["diff-tree", *flags]),
            cwd=git.cwd,
            env=env,
            stdin=pairs,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as diffs:
            command = git.argv(["patch-id", "--stable"])
            done = subprocess.run(
                command, cwd=git.cwd, env=env, stdin=diffs.stdout, capture_output=True
            )
    # A failure loses matches, and so can only make a verdict stricter.
    rows = (line.split() for line in done.stdout.decode().splitlines())
    return {Oid(oid): patch for patch, oid in rows}


def _listed(repo: Repo, *args: str) -> list[Commit]:
    flags = ("--no-commit-header", "--encoding=UTF-8", "--format=%H %T %P%x00%s%x00%b%x00")
    fields = repo.git.output("rev-list", *flags, *args, "--").decode(errors="replace").split("\0")
    shallow, commits = repo.shallow_commits(), []
    for ids, subject, body in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        oid, tree, *parents = map(Oid, ids.split())
        if oid in shallow:
            parents = list(repo.objects.commit(oid).parents)
        found = dict.fromkeys((key.lower(), value.strip()) for key, value in _TRAILER.findall(body))
        runs = tuple(value for key, value in found if key == RUN_TRAILER.lower())
        plans = tuple(value for key, value in found if key == PLAN_TRAILER.lower())
        cut = oid in shallow and bool(parents)
        commits.append(Commit(oid, tree, tuple(parents), subject, runs, plans, cut))
    return commits
