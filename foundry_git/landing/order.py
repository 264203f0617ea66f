"""Keeping what follows a queue's landings in their order: no older deploy after a newer one."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

from foundry_git.base.errors import FormatTooNew, GateFailed, Hint, RemoteMismatch
from foundry_git.base.ids import is_name
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import some_of
from foundry_git.git.remote import Remote
from foundry_git.git.remote_refs import forget_remotes
from foundry_git.landing.stack import read_other_run
from foundry_git.lineage import commits
from foundry_git.plan.head import Head
from foundry_git.plan.kinds.publish import PredecessorSet, Publish
from foundry_git.plan.queue import HoldLifted, LandingOrdered, queue_step, steps_after_landing
from foundry_git.plan.state import State, resume_command
from foundry_git.runs.runs import Runs
from foundry_git.sharing.branches import Branch
from foundry_git.sharing.revisions import revisions_on
from foundry_git.sharing.session import Session
from foundry_git.store import leases

#: How far along the target's history another run's landing is looked for.
_MOST_COMMITS = 200


def record_order(session: Session, *, in_queue: bool) -> None:
    """Before a queue's landing, record which run's outside steps come before this one's."""
    head, plan = session.head, session.state.plan
    is_queued = in_queue or head.landing.was_in_queue
    if not (is_queued and queue_step(plan) and steps_after_landing(plan)):
        return
    flags = ("--first-parent", f"-{_MOST_COMMITS}")
    line = list(commits.between(session.repo, None, head.base, *flags))
    last = next((s.head for s in _landed_by(session, line) if steps_after_landing(s.plan)), None)
    after = _last_without_a_commit(session, line, last) or (last.id if last else None)
    if after != head.waits.lands_after:
        session.append(LandingOrdered(after))


def _last_without_a_commit(
    session: Session, line: Sequence[commits.ListedCommit], last: Head | None
) -> str | None:
    """Find the latest run that landed with an empty change, and so left no trailer."""
    runs, oids = session.runs, [commit.oid for commit in line]
    since = oids[: oids.index(last.candidate) + 1] if last else oids
    found = [
        head
        for head in runs.heads()
        if head.landed and not head.outcome and head.candidate == head.base and head.base in since
        if steps_after_landing(runs.ledger.state_of(head).plan)
    ]
    awaited = {head.waits.lands_after for head in found}
    return next((head.id for head in found if head.id not in awaited), None)


def unended_before(runs: Runs, remote: Remote | None, head: Head) -> str | None:
    """Return the run that landed before this one and may still act, if there is one."""
    name, seen = head.waits.lands_after, set[str]()
    while name and name not in seen and (earlier := read_other_run(runs, remote, name)):
        # A failed run is reopened under its lease, so one that is held has not ended.
        is_reopening = earlier.head.can_go_on and leases.is_live(runs.repo, earlier.head.lease)
        if earlier.head.outcome is None or is_reopening:
            return name
        seen.add(name)
        # One that ended while it was itself held says nothing of those before it.
        name = earlier.head.waits.lands_after if earlier.head.waits.is_held else None
    return None


def lift_hold(session: Session, reporter: Reporter, *, out_of_order: bool) -> bool:
    """Release the steps after landing, if it is their turn. Return whether they may go."""
    by = None
    forget_remotes()  # the earlier run may have been reopened since it was fetched
    earlier = unended_before(session.runs, session.remote, session.head)
    if out_of_order:
        by = str(session.repo.identity)
        if earlier:
            reporter.warning(
                f"run {earlier}, and any that it waits for, may still do their steps after this "
                f"one's; to prevent that: git foundry cancel {earlier}"
            )
    elif earlier:
        return False
    session.append(HoldLifted(by))
    return True


def check_not_overtaken(session: Session) -> None:
    """Raise if a later run has landed. Call this before a failed, landed run is reopened."""
    head, land = session.head, queue_step(session.state.plan)
    left = [
        s.name for s in steps_after_landing(session.state.plan) if not head.has_succeeded(s.name)
    ]
    if not (land and head.landed and left):
        return
    # A later run then either sees this lease and waits, or has landed in time to be seen here.
    session.flush_and_push()
    forget_remotes()
    branch = Branch(session.repo, session.remote, land.branch)
    tip = branch.tip()
    since = branch.line_since(head.candidate, tip)[:_MOST_COMMITS] if tip else []
    line = (
        commits.between(session.repo, head.candidate, since[-1], "--first-parent") if since else []
    )
    on_target = (s.head for s in _landed_by(session, line) if s.head.waits.lands_after)
    # A reset may have taken a later run off the target, but not what that run has deployed.
    known = (h for h in session.runs.heads() if h.landed and h.waits.lands_after == head.id)
    if later := next(chain(on_target, known), None):
        raise GateFailed(
            f"run {later.id} has landed since, so {some_of(left)} of run {head.id} would "
            "follow newer work; nothing was run",
            Hint("to leave it at that", f"git foundry cancel {head.id}"),
            Hint("to run it all the same", f"{resume_command(session.state)} --out-of-order"),
        )


def expect_earlier_revision(session: Session, step: Publish) -> None:
    """Accept as predecessor a revision that an earlier landing published after our sealing."""
    head = session.head
    if not (head.landed and head.waits.lands_after) or step.name in head.reserved:
        return
    latest = revisions_on(session.repo, "artifact", step.artifact, session.remote).latest()
    if latest is None or latest.digest == head.steps[step.name].predecessor:
        return
    made_by = latest.record.provenance
    if made_by and made_by.commit and session.repo.is_ancestor(made_by.commit, head.base):
        session.append(PredecessorSet(step.artifact, latest.digest))


def _landed_by(session: Session, line: Iterable[commits.ListedCommit]) -> Iterator[State]:
    """Yield the runs whose candidates those commits are."""
    for commit in line:
        for name in (name for name in commit.runs if is_name(name) and name != session.run_id):
            state = None
            with suppress(FormatTooNew, RemoteMismatch):  # it must not stop this run
                state = read_other_run(session.runs, session.remote, name)
            if state and state.head.candidate == commit.oid:
                yield state
