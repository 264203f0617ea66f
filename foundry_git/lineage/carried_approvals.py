"""Whether an approval holds for a rebased candidate. It is worked out each time, never believed."""

from foundry_git.base.errors import FSCK_HINT, GateFailed
from foundry_git.base.ids import Oid, short
from foundry_git.base.text import some_of
from foundry_git.git.repo import Repo
from foundry_git.lineage.exact_merge import inexact_paths
from foundry_git.plan.head import Request
from foundry_git.plan.kinds.checkpoint import Checkpoint, other_outputs
from foundry_git.plan.plan import SIGNERS_PATH, Plan
from foundry_git.plan.state import State
from foundry_git.profile.policy import same_profile


def why_not_carried(repo: Repo, state: State, step: Checkpoint, approved: Request) -> list[str]:
    """List how the candidate differs from what the person approved."""
    head = state.head
    outputs = [f"the outputs of {name} differ" for name in other_outputs(state, step, approved)]
    new = (head.base, head.candidate)
    return differences(repo, state.plan, (approved.base, approved.tree), new) + outputs


def differences(repo: Repo, plan: Plan, old: tuple[Oid, Oid], new: tuple[Oid, Oid]) -> list[str]:
    """List the differences between two changes, each given as its base and its tree."""
    assert plan.profile is not None
    found = []
    if repo.changed_paths(old[0], new[0], ":(top).foundry"):
        if not same_profile(repo, plan.profile, old[0], new[0]):
            found.append(f"profile {plan.profile!r} has changed")
        if repo.changed_paths(old[0], new[0], f":(top){SIGNERS_PATH}"):
            found.append(f"{SIGNERS_PATH} has changed")
    return found + [f"{path}: {why}" for path, why in inexact_paths(repo, *old, *new).items()]


def check_approval(repo: Repo, state: State, step: Checkpoint) -> None:
    """Raise unless the approval is for this change: its base counts as well as its tree."""
    head, done = state.head, state.head.steps[step.name]
    if done.approval is None:
        return
    approved = done.approval.request
    if done.is_carried:
        if found := why_not_carried(repo, state, step, approved):
            why = f"the approval at {step.name!r} does not carry to this tree: {some_of(found)}"
            raise GateFailed(why, FSCK_HINT)
    elif repo.objects.commit(approved.base).tree != repo.objects.commit(head.base).tree:
        raise GateFailed(
            f"{step.name!r} approved this tree on {short(approved.base)}, "
            f"not on {short(head.base)}",
            FSCK_HINT,
        )
