import click

from foundry_git.base.text import count, one_line
from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.retention.prune import prune


@command("prune", example="git foundry prune --older-than 14d --dry-run")
@click.option(
    "--older-than",
    callback=options.seconds,
    metavar="AGE",
    help="Only runs that ended this long ago.",
)
@click.option(
    "--workspaces",
    is_flag=True,
    help="Remove the idle workspaces of unfinished runs too, as git refs migrate needs.",
)
@click.option("--dry-run", is_flag=True, help="Say what would go, and remove nothing.")
def prune_command(
    call: Invocation, older_than: float | None, workspaces: bool, dry_run: bool
) -> None:
    """Remove idle workspaces and finished runs' logs and saved work, and pack refs.

    Journals and revisions always stay, and so does everything of a run with an effect in doubt.
    So do edits made by hand, and the logs and saved work of a failed run until it is cancelled.
    """
    done = prune(
        call.runs,
        call.reporter,
        older_than_s=older_than or 0,
        dry_run=dry_run,
        workspaces=workspaces,
    )
    verb = "would remove" if dry_run else "removed"
    lines = [f"{verb} {one_line(path)}" for path in (*done.workspaces, *done.saved, *done.logs)]
    for items, noun in ((done.pins, "leftover pin"), (done.lock_files, "lock file")):
        if items:
            lines.append(f"{verb} {count(len(items), noun)}")
    lines += [f"{'would keep' if dry_run else 'kept'} {one_line(path)}" for path in done.kept]
    call.result(done, "\n".join(lines) or "nothing to remove")
