"""A run's own change, with the hunks that it has in common with the run that it builds on.

A parent may take up one of its child's hunks. That hunk is then in the child's base, and no longer
in its diff. It is still the child's, and must stay if the parent drops it again.
"""

from typing import NamedTuple

from foundry_git.base.ids import Oid
from foundry_git.git.merge import Replayed, replay, replay_clean_files
from foundry_git.git.repo import Repo
from foundry_git.plan.candidate import BaseReplaced, RunRebased
from foundry_git.plan.fold import FOLD
from foundry_git.plan.state import State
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
    """Work out the change from the run's history, up to that state."""
    repo, now = runs.repo, state.without_prediction().head
    if not now.waits.parent:
        return OwnChange(now.base, now.candidate)
    own, tree, candidate = OwnChange(now.base, now.base), None, now.base
    for event, then in FOLD.history(now.id, runs.ledger.lines(now.id)):
        if event.seq > state.head.seq:
            break
        head = then.without_prediction().head
        has_moved = isinstance(event.fact, RunRebased | BaseReplaced)
        if head.work.conflict or (head.tree != tree and not has_moved):
            before = head.candidate if has_moved else candidate
            own = OwnChange(head.base, head.candidate, _bare_base(repo, own, head.base, before))
        tree, candidate = head.tree, head.candidate
    return own


def _bare_base(repo: Repo, own: OwnChange, base: Oid, rebased: Oid) -> Oid | None:
    """Undo the whole of `own` in `rebased`, its form on `base`. None if that gives `base`."""
    if base == own.base:
        return own.bare_base
    if own.candidate == own.base and not own.bare_base:
        return None
    start = own.bare_base or own.base
    bare = replay_clean_files(repo, own.candidate, start, rebased, otherwise=base)
    return None if repo.objects.commit(bare).tree == repo.objects.commit(base).tree else bare
