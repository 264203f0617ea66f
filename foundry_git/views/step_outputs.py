"""The outputs that a person is asked about, with the text of those that are there to be read."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import asdict

from foundry_git.git.repo import Repo
from foundry_git.model import limits
from foundry_git.model.errors import Usage
from foundry_git.model.ids import Oid
from foundry_git.model.kinds.checkpoint import waiting_checkpoint
from foundry_git.model.kinds.publish import Publish
from foundry_git.model.kinds.work import Work
from foundry_git.model.state import State
from foundry_git.model.text import decode
from foundry_git.operations.outputs import list_outputs, recorded
from foundry_git.views.values import Output
from foundry_git.views.warnings import ReviewWarning

_TEXT_BYTES, _ALL_TEXT_BYTES, _MOST_TEXTS = 32 * limits.KIB, 256 * limits.KIB, 100


def outputs_to_review(repo: Repo, state: State) -> list[Output]:
    """Every step's. Work steps' have their text, and so have any that the checkpoint covers."""
    checkpoint, found = waiting_checkpoint(state), []
    covered = checkpoint and checkpoint.covers == "outputs" and state.plan.before(checkpoint.name)
    to_read = {step.name for step in covered or state.plan.steps_of(Work)}
    left_bytes, left = _ALL_TEXT_BYTES, _MOST_TEXTS
    for one in list_outputs(repo, state):
        text = None
        if one.step in to_read and left and one.size_bytes <= min(_TEXT_BYTES, left_bytes):
            left_bytes, left = left_bytes - one.size_bytes, left - 1
            with suppress(Usage):
                text = decode(repo.objects.read(Oid(one.oid)), one.path)
        found.append(Output(**asdict(one), text=None if text and "\0" in text else text))
    return found


def about_publishing(repo: Repo, state: State) -> Iterator[ReviewWarning]:
    """So that nobody signs a release that will stop at its publish step."""
    head, items = state.head, []
    for step in state.plan.steps_of(Publish) if head.can_go_on else ():
        if head.has_succeeded(step.producer) and not head.has_succeeded(step.name):
            written = recorded(repo, state, step.producer)
            items += [f"{step.name}: {why}"] if (why := step.why_no_file(written)) else []
    if items:
        yield ReviewWarning("no-file-to-publish", "Publish steps will fail", tuple(items))
