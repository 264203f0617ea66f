import shlex
from pathlib import Path

import click

from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.steering.checkout import checkout


@command("checkout", example="git foundry checkout fix-overflow ../edit")
@options.run
@click.argument("folder", metavar="[DIR]", type=click.Path(path_type=Path), required=False)
@options.remote()
def checkout_command(call: Invocation, run: str, folder: Path | None, remote: str | None) -> None:
    """Make a worktree of a run's candidate, to edit by hand.

    DIR defaults to a folder beside the repository. `amend` takes the edit back.
    """
    state, path = checkout(call.runs, run, folder, remote=remote, reporter=call.reporter)
    lines = [f"edit: cd {shlex.quote(str(path))}", f"next: git foundry amend {run} --resume"]
    call.result(call.run_fields(state.head.id) | {"path": str(path)}, "\n".join(lines))
