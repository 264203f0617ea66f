"""A private copy of a ledger, for a user who may read it but not write it."""

import os
import time
from contextlib import closing
from pathlib import Path

import apsw

from foundry_git.model.errors import StoreBusy
from foundry_git.system import locks

_FRESH_FOR_S = 1.0


class LedgerCopy:
    def __init__(self, path: Path) -> None:
        self._path, self._wal = path, Path(f"{path}-wal")
        self._stamp, self._checked_at = self._stamp_now(), time.monotonic()

    def is_stale(self) -> bool:
        """Whether the ledger has changed. It is asked at most once a second."""
        if time.monotonic() < self._checked_at + _FRESH_FOR_S:
            return False
        self._checked_at = time.monotonic()
        return self._stamp_now() != self._stamp

    def take(self) -> apsw.Connection:
        """A temporary database with what the ledger holds now; empty if there is no ledger."""
        for _ in locks.retry_for(locks.BUSY_TIMEOUT_S):
            self._stamp, copy = self._stamp_now(), apsw.Connection("")
            # SQLite's locks are in the files beside the ledger, which exist only while it is in
            # use and which this user cannot make. Without them, check that nobody wrote meanwhile.
            is_in_use = self._stamp[1] is not None
            try:
                if self._stamp[0]:
                    self._read_into(copy, "mode=ro" if is_in_use else "immutable=1")
            except apsw.Error:
                if self._stamp_now() == self._stamp:
                    raise
                continue
            if is_in_use or self._stamp_now() == self._stamp:
                self._checked_at = time.monotonic()
                return copy
        raise StoreBusy(f"{self._path} keeps changing", "run the command again")

    def _read_into(self, copy: apsw.Connection, how: str) -> None:
        uri = f"{self._path.absolute().as_uri()}?{how}"
        flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
        with closing(apsw.Connection(uri, flags=flags)) as ledger:
            ledger.set_busy_timeout(int(locks.BUSY_TIMEOUT_S * 1000))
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
