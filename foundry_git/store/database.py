"""The SQLite file under the ledger: its schema, its settings and its transactions."""

import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import apsw

from foundry_git.model.errors import (
    FoundryError,
    Hint,
    Integrity,
    SchemaTooNew,
    SqliteFloor,
    StoreBusy,
    StoreIo,
)
from foundry_git.store.ledger_copy import LedgerCopy
from foundry_git.system import failpoints, files, locks, permissions

LEDGER_NAME = "ledger.sqlite3"
SCHEMA_VERSION = 1
SQLITE_FLOOR = (3, 51, 3)  # earlier versions can corrupt a WAL database
REBUILD_COMMAND = "git foundry doctor --bundle evidence.tar.gz && git foundry rebuild --from-refs"
REBUILD_HINT = Hint(command=REBUILD_COMMAND)
LOCAL_DISK_HINT = "keep the ledger on a local disk: git config foundry.home /local/folder"

_PAGE_BYTES, _WAL_PAGES = 2048, 500
_BEGIN = "BEGIN IMMEDIATE; PRAGMA user_version"
_SET_SYNCING = {True: "PRAGMA synchronous = FULL; ", False: "PRAGMA synchronous = NORMAL; "}

_SCHEMA = f"""
CREATE TABLE events (
    run TEXT NOT NULL, seq INTEGER NOT NULL, digest TEXT NOT NULL, line TEXT NOT NULL,
    PRIMARY KEY (run, seq)
) WITHOUT ROWID;

-- Projections. `head` holds the lease and the open reservations; `effects` the completed ones.
CREATE TABLE runs (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, head TEXT NOT NULL);
CREATE TABLE effects (
    run TEXT NOT NULL, key TEXT NOT NULL,
    request_digest TEXT NOT NULL, result_digest TEXT NOT NULL, seq INTEGER NOT NULL,
    PRIMARY KEY (run, key)
) WITHOUT ROWID;

-- What only this clone knows about a run. `local_flags.py` lists the names.
CREATE TABLE marks (
    run TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (run, name)
) WITHOUT ROWID;

PRAGMA user_version = {SCHEMA_VERSION};
"""


def sqlite_version() -> tuple[int, ...]:
    return tuple(int(part) for part in apsw.sqlite_lib_version().split("."))


def check_floor() -> None:
    if sqlite_version() < SQLITE_FLOOR:
        floor = ".".join(map(str, SQLITE_FLOOR))
        raise SqliteFloor(
            f"SQLite {apsw.sqlite_lib_version()} is older than {floor} and can corrupt the ledger",
            f"pip install --upgrade 'apsw>={floor}', whose wheels bring their own SQLite",
        )


class Database:
    """One connection, which threads take turns to use.

    A user who may not write the file gets a private copy, which follows it. Reading a run may
    import its journal or store a new projection, and that then goes to the copy.
    """

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        check_floor()
        self.path, self._turn = path, threading.RLock()
        self._name = str(path)
        self._copy = None
        self._is_syncing: bool | None = None  # None: it is not known
        if not (permissions.can_write(path) and permissions.can_write(path.parent)):
            self._copy = LedgerCopy(path)
            self._connection = self._fresh_copy(self._copy)
            return
        is_new = not path.exists()
        if is_new and not read_only:
            permissions.make_folder(path.parent)
        flags = apsw.SQLITE_OPEN_READWRITE | (0 if read_only else apsw.SQLITE_OPEN_CREATE)
        # A read-only connection leaves a crashed WAL as it is, but cannot remove one that it made.
        if read_only and Path(f"{path}-wal").exists():
            flags = apsw.SQLITE_OPEN_READONLY
        try:
            self._connection = apsw.Connection(self._name, flags=flags)
        except apsw.Error as cause:
            raise self._translate(cause) from None
        try:
            self._inode = self._inode_now()
            permissions.inherit(path)  # SQLite passes its mode on to the files beside it
            self._connection.set_busy_timeout(int(locks.BUSY_TIMEOUT_S * 1000))
            self._prepare(read_only)
            if is_new:
                files.sync(path.parent.parent)
        except BaseException:
            self._connection.close()
            raise

    def close(self) -> None:
        with self._turn, suppress(apsw.Error):
            self._connection.close()

    def rows(self, sql: str, *values: Any) -> list[Any]:
        with self._turn:
            try:
                if self._copy and not self._connection.in_transaction and self._copy.is_stale():
                    self._connection = self._fresh_copy(self._copy)
                return self._connection.execute(sql, values).fetchall()
            except (apsw.Error, UnicodeDecodeError) as cause:
                raise self._translate(cause) from None

    def value(self, sql: str, *values: Any) -> Any:
        rows = self.rows(sql, *values)
        return rows[0][0] if rows else None

    def insert_many(self, sql: str, rows: Iterator[Sequence[Any]]) -> None:
        try:
            self._connection.executemany(sql, rows)
        except apsw.Error as cause:
            raise self._translate(cause) from None

    @contextmanager
    def transaction(self, *, synced: bool = True) -> Iterator[None]:
        """Everything inside is on the disk when this ends, or none of it is.

        One that is not `synced` survives a kill, and a power cut once a synced one follows it.
        """
        with self._turn:
            try:
                self._begin(synced)
                yield
                failpoints.reach("ledger.before")
                self.rows("COMMIT")
            except BaseException:
                with suppress(apsw.ConnectionClosedError):
                    if self._connection.in_transaction:
                        self.rows("ROLLBACK")
                raise
        failpoints.reach("ledger.committed")

    def _begin(self, synced: bool) -> None:
        sql = _BEGIN if synced == self._is_syncing else _SET_SYNCING[synced] + _BEGIN
        self._is_syncing = None  # a signal may come in between
        version = self.value(sql)
        self._is_syncing = synced
        self._check_still_ours(version)

    def check_writable(self) -> None:
        """Call this before recording anything that is not known elsewhere."""
        if self._copy:
            raise StoreIo(
                f"you may read {self.path.parent} but not write there; nothing was recorded",
                "work in a clone of your own, or ask the owner to share it: "
                "git init --shared=group, and give the group write permission",
            )

    def back_up(self, destination: Path) -> None:
        """Copy through SQLite: opening the file by other means would drop this process's locks."""
        try:
            copy = apsw.Connection(str(destination))
            with self._turn, copy.backup("main", self._connection, "main") as backup:
                backup.step()
            copy.close()
        except apsw.Error as cause:
            raise self._translate(cause) from None

    def _check_still_ours(self, version: int) -> None:
        """SQLite would go on committing to a deleted file, and past a newer Foundry's upgrade."""
        if not self._copy and self._inode_now() != self._inode:
            raise Integrity(
                f"{self.path} was removed or replaced while in use; nothing was written",
                "run the command again",
            )
        self._check_version(version)

    def _inode_now(self) -> int | None:
        try:
            return os.stat(self._name).st_ino
        except FileNotFoundError:
            return None

    def _fresh_copy(self, copy: LedgerCopy) -> apsw.Connection:
        try:
            connection = copy.take()
            if self._check_version(connection.pragma("user_version")) == 0:
                connection.execute(_SCHEMA).fetchall()
        except apsw.Error as cause:
            raise self._translate(cause) from None
        return connection

    def _prepare(self, read_only: bool) -> None:
        version = self._version()
        if read_only:
            self.rows("PRAGMA query_only = ON")
            return
        self.rows("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        self._is_syncing = True
        # An append syncs three pages or so, and a WAL that grows syncs more slowly than one that
        # is written over. So pages are small, and the WAL wraps early.
        self.rows(f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA wal_autocheckpoint = {_WAL_PAGES}")
        self._switch_to_wal()
        if version == 0:
            with self.transaction():
                if self._version() == 0:
                    self.rows(_SCHEMA)

    def _version(self) -> int:
        return self._check_version(self._when_free("PRAGMA user_version"))

    def _check_version(self, version: int) -> int:
        if version > SCHEMA_VERSION:
            raise SchemaTooNew(
                f"{self.path} has schema {version}; this Foundry reads up to {SCHEMA_VERSION}",
                "upgrade git foundry; nothing was written",
            )
        return version

    def _switch_to_wal(self) -> None:
        if self._when_free("PRAGMA journal_mode = WAL") != "wal":
            raise StoreIo(f"{self.path} is on a file system without shared memory", LOCAL_DISK_HINT)

    def _when_free(self, sql: str) -> Any:
        """A race for the first switch to WAL fails at once, whatever the busy timeout."""
        for _ in locks.retry_for(locks.BUSY_TIMEOUT_S):
            with suppress(StoreBusy):
                return self.value(sql)
        return self.value(sql)

    def _translate(self, cause: Exception) -> FoundryError:
        if isinstance(cause, apsw.BusyError | apsw.LockedError):
            return StoreBusy(f"{self.path} stays locked by another process", locks.BUSY_HINT)
        damage = (apsw.CorruptError, apsw.NotADBError, apsw.SQLError, apsw.ConstraintError)
        if isinstance(cause, (*damage, UnicodeDecodeError)):
            return Integrity(f"{self.path} is damaged: {cause}", REBUILD_HINT)
        hint = f"{files.DISK_HINT}\non a network file system, {LOCAL_DISK_HINT}"
        return StoreIo(f"{self.path}: {cause}", hint)


def check_pages(database: Database) -> None:
    """Raise `Integrity` unless SQLite finds the file, and Foundry its tables, in order."""
    if (answer := database.value("PRAGMA integrity_check(1)")) != "ok":
        raise Integrity(f"{database.path} is damaged: {answer}", REBUILD_HINT)
    for table in ("events", "runs", "effects", "marks"):
        database.rows(f"SELECT 1 FROM {table} LIMIT 1")


def copy_ledger(path: Path, folder: Path) -> None:
    """Copy through SQLite where it can read the file, and otherwise byte for byte."""
    copy = folder / path.name
    try:
        with closing(Database(path, read_only=True)) as database:
            check_pages(database)  # a backup would drop whatever lies past a broken header's end
            database.back_up(copy)
    except (Integrity, SchemaTooNew):
        # Only now that it is closed: opening the file by other means drops SQLite's locks.
        for suffix in ("", "-wal"):
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{path}{suffix}", f"{copy}{suffix}")
    for item in (*folder.iterdir(), folder):
        files.sync(item)
