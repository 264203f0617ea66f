"""Work steps change the tree. Foundry snapshots it, whether or not the command committed."""

import os
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from foundry_git.base import files, limits
from foundry_git.base.errors import (
    FoundryError,
    Hint,
    Integrity,
    LimitExceeded,
    NoChange,
    StepFailed,
    StoreIo,
)
from foundry_git.base.ids import Oid, short
from foundry_git.base.text import decode, some_of, storable
from foundry_git.engine.attempt import Attempt, open_workspace
from foundry_git.engine.context import Context
from foundry_git.engine.ignored_files import MOST_NAMED
from foundry_git.engine.step_notes import Notes, notes_in
from foundry_git.git.objects import Unreadable
from foundry_git.git.repo import FOUNDRY_IDENTITY
from foundry_git.landing.candidate_commit import make_candidate, message_of_commits, wording_of
from foundry_git.landing.returning_work import paths_by_work_step, returning, steps_to_tell
from foundry_git.lineage.commits import Wording, story_message, with_short_title
from foundry_git.lineage.protected_paths import protected_between
from foundry_git.plan import events as ev
from foundry_git.plan.kinds.work import Work, WorkAsked, WorkFinished, WorkLeftOut
from foundry_git.runs.local_data import UNFINISHED
from foundry_git.secrets.secrets import IF_NO_SECRET
from foundry_git.store.events import Fact
from foundry_git.store.reconcile import set_aside_damage
from foundry_git.workspace.workspace import Workspace

_PROTECTED_RETURNS = 2
_SECRET_RETURNS = 2


class _Result(NamedTuple):
    """What the command has left. None of it is recorded yet."""

    tree: Oid
    question: str | None = None
    wording: Wording | None = None


def run(context: Context, step: Work) -> None:
    workspace, number = open_workspace(context, step, "work"), context.next_attempt(step)
    may_idle = step.allow_empty or _has_done_its_part(context, step)
    context.session.append(ev.StepStarted(step.name, number))
    context.reporter.step_started(step.name, number)
    with Attempt(context, step, number, workspace) as attempt:
        try:
            fact = _work(context, step, attempt, may_idle)
        except (StepFailed, NoChange, LimitExceeded) as error:
            _fail(context, attempt, error)
        else:
            _finish(context, step, workspace, fact)


def _fail(context: Context, attempt: Attempt, error: FoundryError) -> None:
    step, run_id = attempt.step, context.run_id
    if not isinstance(error, NoChange) and _keep_unfinished(context, attempt):
        error.hints = [
            *(error.hints or [Hint(command=f"git foundry logs {run_id} --step {step.name}")]),
            Hint("to finish by hand what it had written", f"git foundry checkout {run_id}"),
        ]
    context.fail(step, error, attempt.store_log())


def _finish(
    context: Context, step: Work, workspace: Workspace, fact: WorkFinished | WorkAsked
) -> None:
    sent_back = (
        _return_protected(context, step, fact.candidate) if isinstance(fact, WorkFinished) else []
    )
    context.session.append(fact, *sent_back)
    context.session.runs.ledger.set_flag(context.run_id, UNFINISHED, "")
    workspace.end_attempt(fact.candidate)
    detail = (
        "it has a question" if isinstance(fact, WorkAsked) else f"candidate {short(fact.candidate)}"
    )
    if sent_back:
        detail += "; it changes protected paths, so it is sent back"
    context.reporter.step_ended(step.name, ok=True, detail=detail)


def _return_protected(context: Context, step: Work, candidate: Oid) -> list[Fact]:
    """Send the work back to undo its changes to protected paths, which the gate would refuse."""
    plan, head, repo = context.plan, context.head, context.repo
    if any(later.changes_candidate for later in plan.after(step.name)[:1]):
        return []
    if not (paths := protected_between(repo, plan, head.base, candidate)):
        return []
    changed = paths_by_work_step(context.session.runs, head.id)
    changed.setdefault(step.name, set()).update(repo.changed_paths(head.candidate, candidate))
    told = steps_to_tell(plan, changed, paths)
    if any(head.steps[name].failures >= _PROTECTED_RETURNS for name in told):
        return []
    feedback = (
        f"Your change touches paths that are protected: {some_of(paths, 100)}\n"
        f"Put them back as they are in commit {short(head.base)}, and keep the rest."
    )
    return returning(plan, told, "protected", storable(feedback))


def _has_done_its_part(context: Context, step: Work) -> bool:
    """Return whether it may change nothing this time, since its earlier change may be enough."""
    head, done = context.head, context.head.steps[step.name]
    if not done.feedback:  # then a step before it, or a person, may have done all there is
        return done.made_for is not None or head.start.source is not None
    if done.feedback[-1].reason == "protected":  # the gate judges whether it is enough
        return True
    if done.feedback[-1].reason == "reply" and head.candidate != head.base:
        return True  # the reply may say that all is well
    # By resuming after it changed nothing, a person says: let the tests, or the marks, decide.
    resumed = done.status == "failed"
    if head.work.conflict:
        return resumed or head.tree != head.work.conflict.tree
    return resumed and all(one.step for one in done.feedback)


def _no_change(context: Context, step: Work) -> NoChange:
    feedback = context.head.steps[step.name].feedback
    hints = [Hint("see what it said", f"git foundry logs {context.run_id} --step {step.name}")]
    if context.head.work.conflict:
        hints.append(Hint("if the files are right as they are, trying again accepts them"))
    elif feedback and all(one.step for one in feedback):
        hints.append(Hint("if the test failed by chance, trying again runs it on the same tree"))
    hints.append(Hint("to guide it", f'git foundry reply {context.run_id} -m "TEXT" --resume'))
    return NoChange("it changed nothing and wrote no output", *hints)


def _work(
    context: Context, step: Work, attempt: Attempt, may_idle: bool
) -> WorkFinished | WorkAsked:
    workspace, head = attempt.workspace, context.head
    if not attempt.is_ready():
        _check_out(context, attempt)
    found_here = _present(workspace, head.work.ignored)
    tree, question, wording = _run_until_free_of_secrets(context, step, attempt)
    _record_ignored(context, workspace, removed=found_here - _present(workspace, head.work.ignored))
    outputs = None if question else attempt.store_outputs()
    if tree == head.tree and not (outputs or question or may_idle):
        workspace.end_attempt(head.candidate)
        raise _no_change(context, step)
    candidate = head.candidate
    if tree != head.tree or wording:
        candidate = _commit(context, workspace, tree, wording)
    if question:
        return WorkAsked(step.name, attempt.number, candidate, tree, question, attempt.store_log())
    return WorkFinished(step.name, attempt.number, candidate, tree, attempt.store_log(), outputs)


def _commit(context: Context, workspace: Workspace, tree: Oid, wording: Wording | None) -> Oid:
    """Make the candidate from the snapshot `tree`."""
    session, head = context.session, context.head
    try:
        return make_candidate(session, tree, head.base, wording)
    except Unreadable:
        # `git gc --prune=now` may have taken the tree: it sees no private workspace's index.
        workspace.worktree.forget_index(head.candidate)
        if _snapshot(context, workspace) != tree:  # only that tree was searched for secrets
            raise
        return make_candidate(session, tree, head.base, wording)


def _run_until_free_of_secrets(context: Context, step: Work, attempt: Attempt) -> _Result:
    """Run the command, and again on its own files for as long as they hold a secret.

    All this is one attempt. The journal keeps every candidate, so such a tree never becomes one.
    """
    notes, head, secrets = Notes(attempt), context.head, context.secrets
    question = wording = None
    for returns_left in reversed(range(_SECRET_RETURNS + 1)):
        result = _run_command(context, step, attempt, notes)
        question, wording = result.question or question, result.wording or wording
        message = wording.message if wording else ""
        if not (leaks := secrets.in_change(head.base, result.tree, message)):
            # Cut only now, or part of a secret could pass the search.
            wording = wording and wording._replace(message=message[: limits.MESSAGE_BYTES])
            return _Result(result.tree, question, wording)
        found = storable(some_of(leaks, 20))
        if not returns_left:
            break
        if secrets.held_by([message.encode()], head.base):
            wording = None
        attempt.workspace.undo_commits(head.candidate)  # its own commits may hold it too
        attempt.refusal = (
            f"Your change was not taken, because it holds the value of a secret: {found}\n"
            "Your files are still in place. Take the value out of them and out of the commit "
            "message, and keep the rest."
        )
        attempt.log.write(f"\n==> sent back, since it holds a secret: {found} <==\n".encode())
        context.reporter.warning(f"{step.name}: its change holds a secret ({found}); sent back")
    raise StepFailed(
        f"its change holds the value of a secret ({found}), so it was not recorded",
        "have the step read the value from its environment, or write it only to an ignored file",
        IF_NO_SECRET,
    )


def _run_command(context: Context, step: Work, attempt: Attempt, notes: Notes) -> _Result:
    workspace = attempt.workspace
    stdin = _write_stdin(context, attempt, step.prompt, notes.briefing() if step.briefing else b"")
    workspace.begin_attempt(f"{step.name}-{attempt.number}")
    exit_code, failure = attempt.run(step.run, stdin=stdin)
    # An agent that stops to ask may well exit with an error.
    if failure and not (exit_code and exit_code > 0 and notes.has_question()):
        raise StepFailed(failure)
    question, message = notes.take("QUESTION"), None
    try:
        message = notes.take("MESSAGE")
    except StepFailed as error:  # no reason to throw the work away
        context.reporter.warning(f"step {step.name!r}: {error.message}; it is not used")
        workspace.left_out += notes_in(attempt)
    if failure and not question:
        raise StepFailed(failure)
    tree = _snapshot(context, workspace)
    question = question and attempt.masked(question)
    return _Result(tree, question, _new_wording(context, attempt, message))


def _present(workspace: Workspace, paths: tuple[str, ...]) -> set[str]:
    return {path for path in paths if os.path.lexists(workspace.path / path)}


def _record_ignored(context: Context, workspace: Workspace, *, removed: set[str]) -> None:
    """Put the names of the new ignored files in the journal, for reviewers in any clone.

    Those of earlier attempts stay, unless this one has `removed` them. A cleaning does not count.
    """
    new = {storable(context.secrets.masked(name)) for name in workspace.ignored_work()}
    names = tuple(sorted((set(context.head.work.ignored) - removed) | new)[:MOST_NAMED])
    if names != context.head.work.ignored:
        context.session.append(WorkLeftOut(names))


def _new_wording(context: Context, attempt: Attempt, message: str | None) -> Wording | None:
    """Return the commit message that the first work wrote, if any. A repair does not change it."""
    repo, head, (git, last) = context.repo, context.head, attempt.workspace.worktree.history()
    has_committed = last != head.candidate
    if (
        head.work.message
        or head.steps[attempt.step.name].made_for
        or not (message or has_committed)
    ):
        return None
    now = wording_of(repo, context.session.state)
    is_unfinished = any(one.reason == "reply" for one in head.steps[attempt.step.name].feedback)
    if now.message != story_message(context.story.decode()) and not (message and is_unfinished):
        return None
    if message:
        return now._replace(message=with_short_title(message))
    with suppress(StoreIo, LimitExceeded):  # it may have left HEAD anywhere, or nowhere
        if text := message_of_commits(git, head.candidate, last):
            return now._replace(message=text)
    return None


def _keep_unfinished(context: Context, attempt: Attempt) -> bool:
    """Put what a failed attempt wrote where `checkout` finds it. False if that is nothing."""
    session, head, workspace = context.session, context.head, attempt.workspace
    if not workspace.has_unfinished():
        return False
    try:
        workspace.left_out += notes_in(attempt)
        tree = _snapshot(context, workspace)
    except (StepFailed, Integrity):  # its folder is saved all the same
        return False
    if tree == head.tree:
        return False
    when, who = datetime.now(UTC), FOUNDRY_IDENTITY
    write = partial(
        context.repo.objects.write_commit,
        tree,
        [head.candidate],
        "Unfinished\n",
        author=who,
        when=when,
    )
    session.runs.ledger.set_flag(head.id, UNFINISHED, session.pin(write))
    return True


def _check_out(context: Context, attempt: Attempt) -> None:
    try:
        attempt.check_out()
    except StepFailed as error:
        if context.head.candidate == context.head.base:
            raise
        # Earlier work may be what broke it, and only more work can mend that.
        context.reporter.warning(f"{error.message}; {attempt.step.name!r} goes on without it")
        attempt.check_out(set_up=False)


def _write_stdin(context: Context, attempt: Attempt, prompt: str | None, briefing: bytes) -> Path:
    """Write prompt, story and feedback to a file, so no shell sees them and no pipe fills."""
    attempt.lay_out_files()
    parts = [context.story]
    if prompt:
        text = context.repo.read_file(context.session.state.plan_base, prompt, limits.STORY_BYTES)
        parts.insert(0, decode(text or b"", prompt).encode())
    if size_bytes := attempt.feedback_file.stat().st_size:
        heading = b"Your earlier change is in place, and needs more work. Feedback on it"
        if context.head.candidate == context.head.base and not attempt.refusal:
            heading = b"Feedback on your earlier attempt"
        if size_bytes > limits.LOG_TAIL_BYTES:
            heading += b" (the end of %s)" % bytes(attempt.feedback_file)
        parts += [heading + b":", files.tail_of(attempt.feedback_file, limits.LOG_TAIL_BYTES)]
    path = attempt.workspace.scratch / "stdin"
    path.write_bytes(b"\n".join(part.rstrip(b"\n") + b"\n" for part in (*parts, briefing) if part))
    return path


def _snapshot(context: Context, workspace: Workspace) -> Oid:
    repo, worktree, known = context.repo, workspace.worktree, context.head.tree
    assert known is not None
    if not workspace.path.is_dir():
        raise StepFailed("it removed its own workspace")
    for _ in range(2):
        with suppress(Integrity):
            tree = worktree.snapshot(known, leave_out=workspace.left_out, keep=context.plan.keep)
            sound, has_new_gitlinks = repo.objects.sync_new(tree, known)
            if sound:
                break
        # Git takes an emptied loose object for written, so clear those away and hash again.
        set_aside_damage(repo, since=0)
        worktree.forget_index(context.head.candidate)
    else:
        raise Integrity(
            "the workspace's files cannot be stored intact", Hint(command="git foundry fsck")
        )
    nested = has_new_gitlinks or (workspace.path / ".gitmodules").exists()
    if nested and (why := worktree.unrecordable(known, tree)):
        raise StepFailed(why)
    return tree
