import shlex
from pathlib import Path

import click
import msgspec

from foundry_git.base.errors import Usage
from foundry_git.base.text import count, some_of
from foundry_git.cli import display, options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.retention.archive import Archival, archive


@command(
    "archive",
    example="git foundry archive --older-than 30d --remote origin\n"
    "git foundry archive fix-overflow --bundle fix-overflow.bundle",
)
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option(
    "--older-than",
    callback=options.seconds,
    metavar="AGE",
    help="Every run that ended this long ago, unless it failed.",
)
@options.remote("Take this remote's runs too, fetched or not.")
@click.option("--bundle", metavar="FILE", help="First save the whole runs in this Git bundle.")
@click.option("--dry-run", is_flag=True, help="Say what would be archived, and change nothing.")
def archive_command(
    call: Invocation,
    runs: tuple[str, ...],
    older_than: float | None,
    remote: str | None,
    bundle: str | None,
    dry_run: bool,
) -> None:
    """Keep finished runs' evidence, and drop the rest.

    Their commits still verify and attest, and their ids stay taken. Logs, outputs and discarded
    candidates go, here and on the remote that decides for each run.
    """
    done = archive(
        call.runs,
        runs,
        call.reporter,
        older_than_s=older_than,
        remote_name=remote,
        bundle=None if bundle is None else Path(bundle),
        dry_run=dry_run,
    )
    reasons = [f"{run_id} is left alone: {why}" for run_id, why in done.left_alone.items()]
    if runs and reasons:
        call.fields = msgspec.to_builtins(done)
        raise Usage("\n".join([display.first_lines(reasons), *_lines(done)]))
    lines = [*filter(None, [display.first_lines(reasons)]), *_lines(done)]
    call.result(
        done, "\n".join(lines) if _lines(done) else "\n".join([*lines, "nothing to archive"])
    )


def _lines(done: Archival) -> list[str]:
    lines = []
    if done.archived:
        verb = "would archive" if done.dry_run else "archived"
        lines += [f"{verb} {count(len(done.archived), 'run')}: {some_of(done.archived)}"]
    if done.stubs_removed:
        verb = "would remove" if done.dry_run else "removed"
        lines += [f"{verb} {count(done.stubs_removed, 'stub')}"]
    if done.bundle:
        lines += [f"to read them whole: git clone --mirror {shlex.quote(done.bundle)} saved.git"]
    return lines
