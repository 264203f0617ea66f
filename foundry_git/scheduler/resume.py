"""Driving one run, by itself or as a job of the scheduler."""

import shlex
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from foundry_git.base import errors
from foundry_git.base.errors import (
    Fenced,
    FoundryError,
    Hint,
    LeaseHeld,
    NoChange,
    RemoteUnavailable,
    RunRemoved,
    StepFailed,
    Usage,
)
from foundry_git.base.reporter import Reporter
from foundry_git.engine.context import Choices
from foundry_git.engine.driver import Strategy, drive, run_until_blocked
from foundry_git.git.remote import Remote
from foundry_git.git.remote_refs import remembering
from foundry_git.git.repo import Repo
from foundry_git.landing.environments import wait_at
from foundry_git.landing.merges import merge_of
from foundry_git.landing.news import look, moves_a_stopped_run
from foundry_git.landing.stack import has_parent_moved
from foundry_git.lineage.evidence import read_snapshot
from foundry_git.lineage.trust import Trust
from foundry_git.plan.candidate import program_refusal
from foundry_git.plan.head import Head, fork_command
from foundry_git.plan.kinds.land import (
    always_rebases,
    is_unmerged,
    land_step,
)
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.plan import PROFILES_PATH
from foundry_git.plan.state import State, next_action, runner_flag
from foundry_git.plan.undo import undone_error
from foundry_git.review.description import describe
from foundry_git.review.situation import Surroundings, needs_resolving, situation_of
from foundry_git.review.status import has_profile
from foundry_git.runs.runs import Runs, refuse_inside_step
from foundry_git.sharing.open_run import Opened, keep_local, open_run, when_free
from foundry_git.sharing.share import share
from foundry_git.sharing.team import check_one_place
from foundry_git.steering import intervene
from foundry_git.store import leases
from foundry_git.store.state import in_doubt

_FOLLOWS_S = 24 * 3600.0


@dataclass(frozen=True, kw_only=True)
class Drive(Choices):
    """A controller's choices, with those about its lease, its remote and what it trusts."""

    remote: str | None = None
    local: bool = False  # take no shared run, and start effects whatever a remote has
    profiles: tuple[str, ...] = ()  # take only the runs that these choose
    takeover: bool = False
    wait_s: float = 0.0
    ttl_s: float | None = None
    trust_branches: tuple[str, ...] = ()
    trust_plan: str | None = None

    def __post_init__(self) -> None:
        leases.check_ttl(self.ttl_s)
        check_one_place(self.remote, local=self.local)

    def open(self, runs: Runs, run_id: str) -> Opened:
        if self.local:
            keep_local(runs, run_id, None)
        opened = open_run(runs, run_id, self.remote)
        if not has_profile(opened.state, self.profiles):
            raise Usage(f"run {run_id} is of another profile; nothing was done", "drop --profile")
        return opened

    def trust(self, opened: Opened) -> Trust:
        runs, _, remote = opened
        return Trust(runs, remote, branches=self.trust_branches, plan_digest=self.trust_plan)

    def check_allowed(self, repo: Repo) -> None:
        """Refuse, inside a step, the choices that only a person may make."""
        if self.takeover:
            refuse_inside_step(repo, "take over a run")
        if self.rebase:
            refuse_inside_step(repo, "rebase a run")
        if self.out_of_order:
            refuse_inside_step(repo, "run a step out of order")
        if self.trust_branches or self.trust_plan is not None:
            refuse_inside_step(repo, "say what to trust")


@remembering()
def resume(runs: Runs, run_id: str, how: Drive, reporter: Reporter) -> State:
    """Carry the run on until it succeeds or must wait. Any other end is raised."""
    how.check_allowed(runs.repo)

    def attempt() -> State:
        try:
            opened = how.open(runs, run_id)
        except RunRemoved:  # a job that is repeated gets the answer that it got before
            if (state := runs.locate(run_id).state()).head.can_go_on:
                raise
            check_outcome(runs.repo, state)
            return state
        if refusal := program_refusal(opened.state):
            raise refusal
        return carry_on(shared_if_asked(opened, how), how, reporter)

    try:
        return when_free(runs, run_id, attempt, wait_s=how.wait_s, reporter=reporter)
    except LeaseHeld as held:  # the store gives its hints, and knows nothing of runners
        if any(map(runner_flag, how.runners)):
            bare = f"git foundry resume {run_id}"
            typed = bare + "".join(f" --runner {shlex.quote(one)}" for one in sorted(how.runners))
            held.hints = [Hint(why, command.replace(bare, typed)) for why, command in held.hints]
        raise


def cancel_with_undo(runs: Runs, run_id: str, how: Drive, reporter: Reporter) -> State:
    """Stop the run, and undo its effects as far as these runners can. Then it ends."""
    state = intervene.cancel(runs, run_id, remote=how.remote, undo=True)
    if not state.head.outcome:
        with suppress(errors.RunUndone, errors.RunCancelled):
            resume(runs, run_id, how if state.head.remote else replace(how, remote=None), reporter)
        state = runs.ledger.state(run_id)
        if not state.head.can_go_on and is_unmerged(state.head):  # its branch goes too
            state = intervene.cancel(runs, run_id, remote=how.remote)
    if state.head.outcome == "cancelled":
        reporter.warning(f"run {run_id} has done no effect that it could undo")
    return state


def follow(runs: Runs, run_id: str, how: Drive, reporter: Reporter) -> None:
    """Resume the run. For as long as it cannot start before its parent has a candidate, wait."""
    deadline, pause_s = time.monotonic() + _FOLLOWS_S, 0.25
    head = resume(runs, run_id, how, reporter).head
    while head.can_go_on and head.waits.parent and head.waits.parent.stage == "working":
        reporter.lease_held(run_id, lambda: None)  # a detached controller answers its caller
        time.sleep(pause_s)
        if time.monotonic() > deadline or not runs.ledger_path.exists():
            return
        pause_s = min(2 * pause_s, 60.0 if head.remote else 2.0)
        with suppress(LeaseHeld, RemoteUnavailable):
            head = resume(runs, run_id, replace(how, takeover=False), reporter).head


def shared_if_asked(opened: Opened, how: Drive) -> Opened:
    runs, state, remote = opened
    if how.remote is None or remote:
        return opened
    return Opened(runs, share(runs, state.head.id, how.remote), Remote(runs.repo, how.remote))


def carry_on(
    opened: Opened, how: Drive, reporter: Reporter, strategy: Strategy = run_until_blocked
) -> State:
    """Drive the run by that strategy, if there is anything to record."""
    runs, state, remote = opened
    run_id = state.head.id
    if state.head.can_go_on and not how.takeover:
        leases.check_free(runs.repo, state.head)
    read_snapshot(runs.repo, state)
    if (how.in_queue and not state.head.waits.environment) or _is_worth_a_lease(opened, how):
        trust = how.trust(opened)
        verb, steps = next_action(state.plan, state.head)
        try:
            trust.check(state, steps if verb == "run" and steps[0].runner in how.runners else ())
        except errors.UntrustedPlan:
            # A merge gives the run another base, and the check is made again before each step.
            if not merge_of(runs.repo, remote, state):
                raise
        try:
            session = opened.acquire_lease(takeover=how.takeover, ttl_s=how.ttl_s)
            drive(session, trust, reporter, how, strategy, partial(describe, runs))
        except Fenced:
            head = runs.ledger.head(run_id)
            if head.undo and head.undo.by and not (head.outcome or state.head.undo):
                message = f"{head.undo.by} has stopped run {run_id}, which is being undone"
                hint = Hint(command=f"git foundry status {run_id}")
                raise errors.RunCancelled(message, hint) from None
            if head.outcome not in ("cancelled", "undone"):
                raise
        state = runs.ledger.state(run_id)
    else:
        state = opened.flush()
    check_outcome(runs.repo, state)
    return state


def check_outcome(repo: Repo, state: State) -> None:
    """Raise what the run has ended or is stuck with, unless that is success."""
    if error := _outcome_error(state.head):
        if isinstance(error, StepFailed | NoChange):
            error.hints += [
                one for one in _other_ways(repo, state) if one.command not in error.hint
            ]
        raise error
    for key in state.head.reserved:  # another runner's step, which waiting will not settle
        if needs_resolving(state, key):
            raise in_doubt(state.head, key)


def _is_worth_a_lease(opened: Opened, how: Drive) -> bool:
    """Say whether driving the run would record anything, after a fresh look at what it waits for.

    Looking costs no lease and no push, which matters to a job that looks every few minutes.
    """
    runs, state, remote = opened
    now = situation_of(state, Surroundings.leases_only(runs.repo))
    head, verb = state.head, now.action.verb
    if now.has_work_for(how.runners, rebase=how.rebase):
        return True
    if verb == "nothing":
        return False
    if how.rebase and how.keep_rebasing and not always_rebases(state):
        return True
    if head.waits.parent and has_parent_moved(runs, how.trust(opened), remote, state):
        return True
    if (wait := head.waits.environment) and now.action.steps[0].runner in how.runners:
        return wait != wait_at(runs, remote, state, wait.environment, out_of_order=how.out_of_order)
    if verb == "await-parent":
        return False
    if verb == "await-merge" and head.blocked_by:
        return True
    may_rebase = how.rebase or always_rebases(state)
    return look(runs, remote, state, may_rebase=may_rebase, to_act=False) is not None


def has_no_news(opened: Opened, how: Drive) -> bool:
    """Say whether the scheduler has the run only to look at its pull request, and that in vain.

    Driving it all the same would try again what has failed, or is blocked.
    """
    runs, state, remote = opened
    now = situation_of(state, Surroundings.leases_only(runs.repo))
    is_waiting = now.action.verb == "await-merge" and not state.head.blocked_by
    if (
        is_waiting
        or not is_unmerged(state.head)
        or now.needs_no_help(how.runners, rebase=how.rebase)
    ):
        return False
    return not moves_a_stopped_run(look(runs, remote, state, may_rebase=False, to_act=False), state)


def _outcome_error(head: Head) -> FoundryError | None:
    """Return the error for a run that has ended in anything but success."""
    if head.outcome == "failed" and head.problem:
        kind = errors.error_types().get(head.problem.code, errors.StepFailed)
        return kind(head.problem.message, head.problem.hint)
    if head.outcome in (None, "succeeded"):
        return None
    if head.outcome == "undone":
        return undone_error(head)
    kinds = {"rejected": errors.RunRejected, "cancelled": errors.RunCancelled}
    return kinds.get(str(head.outcome), errors.StepFailed)(
        f"run {head.id} has ended: {head.outcome}",
        Hint("to carry its work into a new run", fork_command(head)),
        Hint("to see why it ended", f"git foundry events {head.id}"),
    )


def _other_ways(repo: Repo, state: State) -> list[Hint]:
    """List what a person can do about a failed run, besides trying again."""
    head, hints = state.head, []
    tests = (head.steps[step.name] for step in state.plan.steps_of(Test) if step.repair)
    if not head.is_fixed and any(done.status == "failed" and done.failures for done in tests):
        hints += [Hint("to guide the repair", f'git foundry reply {head.id} -m "TEXT" --resume')]
    if _profile_has_changed(repo, state):
        why = "a run keeps the profile that it started with; for yours"
        return [*hints, Hint(why, fork_command(head))]
    land = land_step(state.plan)
    if head.work.conflict or (land and head.steps[land.name].status == "failed"):
        return hints
    return [
        *hints,
        Hint("if the profile is at fault, mend and commit it, then", fork_command(head)),
    ]


def _profile_has_changed(repo: Repo, state: State) -> bool:
    """Return whether HEAD has other profiles than the run, which resuming would not pick up."""
    found = repo.git.attempt("rev-parse", "-q", "--verify", f"HEAD:{PROFILES_PATH}")
    blob = found.stdout.decode().strip()
    return blob not in ("", state.head.files.get("profiles.toml")) and not state.plan.baseline_ref
