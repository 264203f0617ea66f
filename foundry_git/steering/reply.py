"""`reply`: a person's answer to a work step's question, or their guidance for a failed run."""

from foundry_git.base import limits
from foundry_git.base.errors import Hint, LeaseHeld, Usage
from foundry_git.base.ids import short
from foundry_git.base.text import typed_text
from foundry_git.git.repo import Repo
from foundry_git.landing.returning_work import paths_by_work_step, returning, steps_to_tell
from foundry_git.lineage.evidence import read_test_result
from foundry_git.lineage.protected_paths import protected_changes
from foundry_git.plan.candidate import reopening
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.kinds.work import WorkReturned
from foundry_git.plan.schedule import next_action
from foundry_git.plan.state import State
from foundry_git.plan.step import Step
from foundry_git.runs.inside_step import refuse_inside_step
from foundry_git.runs.runs import Runs
from foundry_git.secrets.secrets import masked_feedback
from foundry_git.sharing.open_run import open_run
from foundry_git.steering.hand_edits import check_can_change
from foundry_git.store.events import Fact

_LOG_BYTES = 8 * limits.KIB


def reply(runs: Runs, run_id: str, message: str, *, remote: str | None) -> State:
    """Answer a work step's question, or send a failed run back to work with guidance."""
    refuse_inside_step(runs.repo, "reply to a run")
    message = typed_text(message, "the message", limits.MESSAGE_BYTES)
    opened = open_run(runs, run_id, remote)
    head, message = opened.state.head, masked_feedback(runs.repo, opened.state, message)
    match opened.last_fact():
        case WorkReturned(reason="reply") as last if last.feedback == message:
            return opened.flush()  # a repeated call: the first one's push may have failed
    facts = _guidance(runs, check_can_change(opened), message)
    with opened.acquire_lease() as session:
        if session.head.token != head.token + 1:
            raise LeaseHeld(
                f"run {run_id} has just moved on; nothing was recorded",
                Hint(command=f"git foundry status {run_id}"),
            )
        session.release(*facts)
    return session.state


def _guidance(runs: Runs, state: State, message: str) -> list[Fact]:
    plan, head = state.plan, state.head
    if head.work.question:
        return [WorkReturned((next_action(plan, head).steps[0].name,), "reply", message)]
    if head.request:
        reject = f"git foundry reject {head.id} --request {short(head.request.digest)} -m TEXT"
        raise Usage(
            f"run {head.id} waits for approval, and not for an answer",
            Hint("to ask for changes", reject),
        )
    problem = head.problem if head.outcome else head.blocked_by
    if problem is None and next_action(plan, head).verb not in ("await-edit", "await-merge"):
        raise Usage(
            f"run {head.id} has no question, and has not failed",
            Hint(command=f"git foundry status {head.id}"),
        )
    failed = [step for step in plan.steps if head.steps[step.name].status == "failed"]
    named = [step.name for step in failed if step.changes_candidate]
    named += [step.repair for step in failed if isinstance(step, Test) and step.repair]
    told = named[:1] or steps_to_tell(
        plan, paths_by_work_step(runs, head.id), protected_changes(runs.repo, state)
    )
    if not told:
        raise Usage(
            f"run {head.id} has no work step to reply to",
            Hint("to edit it by hand", f"git foundry checkout {head.id}"),
        )
    facts = reopening(state)
    if problem:
        logs = (_log_of(runs.repo, state, step) for step in failed)
        why = "\n".join([f"The run had stopped: {problem.message}", *logs])
        facts.append(WorkReturned(tuple(told), "repeat", why.strip()))
    return facts + returning(plan, told, "reply", message)


def _log_of(repo: Repo, state: State, step: Step) -> str:
    """Return the end of a failed test's log, as far as Git has it."""
    has_result = state.head.steps[step.name].test_result
    log, tail = read_test_result(repo, state, step.name).log if has_result else None, b""
    for chunk in repo.objects.stream(log) if log else ():
        tail = (tail + chunk)[-_LOG_BYTES:]
    return tail.decode(errors="replace")
