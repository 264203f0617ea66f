from typing import Any

import click

from foundry_git.base.ids import short
from foundry_git.cli import options
from foundry_git.cli.driving import drive
from foundry_git.cli.invocation import Invocation, command
from foundry_git.cli.options import params
from foundry_git.scheduler.resume import Drive
from foundry_git.steering.fork import fork


@command(
    "fork",
    example="git foundry fork fix-overflow --replace\n"
    "git foundry fork fix-overflow --step implement",
)
@options.run
@options.run_id
@click.option("--step", metavar="S", help="Go back to before this step, and do it again.")
@click.option("--profile", metavar="P", help="The profile to follow (default: that of RUN).")
@click.option("--overlay", metavar="FILE|NAME", help="Adjust the profile with this overlay.")
@params
@click.option("--replace", is_flag=True, help="Cancel RUN.")
@click.option("--repeat-effects", is_flag=True, help="Go ahead even if an effect could repeat.")
@options.remote()
@options.local
@options.driving
def fork_command(
    call: Invocation,
    run: str,
    remote: str | None,
    runners: tuple[str, ...],
    rebase: bool,
    waiting_ok: bool,
    ttl_s: float | None,
    **choices: Any,
) -> int:
    """Carry a run's work into a new run, under today's profile.

    Finished work is not done again. Tests, approvals and effects are not inherited.
    """
    how = Drive(runners=runners, ttl_s=ttl_s, rebase=rebase, keep_rebasing=True, remote=remote)
    head = fork(call.runs, run, remote_name=remote, reporter=call.reporter, **choices).head
    call.reporter.note(
        f"run {head.id}: a fork of {run}, plan {short(head.plan_digest)} on {short(head.base)}"
    )
    return drive(call, head.id, how, waiting_ok=waiting_ok)
