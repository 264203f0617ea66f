import click

from foundry_git.base.ids import short
from foundry_git.cli import options
from foundry_git.cli.driving import after_decision
from foundry_git.cli.invocation import Invocation, command
from foundry_git.steering.decide import reject


@command("reject", example='git foundry reject fix-overflow --request 3fa9c2e1 -m "Add a test"')
@options.run
@options.request
@click.option("-m", "--message", required=True, metavar="TEXT", help="Feedback for the work step.")
@options.resume
@options.remote()
def reject_command(
    call: Invocation, run: str, request: str, message: str, resume: bool, remote: str | None
) -> int:
    """Reject the request that `review` showed, and say why."""
    state = reject(call.runs, run, request, message, remote=remote)
    return after_decision(call, state, f"rejected {short(request)}", remote, then_resume=resume)
