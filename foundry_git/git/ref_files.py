"""Refs that are kept as files: listing them, and clearing up after a kill or a power cut."""

import glob
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from foundry_git.base import locks, permissions
from foundry_git.base.ids import Oid, digest_of, short

#: `git` holds a ref lock for milliseconds, and no Foundry process can while we hold the guard.
STALE_AFTER_S = 2.0


class RefFiles:
    #: How long to wait for a ref that another process has locked.
    patience_s = 0.5

    def __init__(self, folder: Path, locks_dir: Path) -> None:
        self._dir, self._locks_dir = folder, locks_dir

    def names(self, prefix: str) -> list[str]:
        found = set()
        for folder, _, loose in os.walk(self._dir / prefix):  # first: packing removes these last
            above = os.path.relpath(folder, self._dir)
            found |= {f"{above}/{name}" for name in loose if not name.endswith(".lock")}
        with suppress(FileNotFoundError), (self._dir / "packed-refs").open("rb") as file:
            packed = (os.fsdecode(line).rstrip("\n").partition(" ")[2] for line in file)
            found |= {name for name in packed if name.startswith(prefix)}
        return sorted(found)

    def changed_at(self, name: str) -> float:
        for path in (self._dir / name, self._dir / "packed-refs"):
            with suppress(FileNotFoundError):
                return path.stat().st_mtime
        return time.time()

    def drop(self, names: Sequence[str]) -> None:
        # Deleting a packed ref takes the lock that all of Git's ref deletions share, which a kill
        # would leave behind. So a packed one stays.
        for name in names:
            (self._dir / name).unlink(missing_ok=True)

    def may_be_broken(self, name: str) -> bool:
        return (self._dir / name).is_file()

    def set_aside(self, name: str, folder: Path) -> None:
        with suppress(FileNotFoundError):
            permissions.make_folder(folder)
            kept = folder / f"{name.replace('/', '-')}.{time.time_ns()}"
            kept.write_bytes((self._dir / name).read_bytes())
            (self._dir / name).unlink()

    @contextmanager
    def guard(self, name: str) -> Iterator[None]:
        """Keep other Foundry processes from the ref.

        Meanwhile, a lock file on it is no living Foundry process's.
        """
        path = self._locks_dir / f"ref-{short(digest_of(os.fsencode(name)))}"
        with locks.exclusive(path, f"moving {name}"):
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        yield

    def lock_file(self, name: str) -> Path:
        return self._dir / f"{name}.lock"

    def locked(self, prefix: str) -> list[str]:
        found = glob.glob(f"{prefix}**/*.lock", root_dir=self._dir, recursive=True)
        return [name.removesuffix(".lock") for name in found]

    def clear_lock(self, name: str, only_for: Oid | None) -> bool:
        """Remove the ref's lock file if it is stale; with `only_for`, if it was for that move."""
        path = self.lock_file(name)
        with suppress(FileNotFoundError):
            if not stays_put(path):
                return True
            if only_for and not only_for.encode().startswith(path.read_bytes().strip()):
                return False
            path.unlink()
        return True


def stays_put(lock: Path) -> bool:
    """Wait until the lock is old enough to be stale. False if it is replaced meanwhile."""
    first = lock.stat()
    age_s = max(0.0, time.time() - first.st_mtime)
    for _ in locks.retry_for(STALE_AFTER_S - age_s):
        now = lock.stat()
        if (now.st_ino, now.st_mtime_ns) != (first.st_ino, first.st_mtime_ns):
            return False
    return True
