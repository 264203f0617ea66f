from pathlib import Path

import click
import msgspec

from foundry_git.base.limits import size_text
from foundry_git.base.text import count
from foundry_git.cli import options
from foundry_git.cli.display import table
from foundry_git.cli.invocation import Invocation, command
from foundry_git.review.outputs import copy_outputs, list_outputs
from foundry_git.review.status import read_run, summarise
from foundry_git.review.text import inline


@command("outputs", example="git foundry outputs v2.1.0 --step build -o dist")
@options.run
@click.option("--step", metavar="S", help="Only those of this step.")
@click.option(
    "-o",
    "--output",
    "folder",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Copy them to DIR/STEP/FILE.",
)
@options.remote()
def outputs_command(
    call: Invocation, run: str, step: str | None, folder: Path | None, remote: str | None
) -> None:
    """List or copy the files that a run's steps have built.

    Each is shown with its SHA-256 digest and its size.
    """
    state = read_run(call.runs, run, remote)
    found, summary = list_outputs(call.repo, state, step), summarise(call.runs, state)
    rows = [(one.sha256, size_text(one.size_bytes), inline(one.name)) for one in found]
    lines = [table(rows) if rows else f"{run}: no outputs" + f" of {step}" * bool(step)]
    if folder is not None:
        copy_outputs(call.repo, state, step, folder)
        lines += [f"copied {count(len(found), 'file')} to {folder}"] * bool(found)
    lines += [f"next: {summary.next}"] * bool(summary.next)
    call.result(msgspec.to_builtins(summary) | {"outputs": found}, "\n".join(lines))
