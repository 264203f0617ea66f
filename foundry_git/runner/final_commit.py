"""Making the candidate the commit that lands: signed off, through its hooks, and signed."""

from foundry_git.git.bounded import has_terminal
from foundry_git.git.commit_message import person, with_trailers
from foundry_git.git.commit_signing import (
    NotSigned,
    after_message_hooks,
    signed_commit,
    wants_signature,
)
from foundry_git.git.objects import Commit
from foundry_git.lineage.change import claims_in, with_claim
from foundry_git.model.candidate import CandidateReworded
from foundry_git.model.errors import Hint, StepFailed
from foundry_git.model.ids import Oid
from foundry_git.model.kinds.land import Land
from foundry_git.model.schedule import reword_command
from foundry_git.runner.context import Context


def finish_commit(context: Context, step: Land) -> None:
    """Once for each candidate, so that a landing which is tried again asks for no key again."""
    repo, session, head = context.repo, context.session, context.head
    if head.candidate in (head.base, head.ready_to_land):
        return
    commit = repo.objects.commit(head.candidate)
    message = _final_message(context, step, commit.message)
    final = _signed(context, commit, message) if wants_signature(repo) else None
    if final is None and message != commit.message:
        committer = repo.stamp("COMMITTER")
        final = repo.objects.write_commit_as(
            commit.tree, [head.base], message, author=commit.author, committer=committer
        )
    if final is not None:
        session.append(CandidateReworded(session.pin(lambda: final), for_landing=True))


def _final_message(context: Context, step: Land, message: str) -> str:
    repo, head = context.repo, context.head
    if step.signoff:
        message = (
            with_trailers(message, [f"Signed-off-by: {person(repo.stamp('COMMITTER'))}"]) + "\n"
        )
    if step.commit_hooks:
        try:
            message = after_message_hooks(repo, message, withheld=context.secrets.names)
        except StepFailed as refused:
            refused.hints.append(Hint("to give it another", reword_command(head)))
            raise
    is_claimed = claims_in(message.partition("\n")[2]) == ((head.id,), (head.plan_digest,))
    return message if is_claimed else with_claim(message, head.id, head.plan_digest)


def _signed(context: Context, commit: Commit, message: str) -> Oid:
    repo, base = context.repo, context.head.base
    try:
        return signed_commit(
            repo, commit.tree, base, message, author=commit.author, may_ask=has_terminal()
        )
    except NotSigned as error:
        error.hints.append(context.resume_hint("then"))
        raise
