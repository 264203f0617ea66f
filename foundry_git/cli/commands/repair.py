"""`doctor`, `fsck` and `rebuild`: finding and mending damage."""

from functools import partial
from pathlib import Path

import click
import msgspec

from foundry_git.base.errors import Hint, Integrity
from foundry_git.base.text import count, one_line
from foundry_git.cli import display, options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.repair.doctor import diagnose, write_bundle
from foundry_git.repair.fsck import fsck
from foundry_git.repair.rebuild import rebuild

_REPAIR_HINTS = (
    Hint("keep the evidence", "git foundry doctor --bundle evidence.tar.gz"),
    Hint("mend ledger and journals from each other", "git foundry rebuild --from-refs"),
    Hint("a lost or changed Git object can come only from another clone or a backup"),
)


@command("doctor", example="git foundry doctor\ngit foundry doctor --bundle evidence.tar.gz")
@click.option(
    "--bundle",
    type=options.PATH,
    metavar="F",
    help="Also save the findings, the ledger and all events in a .tar.gz file.",
)
def doctor_command(call: Invocation, bundle: Path | None) -> None:
    """Check the installation, and name stuck runs.

    It exits 0 whenever it could look. A bundle holds no environment, Git configuration, logs or
    source files; it does hold plans and event data.
    """
    checks = diagnose(lambda: call.repo)
    width, lines = max(len(check.name) for check in checks), []
    for check in checks:
        lines += [f"{check.status:7}  {check.name:{width}}  {one_line(check.detail)}"]
        lines += [f"{'':7}  {'':{width}}  hint: {hint}" for hint in (check.hint or "").splitlines()]
    if bundle:
        write_bundle(bundle, checks, lambda: call.repo, call.reporter)
        lines += [f"the evidence is in {bundle}; it holds your plans and event data"]
    ok = all(check.status != "problem" for check in checks)
    call.result({"ok": ok, "checks": checks, "bundle": bundle and str(bundle)}, "\n".join(lines))


@command("fsck", example="git foundry fsck")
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
    call.result(report, "\n".join(filter(None, (notes, summary))))


@command("rebuild", example="git foundry rebuild\ngit foundry rebuild --from-refs")
@click.option("--from-refs", is_flag=True, help="Recompute the ledger from the journals too.")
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
