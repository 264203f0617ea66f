"""`artifact` and `overlay`: publishing and reading the revisions of a name."""

import shlex
import sys
from pathlib import Path
from typing import Literal

import click
import msgspec

from foundry_git.base import limits
from foundry_git.base.errors import Hint, Usage
from foundry_git.base.ids import short
from foundry_git.base.text import decode
from foundry_git.cli import display, options
from foundry_git.cli.invocation import Invocation, command, command_group
from foundry_git.programs import plumbing
from foundry_git.steering import artifacts
from foundry_git.steering.artifacts import save_overlay, set_generation

artifact_command = command_group(
    "artifact",
    "Publish and read revisions of a named file.",
    example="git foundry artifact history wheel",
)


@command(
    "publish",
    group=artifact_command,
    example="git foundry artifact publish report report.csv --expect none",
)
@options.name
@options.file
@options.expected_revision
@click.option("--run", metavar="RUN", help="Publish as this run, which you control.")
@click.option("--token", type=int, metavar="N", help="With --run: its lease's token.")
@options.revisions_remote
def _publish(
    call: Invocation,
    name: str,
    file: Path,
    expect: str | None,
    run: str | None,
    token: int | None,
    remote: str | None,
) -> None:
    """Publish a file as the next revision."""
    if run is not None and token is not None:
        made = plumbing.publish_with_token(call.runs, run, token, name, file, expect, remote)
    elif run is None and token is None:
        revisions = artifacts.revision_log(call.repo, "artifact", name, remote)
        made = artifacts.publish(revisions, file, expect, call.reporter)
    else:
        raise Usage("--run and --token go together", Hint(command="git foundry lease acquire RUN"))
    call.result(made, f"{name}: revision {made.digest}")


@command("history", group=artifact_command, example="git foundry artifact history report")
@options.name
@options.revisions_remote
def _artifact_history(call: Invocation, name: str, remote: str | None) -> None:
    """List the revisions, newest first."""
    found = artifacts.history(artifacts.revision_log(call.repo, "artifact", name, remote))
    call.result(found, display.history_text(found))


@command("get", group=artifact_command, example="git foundry artifact get report -o report.csv")
@options.name
@options.revision
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    metavar="F",
    help="Write it here, not to stdout.",
)
@options.revisions_remote
def _get(
    call: Invocation, name: str, revision: str | None, output: Path | None, remote: str | None
) -> None:
    """Write out a revision's content, checked against its digest."""
    revisions = artifacts.revision_log(call.repo, "artifact", name, remote)
    if output:
        found = artifacts.save(revisions, revision, output, call.reporter)
        call.result(found, f"{output}: revision {short(found.digest)} of {name}")
        return
    found, chunks = artifacts.content(revisions, revision, call.reporter)
    if call.json:
        call.result(found, "")
    elif sys.stdout.isatty():
        words = ["git", "foundry", "artifact", "get", name, "--revision", short(found.digest)]
        words += ["--remote", remote] if remote else []
        hint = Hint("use a pipe, or save it", f"{shlex.join(words)} -o FILE")
        raise Usage("an artifact is not printed on a terminal", hint)
    else:
        sys.stdout.buffer.writelines(chunks)


overlay_command = command_group(
    "overlay", "Save, read, pin and upgrade overlays.", example="git foundry overlay show codex"
)


@command(
    "save", group=overlay_command, example="git foundry overlay save codex codex.toml --expect none"
)
@options.name
@options.file
@options.expected_revision
@options.revisions_remote
def _save(call: Invocation, name: str, file: Path, expect: str | None, remote: str | None) -> None:
    """Save an overlay file as the next revision."""
    revisions = artifacts.revision_log(call.repo, "overlay", name, remote)
    made = save_overlay(revisions, file, expect)
    call.result(made, f"{name}: revision {made.digest}")


@command("show", group=overlay_command, example="git foundry overlay show codex")
@options.name
@options.revision
@options.revisions_remote
def _show_overlay(call: Invocation, name: str, revision: str | None, remote: str | None) -> None:
    """Print a saved overlay."""
    revisions = artifacts.revision_log(call.repo, "overlay", name, remote)
    found, chunks = artifacts.content(revisions, revision, call.reporter)
    limits.check_size(name, found.size_bytes, limits.CONFIG_BYTES, "save a smaller overlay")
    data = b"".join(chunks)
    if call.json or sys.stdout.isatty():
        text = decode(data, name)
        call.result(msgspec.to_builtins(found) | {"text": text}, text.removesuffix("\n"))
    else:
        sys.stdout.buffer.write(data)


@command("history", group=overlay_command, example="git foundry overlay history codex")
@options.name
@options.revisions_remote
def _overlay_history(call: Invocation, name: str, remote: str | None) -> None:
    """List the revisions, newest first."""
    found = artifacts.history(artifacts.revision_log(call.repo, "overlay", name, remote))
    call.result(found, display.history_text(found))


@command("pin", group=overlay_command, example="git foundry overlay pin codex.toml")
@options.file
def _pin(call: Invocation, file: Path) -> None:
    """Rewrite an overlay as generation 1, pinned to the profiles at HEAD."""
    _rewrite(call, file, 1)


@command("upgrade", group=overlay_command, example="git foundry overlay upgrade codex.toml")
@options.file
def _upgrade(call: Invocation, file: Path) -> None:
    """Rewrite an overlay as generation 2, which follows the committed profiles."""
    _rewrite(call, file, 2)


def _rewrite(call: Invocation, file: Path, generation: Literal[1, 2]) -> None:
    pinned = set_generation(call.repo, file, generation)
    text = f"{file}: generation {generation}" + (f", pinned to {short(pinned)}" if pinned else "")
    call.result({"file": str(file), "generation": generation, "baselineRef": pinned}, text)
