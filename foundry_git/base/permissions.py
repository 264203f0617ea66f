"""Keeping Foundry Home open to the group that shares a repository, whatever a member's umask.

Home gets its mode from `core.sharedRepository`, and the set-group-id bit with it. Everything that
is made in such a folder takes the folder's permissions.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path


def make_folder(path: Path) -> None:
    """Make it, and those above it, unless it is there."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        inherit(path)


def inherit(path: Path) -> None:
    """Give a new file or folder the permissions of the shared folder that it is in."""
    with suppress(PermissionError, FileNotFoundError):  # it is another user's, who has done this
        if (above := path.parent.stat().st_mode) & stat.S_ISGID:
            path.chmod(above & (0o2777 if path.is_dir() else 0o666))


def share_folder(path: Path, *, bits: int, exactly: bool, is_all_ours: bool) -> None:
    """Make the folder, or open one that was made before the repository was shared.

    One that may hold other files than Foundry's is left as it is.
    """
    with suppress(OSError):  # read-only, or another user's; a write reports that itself
        path.mkdir(parents=True, exist_ok=True)
        now = stat.S_IMODE(path.stat().st_mode)
        mode = (0 if exactly else now) | bits | (bits & 0o444) >> 2 | stat.S_ISGID
        if mode == now or (not is_all_ours and os.listdir(path)):
            return
        path.chmod(mode)
        for folder, names, file_names in os.walk(path):
            for child in (Path(folder, name) for name in (*names, *file_names)):
                if not child.is_symlink():
                    inherit(child)


def can_write(path: Path) -> bool:
    """Tell whether it can be changed, or else made."""
    nearest = next(one for one in (path, *path.parents) if os.path.exists(one))
    return os.access(nearest, os.W_OK)
