from typing import Any

from foundry_git.cli import options
from foundry_git.cli.driving import seal_story
from foundry_git.cli.invocation import Invocation, command
from foundry_git.cli.options import params


@command("seal", example='git foundry seal "Release 2.1" --profile release --remote origin')
@options.sealing
@params
def seal_command(call: Invocation, **sealing_options: Any) -> None:
    """Create a run, as `run` does, but start no step."""
    call.show_run(seal_story(call, **sealing_options))
