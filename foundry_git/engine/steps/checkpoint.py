"""Checkpoints emit a request. Only `approve` and `reject` answer one."""

from foundry_git.engine.context import Context
from foundry_git.model import events as ev
from foundry_git.model.plan import Step
from foundry_git.model.progress import request_for


def run(context: Context, step: Step) -> None:
    request = request_for(context.session.state, step)
    context.session.append(ev.CheckpointRequested(request, request.digest))
