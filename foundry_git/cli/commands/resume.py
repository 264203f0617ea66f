from typing import Any

import click

from foundry_git.base.errors import Hint, Usage
from foundry_git.cli import options
from foundry_git.cli.driving import WAITING, drive, show_detached
from foundry_git.cli.invocation import Invocation, command, error_fields, error_text
from foundry_git.scheduler.detach import resume_all_detached
from foundry_git.scheduler.resume import Drive, resume_all
from foundry_git.sharing.open_run import keep_local


@command(
    "resume",
    example="git foundry resume fix-overflow\ngit foundry resume --all --remote origin --runner ci",
)
@options.optional_run
@click.option(
    "--all", "every", is_flag=True, help="Resume every run that is idle and needs no person."
)
@options.remote("The Git remote that the run is shared on.")
@options.local
@click.option("--takeover", is_flag=True, help="Take the lease even if another controller has it.")
@click.option(
    "--wait",
    "wait_s",
    metavar="DURATION",
    callback=options.seconds,
    help="Wait this long for another controller's lease to end.",
)
@click.option(
    "--out-of-order", is_flag=True, help="Do the steps after landing even if they are out of turn."
)
@options.trust
@click.option(
    "--trust-plan",
    metavar="DIGEST",
    help="Allow the commands that an overlay put in this fetched plan.",
)
@options.driving
def resume_command(
    call: Invocation,
    run: str | None,
    every: bool,
    local: bool,
    waiting_ok: bool,
    runners: tuple[str, ...],
    ttl_s: float | None,
    wait_s: float | None,
    **how_keys: Any,
) -> int:
    """Carry a run on from where it stopped. This never approves anything."""
    if (run is not None) == every:
        raise Usage("name one run, or pass --all", Hint("to see the runs", "git foundry inbox"))
    if every and (how_keys["takeover"] or wait_s):
        flag = "--takeover" if how_keys["takeover"] else "--wait DURATION"
        hint = Hint("name the run", f"git foundry resume RUN {flag}")
        raise Usage("--all skips held runs, so it takes no --takeover or --wait", hint)
    if every and how_keys["out_of_order"]:
        hint = Hint("name the run", "git foundry resume RUN --out-of-order")
        raise Usage("--out-of-order does not go with --all", hint)
    if local and run is None:
        hint = Hint("name the run", "git foundry resume RUN --local")
        raise Usage("--local does not go with --all", hint)
    if local and run is not None:
        keep_local(call.runs, run, how_keys["remote"])
    how = Drive(runners=runners, ttl_s=ttl_s, wait_s=wait_s or 0.0, **how_keys)
    if run is None:
        return _drive_all(call, how, waiting_ok=waiting_ok)
    return drive(call, run, how, waiting_ok=waiting_ok)


def _drive_all(call: Invocation, how: Drive, *, waiting_ok: bool) -> int:
    if call.detach:
        job = resume_all_detached(call.runs, how, call.reporter)
        return show_detached(call, job, "resuming", "no run is ready", waiting_ok=waiting_ok)
    items, lines, failed, waiting = [], [], 0, False
    for run_id, error in resume_all(call.runs, how, call.reporter):
        fields = {"id": run_id} | call.run_fields(run_id)
        items.append(fields | (error_fields(error) if error else {}))
        lines.append(f"{run_id}: {fields.get('status', 'not read')}")
        if error:
            call.reporter.note(f"{run_id}: {error_text(error).splitlines()[0]}")
            lines += [f"  {line}" for line in error_text(error).splitlines()]
            failed = failed or error.exit_status
        elif fields.get("next"):
            lines.append(f"  next: {fields['next']}")
            waiting = True
    call.result(items, "\n".join(lines) or "no run is ready")
    return failed or (WAITING if waiting and not waiting_ok else 0)
