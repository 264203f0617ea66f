"""Removing the lock files that a `git` of Foundry's left when it was killed, and no others.

While such a `git` runs, a note says which locks it can take, when it started and when it was last
known to be running. A lock is taken for its own only if it was written in that time by the same
user, has stayed as it is for a while, and is open in no process.
"""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from foundry_git.base import locks
from foundry_git.git.back_end import Failed

#: `git` holds a lock for milliseconds, so one that is this old has been left behind.
STALE_AFTER_S = 2.0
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
        except BaseException as error:
            watched.was_killed = not isinstance(error, Failed)  # that one is Git's own answer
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
        return _remove_if_stale(found, note.started_ns, last)


def _remove_if_stale(found: Sequence[Path], started_ns: int, note: os.stat_result) -> bool:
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


def stays_put(lock: Path) -> bool:
    """Wait until the lock is old enough to be stale. False if it is replaced meanwhile."""
    first = lock.stat()
    age_s = max(0.0, time.time() - first.st_mtime)
    for _ in locks.retry_for(STALE_AFTER_S - age_s):
        now = lock.stat()
        if (now.st_ino, now.st_mtime_ns) != (first.st_ino, first.st_mtime_ns):
            return False
    return True
