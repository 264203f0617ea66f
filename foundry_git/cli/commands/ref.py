import click

from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command, command_group
from foundry_git.programs import plumbing

ref_command = command_group(
    "ref",
    "Move a ref on a run's behalf.",
    example="git foundry ref update import-42 refs/tags/v1 HEAD --expect none --token 1",
)


@command(
    "update",
    group=ref_command,
    example="git foundry ref update import-42 refs/tags/v1 HEAD --expect none --token 1",
)
@options.run
@click.argument("ref")
@click.argument("new")
@click.option(
    "--expect",
    required=True,
    metavar="OID|none",
    callback=options.or_none,
    help="Where the ref must be now.",
)
@options.token
def _update(call: Invocation, run: str, ref: str, new: str, expect: str | None, token: int) -> None:
    """Move REF to NEW by compare-and-set. A checkout of it follows."""
    old, target = plumbing.update_ref(call.runs, run, token, ref, new, expect)
    call.result({"ref": ref, "oid": target, "expected": old}, f"{ref}: {target}")
