"""A private copy of a ledger, for a user who may read it but not write it."""

import os
import time
from contextlib import closing
from pathlib import Path

import apsw

from foundry_git.base import locks
from foundry_git.base.errors import StoreBusy

_FRESH_FOR_S = 1.0


class LedgerCopy:
    def __init__(self, path: Path) -> None:
        self._path, self._wal, self._shm = path, Path(f"{path}-wal"), Path(f"{path}-shm")
        self._stamp, self._checked_at = self._stamp_now(), time.monotonic()

    def is_stale(self) -> bool:
        """Say whether the ledger has changed. This looks at most once a second."""
        if time.monotonic() < self._checked_at + _FRESH_FOR_S:
            return False
        self._checked_at = time.monotonic()
        return self._stamp_now() != self._stamp

    def take(self) -> apsw.Connection:
        """Copy the ledger into a temporary database, which is empty if there is no ledger."""
        for _ in locks.retry_for(locks.BUSY_TIMEOUT_S):
            self._stamp, copy = self._stamp_now(), apsw.Connection("")
            # SQLite's locks are in the files beside the ledger, which exist only while it is in
            # use and which this user cannot make. Without them, check that nobody wrote meanwhile.
            is_in_use = self._is_in_use()
            try:
                if self._stamp[0]:
                    self._read_into(copy, with_locks=is_in_use)
            except apsw.Error:
                if (self._stamp_now(), self._is_in_use()) == (self._stamp, is_in_use):
                    raise
                continue
            if is_in_use or self._stamp_now() == self._stamp:
                self._checked_at = time.monotonic()
                return copy
        raise StoreBusy(f"{self._path} keeps changing", "run the command again")

    def _is_in_use(self) -> bool:
        return self._stamp[1] is not None and self._shm.exists()

    def _read_into(self, copy: apsw.Connection, *, with_locks: bool) -> None:
        has_wal = self._stamp[1] is not None
        # A backup may bring a WAL without its index, the -shm file. In exclusive mode SQLite builds
        # that index in memory, and `unix-none` grants it the lock, which a reader cannot take.
        is_unindexed = has_wal and not with_locks
        uri = f"{self._path.absolute().as_uri()}?{'mode=ro' if has_wal else 'immutable=1'}"
        flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
        vfs = "unix-none" if is_unindexed else None
        with closing(apsw.Connection(uri, flags=flags, vfs=vfs)) as ledger:
            ledger.set_busy_timeout(int(locks.BUSY_TIMEOUT_S * 1000))
            if is_unindexed:
                ledger.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)  # or it may remove the WAL
                ledger.pragma("locking_mode", "exclusive")
            with copy.backup("main", ledger, "main") as backup:
                backup.step()

    def _stamp_now(self) -> list[tuple[int, int, int] | None]:
        stamps: list[tuple[int, int, int] | None] = []
        for path in (self._path, self._wal):
            try:
                found = os.stat(path)
                stamps.append((found.st_ino, found.st_size, found.st_mtime_ns))
            except FileNotFoundError:
                stamps.append(None)
        return stamps
