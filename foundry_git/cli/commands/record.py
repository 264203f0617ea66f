import click

from foundry_git.base import codec
from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.programs import plumbing
from foundry_git.sharing.open_run import with_token


@command(
    "record", example="git foundry record import-42 x.rows --token 1 --data '{\"count\": 120}'"
)
@options.run
@click.argument("type")
@options.token
@click.option("--data", default="null", metavar="JSON", help="The event's data.")
def record_command(call: Invocation, run: str, type: str, token: int, data: str) -> None:
    """Add an event of your own. TYPE starts with "x."."""
    fact = plumbing.custom_event(type, codec.parse_user_json(data, "--data"))
    with with_token(call.runs, run, token).flushing() as session:
        event = plumbing.record(session, fact)
    call.result({"seq": event.seq, "type": type, "digest": event.digest}, f"event {event.seq}")
