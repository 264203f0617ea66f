"""`overlay`: saving one, and rewriting its file in the other generation."""

from pathlib import Path
from typing import Literal

from foundry_git.config import overlay_pinning
from foundry_git.config.overlay_pinning import check_overlay
from foundry_git.config.resolve import OverlayFile
from foundry_git.git.objects import FILE, Entry
from foundry_git.git.repo import Repo
from foundry_git.model import limits
from foundry_git.model.ids import Oid, parse_digest
from foundry_git.operations.artifacts import as_value
from foundry_git.operations.values import Revision
from foundry_git.store.revisions import RevisionLog
from foundry_git.system import files


def save_overlay(revisions: RevisionLog, path: Path, expected: str | None) -> Revision:

    data = files.read_input(path, limits.CONFIG_BYTES)
    check_overlay(OverlayFile(str(path), data))
    predecessor = None if expected is None else parse_digest("the expected revision", expected)
    record = revisions.describe([data], path.name, expected=predecessor, provenance=None)
    objects = revisions.repo.objects
    return as_value(revisions.publish(record, lambda: Entry(FILE, objects.write_blob(data))))


def set_generation(repo: Repo, path: Path, generation: Literal[1, 2]) -> Oid | None:
    """Returns the commit to which the overlay is now pinned, if it is."""
    before, head = files.read_input(path, limits.CONFIG_BYTES), repo.commit("HEAD")
    change = overlay_pinning.pin if generation == 1 else overlay_pinning.upgrade
    if (after := change(repo, OverlayFile(str(path), before), head)) != before:
        files.write_out(path, after)
    return head if generation == 1 else None
