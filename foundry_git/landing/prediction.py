"""What a run's change would be on another base, and putting it there to be tested ahead."""

from typing import NamedTuple

from foundry_git.base.ids import Oid
from foundry_git.base.text import some_of
from foundry_git.git.repo import Repo
from foundry_git.landing.candidate_commit import make_candidate, wording_of
from foundry_git.landing.own_change import OwnChange
from foundry_git.lineage.carried_approvals import differences
from foundry_git.plan.kinds.checkpoint import change_checkpoints
from foundry_git.plan.kinds.land import land_step
from foundry_git.plan.plan import PROFILES_PATH
from foundry_git.plan.queue import BasePredicted
from foundry_git.plan.state import State
from foundry_git.profile.policy import same_profile
from foundry_git.sharing.session import Session


class Forecast(NamedTuple):
    tree: Oid
    #: Why it would need an agent or a person there, if it would.
    obstacle: str | None


def forecast(
    repo: Repo,
    state: State,
    base: Oid,
    *,
    own: OwnChange | None = None,
    before_asking: bool = False,
) -> Forecast:
    """From the run's own last candidate: an earlier prediction may have absorbed a hunk.

    `own`: its change, which in a stack may be more than that candidate's diff.
    `before_asking`: suppose that the approvals which it lacks are given to that candidate.
    """
    state = state.without_prediction()
    plan, head, land = state.plan, state.head, land_step(state.plan)
    assert head.tree and plan.profile
    if repo.objects.commit(base).tree == repo.objects.commit(head.base).tree:
        is_edited = not before_asking and any(
            differences(repo, plan, (one.request.base, one.request.tree), (head.base, head.tree))
            for done in head.steps.values()
            if not done.approval and (one := done.earlier_approval)
        )
        return Forecast(head.tree, "it has changed since its approval" if is_edited else None)
    tree, conflicts, _ = (own or OwnChange(head.base, head.candidate)).replay(repo, base)
    if conflicts:
        return Forecast(tree, f"it has a conflict in {some_of(conflicts)}")
    has_new_profiles = repo.changed_paths(state.plan_base, base, f":(top){PROFILES_PATH}")
    if has_new_profiles and not (
        plan.baseline_ref or same_profile(repo, plan.profile, state.plan_base, base)
    ):
        return Forecast(tree, "its profile has changed")
    for step in change_checkpoints(plan, before=land.name if land else None):
        if not step.carry:
            return Forecast(tree, f"{step.name!r} has no carry, so it must be approved again")
        done = head.steps[step.name]
        approval = done.approval or (None if before_asking else done.earlier_approval)
        approved = (
            (approval.request.base, approval.request.tree) if approval else (head.base, head.tree)
        )
        if found := differences(repo, plan, approved, (base, tree)):
            return Forecast(tree, f"its approval does not carry ({some_of(found, 2)})")
    return Forecast(tree, None)


def predict(session: Session, ahead: str, base: Oid, tree: Oid) -> None:
    """Make `tree` the candidate for now, on `base`, which is the candidate of run `ahead`."""
    repo, own = session.repo, session.state.without_prediction()
    session.pin(lambda: base)
    repo.objects.sync_new(tree, repo.objects.commit(base).tree)
    candidate = make_candidate(session, tree, base, wording_of(repo, own))
    session.append(BasePredicted(ahead, base, candidate, tree))
