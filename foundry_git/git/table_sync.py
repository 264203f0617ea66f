"""Finishing Git's sync of a reftable.

Git 2.56 syncs a new table before it writes the table's footer, and does not sync the folder. A
table that has lost its footer in a power cut makes every ref of the repository unreadable.
"""

from contextlib import suppress
from pathlib import Path

from foundry_git.base import files

#: By folder. A table never changes, and its name is never used again.
_synced: dict[Path, set[str]] = {}


def sync_tables(folder: Path) -> None:
    tables = {path.name for path in folder.glob("*.ref")}
    if new := tables - _synced.get(folder, set()):
        for name in new:
            with suppress(FileNotFoundError):  # another `git` has merged it into a later one
                files.sync(folder / name)
        files.sync(folder)
        _synced[folder] = tables
