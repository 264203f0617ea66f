"""Finding the workspaces that a repository made before it was moved.

Git's records of them moved along. A copy has those records too, so a note beside each workspace
says which Git folder made it, in a way that a rename keeps and a copy does not.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from foundry_git.git.repo import Repo
from foundry_git.runner.pool import Slot, slots_in
from foundry_git.system.file_identity import FileIdentity, identify


def claim(repo: Repo, slot: Slot) -> None:
    with suppress(OSError):  # without it, the workspace is not found after a move
        slot.owner_file.write_text(json.dumps([str(repo.common_dir), _identity(repo)]))


def is_claimed(repo: Repo, slot: Slot) -> bool:
    maker = _maker(slot)
    return maker is not None and maker[1].is_same_file(_identity(repo))


def has_lost_its_maker(slot: Slot) -> bool:
    maker = _maker(slot)
    return maker is not None and not maker[0].exists()


def of_other_paths(pool: Path, role: str) -> list[Slot]:
    """List the slots of all the user's repositories but the one whose pool this is."""
    others = (folder for folder in sorted(pool.parent.glob("*/")) if folder != pool)
    return [slot for folder in others for slot in slots_in(folder, role)]


def _maker(slot: Slot) -> tuple[Path, FileIdentity] | None:
    with suppress(OSError, ValueError, TypeError):
        path, identity = json.loads(slot.owner_file.read_bytes())
        return Path(path), FileIdentity(*identity)
    return None


def _identity(repo: Repo) -> FileIdentity:
    descriptor = os.open(repo.common_dir, os.O_RDONLY)
    try:
        return identify(descriptor)
    finally:
        os.close(descriptor)
