"""`run`, `seal` and `fork`: starting a run of a profile."""

from typing import Any

import click

from foundry_git.base import limits
from foundry_git.base.errors import Hint, Usage
from foundry_git.base.files import read_input
from foundry_git.base.ids import short
from foundry_git.base.text import decode
from foundry_git.cli import options
from foundry_git.cli.driving import drive
from foundry_git.cli.invocation import Invocation, command
from foundry_git.plan.state import State
from foundry_git.scheduler.resume import Drive
from foundry_git.steering.fork import fork
from foundry_git.steering.sealing import StartRequest
from foundry_git.steering.start import seal


@command("run", example='git foundry run "Fix the overflow in the parser" --id fix-overflow')
@options.sealing
@options.params
@options.driving
def run_command(call: Invocation, waiting_ok: bool, **given: Any) -> int:
    """Take a story through the steps of a profile.

    The run starts from the last commit, in a workspace of its own. When it needs approval, it
    shows the review and asks. With no terminal, it exits with status 3 instead.
    """
    how = _take_driving_options(given)
    how.check_allowed(call.repo)  # before anything is sealed
    head = _seal(call, **given).head
    call.reporter.note(f"run {head.id}: plan {short(head.plan_digest)} on {short(head.base)}")
    return drive(call, head.id, how, waiting_ok=waiting_ok)


@command("seal", example='git foundry seal "Release 2.1" --profile release --remote origin')
@options.sealing
@options.params
def seal_command(call: Invocation, **given: Any) -> None:
    """Create a run, as `run` does, but start no step."""
    call.show_run(_seal(call, **given))


@command(
    "fork",
    example="git foundry fork fix-overflow --replace\n"
    "git foundry fork fix-overflow --step implement",
)
@options.run
@options.run_id
@click.option("--step", metavar="S", help="Go back to before this step, and do it again.")
@click.option("--profile", metavar="P", help="The profile to follow (default: that of RUN).")
@options.overlay
@options.params
@click.option("--replace", is_flag=True, help="Cancel RUN.")
@click.option("--repeat-effects", is_flag=True, help="Go ahead even if an effect could repeat.")
@options.remote()
@options.local
@options.driving
def fork_command(call: Invocation, run: str, waiting_ok: bool, **given: Any) -> int:
    """Carry a run's work into a new run, under today's profile.

    Finished work is not done again. Tests, approvals and effects are not inherited.
    """
    how = _take_driving_options(given)
    head = fork(call.runs, StartRequest(parent=run, **given), call.reporter).head
    call.reporter.note(
        f"run {head.id}: a fork of {run}, plan {short(head.plan_digest)} on {short(head.base)}"
    )
    return drive(call, head.id, how, waiting_ok=waiting_ok)


def _take_driving_options(given: dict[str, Any]) -> Drive:
    """Take them out of `given`, which then has only those that say what to start."""
    driving = {name: given.pop(name) for name in ("runners", "rebase", "ttl_s")}
    return Drive(remote=given["remote"], keep_rebasing=True, **driving)


def _seal(call: Invocation, story: str | None, story_file: str | None, **given: Any) -> State:
    if story is not None and story_file is not None:
        raise Usage(
            "give one story: as text, or with --story-file",
            Hint(command='git foundry run "what to do"'),
        )
    if story_file is not None:
        path = "/dev/stdin" if story_file == "-" else story_file
        story = decode(read_input(path, limits.STORY_BYTES), story_file)
    return seal(call.runs, StartRequest(story=story, **given), call.reporter)
