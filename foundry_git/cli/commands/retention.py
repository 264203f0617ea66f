"""`prune`, `archive` and `forget`: keeping the store small."""

import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click
import msgspec

from foundry_git.base.errors import Usage
from foundry_git.base.text import count, one_line, some_of
from foundry_git.cli import display, options
from foundry_git.cli.approval_prompt import can_ask
from foundry_git.cli.invocation import Invocation, command, say
from foundry_git.retention.archive import Archival, archive
from foundry_git.retention.forget import Forgotten, forget
from foundry_git.retention.prune import prune


@command("prune", example="git foundry prune --older-than 14d --dry-run")
@options.duration(
    "--older-than", "older_than_s", "Only runs that ended this long ago.", metavar="AGE"
)
@click.option(
    "--workspaces",
    is_flag=True,
    help="Remove the idle workspaces of unfinished runs too, as git refs migrate needs.",
)
@click.option("--dry-run", is_flag=True, help="Say what would go, and remove nothing.")
def prune_command(
    call: Invocation, older_than_s: float | None, dry_run: bool, workspaces: bool
) -> None:
    """Remove idle workspaces and finished runs' logs and saved work, and pack refs.

    Journals and revisions always stay, and so does everything of a run with an effect in doubt.
    So do edits made by hand, and the logs and saved work of a failed run until it is cancelled.
    """
    done = prune(
        call.runs,
        call.reporter,
        older_than_s=older_than_s or 0,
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


@command(
    "archive",
    example="git foundry archive --older-than 30d --remote origin\n"
    "git foundry archive fix-overflow --bundle fix-overflow.bundle",
)
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@options.duration(
    "--older-than",
    "older_than_s",
    "Every run that ended this long ago, unless it failed.",
    metavar="AGE",
)
@options.remote("Take this remote's runs too, fetched or not.")
@click.option("--bundle", metavar="FILE", help="First save the whole runs in this Git bundle.")
@click.option("--dry-run", is_flag=True, help="Say what would be archived, and change nothing.")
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
    shown = [display.first_lines(reasons), *(lines or ["nothing to archive"])]
    call.result(done, "\n".join(filter(None, shown)))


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


@command("forget", example="git foundry forget fix-overflow --yes")
@click.argument("run")
@options.remote("Take it from this remote too.")
@click.option("--yes", is_flag=True, help="Do not ask.")
def forget_command(call: Invocation, run: str, remote: str | None, yes: bool) -> None:
    """Take a finished run out for good, evidence and all.

    It goes from this clone and from the remote that decides for it. Its commits no longer verify,
    and its id stays taken. If it held a secret, change that secret too.
    """
    done = forget(
        call.runs,
        run,
        call.reporter,
        remote_name=remote,
        confirm=(lambda _: None) if yes else partial(_confirm_forgetting, call),
    )
    call.result(done, f"forgot {run}, {_places(done)}\n{_out_of_reach(done)}")


def _confirm_forgetting(call: Invocation, plan: Forgotten) -> None:
    what = f"this takes run {plan.id} out for good, {_places(plan)}; its commits will not verify"
    if not can_ask(call):
        raise Usage(f"{what}\nnothing was changed", "to go on, add --yes")
    say(f"{what}\n{_out_of_reach(plan)}", to=sys.stdout)
    try:
        answer = input("Type the run's id to go on: ").strip()
    except UnicodeDecodeError:
        answer = ""
    except EOFError:
        say("", to=sys.stdout)  # the terminal has not ended the question's line
        answer = ""
    if answer != plan.id:
        raise Usage("that is not the run's id; nothing was changed", "run the command again")


def _places(done: Forgotten) -> str:
    return " and on ".join(["here", *done.remotes])


def _out_of_reach(done: Forgotten) -> str:
    return "\n  ".join(["out of reach:", *done.out_of_reach])
