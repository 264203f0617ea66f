from typing import Any

from foundry_git.base.ids import short
from foundry_git.cli import options
from foundry_git.cli.driving import drive, seal_story
from foundry_git.cli.invocation import Invocation, command
from foundry_git.cli.options import params
from foundry_git.scheduler.resume import Drive


@command("run", example='git foundry run "Fix the overflow in the parser" --id fix-overflow')
@options.sealing
@params
@options.driving
def run_command(
    call: Invocation,
    runners: tuple[str, ...],
    rebase: bool,
    waiting_ok: bool,
    ttl_s: float | None,
    **sealing_options: Any,
) -> int:
    """Take a story through the steps of a profile.

    The run starts from the last commit, in a workspace of its own. When it needs approval, it
    shows the review and asks. With no terminal, it exits with status 3 instead.
    """
    how = Drive(
        runners=runners,
        ttl_s=ttl_s,
        rebase=rebase,
        keep_rebasing=True,
        remote=sealing_options["remote"],
    )
    how.check_allowed(call.repo)  # before anything is sealed
    head = seal_story(call, **sealing_options).head
    call.reporter.note(f"run {head.id}: plan {short(head.plan_digest)} on {short(head.base)}")
    return drive(call, head.id, how, waiting_ok=waiting_ok)
