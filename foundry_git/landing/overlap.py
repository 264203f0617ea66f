"""Taking runs that change the same file through their repairs one at a time.

If two were repaired on one tip, the first to land would set the other back again. That would cost
an agent's call and an approval for nothing.
"""

from collections.abc import Sequence
from functools import cache, cached_property

from foundry_git.plan.kinds.land import target_branch
from foundry_git.plan.queue import needs_repair, queue_step
from foundry_git.plan.state import State
from foundry_git.runs.runs import Runs


def is_set_back(state: State) -> bool:
    """Return whether the run was in the queue, and is being repaired or must be approved again."""
    head = state.head
    if head.outcome or head.is_fixed or head.blocked_by or not queue_step(state.plan):
        return False
    if head.work.conflict:
        return not head.awaits_edit
    is_again = any(done.earlier_approval and not done.approval for done in head.steps.values())
    return is_again and bool(head.request or head.work.question or needs_repair(state))


class Overlaps:
    """Which runs must wait for which, at one moment."""

    def __init__(self, runs: Runs, *, heeds_others: bool = True) -> None:
        """Without `heeds_others`, as for runs that a person has named, no earlier repair counts."""
        self._runs, self._heeds_others = runs, heeds_others
        self._changed = cache(lambda old, new: frozenset(runs.repo.changed_paths(old, new)))

    def holder_of(self, state: State) -> str | None:
        """Name the run that a queued one waits for, since it could not land on that run's base."""
        for other in self._ahead_of(state):
            from foundry_git.landing.rebase import forecast  # `status` seldom comes this far

            if forecast(self._runs, state, other.head.base).obstacle:
                return other.head.id
        return None

    def to_repair(self, stepped_out: Sequence[State], in_repair: Sequence[State]) -> list[State]:
        """Choose those to repair now: none that another repair would set back again."""
        chosen, later = list[State](), {state.head.id for state in in_repair}
        taken = {path for state in in_repair for path in self._paths(state)}
        for state in stepped_out:
            parent, paths = state.head.waits.parent, self._paths(state)
            is_child = parent and parent.run in later
            if not (is_child or taken & paths or self._ahead_of(state)):
                chosen.append(state)
                taken |= paths
            later.add(state.head.id)
        return chosen

    def _ahead_of(self, state: State) -> list[State]:
        """List the runs that were set back before this one, and change one of its files."""
        if not self._heeds_others or state.head.is_fixed or is_set_back(state):
            return []
        return [
            other
            for other in self._set_back
            if _target(other) == _target(state)
            and other.head.id != state.head.id
            and not (other.head.waits.parent or state.head.waits.parent)  # a stack has its order
            and self._paths(other) & self._paths(state)
        ]

    @cached_property
    def _set_back(self) -> list[State]:
        return list(filter(is_set_back, map(self._runs.ledger.state_of, self._runs.open_heads())))

    def _paths(self, state: State) -> frozenset[str]:
        return self._changed(state.head.base, state.head.candidate)


def _target(state: State) -> tuple[str | None, str | None]:
    return state.head.remote, target_branch(state.plan)
