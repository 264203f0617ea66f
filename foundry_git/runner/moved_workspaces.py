"""Finding the workspaces that a repository made before it was moved.

Git's records of them moved along. A copy has those records too, so a note beside each workspace
says which Git folder made it, in a way that a rename keeps and a copy does not.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from foundry_git.git.private_worktree import admins_dir
from foundry_git.git.repo import Repo
from foundry_git.git.worktree import Worktree
from foundry_git.git.worktree_links import linked_admin, listed_checkout
from foundry_git.runner.pool import OWNER_SUFFIX, POOL_NAME, Slot
from foundry_git.system.file_identity import FileIdentity, identify


def claim(repo: Repo, note: Path) -> None:
    with suppress(OSError):  # without it, the workspace is only reported after a move
        note.write_text(json.dumps(_identity(repo)))


def is_claimed(repo: Repo, note: Path) -> bool:
    try:
        maker = FileIdentity(*json.loads(note.read_bytes()))
    except (OSError, ValueError, TypeError):
        return False
    return maker.is_same_file(_identity(repo))


def stranded(repo: Repo, root: Path) -> Iterator[Path]:
    """The workspaces of the run of `root` that are elsewhere, and that no other repository has."""
    for record in sorted(repo.common_dir.glob("worktrees/foundry-*/gitdir")):
        with suppress(OSError):
            path = listed_checkout(record.parent)
            is_elsewhere = path.parent.name == root.name and path.parent != root
            if is_elsewhere and _is_this_users(path.with_suffix(".lock")):
                admin = linked_admin(path)
                if not admin.exists() or admin.samefile(Worktree(repo, path).admin):
                    yield path


def stranded_slots(repo: Repo, pool: Path) -> list[Slot]:
    """Those that it had at other paths, in the same cache as `pool`."""
    notes = sorted(pool.parents[1].glob(f"*/{POOL_NAME}/*{OWNER_SUFFIX}"))
    slots = (Slot(note.with_suffix("")) for note in notes if note.parent != pool)
    ours = (slot for slot in slots if (admins_dir(repo) / slot.path.name).is_dir())
    return [slot for slot in ours if is_claimed(repo, slot.owner_file)]


def _is_this_users(path: Path) -> bool:
    """In a shared repository, each user has workspaces in a cache of their own."""
    return path.is_file() and path.stat().st_uid == os.geteuid()


def _identity(repo: Repo) -> FileIdentity:
    descriptor = os.open(repo.common_dir, os.O_RDONLY)
    try:
        return identify(descriptor)
    finally:
        os.close(descriptor)
