import click

from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.programs import plumbing


@command("finish", example="git foundry finish import-42 --token 1")
@options.run
@options.token
@click.option("--failed", is_flag=True, help="End it as failed.")
def finish_command(call: Invocation, run: str, token: int, failed: bool) -> None:
    """End a run of your own, and release its lease."""
    call.show_run(plumbing.finish_with_token(call.runs, run, token, failed=failed))
