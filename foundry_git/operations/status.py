"""`status` and `list`: where runs stand. This loads neither libgit2 nor the TOML reader."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from foundry_git.git.repo import Repo
from foundry_git.model.archived import ArchivedState, RunArchived
from foundry_git.model.errors import FormatTooNew
from foundry_git.model.head import Head, StepState
from foundry_git.model.kinds.checkpoint import waiting_checkpoint
from foundry_git.model.reporter import Reporter
from foundry_git.model.state import State
from foundry_git.operations.awaited import Others, with_awaited
from foundry_git.operations.next_command import is_ready, what_next
from foundry_git.operations.values import (
    LeaseSummary,
    ProblemSummary,
    RequestSummary,
    Run,
    Status,
    StepSummary,
)
from foundry_git.store import leases, locations
from foundry_git.store.ledger import now
from foundry_git.store.runs import Runs


def status_of(repo: Repo, head: Head) -> Status:
    if head.outcome:
        return head.outcome
    if leases.is_live(repo, head.lease):
        return "running"
    if head.stop and head.lease is None and not (head.reserved and head.stop.status == "waiting"):
        return head.stop.status
    if head.reserved:
        return "blocked"
    if head.lease and not (head.request or head.question):
        return "interrupted"
    return "waiting" if head.started else "sealed"


def summarise(repo: Repo, state: State) -> Run:
    head, plan = state.head, state.plan
    status = status_of(repo, head)
    lease = head.lease if leases.is_live(repo, head.lease) else None
    # An effect whose controller is known to be alive is under way, not in doubt.
    in_doubt = tuple(
        key
        for key, reservation in head.reserved.items()
        if reservation.exit_reason
        or not (lease and lease.locked and lease.nonce == reservation.nonce)
    )
    problem = head.problem if status == "failed" else None
    if status == "blocked":
        problem = head.blocked_by
    steps = []
    for step in plan.steps:
        done = head.steps[step.name]
        shown: str = done.status
        if done.status == "running" and (lease is None or step.name in in_doubt):
            shown = "blocked" if step.name in in_doubt else "interrupted"
        was_not_run = done.is_spared and not done.approval
        if was_not_run or (step.changes_candidate and shown == "succeeded" and not done.attempts):
            shown = "skipped"
        steps.append(
            StepSummary(
                step.name,
                step.kind,
                shown,
                done.attempts,
                step.runner,
                done.test_result_digest,
                _signed_by(done),
            )
        )
    is_archived = isinstance(state, ArchivedState)
    needs, command = (None, None) if is_archived else what_next(repo, state, status, in_doubt)
    return Run(
        id=head.id,
        title=head.title,
        status=status,
        profile=plan.profile,
        plan_digest=head.plan_digest,
        sealed_base=plan.sealed_base,
        base=head.base,
        candidate=head.candidate,
        tree=head.tree,
        steps=tuple(steps),
        request=_request(state),
        in_doubt=in_doubt,
        lease=LeaseSummary(lease.holder, lease.token, lease.expires_at) if lease else None,
        problem=ProblemSummary(problem.code, problem.message, problem.hint) if problem else None,
        shared_through=head.remote,
        created_at=head.created_at,
        updated_at=head.updated_at,
        next=command,
        needs=needs,
        parent=head.parent or head.started_after,
        after=head.stacked_on.run if head.stacked_on else head.lands_after,
        question=head.question,
        params=plan.values,
        needs_since=head.stands_since if needs else None,
        archived=is_archived,
    )


def _request(state: State) -> RequestSummary | None:
    request, step = state.head.request, waiting_checkpoint(state)
    if not (request and step):
        return None
    so_far = _signed_by(state.head.steps[step.name])
    return RequestSummary(
        request.digest, step.name, step.signed, step.approvals, step.signers, so_far
    )


def _signed_by(done: StepState) -> tuple[str, ...]:
    return tuple(one.signer for one in (done.approval or done).signatures)


def details(runs: Runs, state: State) -> dict[str, Any]:
    """What `status` adds to a summary."""
    head = state.head
    is_archived = isinstance(state, ArchivedState)
    completed = state.completed if is_archived else runs.ledger.completions(head.id)
    effects = [
        {"key": key, "state": "completed", "resultDigest": done.result_digest}
        for key, done in completed.items()
    ] + [{"key": key, "state": "reserved", "resultDigest": None} for key in head.reserved]
    orphans = runs.repo.list_refs(f"{locations.ORPHANS}{head.id}/") if head.remote else {}
    return {"effects": effects, "orphans": list(orphans), "home": str(runs.repo.home)}


def read_run(
    runs: Runs, run_id: str | None, remote: str | None, *, archived_too: bool = False
) -> State:
    """That run, or the latest; with a remote, as it stands after a fetch."""
    if remote is not None:
        from foundry_git.operations.fetch import fetch_journals

        with suppress(RunArchived):
            fetch_journals(runs, run_id, remote, Reporter())
    state = runs.get_or_archived(run_id) if archived_too else runs.get(run_id)
    if too_new := runs.too_new().get(state.head.id):  # what this clone has is out of date
        raise too_new
    return state


def list_runs(
    runs: Runs,
    remote: str | None,
    reporter: Reporter,
    *,
    statuses: Sequence[str] = (),
    runners: tuple[str, ...] = (),
) -> Iterator[Run]:
    """The latest first, then the runs that are too new to read. `runners` keeps the ready ones."""
    states, too_new = all_states(runs, remote, reporter)
    others = Others.here(runs) if remote is None else Others.among(states)
    for state in states:
        # A run that builds on another may be blocked by it, which only `with_awaited` sees.
        wanted = (
            not statuses or state.head.stacked_on or status_of(runs.repo, state.head) in statuses
        )
        if not wanted or (runners and not is_ready(runs.repo, state, runners)):
            continue
        run = with_awaited(summarise(runs.repo, state), state, others)
        if not statuses or run.status in statuses:
            yield run
    if not runners and (not statuses or "blocked" in statuses):
        yield from (_summarise_too_new(*item) for item in too_new().items())


def all_states(
    runs: Runs, remote: str | None, reporter: Reporter
) -> tuple[Iterable[State], Callable[[], dict[str, FormatTooNew]]]:
    """The runs that can be read, the latest first; and, once they have been, those that cannot."""
    if remote is None:
        heads, known = runs.heads(), runs.too_new()
        return (runs.ledger.state_of(head) for head in heads if head.id not in known), runs.too_new
    from foundry_git.operations.fetch import remote_states

    states, too_new = remote_states(runs.repo, remote, reporter)
    return states, lambda: too_new


def _summarise_too_new(run_id: str, error: FormatTooNew) -> Run:
    """Only its id is known, so the other fields are empty."""
    unknown: dict[str, Any] = dict.fromkeys(Run.__struct_fields__) | {"steps": (), "in_doubt": ()}
    unknown |= {"params": {}, "archived": False}
    unknown |= dict.fromkeys(("plan_digest", "sealed_base", "base", "candidate"), "")
    unknown |= dict.fromkeys(("created_at", "updated_at"), now())
    unknown |= {"id": run_id, "title": f"{error.code}: {error.message}", "status": "blocked"}
    unknown |= {
        "problem": ProblemSummary(error.code, error.message, error.hint),
        "needs": "attention",
    }
    return Run(**unknown)
