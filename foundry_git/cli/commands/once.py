"""`once`: running a command one time for a key."""

import sys
from typing import Any

import click
import msgspec

from foundry_git.base.errors import Hint, Usage
from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.plan.once import clean_key, run_id_of
from foundry_git.programs.once import once
from foundry_git.programs.once_command import Command
from foundry_git.review.status import summarise

_EXAMPLE = "git foundry once migrate-0042 --remote origin --wait 10m -- ./migrate.sh 0042"


@command("once", example=_EXAMPLE)
@click.argument("key")
@click.argument("words", metavar="-- COMMAND...", nargs=-1)
@options.remote("Keep the key on this Git remote: once across all clones.")
@click.option("--local", is_flag=True, help="Keep the key here: once in this clone.")
@click.option("--probe", metavar="CMD", help="Exits 0 if it is done, and 10 if not.")
@click.option("--idempotent", is_flag=True, help="Running it again after a failure is harmless.")
@options.wait("Wait this long for a caller who is running it.")
def once_command(
    call: Invocation,
    key: str,
    words: tuple[str, ...],
    probe: str | None,
    idempotent: bool,
    **given: Any,
) -> None:
    """Run a command, unless one has succeeded under that KEY."""
    # Were `--` optional, an unset $KEY would make the command's first word the key.
    if key.startswith("-") and words[:1] == ("--",):
        words = words[1:]
    if not words or sys.argv[-len(words) - 1] != "--":
        raise Usage("give one KEY, then --, then the command", Hint("for example", _EXAMPLE))
    if probe is not None and not probe.strip():
        raise Usage("the probe is empty, and would say that anything is done", "give a command")
    call.run_id = run_id_of(clean_key(key))
    work = Command(words, probe=probe, idempotent=idempotent, keep_stdout=not call.json)
    state, _, ran = once(call.runs, key, work, reporter=call.reporter, **given)
    if not ran:
        when = f"{state.head.updated_at:%Y-%m-%d %H:%M:%S} UTC"
        call.reporter.note(f"{state.head.title}: done, as of {when}; nothing was run")
    call.result(msgspec.to_builtins(summarise(call.runs, state)) | {"ran": ran}, "")
