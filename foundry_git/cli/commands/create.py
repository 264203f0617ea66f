import click

from foundry_git.base import codec, files, limits
from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.steering.start import create


@command("create", example='git foundry create "Nightly import" --id import-42')
@click.argument("story")
@options.run_id
@click.option("--plan", "plan_file", metavar="F.json", help="Your own plan, as JSON.")
@options.remote("Share the run through this Git remote.")
@options.local
def create_command(
    call: Invocation,
    story: str,
    run_id: str | None,
    plan_file: str | None,
    remote: str | None,
    local: bool,
) -> None:
    """Create a run that your own program drives."""
    plan = (
        None
        if plan_file is None
        else codec.parse_user_json(files.read_text(plan_file, limits.DATA_BYTES), plan_file)
    )
    call.show_run(
        create(call.runs, story, run_id=run_id, plan=plan, remote_name=remote, local=local)
    )
