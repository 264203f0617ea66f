"""The commits to be judged, and what their messages claim. This needs only the `git` command."""

from typing import NamedTuple

from foundry_git.git.repo import Repo
from foundry_git.lineage.change import claims_in
from foundry_git.model.head import Head
from foundry_git.model.ids import Oid


class Commit(NamedTuple):
    oid: Oid
    tree: Oid
    parents: tuple[Oid, ...]  # as stored, even where a shallow clone hides them
    subject: str
    runs: tuple[str, ...]
    plans: tuple[str, ...]
    cut: bool  # the clone lacks history behind it that the question needs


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


def names_run(repo: Repo, head: Head) -> bool:
    """Tell whether a run has landed, and the commit that it landed or merged names it."""
    brought = between(repo, head.base, head.candidate) if head.landed else []
    return any(head.id in commit.runs and head.plan_digest in commit.plans for commit in brought)


def _listed(repo: Repo, *args: str) -> list[Commit]:
    flags = ("--no-commit-header", "--encoding=UTF-8", "--format=%H %T %P%x00%s%x00%b%x00")
    fields = repo.git.output("rev-list", *flags, *args, "--").decode(errors="replace").split("\0")
    shallow, commits = repo.shallow_commits(), []
    for ids, subject, body in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        oid, tree, *parents = map(Oid, ids.split())
        if oid in shallow:
            parents = list(repo.objects.commit(oid).parents)
        cut = oid in shallow and bool(parents)
        commits.append(Commit(oid, tree, tuple(parents), subject, *claims_in(body), cut))
    return commits
