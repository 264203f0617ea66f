"""Which work steps a run goes back to: those that changed some paths, and those that build.

A profile does not say which work steps build from the candidate and which write the change. A build
must be done again for each tree that is shipped, while an agent must not be called for nothing.
"""

from collections.abc import Sequence
from itertools import takewhile

from foundry_git.plan.fold import FOLD
from foundry_git.plan.head import Head, ReturnReason
from foundry_git.plan.kinds.checkpoint import Checkpoint
from foundry_git.plan.kinds.land import outside_steps_but_landing
from foundry_git.plan.kinds.publish import Publish
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.kinds.work import Work, WorkAsked, WorkFinished, WorkReturned, WorkSkipped
from foundry_git.plan.plan import Plan
from foundry_git.plan.state import State
from foundry_git.plan.step import Step
from foundry_git.runs.runs import Runs
from foundry_git.store.events import Fact

ChangedPaths = dict[str, set[str]]


def paths_by_work_step(runs: Runs, run_id: str) -> ChangedPaths:
    """Return the paths that each work step has changed, in all its attempts."""
    changed: ChangedPaths = {}
    before = None
    for event, state in FOLD.history(run_id, runs.ledger.lines(run_id)):
        fact = event.fact
        if isinstance(fact, WorkFinished | WorkAsked) and before and fact.tree != before:
            changed.setdefault(fact.step, set()).update(runs.repo.changed_paths(before, fact.tree))
        elif isinstance(fact, WorkSkipped) and fact.paths:
            changed.setdefault(fact.step, set()).update(fact.paths)
        before = state.head.tree
    return changed


def steps_to_tell(plan: Plan, changed: ChangedPaths, paths: Sequence[str]) -> list[str]:
    """Return the work steps that changed `paths`, or else the one most likely to mend them."""
    work = [step.name for step in plan.steps_of(Work)]
    if authors := [name for name in work if not changed.get(name, set()).isdisjoint(paths)]:
        return authors
    # A person, or a rename on the target, made those paths. Tell the likeliest agent.
    builds = likely_builds(plan)
    have_changed = [name for name in work if name in changed]
    repairs = [step.repair for step in plan.steps_of(Test) if step.repair]
    agents = [s.name for s in plan.steps_of(Work) if not (s.allow_empty or s.name in builds)]
    return (have_changed or repairs or agents[-1:] or work)[:1]


def returning(plan: Plan, told: Sequence[str], reason: ReturnReason, feedback: str) -> list[Fact]:
    """Return the events that give `told` the feedback, and repeat all work after the first."""
    if not told:
        return []
    later = tuple(s.name for s in plan.after(told[0]) if s.changes_candidate and s.name not in told)
    repeated = [WorkReturned(later, "repeat", None)] if later else []
    return [*repeated, WorkReturned(tuple(told), reason, feedback)]


def builds_in(runs: Runs, state: State, *, to_ship_again: bool = False) -> tuple[str, ...]:
    """Name the work steps that changed no file, and built what is yet to be shipped.

    One that comes before the change itself, as a plan does, is no build.
    """
    plan, head = state.plan, state.head
    work, going_out = plan.steps_of(Work), to_go_out(plan, None if to_ship_again else head)
    if not (going_out and any(head.steps[step.name].outputs for step in work)):
        return ()
    changed, likely = paths_by_work_step(runs, head.id), likely_builds(plan)

    def may_be_one(step: Work) -> bool:
        done = head.steps[step.name]
        is_to_come = not (done.attempts or done.made_for)
        return step.name not in changed and bool(done.outputs or is_to_come or step.name in likely)

    wanted = {step.name for step in takewhile(may_be_one, reversed(work))}
    wanted |= {step.producer for step in going_out if isinstance(step, Publish)}
    return tuple(
        s.name for s in work if s.name in wanted - changed.keys() and head.steps[s.name].outputs
    )


def builds_to_repeat(runs: Runs, state: State) -> list[Fact]:
    builds = builds_in(runs, state)
    return [WorkReturned(builds, "repeat", None)] if builds else []


def to_go_out(plan: Plan, head: Head | None) -> list[Step]:
    outside = outside_steps_but_landing(plan)
    return [step for step in outside if not (head and head.has_succeeded(step.name))]


def likely_builds(plan: Plan) -> set[str]:
    """Guess from the plan which work steps are builds, and not agents.

    An agent is the first work step, one that has a prompt or a briefing, or one that repairs.
    """
    if not to_go_out(plan, None):
        return set()
    work = plan.steps_of(Work)
    repairs = {step.repair for step in plan.steps if isinstance(step, Test | Checkpoint)}
    plain = {s.name for s in work[1:] if not (s.prompt or s.briefing or s.name in repairs)}
    return plain | ({step.producer for step in plan.steps_of(Publish)} & {s.name for s in work})
