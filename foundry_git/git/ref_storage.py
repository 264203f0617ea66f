"""How refs are stored, as files or in a reftable, and clearing the locks that a kill leaves."""

import glob
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from foundry_git.base import files, locks
from foundry_git.base.errors import StoreIo
from foundry_git.base.ids import Oid, digest_of, short
from foundry_git.git.back_end import Failed, MoveFailed

if TYPE_CHECKING:
    from foundry_git.git.process_back_end import ProcessBackEnd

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
            files.make_folder(folder)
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


# Refs that are kept in a reftable, where one lock covers them all, the user's branches too.
#
# A stale lock therefore stops every Git command that writes, and removing a live one could lose the
# user's update. So Foundry notes the time of each of its writes, and clears only what one that was
# killed has left.


class Reftable:
    patience_s = 5.0

    def __init__(self, folder: Path, locks_dir: Path, back_end: "ProcessBackEnd") -> None:
        self._dir, self._back_end = folder / "reftable", back_end
        self._guard, self._note = locks_dir / "ref-table", locks_dir / "reftable.writing"

    def names(self, prefix: str) -> list[str]:
        return self._back_end.list_refs(prefix)

    def changed_at(self, name: str) -> float:
        return (self._dir / "tables.list").stat().st_mtime

    def drop(self, names: Sequence[str]) -> None:
        with suppress(MoveFailed), self.guard(names[0]), self.writing():
            self._back_end.delete_refs(names)

    def may_be_broken(self, name: str) -> bool:
        return False

    def set_aside(self, name: str, folder: Path) -> None:
        raise AssertionError("a reftable has no file for one ref")

    @contextmanager
    def guard(self, name: str) -> Iterator[None]:
        """Keep every other Foundry process from moving a ref."""
        with locks.exclusive(self._guard, "moving a ref"):
            self._clear_up()
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Leave a note while a write lasts. It stays if this process or its `git` is killed."""
        self._note.touch()
        try:
            yield
        except Failed:
            self._note.unlink()
            raise
        except StoreIo:  # `git` was killed; the user's commands should not wait for our next one
            self._clear_up()
            raise
        self._note.unlink()

    def lock_file(self, name: str) -> Path:
        return self._dir / "tables.list.lock"

    def locked(self, prefix: str) -> list[str]:
        return [prefix] if self.lock_file(prefix).exists() else []

    def clear_lock(self, name: str, only_for: Oid | None) -> bool:
        return False  # `guard` has cleared all that is ours

    def _clear_up(self) -> None:
        try:
            note = self._note.stat()
        except FileNotFoundError:
            return
        # Git also locks the tables that it merges after a write.
        remove_if_stale(list(self._dir.glob("*.lock")), note.st_mtime_ns, note)
        self._note.unlink()


# Removing the lock files that a `git` of Foundry's left when it was killed, and no others.
#
# While such a `git` runs, a note says which locks it can take, when it started and when it was last
# known to be running. A lock is taken for its own only if it was written in that time by the same
# user, has stayed as it is for a while, and is open in no process.

#: A `git` has taken its last lock this long after it was last known to be running.
GRACE_NS = 2 * 10**9
_HEARTBEAT_S = 0.5
#: Any command that writes a ref can leave these. They are patterns, under the common Git folder.
REF_LOCKS = ("packed-refs.lock", "packed-refs.new", "reftable/*.lock")


class _Note(msgspec.Struct):
    started_ns: int
    patterns: Sequence[str]


class Watched:
    #: Set this if `git` was killed. An exception that leaves the block means the same.
    was_killed = False


class StaleLocks:
    def __init__(self, common_dir: Path, locks_dir: Path) -> None:
        self._common_dir, self._notes = common_dir, locks_dir.parent / "running"

    @contextmanager
    def watching(self, *patterns: str) -> Iterator[Watched]:
        """Run one `git` in the block. If it is killed, its locks go now or before the next one."""
        self.clear()
        path, watched, done = self._notes / os.urandom(8).hex(), Watched(), threading.Event()
        descriptor = locks.wait_for_lock(path, "starting git")

        def beat() -> None:
            while not done.wait(_HEARTBEAT_S):
                with suppress(OSError):
                    os.utime(path)

        try:
            # The start is read from the file system, whose clock the locks have too.
            note = _Note(os.fstat(descriptor).st_mtime_ns, patterns)
            os.write(descriptor, msgspec.json.encode(note))
            threading.Thread(target=beat, daemon=True).start()
            yield watched
        except BaseException:
            watched.was_killed = True
            raise
        finally:
            done.set()
            try:
                if not watched.was_killed or self._clear_for(path):
                    path.unlink(missing_ok=True)
            finally:
                os.close(descriptor)

    def clear(self) -> None:
        """Remove what was left by each `git` that was killed along with its Foundry process."""
        try:
            names = os.listdir(self._notes)
        except FileNotFoundError:
            return
        for path in (self._notes / name for name in names):
            if locks.is_held(path) is False and (descriptor := locks.try_lock(path)) is not None:
                try:
                    if self._clear_for(path):
                        path.unlink(missing_ok=True)
                finally:
                    os.close(descriptor)

    def _clear_for(self, path: Path) -> bool:
        """Remove the locks that the note accounts for. False if one may still be in use."""
        try:
            note, last = msgspec.json.decode(path.read_bytes(), type=_Note), path.stat()
        except (FileNotFoundError, msgspec.DecodeError):  # its `git` never started
            return True
        found = [lock for pattern in note.patterns for lock in self._common_dir.glob(pattern)]
        return remove_if_stale(found, note.started_ns, last)


def remove_if_stale(found: Sequence[Path], started_ns: int, note: os.stat_result) -> bool:
    """Remove those that date from the note's time. False if they stay, since one may be in use."""
    left = [lock for lock in found if _is_from(lock, started_ns, note)]
    try:
        if any(map(_may_be_open, left)) or not all(map(stays_put, left)):
            return False
        # A `git` that holds packed-refs.lock has only packed-refs.new open, whenever it wrote that.
        drafts = [one for one in found if one.suffix == ".new"] if left else []
        if any(map(_may_be_open, left + drafts)):
            return False
        for lock in left:
            lock.unlink()
    except FileNotFoundError:  # its holder was alive after all
        return False
    return True


def _is_from(lock: Path, started_ns: int, note: os.stat_result) -> bool:
    try:
        found = lock.stat()
    except FileNotFoundError:
        return False
    is_in_time = started_ns <= found.st_mtime_ns < note.st_mtime_ns + GRACE_NS
    return is_in_time and found.st_uid == note.st_uid


def _may_be_open(lock: Path) -> bool:
    """Return whether a process has it open, as Git has most of the locks that it holds."""
    if not os.path.isdir("/proc/self/fd") or os.geteuid() not in (0, lock.stat().st_uid):
        return True  # there is no telling
    wanted = os.path.realpath(lock)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # it has ended, or is another user's
            for number in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{number}") == wanted:
                        return True
    return False
