import click

from foundry_git.base import files, limits
from foundry_git.base.ids import digest_of
from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command, command_group
from foundry_git.programs import plumbing

effect_command = command_group(
    "effect",
    "Reserve outside work before it starts, and complete it after.",
    example="git foundry effect reserve import-42 charge --token 1",
)


@command(
    "reserve", group=effect_command, example="git foundry effect reserve import-42 charge --token 1"
)
@options.run
@click.argument("key")
@options.token
@click.option("--request", metavar="TEXT", help="What the effect is for; it may not change.")
def _reserve(call: Invocation, run: str, key: str, token: int, request: str | None) -> None:
    """Print `reserved` if you should act now, or `completed` if it is done already."""
    _show_effect(call, key, plumbing.reserve_effect(call.runs, run, token, key, request))


@command(
    "complete",
    group=effect_command,
    example="git foundry effect complete import-42 charge --token 1 --result-file receipt.json",
)
@options.run
@click.argument("key")
@options.token
@click.option("--result-file", required=True, metavar="F", help="The result, as UTF-8 text.")
def _complete(call: Invocation, run: str, key: str, token: int, result_file: str) -> None:
    """Record a reserved effect's result."""
    result = files.read_text(result_file, limits.DATA_BYTES)
    plumbing.complete_effect(call.runs, run, token, key, result)
    _show_effect(call, key, result)


def _show_effect(call: Invocation, key: str, result: str | None) -> None:
    state = "reserved" if result is None else "completed"
    digest = None if result is None else digest_of(result.encode())
    call.result({"key": key, "state": state, "resultDigest": digest, "result": result}, state)
