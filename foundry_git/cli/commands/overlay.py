import sys
from pathlib import Path
from typing import Literal

import msgspec

from foundry_git.base import limits
from foundry_git.base.ids import short
from foundry_git.base.text import decode
from foundry_git.cli import display, options
from foundry_git.cli.invocation import Invocation, command, command_group
from foundry_git.steering import artifacts
from foundry_git.steering.artifacts import save_overlay, set_generation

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
    call.result(
        {"file": str(file), "generation": generation, "baselineRef": pinned},
        f"{file}: generation {generation}" + f", pinned to {short(pinned)}" * bool(pinned),
    )
