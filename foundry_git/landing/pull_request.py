"""Runs that land by pull request: noticing the merge, and changing one that is still open."""

from foundry_git.base.errors import Hint, Usage
from foundry_git.base.ids import Oid, short
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.lineage.commits import holds_change
from foundry_git.plan.kinds.land import has_open_pull_request, land_step
from foundry_git.plan.schedule import resume_command
from foundry_git.plan.state import State
from foundry_git.sharing.branches import Branch


def find_merge(repo: Repo, remote: Remote | None, state: State) -> Oid | None:
    """Return the earliest commit on the `mergedInto` branch's own line that holds the change."""
    head, step = state.head, land_step(state.plan)
    assert step and step.merged_into
    branch = Branch(repo, remote, step.merged_into)
    tip = branch.tip()
    if tip is None:
        return None
    has_base = branch.holds(head.base, tip)  # not if the branch was rewritten
    if head.candidate == head.base:
        return head.candidate if has_base else None
    # The base may show through a merged side branch while the line itself is still cut short.
    line = branch.line_since(head.base, tip)
    if repo.is_ancestor(head.candidate, tip):
        later = repo.git.text("rev-list", "--ancestry-path", f"{head.candidate}..{tip}").split()
        holders = {head.candidate, *later}
        return next(oid for oid in line if oid in holders)
    # A squash or a rebase made a new commit, which must touch what the candidate touches.
    paths = [f":(literal){path}" for path in repo.changed_paths(head.base, head.candidate)[:100]]
    touching = set(
        repo.git.text("rev-list", "--first-parent", f"{head.base}..{tip}", "--", *paths).split()
    )
    return next((oid for oid in line if oid in touching and holds_change(repo, head, oid)), None)


def check_not_merged(repo: Repo, remote: Remote | None, state: State) -> None:
    """Raise if the run's pull request is merged. Call this before its candidate changes."""
    if has_open_pull_request(state) and (merged := find_merge(repo, remote, state)):
        raise Usage(
            f"the change of run {state.head.id} is merged as {short(merged)}, so its candidate "
            "stays as it is",
            Hint(command=resume_command(state)),
        )
