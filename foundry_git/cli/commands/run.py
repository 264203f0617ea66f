"""`run`, `seal`, `fork`, `resume` and `land`: starting runs, and carrying them on."""

import shlex
from itertools import compress
from textwrap import indent
from typing import Any

import click

from foundry_git.base import limits
from foundry_git.base.errors import FoundryError, Hint, Usage
from foundry_git.base.files import read_input
from foundry_git.base.ids import short
from foundry_git.base.text import count, decode, one_line, some_of
from foundry_git.cli import options
from foundry_git.cli.display import run_text, table
from foundry_git.cli.driving import WAITING, drive, show_detached
from foundry_git.cli.invocation import Invocation, command, error_text
from foundry_git.cli.options import option
from foundry_git.git.remote_refs import remembering
from foundry_git.plan.state import State, next_action
from foundry_git.review.situation import situation
from foundry_git.scheduler.detach import land_detached, resume_all_detached
from foundry_git.scheduler.land import land, still_queued
from foundry_git.scheduler.land_preview import preview
from foundry_git.scheduler.resume import Drive, resume_all
from foundry_git.sharing.team import team_remote
from foundry_git.steering.fork import fork
from foundry_git.steering.sealing import StartRequest
from foundry_git.steering.start import seal


@command("run", '"Fix the overflow in the parser" --id fix-overflow')
@options.sealing
@options.params
@options.driving
def run_command(call: Invocation, waiting_ok: bool, **given: Any) -> int:
    """Take a story through the steps of a profile.

    The run starts from the last commit, in a workspace of its own; a shared run that lands starts
    from the remote's tip. When it needs approval, it shows the review and asks. With no terminal,
    it exits with status 3 instead.
    """
    how = _take_driving_options(given)
    how.check_allowed(call.repo)  # before anything is sealed
    with remembering():
        head = _seal(call, **given).head
        call.reporter.note(f"run {head.id}: plan {short(head.plan_digest)} on {short(head.base)}")
        return drive(call, head.id, how, waiting_ok=waiting_ok, is_start=True)


@command("seal", '"Release 2.1" --profile release')
@options.sealing
@options.params
def seal_command(call: Invocation, **given: Any) -> None:
    """Create a run, as `run` does, but start no step."""
    call.show_run(_seal(call, **given))


@command("fork", "fix-overflow --replace", "fix-overflow --step implement")
@options.run
@options.run_id
@option("--step S", "Go back to before this step, and do it again.")
@option("--profile P", "The profile to follow (default: that of RUN).")
@options.overlay
@options.params
@option("--replace", "Cancel RUN.")
@option("--repeat-effects", "Go ahead even if an effect could repeat.")
@options.starting
@options.driving
def fork_command(call: Invocation, run: str, waiting_ok: bool, **given: Any) -> int:
    """Carry a run's work into a new run, under today's profile.

    Finished work is not done again. Tests, approvals and effects are not inherited.
    """
    how = _take_driving_options(given)
    head = fork(call.runs, StartRequest(parent=run, **given), call.reporter).head
    call.reporter.note(
        f"run {head.id}: a fork of {run}, plan {short(head.plan_digest)} on {short(head.base)}"
    )
    return drive(call, head.id, how, waiting_ok=waiting_ok, is_start=True)


def _take_driving_options(given: dict[str, Any]) -> Drive:
    """Take them out of `given`, which then has only those that say what to start."""
    driving = {name: given.pop(name) for name in ("runners", "rebase", "ttl_s")}
    return Drive(remote=given["remote"], keep_rebasing=True, **driving)


def _seal(call: Invocation, story: str | None, story_file: str | None, **given: Any) -> State:
    if story is not None and story_file is not None:
        raise Usage(
            "give one story: as text, or with --story-file",
            Hint(command='git foundry run "what to do"'),
        )
    if story_file is not None:
        path = "/dev/stdin" if story_file == "-" else story_file
        story = decode(read_input(path, limits.STORY_BYTES), story_file)
    return seal(call.runs, StartRequest(story=story, **given), call.reporter)


@command("resume", "fix-overflow", "--all --runner ci")
@options.optional_run
@option("--all", "Resume every run that is idle and needs no person.", to="every")
@options.remote(
    "The Git remote that the run is shared on.",
    "Take no shared run, and start effects whatever a remote has.",
)
@option("--takeover", "Take the lease even if another controller has it.")
@options.wait("Wait this long for another controller's lease to end.")
@option("--out-of-order", "Do the steps after landing even if they are out of turn.")
@options.trust
@option("--trust-plan DIGEST", "Allow the commands that an overlay put in this fetched plan.")
@options.driving
def resume_command(
    call: Invocation, run: str | None, every: bool, waiting_ok: bool, **given: Any
) -> int:
    """Carry a run on from where it stopped. This never approves anything."""
    if (run is not None) == every:
        raise Usage("name one run, or pass --all", Hint("to see the runs", "git foundry inbox"))
    how = Drive(**given)
    if run is not None:
        return drive(call, run, how, waiting_ok=waiting_ok)
    flags = ("--takeover", "--wait DURATION", "--out-of-order")
    for flag in compress(flags, (how.takeover, how.wait_s, how.out_of_order)):
        hint = Hint("name the run", f"git foundry resume RUN {flag}")
        raise Usage(f"{flag.split()[0]} is for one run, and does not go with --all", hint)
    return _drive_all(call, how, waiting_ok=waiting_ok)


def _drive_all(call: Invocation, how: Drive, *, waiting_ok: bool) -> int:
    if call.detach:
        job = resume_all_detached(call.runs, how, call.reporter)
        return show_detached(call, job, "resuming", "no run is ready", waiting_ok=waiting_ok)
    items, lines, failed, waiting = [], [], 0, False
    for run_id, error in resume_all(call.runs, how, call.reporter):
        items.append(fields := _outcome_fields(call, run_id, error))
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


@command("land", "--jobs 4", "--runner ci")
@click.argument("run_ids", metavar="[RUN]...", nargs=-1)
@option("--jobs N", "Runs to test at once (default: one for each core).", type=int)
@options.remote("Land the runs that are shared on this Git remote.", "Take no shared run.")
@options.runners
@option("--dry-run", "Show the order, and which runs could not land.")
@options.trust
@option("--waiting-ok", "Exit 0 if runs are left waiting.")
@options.ttl("How long each run's lease lasts unrenewed, such as 10m.")
@options.detach
def land_command(call: Invocation, run_ids: tuple[str, ...], jobs: int | None, **given: Any) -> int:
    """Land approved runs in order, each tested on the one before.

    Each lands on the exact tree that it was tested on. One that fails or has a conflict is set
    aside for repair, and the others go on. This never approves anything.
    """
    dry_run, waiting_ok = given.pop("dry_run"), given.pop("waiting_ok")
    how = Drive(**given)
    if dry_run:
        fates = preview(call.runs, run_ids, how, call.reporter)
        rows = [(fate.state.head.id, one_line(fate.words)) for fate in fates]
        fields = [call.run_json(fate.state, wouldLand=fate.would_land) for fate in fates]
        call.result(fields, table(rows) or _nothing(call, how))
        return 0
    if call.detach:
        job = land_detached(call.runs, run_ids, how, call.reporter, jobs=jobs)
        idle = "" if job.run_ids else _nothing(call, how)
        return show_detached(call, job, "landing", idle, waiting_ok=waiting_ok)
    landings = land(call.runs, run_ids, how, call.reporter, jobs=jobs)
    items, landed, others = [], [], []
    for run_id, error in landings.items():
        items.append(_outcome_fields(call, run_id, error))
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
    call.result(items, *([*summary, *others] if landings else [_nothing(call, how)]))
    if error := next(filter(None, landings.values()), None):
        return error.exit_status
    return 0 if waiting_ok or len(landed) == len(landings) else WAITING


def _outcome_fields(call: Invocation, run_id: str, error: FoundryError | None) -> dict[str, Any]:
    return {"id": run_id} | call.run_fields(run_id) | (call.error_fields(error) if error else {})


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
    words += ["--remote", how.remote] if how.remote and how.remote != team_remote(call.repo) else []
    return (
        "no approved run is waiting to land, for these runners\n"
        f"next: git foundry land {shlex.join(words)}"
    )
