import shlex
from textwrap import indent
from typing import Any

import click
import msgspec

from foundry_git.base.ids import short
from foundry_git.base.text import count, one_line, some_of
from foundry_git.cli import options
from foundry_git.cli.display import run_text, table
from foundry_git.cli.driving import WAITING, show_detached
from foundry_git.cli.invocation import Invocation, command, error_fields, error_text
from foundry_git.plan.schedule import next_action
from foundry_git.review.situation import situation
from foundry_git.review.status import summarise
from foundry_git.scheduler.detach import land_detached
from foundry_git.scheduler.land import land, still_queued
from foundry_git.scheduler.land_preview import preview
from foundry_git.scheduler.resume import Drive


@command("land", example="git foundry land --jobs 4\ngit foundry land --remote origin --runner ci")
@click.argument("run_ids", metavar="[RUN]...", nargs=-1)
@click.option(
    "--jobs", type=int, metavar="N", help="Runs to test at once (default: one for each core)."
)
@options.remote("Land the runs that are shared on this Git remote.")
@options.runners
@click.option("--dry-run", is_flag=True, help="Show the order, and which runs could not land.")
@options.trust
@click.option("--waiting-ok", is_flag=True, help="Exit 0 if runs are left waiting.")
@options.ttl("How long each run's lease lasts unrenewed, such as 10m.")
@options.detach
def land_command(
    call: Invocation,
    run_ids: tuple[str, ...],
    jobs: int | None,
    dry_run: bool,
    waiting_ok: bool,
    **how_keys: Any,
) -> int:
    """Land approved runs in order, each tested on the one before.

    Each lands on the exact tree that it was tested on. One that fails or has a conflict is set
    aside for repair, and the others go on. This never approves anything.
    """
    how = Drive(**how_keys)
    if dry_run:
        fates = preview(call.runs, run_ids, how, call.reporter)
        rows = [(fate.state.head.id, one_line(fate.words)) for fate in fates]
        fields = [
            msgspec.to_builtins(summarise(call.runs, fate.state)) | {"wouldLand": fate.would_land}
            for fate in fates
        ]
        call.result(fields, table(rows) or _nothing(call, how))
        return 0
    if call.detach:
        job = land_detached(call.runs, run_ids, how, call.reporter, jobs=jobs)
        idle = "" if job.run_ids else _nothing(call, how)
        return show_detached(call, job, "landing", idle, waiting_ok=waiting_ok)
    landings = land(call.runs, run_ids, how, call.reporter, jobs=jobs)
    items, landed, others = [], [], []
    for run_id, error in landings.items():
        items.append(
            {"id": run_id} | call.run_fields(run_id) | (error_fields(error) if error else {})
        )
        state = call.runs.find(run_id)
        if state and state.head.landed:
            landed.append((run_id, short(state.head.candidate), one_line(state.head.title)))
        if error:
            others.append(f"{run_id}: {items[-1].get('status', 'not read')}")
            others.append(indent(error_text(error), "  "))
        elif state and not state.head.outcome:
            headline, _, rest = run_text(situation(call.runs, state)).partition("\n")
            others += [headline, indent(rest, "  ")]
    summary = [f"{len(landed)} of {count(len(landings), 'run')} landed", table(landed, "  ")]
    text = "\n".join(filter(None, (*summary, *others)))
    call.result(items, text if landings else _nothing(call, how))
    if error := next(filter(None, landings.values()), None):
        return error.exit_status
    return 0 if waiting_ok or len(landed) == len(landings) else WAITING


def _nothing(call: Invocation, how: Drive) -> str:
    queued = still_queued(call.runs, how)
    if held := [state.head.id for state in queued if state.head.lease]:
        return (
            f"nothing was landed: another controller has {some_of(held)}\n"
            f"if it has died: git foundry resume {held[0]} --takeover"
        )
    awaited = {next_action(s.plan, s.head).steps[0].runner for s in queued} - set(how.runners)
    if not awaited:
        return "no approved run is waiting to land"
    words = [word for runner in sorted({*how.runners, *awaited}) for word in ("--runner", runner)]
    words += ["--remote", how.remote] if how.remote else []
    return (
        "no approved run is waiting to land, for these runners\n"
        f"next: git foundry land {shlex.join(words)}"
    )
