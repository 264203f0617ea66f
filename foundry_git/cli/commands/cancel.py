from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.steering.cancel import cancel


@command("cancel", example="git foundry cancel fix-overflow")
@options.run
@options.remote()
def cancel_command(call: Invocation, run: str, remote: str | None) -> None:
    """End a run, and stop its step if one is running."""
    call.show_run(cancel(call.runs, run, remote=remote))
