"""Moving a run's candidate onto its target branch's tip. Nothing of its change is left out."""

from collections.abc import Sequence

from foundry_git.base.errors import ProfileChanged, RefConflict
from foundry_git.base.ids import Oid, short
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import some_of, storable
from foundry_git.git.merge import Replayed
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.landing.candidate_commit import make_candidate
from foundry_git.landing.own_change import own_change
from foundry_git.landing.pull_request import check_not_merged
from foundry_git.landing.returning_work import (
    ChangedPaths,
    builds_to_repeat,
    paths_by_work_step,
    returning,
    steps_to_tell,
)
from foundry_git.lineage.evidence import why_not_recomputed
from foundry_git.lineage.trust import Trust
from foundry_git.plan.candidate import (
    BaseReplaced,
    ConflictMarked,
    PlanRechecked,
    RunRebased,
    for_other_trees,
    profile_changed,
    rebase_refusal,
    reopening,
)
from foundry_git.plan.kinds.land import target_branch
from foundry_git.plan.plan import Plan
from foundry_git.plan.queue import PredictionDropped
from foundry_git.plan.state import State
from foundry_git.profile.policy import same_profile
from foundry_git.sharing.branches import Branch
from foundry_git.sharing.session import Session
from foundry_git.store.events import Fact

PATHS_SHOWN = 100


def target_of(repo: Repo, remote: Remote | None, plan: Plan) -> Branch:
    return Branch(repo, remote, target_branch(plan) or "")


def rebase_run(session: Session, trust: Trust, reporter: Reporter, tip: Oid | None = None) -> bool:
    """Move the base to the target's tip, which may just have been read. False if it is there."""
    repo, state, head = session.repo, session.state, session.head
    if refusal := rebase_refusal(state):
        raise refusal
    branch = target_of(repo, session.remote, state.plan)
    tip = tip or branch.tip()
    if tip == head.base and not (head.waits.prediction or head.waits.parent):
        return False
    restoring = branch.restoring_hint(state.plan_base if head.waits.parent else head.base)
    if tip is None:
        raise RefConflict(f"{branch} is gone; nothing was rebased", restoring)
    check_not_merged(repo, session.remote, state)
    try:
        rechecked = recheck_plan(repo, state, branch, tip)
    except ProfileChanged as error:
        if branch.remote and repo.is_ancestor(tip, head.base):  # the base may be unpushed
            error.hints.append(restoring)
        raise
    trust.chose_base(state, tip)
    move_base(session, reporter, tip, rechecked)
    return True


def move_base(session: Session, reporter: Reporter, base: Oid, then: Sequence[Fact]) -> None:
    """Put the run's own change on `base`, and record `then` along with that."""
    repo, tree = session.repo, session.repo.objects.commit(base).tree
    predicted = session.head.waits.prediction
    if predicted and repo.objects.commit(predicted.base).tree != tree:
        session.append(PredictionDropped())
    state = session.state.as_predicted()
    head = state.head
    session.pin(lambda: base)
    assert head.tree is not None
    if repo.objects.commit(head.base).tree == tree:
        candidate = (
            head.candidate if base == head.base else make_candidate(session, head.tree, base)
        )
        session.append(*reopening(state), BaseReplaced(base, candidate), *then)
        return
    own = own_change(session.runs, state)
    merge = own.replay(repo, base)
    repo.objects.sync_new(merge.tree, tree)
    facts = [RunRebased(base, make_candidate(session, merge.tree, base), merge.tree, None), *then]
    if merge.conflicts:
        changed = paths_by_work_step(session.runs, head.id)
        facts += conflict_facts(repo, state.plan, changed, own.base, merge)
    session.append(*reopening(state), *facts, *builds_to_repeat(session.runs, state))
    how = f"with a conflict in {some_of(merge.conflicts)}" if merge.conflicts else "cleanly"
    reporter.note(f"rebased onto {short(base)} {how}")
    warn_of_other_trees(session.state, reporter)


def recheck_plan(repo: Repo, state: State, branch: Branch, base: Oid) -> list[Fact]:
    """Return the events that the run needs to verify on `base`. Raise if none would do."""
    plan = state.plan
    assert plan.profile is not None
    if branch.holds(state.plan_base, base) and (
        plan.baseline_ref or same_profile(repo, plan.profile, state.plan_base, base)
    ):
        return []
    if why := why_not_recomputed(repo, state, base):
        raise profile_changed(state, f"profile {plan.profile!r} has changed on {branch} ({why})")
    return [PlanRechecked(base)]


def warn_of_other_trees(state: State, reporter: Reporter) -> None:
    for step in for_other_trees(state):
        if step.acts_outside:
            tree = short(state.head.steps[step.name].made_for)
            reporter.warning(
                f"step {step.name!r} was done for tree {tree}. "
                "It is not done again, and is no evidence for the new tree"
            )


def conflict_facts(
    repo: Repo, plan: Plan, changed: ChangedPaths, old_base: Oid, merge: Replayed
) -> list[Fact]:
    paths, old, target = merge.conflicts[:PATHS_SHOWN], merge.labels[1], target_branch(plan)
    literal = [f":(top,literal){path}" for path in paths if path != "."]
    patch = repo.git.text("diff-tree", "-p", old_base, old, "--", *literal)
    feedback = (
        f"{target} has moved, and your change has a conflict with it in: "
        f"{some_of(merge.conflicts, PATHS_SHOWN)}\n"
        "Everything that merged cleanly is in place. Git has marked the disputed lines in those "
        f"files, with the lines of {target} first and yours second. Combine them, and remove "
        "the marks.\nIf a file has no marks, it is binary, or one side deleted or moved it: decide "
        f"what it should be. Your version is `git show {short(old)}:PATH`. If a file's "
        "name now ends in `~` and an id, rename or remove it.\n"
        f"Your change to those files was:\n\n{patch}"
    )
    told = steps_to_tell(plan, changed, merge.conflicts)
    marked = ConflictMarked(tuple(map(storable, paths)), merge.labels)
    return [marked, *returning(plan, told, "conflict", storable(feedback))]
