import sys
from collections.abc import Iterator
from itertools import islice
from typing import get_args

import click

from foundry_git.cli import display, options
from foundry_git.cli.invocation import Invocation, command, say
from foundry_git.review.status import list_runs, stuck_runs, wait_out_leases
from foundry_git.review.values import Run, Status


@command(
    "list",
    example="git foundry list\ngit foundry list --remote origin --runner ci --json",
)
@click.option(
    "--status",
    "statuses",
    type=click.Choice(get_args(Status)),
    metavar="S",
    multiple=True,
    help="Only runs with this status, such as waiting or failed.",
)
@options.remote("List the runs on this Git remote.")
@click.option(
    "--runner",
    "runners",
    metavar="NAME",
    multiple=True,
    help="Only runs that are ready, or stuck, for this runner.",
)
@click.option(
    "--stuck",
    is_flag=True,
    help="Only runs failed, blocked or in doubt; exit 1 if any.",
)
@click.option(
    "--wait",
    "wait_s",
    metavar="DURATION",
    callback=options.seconds,
    help="First wait to see whether each running run's controller is alive.",
)
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    default=100,
    metavar="N",
    help="At most this many (default 100); 0 for all.",
)
def list_command(
    call: Invocation,
    statuses: tuple[str, ...],
    remote: str | None,
    runners: tuple[str, ...],
    stuck: bool,
    wait_s: float | None,
    limit: int,
) -> int:
    """List runs, the latest first."""
    if wait_s:
        wait_out_leases(call.runs, remote, call.reporter, runners=runners, wait_s=wait_s)
    if stuck:
        every = stuck_runs(call.runs, remote, call.reporter, runners=runners)
        found: Iterator[Run] = (run for run in every if not statuses or run.status in statuses)
    else:
        found = list_runs(call.runs, remote, call.reporter, statuses=statuses, runners=runners)
    page = list(islice(found, min(limit, sys.maxsize) or None))
    ways_on = [f"next: {run.next}" for run in page if stuck and run.next]
    call.result(page, "\n".join([display.list_text(page), *ways_on]))
    if next(found, None):
        say(f"these are the latest {limit}; for all of them, add --limit 0", to=sys.stderr)
    elif not page and not call.json:
        first = 'no runs yet; start one with: git foundry run "what to do"'
        say("no such runs" if statuses or runners or remote or stuck else first, to=sys.stderr)
    return 1 if stuck and page else 0
