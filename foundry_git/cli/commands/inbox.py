import sys
from collections.abc import Sequence
from datetime import UTC, datetime

import click

from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command, say
from foundry_git.model.errors import Hint, Usage
from foundry_git.model.text import age_text, count, one_line
from foundry_git.operations.inbox import Entry, fetch_shared, overview
from foundry_git.operations.values import Run


@command("inbox", example="git foundry inbox\ngit foundry inbox --remote origin --web")
@options.remote("Include the runs that are shared on this Git remote.")
@click.option("--web", is_flag=True, help="Serve it as a page, for you alone, until stopped.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="With --web: the port (default: any free one).",
)
@click.option("--no-open", is_flag=True, help="With --web: print the address, and open nothing.")
def inbox_command(
    call: Invocation, remote: str | None, web: bool, port: int | None, no_open: bool
) -> None:
    """List the runs that need a person, the oldest need first."""
    if web:
        _serve(call, remote, port, open_browser=not no_open)
        return
    if port is not None or no_open:
        raise Usage("--port and --no-open go with --web", Hint(command="git foundry inbox --web"))
    shared = fetch_shared(call.runs, remote, call.reporter)
    found = overview(call.runs, shared, call.reporter, ended=0)
    call.result([one.run for one in found.needs_person], _text(found.needs_person))
    if not found.needs_person and not call.json:
        busy = len(found.running) + len(found.waiting)
        more = f"; {count(busy, 'run')} under way: git foundry list" * bool(busy)
        say(f"no run needs a person{more}", to=sys.stderr)


def _text(entries: Sequence[Entry]) -> str:
    now, blocks = datetime.now(UTC), []
    for run, _, why, since in entries:
        lines = [f"{run.id}: {one_line(run.title)}"]
        lines += [f"  for {age_text((now - since).total_seconds())}: {_cut(one_line(why))}"]
        lines += [f"  look: {look}" for look in [_look(run)] if look]
        blocks.append("\n".join([*lines, f"  next: {run.next}"]))
    return "\n\n".join(blocks)


def _look(run: Run) -> str | None:
    """Where a person learns what they need for the next command."""
    if run.request:
        return f"git foundry review {run.id}"
    if run.needs == "decision":
        return f"git foundry logs {run.id}" if run.steps else None
    return f"git foundry status {run.id}" if run.problem or run.question else None


def _cut(line: str, most: int = 160) -> str:
    return line if len(line) <= most else line[: most - 3] + "..."


def _serve(call: Invocation, remote: str | None, port: int | None, *, open_browser: bool) -> None:
    from foundry_git.web.server import serve

    def announce(url: str) -> None:
        call.result({"url": url}, f"the inbox is at {url}\nCtrl-C stops the page, and no run")
        sys.stdout.flush()

    serve(call.runs, remote=remote, port=port, open_browser=open_browser, announce=announce)
