import sys
from pathlib import Path
from typing import Literal

import click

from foundry_git.base import permissions
from foundry_git.base.errors import Usage
from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command, write
from foundry_git.review.logs import report_file
from foundry_git.review.report import render_report
from foundry_git.review.review import review_run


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
                permissions.inherit(path)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as cause:
            hint = "give -o the name of a file in a folder that exists"
            raise Usage(f"cannot write {path}: {cause.strerror}", hint) from None
        call.result(fields | {"path": str(path), "content": None}, f"wrote {path}")
    elif call.json:
        call.result(fields, "")
    else:
        write(content.encode())
