"""`land --dry-run`: what the queue would do, if every test passed. Nothing is recorded."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from foundry_git.base.ids import Oid
from foundry_git.base.reporter import Reporter
from foundry_git.git.remote import named_remote
from foundry_git.git.remote_refs import remembering
from foundry_git.git.repo import FOUNDRY_IDENTITY
from foundry_git.landing.rebase import forecast, target_of
from foundry_git.landing.stack import find_parent
from foundry_git.plan.queue import is_on_its_target, needs_repair
from foundry_git.plan.state import State
from foundry_git.review.situation import situation
from foundry_git.runs.runs import Runs
from foundry_git.scheduler.land import queues
from foundry_git.scheduler.resume import Drive
from foundry_git.sharing.branches import Branch
from foundry_git.sharing.remotes import deciding_remote


class Fate(NamedTuple):
    state: State
    words: str
    would_land: bool


@remembering()
def preview(runs: Runs, run_ids: Sequence[str], how: Drive, reporter: Reporter) -> list[Fate]:
    """List the runs in their order, with what would become of each."""
    found = []
    for queue in queues(runs, run_ids, how, reporter):
        head, remote = queue[0].head, named_remote(runs.repo, how.remote)
        if head.remote and remote is None:
            remote = deciding_remote(runs.repo, head, None)
        branch = target_of(runs.repo, remote, queue[0].plan)
        top, ahead = branch.tip(), list[str]()
        for state in queue:
            what, tree = _fate(runs, how, branch, state, top, ahead)
            found.append(Fate(state, what, bool(tree) or state.head.is_fixed))
            if top and tree:
                when = datetime.fromtimestamp(0, UTC)
                top = runs.repo.objects.write_commit(
                    tree, [top], "Preview\n", author=FOUNDRY_IDENTITY, when=when
                )
                ahead.append(state.head.id)
    return found


def _fate(
    runs: Runs, how: Drive, branch: Branch, state: State, top: Oid | None, ahead: list[str]
) -> tuple[str, Oid | None]:
    """Say what would become of the run, and return the tree that it would land."""
    head = state.head
    now = situation(runs, state)
    if now.lease:
        return "is left alone: another controller has it", None
    if not now.is_ready_to_land(how.runners):
        then = f"; next: {now.command}" if now.command else ""
        return f"is left alone: {now.status}{then}", None
    if head.is_fixed:
        return "is finished: it has begun to land", None
    if top is None:
        return f"stops: {branch} is gone", None
    if needs_repair(state):
        return "steps out: it is being repaired", None
    if head.waits.parent and head.waits.parent.run not in ahead:
        parent = find_parent(runs, branch.remote, head.waits.parent.run)
        if not (parent and is_on_its_target(parent)):
            return f"steps out: run {head.waits.parent.run} has not landed", None
    tree, obstacle = forecast(runs, state, top)
    if obstacle:
        return f"steps out: {obstacle}", None
    where = f"after {ahead[-1]}" if ahead else f"on {branch}"
    return f"lands {where}" + ("" if tree == head.tree else ", once it is tested there"), tree
