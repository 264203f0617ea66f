"""Making the one commit that a run proposes."""

import re
from functools import partial

from foundry_git.base.ids import Digest, Oid
from foundry_git.git.command import Git
from foundry_git.git.repo import Repo
from foundry_git.landing.squash import squashed_message
from foundry_git.lineage.commits import (
    Original,
    Wording,
    commits_in,
    story_message,
    with_claim,
    with_trailers,
    without_claims,
)
from foundry_git.lineage.evidence import read_story
from foundry_git.plan.state import State
from foundry_git.sharing.session import Session
from foundry_git.store.journal import pin


def make_candidate(session: Session, tree: Oid, base: Oid, wording: Wording | None = None) -> Oid:
    """Commit `tree` on `base`, by default with the last candidate's message and author."""
    head = session.head
    wording = wording or wording_of(session.repo, session.state.as_predicted())
    return write_candidate(session.repo, head.id, head.plan_digest, tree, base, wording)


def write_candidate(
    repo: Repo, run_id: str, plan_digest: Digest, tree: Oid, base: Oid, wording: Wording
) -> Oid:
    """Write and pin a commit of `tree` on `base`. Return the base if there is no change."""
    if tree == repo.objects.commit(base).tree:
        return base
    message = with_claim(wording.message, run_id, plan_digest)
    author, committer = wording.author or repo.stamp("AUTHOR"), repo.stamp("COMMITTER")
    write = partial(
        repo.objects.write_commit_as, tree, [base], message, author=author, committer=committer
    )
    return pin(repo, run_id, write)


def wording_of(repo: Repo, state: State) -> Wording:
    """Return the candidate's wording; before there is one, a person's message or the story."""
    head = state.head
    if head.candidate == head.base:
        return Wording(head.work.message or story_message(read_story(repo, state)))
    commit = repo.objects.commit(head.candidate)
    return Wording(without_claims(commit.message), commit.author)


def own_commits(git: Git, old: Oid, new: str) -> list[Original]:
    """List what `new` has and `old` lacks, oldest first, without the trailers of any run."""
    return [one._replace(message=without_claims(one.message)) for one in commits_in(git, old, new)]


def message_of_commits(git: Git, old: Oid, new: str) -> str:
    """Squash the messages of what `new` has and `old` lacks. Empty if there are none."""
    return squashed_message(own_commits(git, old, new))


def reworded(wording: Wording, message: str) -> Wording:
    """Give it another message, which keeps its co-authors and sign-offs."""
    credits = re.findall(r"(?im)^(?:Co-authored|Signed-off)-by: .*$", wording.message)
    return wording._replace(message=with_trailers(message, credits))
