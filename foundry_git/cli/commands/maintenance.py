"""Finding and mending damage, and keeping the store small."""

import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click
import msgspec

from foundry_git.base.errors import Hint, Integrity, Usage
from foundry_git.base.text import count, one_line, some_of
from foundry_git.cli import display, options
from foundry_git.cli.invocation import Invocation, command, say
from foundry_git.cli.options import option
from foundry_git.repair.doctor import diagnose, write_bundle
from foundry_git.repair.fsck import fsck
from foundry_git.repair.rebuild import rebuild
from foundry_git.retention.archive import Archival, archive
from foundry_git.retention.forget import Forgotten, forget
from foundry_git.retention.prune import prune

_REPAIR_HINTS = (
    Hint("keep the evidence", "git foundry doctor --bundle evidence.tar.gz"),
    Hint("mend ledger and journals from each other", "git foundry rebuild --from-refs"),
    Hint("a lost or changed Git object can come only from another clone or a backup"),
)


@command("doctor", "", "--try", "--bundle evidence.tar.gz")
@click.option(
    "--try", "trial", is_flag=True, help="Also run the profile's setup and tests, with no agent."
)
@option(
    "--bundle F",
    "Also save the findings, the ledger and all events in a .tar.gz file.",
    type=options.PATH,
)
def doctor_command(call: Invocation, trial: bool, bundle: Path | None) -> int:
    """Check the installation, and name stuck runs.

    It exits 0 whenever it could look, but with --try a problem gives 1. A bundle holds no
    environment, Git configuration, logs or source files; it does hold plans and event data.
    """
    checks = diagnose(lambda: call.repo)
    if bundle:  # before the trial, whose findings quote logs
        write_bundle(bundle, checks, lambda: call.repo, call.reporter)
    if trial:
        from foundry_git.repair.trial import try_profile

        checks += try_profile(call.runs, call.reporter)
    width, lines = max(len(check.name) for check in checks), []
    for check in checks:
        lines += [f"{check.status:7}  {check.name:{width}}  {one_line(check.detail)}"]
        lines += [f"{'':7}  | {line}" for line in (check.output or "").splitlines()]
        lines += [f"{'':7}  {'':{width}}  hint: {hint}" for hint in (check.hint or "").splitlines()]
    if bundle:
        lines += [f"the evidence is in {bundle}; it holds your plans and event data"]
    ok = all(check.status != "problem" for check in checks)
    call.result({"ok": ok, "checks": checks, "bundle": bundle and str(bundle)}, "\n".join(lines))
    return 1 if trial and not ok else 0


@command("fsck", "")
def fsck_command(call: Invocation) -> None:
    """Check every run and revision, and change nothing."""
    report = fsck(call.repo, call.reporter)
    if report.problems:
        call.fields = msgspec.to_builtins(report)
        raise Integrity(
            display.first_lines([problem.message for problem in report.problems]), *_REPAIR_HINTS
        )
    counts = count(report.runs, "run"), count(report.events, "event")
    summary = f"ok: {', '.join(counts)}, {count(report.revisions, 'revision')}"
    if report.archived:
        summary += f", {report.archived:,} archived"
    notes = display.first_lines([f"note: {note.message}" for note in report.notes])
    call.result(report, notes, summary)


@command("rebuild", "", "--from-refs")
@option("--from-refs", "Recompute the ledger from the journals too.")
def rebuild_command(call: Invocation, from_refs: bool) -> None:
    """Recompute each run's cached state from its events.

    A copy of the ledger is kept first. With --from-refs, events come from the journals, followed by
    the valid ones that only the ledger has. A damaged journal is written again from the ledger.
    """
    progress = partial(call.reporter.progress, "rebuilding")
    done = rebuild(call.repo, from_refs=from_refs, progress=progress)
    for fault in done.too_new.values():
        call.reporter.warning(f"{fault.message}; it was left as it is")
    repaired = [{"run": run_id, "action": what} for run_id, what in done.repaired.items()]
    data = {"runs": done.runs, "repaired": repaired, "kept": done.kept and str(done.kept)}
    lines = [
        display.first_lines([f"run {run_id}: {what}" for run_id, what in done.repaired.items()])
    ]
    lines += [f"{count(done.runs, 'run')} checked, {len(repaired)} repaired"]
    if done.kept:
        lines += [f"the ledger as it was is kept in {done.kept}"]
    text = "\n".join(filter(None, lines))
    if done.failed:
        call.fields = data | {"failed": list(done.failed)}
        error = next(iter(done.failed.values()))
        left = [f"{run_id} was not rebuilt: {why.message}" for run_id, why in done.failed.items()]
        error.message = f"{display.first_lines(left)}\n{text}"
        if from_refs and isinstance(error, Integrity):
            advice = "restore those runs from another clone or a backup; to see their damage"
            error.hints = [Hint(advice, "git foundry fsck")]
        raise error
    call.result(data, text)


@command("prune", "--older-than 14d --dry-run")
@options.duration("--older-than AGE", "Only runs that ended this long ago.", absent=0.0)
@option(
    "--workspaces", "Remove the idle workspaces of unfinished runs too, as git refs migrate needs."
)
@option("--dry-run", "Say what would go, and remove nothing.")
def prune_command(call: Invocation, dry_run: bool, **given: Any) -> None:
    """Remove idle workspaces and finished runs' logs and saved work, and pack refs.

    Journals and revisions always stay, and so does everything of a run with an effect in doubt.
    So do edits made by hand, and the logs and saved work of a failed run until it is cancelled.
    """
    done = prune(call.runs, call.reporter, dry_run=dry_run, **given)
    verb = "would remove" if dry_run else "removed"
    lines = [f"{verb} {one_line(path)}" for path in (*done.workspaces, *done.saved, *done.logs)]
    for items, noun in ((done.pins, "leftover pin"), (done.lock_files, "lock file")):
        if items:
            lines.append(f"{verb} {count(len(items), noun)}")
    lines += [f"{'would keep' if dry_run else 'kept'} {one_line(path)}" for path in done.kept]
    call.result(done, "\n".join(lines) or "nothing to remove")


@command("archive", "--older-than 30d --remote origin", "fix-overflow --bundle fix-overflow.bundle")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@options.duration("--older-than AGE", "Your runs that ended this long ago, unless they failed.")
@options.remote("Take everyone's runs on this remote too.", "Leave shared runs alone.")
@option("--bundle FILE", "First save the whole runs in this Git bundle.")
@option("--dry-run", "Say what would be archived, and change nothing.")
def archive_command(
    call: Invocation, runs: tuple[str, ...], remote: str | None, bundle: str | None, **given: Any
) -> None:
    """Keep finished runs' evidence, and drop the rest.

    Their commits still verify and attest, and their ids stay taken. Logs, outputs and discarded
    candidates go, here and on the remote that decides for each run.
    """
    path = None if bundle is None else Path(bundle)
    done = archive(call.runs, runs, call.reporter, remote_name=remote, bundle=path, **given)
    reasons = [f"{run_id} is left alone: {why}" for run_id, why in done.left_alone.items()]
    lines = _archived_lines(done)
    if runs and reasons:
        call.fields = msgspec.to_builtins(done)
        raise Usage("\n".join([display.first_lines(reasons), *lines]))
    call.result(done, display.first_lines(reasons), *(lines or ["nothing to archive"]))


def _archived_lines(done: Archival) -> list[str]:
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


@command("forget", "fix-overflow --yes")
@click.argument("run")
@options.changing("Take it from this remote too.")
@option("--yes", "Do not ask.")
def forget_command(call: Invocation, run: str, remote: str | None, yes: bool) -> None:
    """Take a finished run out for good, evidence and all.

    It goes from this clone and from the remote that decides for it. Its commits no longer verify,
    and its id stays taken. If it held a secret, change that secret too.
    """
    confirm = (lambda _: None) if yes else partial(_confirm_forgetting, call)
    done = forget(call.runs, run, call.reporter, remote_name=remote, confirm=confirm)
    call.result(done, f"forgot {run}, {_places(done)}\n{_out_of_reach(done)}")


def _confirm_forgetting(call: Invocation, plan: Forgotten) -> None:
    what = f"this takes run {plan.id} out for good, {_places(plan)}; its commits will not verify"
    if not call.can_ask:
        raise Usage(f"{what}\nnothing was changed", "to go on, add --yes")
    say(f"{what}\n{_out_of_reach(plan)}", to=sys.stdout)
    if call.ask("Type the run's id to go on: ") != plan.id:
        raise Usage("that is not the run's id; nothing was changed", "run the command again")


def _places(done: Forgotten) -> str:
    return " and on ".join(["here", *done.remotes])


def _out_of_reach(done: Forgotten) -> str:
    return "\n  ".join(["out of reach:", *done.out_of_reach])
