"""Checkpoints emit a request. Only `approve` and `reject` answer one."""

from foundry_git.base.ids import short
from foundry_git.engine.context import Context
from foundry_git.lineage.carried_approvals import why_not_carried
from foundry_git.plan.kinds.checkpoint import (
    Checkpoint,
    CheckpointCarried,
    CheckpointRequested,
    request_for,
)


def run(context: Context, step: Checkpoint) -> None:
    request = request_for(context.state, step)
    context.session.append(CheckpointRequested(request, request.digest))


def carry_if_unchanged(context: Context, step: Checkpoint) -> bool:
    """Record that the earlier approval holds, if the candidate is exactly the approved change."""
    state, done = context.state, context.head.steps[step.name]
    if not (step.carry and done.status == "pending" and done.earlier_approval):
        return False
    approved = done.earlier_approval.request
    if why_not_carried(context.repo, state, step, approved):
        return False
    context.session.append(CheckpointCarried(step.name, approved.digest))
    context.reporter.note(f"{step.name}: the approval of tree {short(approved.tree)} is carried")
    return True
