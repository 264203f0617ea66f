"""`fork`: carrying a run's work into a new run, under the profile as it is now."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from foundry_git.base.errors import Hint, LeaseHeld, NotFound, Usage
from foundry_git.base.ids import Oid, short
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import did_you_mean, some_of, storable
from foundry_git.git.remote import named_remote
from foundry_git.landing.candidate_commit import reworded, wording_of
from foundry_git.landing.own_change import own_change
from foundry_git.landing.rebase import conflict_facts
from foundry_git.landing.returning_work import (
    builds_in,
    paths_by_work_step,
    returning,
    steps_to_tell,
)
from foundry_git.landing.stack import find_parent
from foundry_git.lineage.plan_snapshot import read_story
from foundry_git.plan import events as ev
from foundry_git.plan.candidate import ConflictMarked, MessageSet, check_takes_a_change
from foundry_git.plan.fold import FOLD
from foundry_git.plan.kinds.land import target_branch
from foundry_git.plan.kinds.work import Work, WorkLeftOut, WorkSkipped
from foundry_git.plan.params import assignments
from foundry_git.plan.plan import Plan
from foundry_git.plan.stack import RunStacked, is_on_its_target, stage_of
from foundry_git.plan.state import State
from foundry_git.profile.params import Given
from foundry_git.runs.inside_step import refuse_inside_step
from foundry_git.runs.local_data import UNFINISHED
from foundry_git.runs.runs import Runs
from foundry_git.sharing.branches import Branch, default_branch
from foundry_git.sharing.open_run import Opened, check_one_place, open_run
from foundry_git.sharing.remote_ids import skip_look
from foundry_git.steering.cancel import cancel
from foundry_git.steering.fork_effects import check_no_repeat, inherited_doubt
from foundry_git.steering.sealing import (
    PARAMS,
    Drafting,
    draft_on,
    draft_plan,
    find_run,
    join,
    plan_inputs,
    seal_draft,
    warn_of_uncommitted,
)
from foundry_git.steering.start_after import Footing, footing_on, is_trusted
from foundry_git.steering.start_from import first_candidate
from foundry_git.store import leases
from foundry_git.store.events import Fact
from foundry_git.store.pins import pin

_INPUTS = ("profile", "overlay", PARAMS, "parent")
_PATHS_KEPT = 200


def fork(
    runs: Runs,
    parent_id: str,
    *,
    run_id: str | None,
    step: str | None,
    profile: str | None,
    overlay: str | Path | None,
    replace: bool,
    repeat_effects: bool,
    remote_name: str | None,
    reporter: Reporter,
    params: Mapping[str, str] | None = None,
    local: bool = False,
) -> State:
    """The new run inherits the parameters, the candidate and finished work, and no evidence."""
    repo = runs.repo
    refuse_inside_step(repo, "fork a run")
    check_one_place(remote_name, local=local)
    opened = open_run(runs, parent_id, remote_name)
    parent, remote = opened.state.without_prediction(), opened.remote
    remote = remote or named_remote(repo, remote_name)
    _check_can_fork(runs, parent, step)
    drafting = partial(
        draft_plan,
        repo,
        profile=parent.plan.profile if profile is None else profile,
        overlay=overlay,
        params=Given.of(params)._replace(inherited=parent.plan.values),
        remote=remote,
        reporter=reporter,
    )
    if known := find_run(runs, run_id, remote, _INPUTS):
        wanted = plan_inputs(
            drafting(known.plan.sealed_base, known.plan.start_branch).plan, _INPUTS
        )
        if local:
            skip_look(runs, known)
        return join(runs, known, wanted | {"parent": parent_id}, remote)
    leases.check_free(repo, parent.head)
    footing = _footing(Opened(runs, parent, remote), drafting)
    draft = footing.draft.with_story(read_story(repo, parent))
    warn_of_uncommitted(repo, reporter, only_the_profile=True)
    if parent.plan.overlay_digest and overlay is None:
        reporter.warning(f"the overlay of run {parent_id} is not used; to use it, add --overlay")
    has_own_id, run_id = local or run_id is None, draft.choose_id(run_id)
    pin(repo, run_id, lambda: footing.base)
    facts = _inheritance(runs, parent, step, run_id, footing._replace(draft=draft))
    _warn_of_old_values(parent, draft.plan, facts, reporter)
    if not repeat_effects:
        check_no_repeat(runs, parent, draft.plan, remote, replacing=replace)
        facts += inherited_doubt(runs, parent)
    if replace and parent.head.can_go_on:
        cancelled = cancel(runs, parent_id, remote=remote_name)
        if cancelled.head.token != parent.head.token + 1:
            message = f"run {parent_id} moved on while it was being forked, and is now cancelled"
            raise LeaseHeld(message, "run the command again")
    state = seal_draft(runs, run_id, draft, remote, facts, trusted=is_trusted(opened))
    unfinished = Oid(runs.ledger.flag(parent_id, UNFINISHED))
    if unfinished and step is None and repo.objects.exists(unfinished):
        runs.ledger.set_flag(run_id, UNFINISHED, pin(repo, run_id, lambda: unfinished))
        reporter.warning(
            f"what the failed step had written is commit {short(unfinished)}; the fork starts "
            "without it, and `checkout` has it until that step succeeds"
        )
    state = join(runs, state, plan_inputs(draft.plan, _INPUTS) | {"parent": parent_id}, remote)
    if has_own_id:
        skip_look(runs, state)
    if remote and not repeat_effects and not state.head.started:
        try:  # another clone may have forked it at the same time, unseen until now
            check_no_repeat(runs, parent, draft.plan, remote, replacing=replace, but=run_id)
        except Usage:
            cancel(runs, run_id, remote=remote.name)
            raise
    return state


def _footing(forked: Opened, drafting: Drafting) -> Footing:
    """On the run that the forked one builds on, while that can still land; else on the target."""
    runs, state, remote = forked
    stacked = state.head.stacked_on
    below = stacked and find_parent(runs, remote, stacked.run)
    if below and below.head.can_go_on and not is_on_its_target(below):
        footing = footing_on(Opened(runs, below, remote), drafting)
        if stage_of(below) != "working":
            return footing
        # Its change needs the parent's, so it stays where it is until the parent's work is done.
        base = state.head.base
        waiting = RunStacked(below.head.id, "working", base, runs.repo.objects.commit(base).tree)
        return footing._replace(base=base, facts=[waiting])
    name = target_branch(state.plan)
    branch = Branch(runs.repo, remote, name) if name else default_branch(runs.repo, remote)
    draft = draft_on(branch, drafting)
    return Footing(branch, draft, draft.plan.sealed_base, [])


def _check_can_fork(runs: Runs, parent: State, step: str | None) -> None:
    head = parent.head
    if parent.plan.is_external:
        raise Usage(
            f"run {head.id} is driven by its own program, and has no work to carry on",
            "run that program again",
        )
    if step is not None and step not in head.steps:
        raise NotFound(
            f"run {head.id} has no step {step!r}",
            f"{did_you_mean(step, head.steps)}its steps are: {', '.join(head.steps)}",
        )
    if head.outcome == "succeeded" and head.landed and step is None:
        raise Usage(
            f"run {head.id} has landed and succeeded, so it has no work to carry on",
            Hint("to do a step of it again", f"git foundry fork {head.id} --step STEP"),
        )


def _inheritance(
    runs: Runs, parent: State, step: str | None, run_id: str, footing: Footing
) -> list[Fact]:
    repo, (branch, draft, tip, stacking) = runs.repo, footing
    plan = draft.plan
    again = {s.name for s in parent.plan.steps[len(parent.plan.before(step)) :]}
    then = _before_work(runs, parent, again)
    head = then.head
    facts: list[Fact] = [ev.RunForked(parent.head.id), *stacking]
    facts += [MessageSet(parent.head.message)] if parent.head.message else []
    merge, tree = None, repo.objects.commit(tip).tree
    has_landed = head.landed and branch.holds(head.candidate, tip)
    if head.candidate != head.base and not has_landed:
        check_takes_a_change(plan, is_own_work=plan.profile == parent.plan.profile)
        merge = own_change(runs, then).replay(repo, tip)
        wording = wording_of(repo, then)
        wording = reworded(wording, parent.head.message) if parent.head.message else wording
        facts += first_candidate(repo, run_id, tip, draft, merge, wording)
        tree = merge.tree
    builds = ((name, head.steps[name]) for name in builds_in(runs, parent, to_ship_again=True))
    again |= {name for name, done in builds if (done.status, done.made_for) != ("succeeded", tree)}
    work = [s.name for s in plan.steps_of(Work) if s.name in head.steps]
    changed = paths_by_work_step(runs, parent.head.id)
    if _old_values(parent, plan):  # what was built for one version must not go out as another
        again |= {name for name in work if head.steps[name].outputs and name not in changed}
    if head.ignored:
        facts.append(WorkLeftOut(head.ignored))
    for name in (name for name in work if name not in again):
        done = head.steps[name]
        if done.made_for and isinstance(parent.plan.step(name), Work):
            paths = tuple(map(storable, sorted(changed.get(name, ()))[:_PATHS_KEPT]))
            facts.append(WorkSkipped(name, done.outputs, done.made_for, paths))
    # What people asked for, and the work has not answered yet. Tests will speak for themselves.
    for name in (name for name in work if step is None):
        for one in head.steps[name].feedback:
            if one.step is None and one.reason in (None, "reply"):
                facts += returning(plan, [name], "reply", one.text)
        if head.question and head.steps[name].status == "waiting":
            asked = f"You asked this, and have had no answer yet:\n{head.question}"
            facts += returning(plan, [name], "reply", asked)
    if merge and (conflict := head.conflict):
        pairs = zip(conflict.labels[::2], conflict.labels[1::2], strict=True)
        facts += [ConflictMarked(tuple(conflict.paths), pair) for pair in pairs]
        why = f"Conflict marks are left in {some_of(conflict.paths, 100)}. Settle them."
        facts += returning(plan, steps_to_tell(plan, changed, conflict.paths), "conflict", why)
    return facts + (
        conflict_facts(repo, plan, changed, head.base, merge) if merge and merge.conflicts else []
    )


def _old_values(parent: State, plan: Plan) -> dict[str, str]:
    return {k: v[:100] for k, v in parent.plan.values.items() if plan.values.get(k, v) != v}


def _warn_of_old_values(parent: State, plan: Plan, facts: list[Fact], reporter: Reporter) -> None:
    """Nothing says whether the work that changed files has used them."""
    old = _old_values(parent, plan)
    kept = [fact.step for fact in facts if isinstance(fact, WorkSkipped)]
    if old and kept:
        reporter.warning(
            f"the work of {some_of(kept)} is kept, and was done with {some_of(assignments(old))}; "
            f"to do it again, fork with --step {kept[0]}"
        )


def _before_work(runs: Runs, parent: State, steps: set[str]) -> State:
    """The run as it was when one of these steps first began to change the candidate."""
    run_id, work = parent.head.id, steps & {step.name for step in parent.plan.steps_of(Work)}
    for event, state in FOLD.history(run_id, runs.ledger.lines(run_id)) if work else ():
        if isinstance(event.fact, ev.StepStarted) and event.fact.step in work:
            return state
    # A fork that only inherited such a step's work must go back in the run that did it.
    if parent.head.parent and any(parent.head.steps[name].made_for for name in work):
        return _before_work(
            runs, open_run(runs, parent.head.parent, None).state.without_prediction(), steps
        )
    return parent
