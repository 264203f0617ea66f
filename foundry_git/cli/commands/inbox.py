import shlex
import sys
from datetime import UTC, datetime

import click

from foundry_git.base.errors import Hint, Usage
from foundry_git.base.text import age_text, one_line
from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command, say
from foundry_git.review.inbox import InboxEntry, inbox
from foundry_git.review.values import Run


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
    """List the runs that need a person, the longest wait first."""
    if web:
        _serve(call, remote, port, open_browser=not no_open)
        return
    if port is not None or no_open:
        raise Usage("--port and --no-open go with --web", Hint(command="git foundry inbox --web"))
    entries = inbox(call.runs, remote, call.reporter)
    call.result([entry.run for entry in entries], "\n\n".join(map(_text, entries)))
    if not entries and not call.json:
        say("no run needs a person; to see them all: git foundry list", to=sys.stderr)


def _text(entry: InboxEntry) -> str:
    run, age = entry.run, age_text((datetime.now(UTC) - entry.since).total_seconds())
    where = f" (on {one_line(entry.remote)})" if entry.remote else ""
    flag = f" --remote {shlex.quote(entry.remote)}" if entry.remote else ""
    lines = [
        f"{run.id}{where}: {one_line(run.title)}",
        f"  for {age}: {_cut(one_line(entry.situation.why))}",
    ]
    lines += [f"  look: git foundry {verb} {run.id}{flag}"] if (verb := _look(run)) else []
    return "\n".join([*lines, f"  next: {run.next}"])


def _look(run: Run) -> str | None:
    """The command that tells a person what they need for the next one."""
    if run.request:
        return "review"
    if run.needs == "decision":
        return "logs" if run.steps else None
    return "status" if run.problem or run.question else None


def _cut(line: str, most: int = 160) -> str:
    return line if len(line) <= most else line[: most - 3] + "..."


def _serve(call: Invocation, remote: str | None, port: int | None, *, open_browser: bool) -> None:
    from foundry_git.web.server import serve

    def announce(url: str) -> None:
        call.result({"url": url}, f"the inbox is at {url}\nCtrl-C stops the page, and no run")
        sys.stdout.flush()

    serve(call.runs, remote=remote, port=port, open_browser=open_browser, announce=announce)
