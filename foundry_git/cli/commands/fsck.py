import msgspec

from foundry_git.base.errors import Hint, Integrity
from foundry_git.base.text import count
from foundry_git.cli import display
from foundry_git.cli.invocation import Invocation, command
from foundry_git.repair.fsck import fsck

_REPAIR_HINTS = (
    Hint("keep the evidence", "git foundry doctor --bundle evidence.tar.gz"),
    Hint("mend ledger and journals from each other", "git foundry rebuild --from-refs"),
    Hint("a lost or changed Git object can come only from another clone or a backup"),
)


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
    summary += f", {report.archived:,} archived" * bool(report.archived)
    notes = display.first_lines([f"note: {note.message}" for note in report.notes])
    call.result(report, "\n".join(filter(None, (notes, summary))))
