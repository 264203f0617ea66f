"""Where a user's workspaces are. The system may purge it, so it holds no work's only copy."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from foundry_git.git.repo import Repo
from foundry_git.model.ids import digest_of, short

#: Programs fail under a folder whose name starts with a dot, and a socket's path must be short.
TEMPORARY = Path("/var/tmp")


def cache_dir() -> Path:
    """Return the folder that holds the workspaces of all the user's repositories."""
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))  # on macOS too
    if not chosen.is_absolute():
        if own := _own_temporary_folder():
            return own
        from platformdirs import user_cache_path

        chosen = user_cache_path()
    return (chosen / "git-foundry").resolve()


def workspaces_dir(repo: Repo) -> Path:
    name = (repo.main_checkout or repo.common_dir).name
    # Spaces, colons and quotes in a path break shebangs, PATH and many a script.
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
    return cache_dir() / f"{name[:12]}-{key_of(repo.common_dir)}"


def key_of(name: Path | str) -> str:
    return short(digest_of(os.fsencode(name)))[:8]


def _own_temporary_folder() -> Path | None:
    """Make it if need be. None if another user could change it, or no program can run there."""
    with suppress(OSError):
        above = TEMPORARY.resolve()
        found = above.stat()
        is_guarded = found.st_mode & stat.S_ISVTX or not found.st_mode & 0o022
        if not is_guarded or found.st_uid not in (0, os.geteuid()):
            return None
        if os.statvfs(above).f_flag & (os.ST_RDONLY | getattr(os, "ST_NOEXEC", 0)):
            return None
        with suppress(FileExistsError):
            (above / f"foundry-{os.geteuid()}").mkdir(mode=0o700)
        found = (folder := above / f"foundry-{os.geteuid()}").lstat()
        is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
        if is_ours and not found.st_mode & 0o022:
            if found.st_mode & 0o077:
                folder.chmod(0o700)
            return folder
    return None
