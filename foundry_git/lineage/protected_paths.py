"""The paths that no run may change: `.foundry/`, and those that its profile lists."""

from foundry_git.base.errors import GateFailed, Hint
from foundry_git.base.ids import Oid
from foundry_git.base.text import some_of
from foundry_git.git.repo import Repo
from foundry_git.plan.plan import Plan
from foundry_git.plan.state import State

_ALWAYS_PROTECTED = ":(top,icase).foundry"


def protected_changes(repo: Repo, state: State) -> list[str]:
    return protected_between(repo, state.plan, state.head.base, state.head.candidate)


def protected_between(repo: Repo, plan: Plan, old: Oid, new: Oid) -> list[str]:
    if old == new:
        return []
    # Asked apart, so that no exclusion in `protect` reaches .foundry.
    touched = [] if plan.allow_profile_changes is True else profile_changes_between(repo, old, new)
    if plan.protect:
        touched += repo.changed_paths(old, new, *plan.protect)
    return sorted(set(touched))


def profile_changes_between(repo: Repo, old: Oid, new: Oid) -> list[str]:
    return repo.changed_paths(old, new, _ALWAYS_PROTECTED)


def refuse_protected(repo: Repo, plan: Plan, old: Oid, new: Oid) -> None:
    """Refuse a person's own change if it touches a protected path."""
    if not (touched := protected_between(repo, plan, old, new)):
        return
    hints = ["take those paths out of the change, and run the command again"]
    if plan.allow_profile_changes is not True and profile_changes_between(repo, old, new):
        hints += [
            "a change to .foundry/ takes run --from, with a --profile that has allowProfileChanges"
        ]
    raise GateFailed(
        f"the change touches protected paths: {some_of(touched)}; nothing was recorded", *hints
    )


def check_protected(repo: Repo, state: State) -> None:
    if touched := protected_changes(repo, state):
        raise GateFailed(
            f"the candidate changes protected paths: {some_of(touched)}",
            Hint("see the change", f"git foundry review {state.head.id}"),
            Hint("to take them out by hand", f"git foundry checkout {state.head.id}"),
        )
