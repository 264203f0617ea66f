"""What ties a commit to its run: the trailers, and what outlasts a squash or a rebase."""

import re
import subprocess
import tempfile
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from foundry_git.base.ids import Digest, Oid
from foundry_git.git.command import check_not_killed, failure, git_environment
from foundry_git.git.merge import replay
from foundry_git.git.repo import Repo
from foundry_git.lineage.commit_message import with_short_title, with_trailers
from foundry_git.plan.head import Head

RUN_TRAILER, PLAN_TRAILER = "Foundry-Run", "Foundry-Plan"
# Anywhere in the body and in any case: forges move trailers about, and Git ignores their case.
_TRAILER = re.compile(rf"^({RUN_TRAILER}|{PLAN_TRAILER})[ \t]*:(.*)$", re.IGNORECASE | re.MULTILINE)


def with_claim(message: str, run_id: str, plan_digest: Digest) -> str:
    """Return the message with the trailers of this run, and of no other."""
    trailers = (f"{RUN_TRAILER}: {run_id}", f"{PLAN_TRAILER}: {plan_digest}")
    return with_trailers(without_claims(message), trailers) + "\n"


def without_claims(message: str) -> str:
    title, _, body = message.partition("\n")
    kept = (line for line in body.split("\n") if not _TRAILER.match(line))
    return "\n".join([title, *kept]).strip()


def story_message(story: str) -> str:
    """Turn the story into a commit message in which no line can pass for a trailer."""
    title, gap, body = with_short_title(story.strip()).partition("\n\n")
    *earlier, last = _TRAILER.sub(r" \g<0>", body).split("\n\n")
    last = re.sub(r"(?m)^[A-Za-z0-9-]+[ \t]*:", r" \g<0>", last)
    return title + gap + "\n\n".join([*earlier, last])


def claims_in(body: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the runs, and the plans, that a commit message's body names."""
    found = dict.fromkeys((key.lower(), value.strip()) for key, value in _TRAILER.findall(body))
    runs = tuple(value for key, value in found if key == RUN_TRAILER.lower())
    return runs, tuple(value for key, value in found if key == PLAN_TRAILER.lower())


def same_patch(repo: Repo, head: Head, parent: Oid, commit: Oid) -> bool:
    """Tell whether `commit` has the candidate's patch id. That is a clue, and no proof."""
    ids = patch_ids(repo, [(parent, commit), (head.base, head.candidate)])
    return commit != head.candidate and ids.get(commit, "") == ids.get(head.candidate)


def holds_change(repo: Repo, head: Head, oid: Oid) -> bool:
    """Tell whether a commit is the candidate, which a forge may have squashed or rebased."""
    commit = repo.objects.commit(oid)
    if not commit.parents:
        return False
    if commit.tree == head.tree or same_patch(repo, head, commit.parents[0], oid):
        return True
    if head.landing.pushed:  # an earlier version of the pull request would pass the looser tests
        return False
    runs, plans = claims_in(commit.message)
    is_claimed = head.id in runs and head.plan_digest in plans
    onto = partial(replay, repo, base=head.base, candidate=head.candidate, onto=oid)
    return is_claimed or onto()[:2] == (commit.tree, [])


def patch_ids(repo: Repo, changes: Iterable[tuple[Oid, Oid]]) -> dict[Oid, str]:
    """Return the patch id of each (old, new) pair, by `new`, using two processes in all."""
    flags = ("--stdin", "-p", "--full-index", "--no-renames")
    git, env = repo.git, git_environment()
    with tempfile.TemporaryFile() as pairs, tempfile.TemporaryFile() as complaints:
        pairs.writelines(f"{new} {old}\n".encode() for old, new in changes)
        pairs.seek(0)
        with subprocess.Popen(
            git.argv(["diff-tree", *flags]),
            cwd=git.cwd,
            env=env,
            stdin=pairs,
            stdout=subprocess.PIPE,
            stderr=complaints,
        ) as diffs:
            command = git.argv(["patch-id", "--stable"])
            done = subprocess.run(
                command, cwd=git.cwd, env=env, stdin=diffs.stdout, capture_output=True
            )
        check_not_killed("git patch-id", done.returncode)
        if done.returncode:
            raise failure("patch-id", done.stderr)
        check_not_killed("git diff-tree", diffs.returncode)
        # A shallow clone may lack a commit. That loses matches, which makes a verdict stricter.
        if diffs.returncode and not repo.shallow_commits():
            complaints.seek(0)
            raise failure("diff-tree", complaints.read())
    rows = (line.split() for line in done.stdout.decode().splitlines())
    return {Oid(oid): patch for patch, oid in rows}


class ListedCommit(NamedTuple):
    """A commit as `git rev-list` gives it, with the runs and plans that its trailers name."""

    oid: Oid
    tree: Oid
    parents: tuple[Oid, ...]  # as stored, even where a shallow clone hides them
    subject: str
    runs: tuple[str, ...]
    plans: tuple[str, ...]
    cut: bool  # the clone lacks history behind it that the question needs


def read_commit(repo: Repo, oid: Oid) -> ListedCommit:
    (commit,) = _listed(repo, "--max-count=1", oid)
    return commit._replace(cut=commit.cut and not repo.find(commit.parents[0]))


def between(repo: Repo, old: Oid | None, new: Oid, *flags: str) -> list[ListedCommit]:
    """List the commits that `new` has and `old` lacks, newest first, through every parent."""
    commits = _listed(repo, *flags, new, *([f"^{old}"] if old else []))
    seen = {old, *(commit.oid for commit in commits)}
    return [c._replace(cut=c.cut and not seen.issuperset(c.parents)) for c in commits]


def first_parent_line(repo: Repo, old: Oid | None, new: Oid) -> list[ListedCommit]:
    """List the first parents from `new` back to those of `old`, newest first."""
    return between(repo, old, new, "--first-parent", "--exclude-first-parent-only")


def names_run(repo: Repo, head: Head) -> bool:
    """Tell whether a run has landed, and the commit that it landed or merged names it."""
    brought = between(repo, head.base, head.candidate) if head.landed else []
    return any(head.id in commit.runs and head.plan_digest in commit.plans for commit in brought)


def _listed(repo: Repo, *args: str) -> list[ListedCommit]:
    flags = ("--no-commit-header", "--encoding=UTF-8", "--format=%H %T %P%x00%s%x00%b%x00")
    fields = repo.git.output("rev-list", *flags, *args, "--").decode(errors="replace").split("\0")
    shallow, commits = repo.shallow_commits(), []
    for ids, subject, body in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        oid, tree, *parents = map(Oid, ids.split())
        if oid in shallow:
            parents = list(repo.objects.commit(oid).parents)
        cut = oid in shallow and bool(parents)
        commits.append(ListedCommit(oid, tree, tuple(parents), subject, *claims_in(body), cut))
    return commits
