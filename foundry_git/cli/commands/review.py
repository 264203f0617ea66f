"""`review`, `report`, `outputs` and `attest`: what a run has made."""

import json
import sys
from pathlib import Path
from typing import Literal

import click
import msgspec

from foundry_git.base import files
from foundry_git.base.errors import Usage
from foundry_git.base.limits import size_text
from foundry_git.base.text import count
from foundry_git.cli import options
from foundry_git.cli.display import table
from foundry_git.cli.invocation import Invocation, command, warn, write
from foundry_git.cli.pager import page_review
from foundry_git.review.attestation import statement
from foundry_git.review.history import report_file
from foundry_git.review.review import copy_outputs, list_outputs, review_run
from foundry_git.review.status import read_run, summarise
from foundry_git.review.text import inline


@command("review", example="git foundry review fix-overflow")
@options.optional_run
@options.remote()
def review_command(call: Invocation, run: str | None, remote: str | None) -> None:
    """Show a run's change, its tests, and what follows approval."""
    review = review_run(call.runs, run, remote)
    if call.json:
        fields = msgspec.to_builtins(review.summary())
        call.result(fields.pop("run") | fields, "")
    else:
        page_review(review, asking=False)


@command(
    "report",
    example="git foundry report fix-overflow -o report.html\n"
    'git foundry report --format markdown >> "$GITHUB_STEP_SUMMARY"',
)
@options.optional_run
@click.option(
    "--format",
    "form",
    type=click.Choice(["html", "markdown"]),
    help="Default: markdown if F ends in .md, or else html.",
)
@click.option("-o", "--output", metavar="F", help="Write to this file, not to stdout.")
@options.remote()
def report_command(
    call: Invocation,
    run: str | None,
    form: Literal["html", "markdown"] | None,
    output: str | None,
    remote: str | None,
) -> None:
    """Write up a run as one HTML page, or as Markdown."""
    from foundry_git.review.report import render_report  # only a report needs Jinja

    path = None if output in (None, "-") else Path(str(output))
    is_markdown = path is not None and path.suffix.lower() in (".md", ".markdown")
    form = form or ("markdown" if is_markdown else "html")
    review = review_run(call.runs, run, remote)
    content = render_report(review, form)
    if output is None and form == "html" and sys.stdout.isatty() and not call.json:
        path = report_file(call.repo, review.head.id)  # a page is of no use on a terminal
    fields = {"id": review.head.id, "format": form, "path": None, "content": content}
    if path:
        try:
            path.write_bytes(content.encode())
            if output is None:
                files.inherit_mode(path)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as cause:
            hint = "give -o the name of a file in a folder that exists"
            raise Usage(f"cannot write {path}: {cause.strerror}", hint) from None
        call.result(fields | {"path": str(path), "content": None}, f"wrote {path}")
    elif call.json:
        call.result(fields, "")
    else:
        write(content.encode())


@command("outputs", example="git foundry outputs v2.1.0 --step build -o dist")
@options.run
@click.option("--step", metavar="S", help="Only those of this step.")
@click.option(
    "-o",
    "--output",
    "folder",
    type=options.PATH,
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
    lines = [table(rows) or (f"{run}: no outputs of {step}" if step else f"{run}: no outputs")]
    if folder is not None:
        copy_outputs(call.repo, state, step, folder)
        if found:
            lines += [f"copied {count(len(found), 'file')} to {folder}"]
    if summary.next:
        lines += [f"next: {summary.next}"]
    call.result(msgspec.to_builtins(summary) | {"outputs": found}, "\n".join(lines))


@command("attest", example="git foundry attest fix-overflow > provenance.json")
@options.run
@options.remote("Fetch the runs and history that it needs from this remote.")
def attest_command(call: Invocation, run: str, remote: str | None) -> None:
    """Print SLSA provenance for a run's commit and artifacts."""
    made = statement(call.runs, run, remote, warn)
    call.result(made, json.dumps(made, indent=2))
