"""The SQLite file under the ledger: its schema, its settings and its transactions."""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import apsw

from foundry_git.base import failpoints, files, locks
from foundry_git.base.errors import (
    FoundryError,
    Hint,
    Integrity,
    SchemaTooNew,
    SqliteFloor,
    StoreBusy,
    StoreIo,
)

LEDGER_NAME = "ledger.sqlite3"
SQLITE_FLOOR = (3, 51, 3)  # earlier versions can corrupt a WAL database
REBUILD_COMMAND = "git foundry doctor --bundle evidence.tar.gz && git foundry rebuild --from-refs"
REBUILD_HINT = Hint(command=REBUILD_COMMAND)
LOCAL_DISK_HINT = "keep the ledger on a local disk: git config foundry.home /local/folder"

# An append syncs three pages or so, and a WAL that grows syncs more slowly than one that is written
# over. So pages are small, and the WAL wraps early.
_SETTINGS = """
    PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
    PRAGMA page_size = 2048; PRAGMA wal_autocheckpoint = 500
"""
_BEGIN = "BEGIN IMMEDIATE"
_SET_SYNCING = {True: "PRAGMA synchronous = FULL; ", False: "PRAGMA synchronous = NORMAL; "}

_SCHEMA_1 = """
CREATE TABLE events (
    run TEXT NOT NULL, seq INTEGER NOT NULL, digest TEXT NOT NULL, line TEXT NOT NULL,
    PRIMARY KEY (run, seq)
) WITHOUT ROWID;

-- Projections, as of event `head.seq`. `head` holds the lease and the open reservations, and
-- `effects` the completed ones.
CREATE TABLE runs (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, head TEXT NOT NULL);
CREATE TABLE effects (
    run TEXT NOT NULL, key TEXT NOT NULL,
    request_digest TEXT NOT NULL, result_digest TEXT NOT NULL, seq INTEGER NOT NULL,
    PRIMARY KEY (run, key)
) WITHOUT ROWID;

-- What only this clone knows about a run. `ledger.py` lists the names.
CREATE TABLE marks (
    run TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (run, name)
) WITHOUT ROWID;
"""
_SCHEMA_2 = """
-- Schema 1 could have this table as a cache, kept by triggers.
DROP TRIGGER IF EXISTS run_added;
DROP TRIGGER IF EXISTS run_changed;
DROP TRIGGER IF EXISTS run_removed;
DROP TABLE IF EXISTS endings;

-- When each run ended; NULL while it can go on or is in doubt. It is a table of its own, since an
-- index on `runs` would add a page to every sync.
CREATE TABLE endings (number INTEGER PRIMARY KEY, ended_at TEXT);
CREATE INDEX endings_by_time ON endings (ended_at);
INSERT INTO endings SELECT number, CASE
    WHEN NOT json_valid(head) THEN NULL
    WHEN head ->> 'outcome' IS NULL OR head ->> 'reserved' IS NOT NULL THEN NULL
    WHEN head ->> 'outcome' = 'failed' AND head ->> 'steps' IS NOT NULL THEN NULL
    ELSE coalesce(head ->> 'moved_at', head ->> 'updated_at')
END FROM runs;

CREATE INDEX IF NOT EXISTS marks_by_name ON marks (name) WHERE value != '';
"""
#: Each takes a ledger to the next schema. A new ledger has schema 0.
_MIGRATIONS = (_SCHEMA_1, _SCHEMA_2)
SCHEMA_VERSION = len(_MIGRATIONS)


def _migration_from(version: int) -> str:
    return f"{''.join(_MIGRATIONS[version:])} PRAGMA user_version = {SCHEMA_VERSION}"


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
        self.path, self._name, self._turn = path, str(path), threading.RLock()
        self._is_read_only, self._is_closed = read_only, False
        self._is_syncing: bool | None = None  # None: it is not known
        self._data_version: int | None = None  # SQLite's count of changes, after our last commit
        self._number = 0  # of the last transaction
        self._opened: apsw.Connection | None = None  # None: it is opened at its next use
        self._inode: int | None = None  # of the file that was first opened
        is_writable = files.can_write(path) and files.can_write(path.parent)
        self._copy = None if is_writable else _PrivateCopy(path)
        if is_new := is_writable and not read_only and not path.exists():
            files.make_folder(path.parent)
        with _registering:
            _databases.add(self)
        self.rows("")  # which opens it
        if is_new:
            files.sync(path.parent.parent)

    def close(self) -> None:
        with self._turn, suppress(apsw.Error):
            self._is_closed = True
            if self._opened is not None:
                self._opened.close()

    def rows(self, sql: str, *values: Any) -> list[Any]:
        with self._turn:
            try:
                opened = self._opened
                if opened is None or (self._copy and self._copy.is_stale(opened)):
                    opened = self._open()
                return opened.execute(sql, values).fetchall()
            except (apsw.Error, UnicodeDecodeError) as cause:
                raise self._translate(cause) from None

    def value(self, sql: str, *values: Any) -> Any:
        rows = self.rows(sql, *values)
        return rows[0][0] if rows else None

    @contextmanager
    def transaction(self, *, synced: bool = True) -> Iterator[int]:
        """Commit everything inside to the disk, or none of it.

        One that is not `synced` survives a kill, and a power cut once a synced one follows it.
        It yields a number, which is the last one plus one only if no other connection has written.
        """
        with self._turn:
            try:
                if self._opened is None:  # first, since opening it sets how it syncs
                    self.rows("")
                sql = _BEGIN if synced == self._is_syncing else _SET_SYNCING[synced] + _BEGIN
                self._is_syncing = None  # a signal may come in between
                self.rows(sql)
                self._is_syncing, self._number = synced, self._number + 1
                self._check_same_file()
                assert self._opened is not None
                if self._opened.data_version() != self._data_version:
                    self._number += 1
                    self._version()  # a newer Foundry may have migrated it meanwhile
                yield self._number
                failpoints.reach("ledger.before")
                self.rows("COMMIT")
                self._data_version = self._opened.data_version()
            except BaseException:
                with suppress(apsw.ConnectionClosedError):
                    if self._opened is not None and self._opened.in_transaction:
                        self.rows("ROLLBACK")
                raise
        failpoints.reach("ledger.committed")

    def check_writable(self) -> None:
        """Refuse a private copy. Call this before recording what is known nowhere else."""
        if self._copy:
            raise StoreIo(
                f"you may read {self.path.parent} but not write there; nothing was recorded",
                "work in a clone of your own, or ask the owner to share it: "
                "git init --shared=group, and give the group write permission",
            )

    def back_up(self, destination: Path) -> None:
        """Copy through SQLite: opening the file by other means would drop this process's locks."""
        try:
            with self._turn, closing(apsw.Connection(str(destination))) as copy:
                _back_up(self._opened or self._open(), copy)
        except apsw.Error as cause:
            raise self._translate(cause) from None

    def _open(self) -> apsw.Connection:
        """Connect, and bring the schema up to date. A process fork makes this happen again."""
        try:
            if self._copy:
                self._disconnect()
                self._opened = opened = self._copy.take()
                opened.execute(_migration_from(self._version())).fetchall()
            else:
                self._opened = opened = self._connect()
                self._prepare()
        except BaseException:
            self._disconnect()
            raise
        return opened

    def _connect(self) -> apsw.Connection:
        flags = apsw.SQLITE_OPEN_READWRITE
        if self._inode is not None:
            self._check_same_file()
        elif not self._is_read_only:
            flags |= apsw.SQLITE_OPEN_CREATE
        # A read-only connection leaves a crashed WAL as it is, but cannot remove one that it made.
        if self._is_read_only and Path(f"{self.path}-wal").exists():
            flags = apsw.SQLITE_OPEN_READONLY
        connection = apsw.Connection(self._name, flags=flags)
        connection.set_busy_timeout(int(locks.BUSY_TIMEOUT_S * 1000))
        self._inode = self._inode or os.stat(self._name).st_ino
        files.inherit_mode(self.path)  # SQLite passes its mode on to the files beside it
        return connection

    def _prepare(self) -> None:
        version = self._version()
        if self._is_read_only:
            self.rows("PRAGMA query_only = ON")
            return
        self.rows(_SETTINGS)
        self._is_syncing = True
        if self._when_free("PRAGMA journal_mode = WAL") != "wal":
            raise StoreIo(f"{self.path} is on a file system without shared memory", LOCAL_DISK_HINT)
        if version < SCHEMA_VERSION:
            with self.transaction():
                self.rows(_migration_from(self._version()))

    def _disconnect(self) -> None:
        connection, self._opened, self._data_version = self._opened, None, None
        if connection is not None:
            with suppress(apsw.Error):
                connection.close()

    def _check_same_file(self) -> None:
        """Raise if the file was replaced, since SQLite would go on committing to a deleted one."""
        try:
            if self._copy or os.stat(self._name).st_ino == self._inode:
                return
        except FileNotFoundError:
            pass
        raise Integrity(
            f"{self.path} was removed or replaced while in use; nothing was written",
            "run the command again",
        )

    def _version(self) -> int:
        """Return the number of the file's schema. Raise if it is too new."""
        version: int = self._when_free("PRAGMA user_version")
        if version > SCHEMA_VERSION:
            raise SchemaTooNew(
                f"{self.path} has schema {version}; this Foundry reads up to {SCHEMA_VERSION}",
                "upgrade git foundry; nothing was written",
            )
        return version

    def _when_free(self, sql: str) -> Any:
        """Run `sql`, trying again: a race to switch to WAL fails despite the busy timeout."""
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


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_registering = threading.RLock()
_held_for_fork: list[Database] = []


def _disconnect_all() -> None:
    """Close every connection before a process fork, once its thread has finished with it.

    A child inherits SQLite's record of its file locks, but not the locks. Even a connection that
    it opened itself would then hold none, and another process would delete the WAL under it.
    """
    _registering.acquire()
    for database in list(_databases):
        database._turn.acquire()
        _held_for_fork.append(database)
        if not database._is_closed:
            database._disconnect()


def _release_all() -> None:
    while _held_for_fork:
        _held_for_fork.pop()._turn.release()
    _registering.release()


os.register_at_fork(
    before=_disconnect_all, after_in_parent=_release_all, after_in_child=_release_all
)


def check_pages(database: Database) -> None:
    """Raise `Integrity` unless SQLite finds the file, and Foundry its tables, in order."""
    if (answer := database.value("PRAGMA integrity_check(1)")) != "ok":
        raise Integrity(f"{database.path} is damaged: {answer}", REBUILD_HINT)
    for table in ("events", "runs", "effects", "marks"):
        database.rows(f"SELECT 1 FROM {table} LIMIT 1")


def copy_ledger(path: Path, folder: Path) -> None:
    """Copy through SQLite where it can read the file, and otherwise byte for byte."""
    import shutil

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


class _PrivateCopy:
    """Copies a ledger into a temporary database, for a user who may read it but not write it."""

    def __init__(self, path: Path) -> None:
        self._path, self._wal, self._shm = path, Path(f"{path}-wal"), Path(f"{path}-shm")
        self._stamp, self._checked_at = self._stamp_now(), 0.0

    def is_stale(self, copy: apsw.Connection) -> bool:
        """Say whether the ledger has changed. This looks at most once a second."""
        if copy.in_transaction or time.monotonic() < self._checked_at + 1:
            return False
        self._checked_at = time.monotonic()
        return self._stamp_now() != self._stamp

    def take(self) -> apsw.Connection:
        """Return a new copy, which is empty if there is no ledger."""
        for _ in locks.retry_for(locks.BUSY_TIMEOUT_S):
            self._stamp, copy = self._stamp_now(), apsw.Connection("")
            # SQLite's locks are in the files beside the ledger, which exist only while it is in
            # use and which this user cannot make. Without them, check that nobody wrote meanwhile.
            is_in_use = {self._wal, self._shm} <= self._stamp.keys()
            try:
                if self._path in self._stamp:
                    self._read_into(copy, with_locks=is_in_use)
            except apsw.Error:
                if self._stamp_now() == self._stamp:
                    raise
                continue
            if is_in_use or self._stamp_now() == self._stamp:
                self._checked_at = time.monotonic()
                return copy
        raise StoreBusy(f"{self._path} keeps changing", "run the command again")

    def _read_into(self, copy: apsw.Connection, *, with_locks: bool) -> None:
        has_wal = self._wal in self._stamp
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
            _back_up(ledger, copy)

    def _stamp_now(self) -> dict[Path, tuple[int, int, int]]:
        """Return the inode, size and time of each of the ledger's files that is there."""
        stamps = {self._shm: (0, 0, 0)} if self._shm.exists() else {}  # reading changes that one
        for path in (self._path, self._wal):
            with suppress(FileNotFoundError):
                found = path.stat()
                stamps[path] = found.st_ino, found.st_size, found.st_mtime_ns
        return stamps


def _back_up(source: apsw.Connection, copy: apsw.Connection) -> None:
    with copy.backup("main", source, "main") as backup:
        backup.step()
