"""What the buttons do. A decision is recorded here; the work that follows runs detached."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated

import msgspec

from foundry_git.base.errors import CheckpointMismatch, FoundryError, Hint, Usage
from foundry_git.base.ids import digest_of, short
from foundry_git.base.text import count
from foundry_git.plan.queue import is_queued
from foundry_git.plan.state import State
from foundry_git.review.text import inline, with_remarks
from foundry_git.runs.runs import Runs
from foundry_git.scheduler.detach import land_detached, resume_detached
from foundry_git.scheduler.resume import Drive
from foundry_git.sharing.open_run import open_run
from foundry_git.steering import decide
from foundry_git.steering.cancel import cancel
from foundry_git.steering.reply import reply
from foundry_git.steering.resolve import resolve_effect
from foundry_git.web.site import Notice


def asking(state: State) -> str:
    """Return an id for what the run asks of a person now, or nothing. Each form sends it back."""
    head = state.head
    if head.request:
        return head.request.digest
    if head.work.question:
        attempts = sum(done.attempts for done in head.steps.values())
        return digest_of(f"{attempts} {head.work.question}".encode())
    tries = [(key, reservation.nonce) for key, reservation in head.reserved.items()]
    return digest_of(repr(tries).encode()) if tries else ""


def act_on_run(runs: Runs, run_id: str, form: Mapping[str, str]) -> Notice:
    """Do what the pressed button asks, and return what to tell the person.

    No remote is named: a shared run knows its own, and naming one would share any other run.
    """
    notice, shown = Notice(), form.get("shown", "")
    message = with_comments(form.get("message", ""), form.get("comments", ""))
    resume = partial(resume_detached, runs, run_id, Drive(), notice)
    land = partial(land_detached, runs, [run_id], Drive(), notice)
    then: Callable[[], object] | None = resume
    match action := form.get("action"):
        case "approve" | "approve-only":
            state = decide.approve(runs, run_id, shown, sign="sign" in form, remote=None)
            notice.text = f"Approved request {short(shown)}."
            decide.warn_of_hand_edits(runs, run_id, notice)
            is_next = is_queued(state) and not state.head.landed
            then = None if action == "approve-only" else land if is_next else resume
            if state.head.request and state.head.request.digest == shown:
                notice.text, then = f"Signed request {short(shown)}. Others must sign too.", None
        case "reject" | "reply" if not message:
            raise Usage("the message is empty", "write one, or comment on a line")
        case "reject":
            state = decide.reject(runs, run_id, shown, message, remote=None)
            notice.text = f"Rejected request {short(shown)}."
            then = resume if state.head.can_go_on else None
        case "reply":
            _check_shown(runs, run_id, shown)
            reply(runs, run_id, message, remote=None)
            notice.text = "Replied."
        case "done" | "retry":
            _check_shown(runs, run_id, shown)
            key, result = form.get("key", ""), form.get("result", "") if action == "done" else None
            state = resolve_effect(runs, run_id, key, result, token=None, remote=None)
            notice.text = f"{key} {'is recorded as done' if action == 'done' else 'may run again'}."
            is_ours = state.head.can_go_on and not state.plan.is_external
            then = resume if is_ours and not state.head.reserved else None
        case "resume" | "rebase":
            how = Drive(rebase=action == "rebase", keep_rebasing=True)
            is_running = resume_detached(runs, run_id, how, notice).is_running
            notice.text, then = "Resumed." if is_running else "It has nothing to do yet.", None
        case "land":
            return land_runs(runs, [run_id])
        case "cancel":
            cancel(runs, run_id, remote=None)
            notice.text, then = "Cancelled.", None
        case _:
            raise Usage(f"there is no action {action!r}", "load the page again")
    try:
        if then:
            then()
    except FoundryError as error:
        notice.error = error
    return notice


def land_runs(runs: Runs, run_ids: Sequence[str]) -> Notice:
    """Start landing the runs that were on the screen, and no others."""
    if not run_ids:
        raise Usage("no run was named", Hint(command="git foundry land"))
    notice = Notice()
    started = land_detached(runs, run_ids, Drive(), notice)
    taken = count(len(run_ids), "run")
    notice.text = f"Landing {taken}." if started.is_running else "Nothing can land yet."
    return notice


def _check_shown(runs: Runs, run_id: str, shown: str) -> None:
    if asking(open_run(runs, run_id, None).state) != shown:
        raise CheckpointMismatch(
            f"run {run_id} has moved on since this page showed it; nothing was recorded",
            "load the page again, and see what it asks now",
        )


_QUOTED_CHARS = 200


class Comment(msgspec.Struct, frozen=True):
    path: str
    line: Annotated[int, msgspec.Meta(ge=1)]
    code: str  # the line as it was shown
    text: str
    removed: bool = False  # `line` counts in the file as it was before the change
    outdated: bool = False  # the file has changed since the comment was written


def with_comments(message: str, comments_json: str) -> str:
    try:
        comments = msgspec.json.decode(comments_json or "[]", type=list[Comment])
    except msgspec.MsgspecError as cause:
        raise Usage(f"the comments cannot be read: {cause}", "load the page again") from None
    comments = sorted((c for c in comments if c.text.strip()), key=lambda c: (c.path, c.line))
    return "\n\n".join(filter(None, [message.strip(), *map(_written, comments)]))


def _written(comment: Comment) -> str:
    remarks = ["a removed line, numbered as before the change"] if comment.removed else []
    if comment.outdated:
        remarks.append("in an earlier version of the change")
    place = with_remarks(f"{inline(comment.path)}:{comment.line}", remarks, "; ")
    return f"{place}\n> {inline(comment.code.strip(), _QUOTED_CHARS)}\n{comment.text.strip()}"
