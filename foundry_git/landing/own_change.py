"""A run's own change, and what it would be on another base.

A parent may take up one of its child's hunks. That hunk is then in the child's base, and no longer
in its diff. It is still the child's, and must stay if the parent drops it again.
"""

from typing import NamedTuple

from foundry_git.base.ids import Oid
from foundry_git.base.text import some_of
from foundry_git.git.merge import Replayed, replay, replay_clean_files
from foundry_git.git.repo import Repo
from foundry_git.lineage.carried_approvals import differences
from foundry_git.plan.candidate import BaseReplaced, RunRebased
from foundry_git.plan.fold import FOLD
from foundry_git.plan.kinds.checkpoint import reviews_before_landing
from foundry_git.plan.plan import PROFILES_PATH
from foundry_git.plan.state import State
from foundry_git.profile.policy import same_profile
from foundry_git.runs.runs import Runs


class OwnChange(NamedTuple):
    """The base and the candidate as they were when the run's files were last edited."""

    base: Oid
    candidate: Oid
    #: That base without the hunks that it had taken up by then, if there were any.
    bare_base: Oid | None = None

    def replay(self, repo: Repo, onto: Oid) -> Replayed:
        if self.bare_base:
            onto = replay_clean_files(repo, self.bare_base, self.base, onto, otherwise=onto)
        return replay(repo, base=self.base, candidate=self.candidate, onto=onto)


def own_change(runs: Runs, state: State) -> OwnChange:
    """Work out the change from the run's history up to `state`."""
    repo, now = runs.repo, state.head
    if not now.waits.parent:
        return OwnChange(now.base, now.candidate)
    own, tree, candidate = OwnChange(now.base, now.base), None, now.base
    for event, then in FOLD.history(now.id, runs.ledger.lines(now.id)):
        if event.seq > state.head.seq:
            break
        head = then.head
        has_moved = isinstance(event.fact, RunRebased | BaseReplaced)
        if head.work.conflict or (head.tree != tree and not has_moved):
            before = head.candidate if has_moved else candidate
            own = OwnChange(head.base, head.candidate, _bare_base(repo, own, head.base, before))
        tree, candidate = head.tree, head.candidate
    return own


def _bare_base(repo: Repo, own: OwnChange, base: Oid, rebased: Oid) -> Oid | None:
    """Undo all of `own` in `rebased`, which is `own` on `base`. None if that gives `base`."""
    if base == own.base:
        return own.bare_base
    if own.candidate == own.base and not own.bare_base:
        return None
    start = own.bare_base or own.base
    bare = replay_clean_files(repo, own.candidate, start, rebased, otherwise=base)
    return None if repo.objects.commit(bare).tree == repo.objects.commit(base).tree else bare


class Forecast(NamedTuple):
    tree: Oid
    #: Why it would need an agent or a person there, if it would.
    obstacle: str | None


def forecast(runs: Runs, state: State, base: Oid, *, before_asking: bool = False) -> Forecast:
    """Work out what the run's change would be on `base`, and whether it could land there unaided.

    `before_asking` supposes that its candidate gets the approvals that it still lacks.
    """
    assert not state.head.is_predicted  # a prediction may have absorbed one of the run's hunks
    repo, plan, head = runs.repo, state.plan, state.head
    assert head.tree and plan.profile
    if repo.objects.commit(base).tree == repo.objects.commit(head.base).tree:
        is_edited = not before_asking and any(
            differences(repo, plan, (one.request.base, one.request.tree), (head.base, head.tree))
            for done in head.steps.values()
            if not done.approval and (one := done.earlier_approval)
        )
        return Forecast(head.tree, "it has changed since its approval" if is_edited else None)
    tree, conflicts, _ = own_change(runs, state).replay(repo, base)
    if conflicts:
        return Forecast(tree, f"it has a conflict in {some_of(conflicts)}")
    has_new_profiles = repo.changed_paths(state.plan_base, base, f":(top){PROFILES_PATH}")
    if has_new_profiles and not (
        plan.baseline_ref or same_profile(repo, plan.profile, state.plan_base, base)
    ):
        return Forecast(tree, "its profile has changed")
    for step in reviews_before_landing(plan):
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
