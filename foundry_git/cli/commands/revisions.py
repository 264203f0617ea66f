"""`artifact` and `overlay`: publishing and reading the revisions of a name."""

import shlex
import sys
from pathlib import Path
from typing import Any, Literal

import click
import msgspec

from foundry_git.base import limits
from foundry_git.base.errors import Hint, Usage
from foundry_git.base.ids import short
from foundry_git.base.text import decode
from foundry_git.cli import display, options
from foundry_git.cli.invocation import Invocation, command, command_group
from foundry_git.cli.options import option
from foundry_git.programs import plumbing
from foundry_git.steering import artifacts
from foundry_git.steering.artifacts import revision_log, save_overlay, set_generation
from foundry_git.store.events import RevisionKind

artifact_command = command_group("artifact", "Publish and read revisions of a named file.")
overlay_command = command_group("overlay", "Save, read, pin and upgrade overlays.")

_file = click.argument("file", type=options.PATH)
_of_a_name = options.together(
    click.argument("name"),
    options.remote(
        "Use the revisions on this Git remote (default: the team's).", "Use those of this clone."
    ),
)
_reading = options.together(
    _of_a_name, option("--revision DIGEST", "This revision, not the latest.")
)
_writing = options.together(
    _of_a_name,
    _file,
    option(
        "--expect DIGEST|none",
        "The revision that must be the latest.",
        required=True,
        callback=options.or_none,
    ),
)


@command("publish", "report report.csv --expect none", group=artifact_command)
@_writing
@option("--run RUN", "Publish as this run, which you control.")
@option("--token N", "With --run: its lease's token.", type=int)
def _publish(
    call: Invocation, name: str, file: Path, expect: str | None, run: str | None, **given: Any
) -> None:
    """Publish a file as the next revision."""
    if ((token := given.pop("token")) is None) != (run is None):
        raise Usage("--run and --token go together", Hint(command="git foundry lease acquire RUN"))
    if run is None:
        revisions = revision_log(call.repo, "artifact", name, **given)
        made = artifacts.publish(revisions, file, expect, call.reporter)
    else:
        remote = call.changing(run, **given)
        made = plumbing.publish_with_token(call.runs, run, token, name, file, expect, remote)
    call.result(made, f"{name}: revision {made.digest}")


def _add_history(group: click.Group, kind: RevisionKind, example: str) -> None:
    @command("history", example, group=group)
    @_of_a_name
    def _(call: Invocation, name: str, **where: Any) -> None:
        """List the revisions, newest first."""
        found = artifacts.history(revision_log(call.repo, kind, name, to_read=True, **where))
        rows = [
            (r.digest, limits.size_text(r.size_bytes), r.run or "-", r.file_name) for r in found
        ]
        call.result(found, display.table(rows))


_add_history(artifact_command, "artifact", "report")
_add_history(overlay_command, "overlay", "codex")


@command("get", "report -o report.csv", group=artifact_command)
@_reading
@option("-o --output F", "Write it here, not to stdout.", type=options.PATH)
def _get(
    call: Invocation, name: str, revision: str | None, output: Path | None, **where: Any
) -> None:
    """Write out a revision's content, checked against its digest."""
    revisions = revision_log(call.repo, "artifact", name, to_read=True, **where)
    if output:
        found = artifacts.save(revisions, revision, output, call.reporter)
        call.result(found, f"{output}: revision {short(found.digest)} of {name}")
        return
    found, chunks = artifacts.content(revisions, revision, call.reporter)
    if call.json:
        call.result(found, "")
    elif sys.stdout.isatty():
        words = ["git", "foundry", "artifact", "get", name, "--revision", short(found.digest)]
        words += ["--remote", where["remote"]] if where["remote"] else []
        words += ["--local"] if where["local"] else []
        hint = Hint("use a pipe, or save it", f"{shlex.join(words)} -o FILE")
        raise Usage("an artifact is not printed on a terminal", hint)
    else:
        sys.stdout.buffer.writelines(chunks)


@command("save", "codex codex.toml --expect none", group=overlay_command)
@_writing
def _save(call: Invocation, name: str, file: Path, expect: str | None, **where: Any) -> None:
    """Save an overlay file as the next revision."""
    made = save_overlay(revision_log(call.repo, "overlay", name, **where), file, expect)
    call.result(made, f"{name}: revision {made.digest}")


@command("show", "codex", group=overlay_command)
@_reading
def _show_overlay(call: Invocation, name: str, revision: str | None, **where: Any) -> None:
    """Print a saved overlay."""
    revisions = revision_log(call.repo, "overlay", name, to_read=True, **where)
    found, chunks = artifacts.content(revisions, revision, call.reporter)
    limits.check_size(name, found.size_bytes, limits.CONFIG_BYTES, "save a smaller overlay")
    data = b"".join(chunks)
    if call.json or sys.stdout.isatty():
        text = decode(data, name)
        call.result(msgspec.to_builtins(found) | {"text": text}, text.removesuffix("\n"))
    else:
        sys.stdout.buffer.write(data)


@command("pin", "codex.toml", group=overlay_command)
@_file
def _pin(call: Invocation, file: Path) -> None:
    """Rewrite an overlay as generation 1, pinned to the profiles at HEAD."""
    _rewrite(call, file, 1)


@command("upgrade", "codex.toml", group=overlay_command)
@_file
def _upgrade(call: Invocation, file: Path) -> None:
    """Rewrite an overlay as generation 2, which follows the committed profiles."""
    _rewrite(call, file, 2)


def _rewrite(call: Invocation, file: Path, generation: Literal[1, 2]) -> None:
    pinned = set_generation(call.repo, file, generation)
    text = f"{file}: generation {generation}" + (f", pinned to {short(pinned)}" if pinned else "")
    call.result({"file": str(file), "generation": generation, "baselineRef": pinned}, text)
