import click

from foundry_git.cli import options
from foundry_git.cli.driving import after_decision
from foundry_git.cli.invocation import Invocation, command
from foundry_git.steering.reply import reply


@command("reply", example='git foundry reply fix-overflow -m "Keep the old flag" --resume')
@options.run
@click.option("-m", "--message", required=True, metavar="TEXT", help="Text for the work step.")
@options.resume
@options.remote()
def reply_command(
    call: Invocation, run: str, message: str, resume: bool, remote: str | None
) -> int:
    """Answer a work step's question, or guide a failed run."""
    state = reply(call.runs, run, message, remote=remote)
    return after_decision(call, state, "replied", remote, then_resume=resume)
