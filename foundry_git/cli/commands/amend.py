import click

from foundry_git.base.ids import short
from foundry_git.cli import options
from foundry_git.cli.driving import after_decision
from foundry_git.cli.invocation import Invocation, command
from foundry_git.steering.amend import amend


@command(
    "amend",
    example="git foundry amend fix-overflow --resume\n"
    'git foundry amend fix-overflow -m "fix: overflow"',
)
@options.run
@click.option(
    "--from", "source", metavar="REV|DIR", help="A commit, or a checkout (default: the run's)."
)
@click.option("-m", "--message", metavar="TEXT", help="Replace the commit message.")
@options.resume
@options.remote()
def amend_command(
    call: Invocation,
    run: str,
    source: str | None,
    message: str | None,
    resume: bool,
    remote: str | None,
) -> int:
    """Take a hand edit, or a new commit message, into a run.

    After an edit, the tests run again and approval is asked again. A new message repeats nothing.
    """
    state = amend(
        call.runs, run, source=source, message=message, remote=remote, reporter=call.reporter
    )
    return after_decision(
        call, state, f"the candidate is {short(state.head.candidate)}", remote, then_resume=resume
    )
