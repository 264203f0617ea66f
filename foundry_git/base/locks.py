"""OS file locks. The kernel frees one when its last holder dies, so no pid is ever trusted."""

import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from foundry_git.base import files
from foundry_git.base.errors import StoreBusy

BUSY_TIMEOUT_S = 30.0
BUSY_HINT = "wake or end the other git foundry process (is it suspended?), then try again"


def retry_for(timeout_s: float) -> Iterator[None]:
    """Yield at once, then after growing pauses, until the time is up."""
    deadline, pause_s = time.monotonic() + timeout_s, 0.001
    yield
    while time.monotonic() < deadline:
        time.sleep(pause_s)
        pause_s = min(pause_s * 2, 0.05)
        yield


def try_lock(path: Path, *, shared: bool = False) -> int | None:
    """Return a descriptor that holds the lock until all its copies close; None if it is taken."""
    descriptor = _open(path)
    # A holder may unlink the file as it leaves, and a lock on a nameless file excludes nobody.
    if _flock(descriptor, shared=shared) and os.fstat(descriptor).st_nlink:
        return descriptor
    os.close(descriptor)
    return None


def is_held(path: Path, *, by_sharers: bool = False) -> bool | None:
    """Tell whether a living process holds the lock; None if there is no such file."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        return not _flock(descriptor, shared=not by_sharers)
    finally:
        os.close(descriptor)


def remove_if_free(path: Path) -> bool:
    if (descriptor := try_lock(path)) is None:
        return False
    try:
        path.unlink()
    finally:
        os.close(descriptor)
    return True


def wait_for_lock(
    path: Path, what: str, *, shared: bool = False, timeout_s: float = BUSY_TIMEOUT_S
) -> int:
    for _ in retry_for(timeout_s):
        if (descriptor := try_lock(path, shared=shared)) is not None:
            return descriptor
    raise StoreBusy(f"another process has been {what} for over {timeout_s:g} s", BUSY_HINT)


@contextmanager
def exclusive(path: Path, what: str, *, timeout_s: float = BUSY_TIMEOUT_S) -> Iterator[int]:
    """Hold the lock for a while, and leave no file behind."""
    descriptor = wait_for_lock(path, what, timeout_s=timeout_s)
    try:
        yield descriptor
    finally:
        try:
            path.unlink(missing_ok=True)
        finally:
            os.close(descriptor)


def _open(path: Path) -> int:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        files.make_folder(path.parent)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except PermissionError:  # another user has only just made it
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    files.inherit_mode(path)
    return descriptor


def _flock(descriptor: int, *, shared: bool) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Turns:
    """One thread at a time for each key, so that no thread acts on another's stale finding."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._locks: WeakValueDictionary[str, threading.RLock] = WeakValueDictionary()

    def take(self, key: str) -> "threading.RLock":
        with self._guard:
            return self._locks.setdefault(key, threading.RLock())
