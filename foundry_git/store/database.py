"""The SQLite file under the ledger: its schema, its settings and its transactions."""

import os
import shutil
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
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

_PAGE_BYTES, _WAL_PAGES = 2048, 500
_BEGIN = "BEGIN IMMEDIATE; PRAGMA data_version"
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
        self.path, self._turn = path, threading.RLock()
        self._name = str(path)
        self._copy, self._is_read_only, self._is_closed = None, read_only, False
        self._is_syncing: bool | None = None  # None: it is not known
        self._data_version: int | None = None  # it changes when another connection commits
        self._opened: apsw.Connection | None = None  # None: it is opened at its next use
        with _registering:
            _databases.add(self)
        if not (files.can_write(path) and files.can_write(path.parent)):
            self._copy = LedgerCopy(path)
            self._opened = self._fresh_copy(self._copy)
            return
        is_new = not path.exists()
        if is_new and not read_only:
            files.make_folder(path.parent)
        with self._turn:
            self._opened = self._connect(may_create=not read_only)
            try:
                self._inode = self._inode_now()
                files.inherit_mode(path)  # SQLite passes its mode on to the files beside it
                self._prepare()
                if is_new:
                    files.sync(path.parent.parent)
            except BaseException:
                self.close()
                raise

    def _connect(self, *, may_create: bool) -> apsw.Connection:
        flags = apsw.SQLITE_OPEN_READWRITE | (apsw.SQLITE_OPEN_CREATE if may_create else 0)
        # A read-only connection leaves a crashed WAL as it is, but cannot remove one that it made.
        if self._is_read_only and Path(f"{self.path}-wal").exists():
            flags = apsw.SQLITE_OPEN_READONLY
        try:
            connection = apsw.Connection(self._name, flags=flags)
        except apsw.Error as cause:
            raise self._translate(cause) from None
        connection.set_busy_timeout(int(locks.BUSY_TIMEOUT_S * 1000))
        return connection

    @property
    def _connection(self) -> apsw.Connection:
        """Return the connection, opening it again after a process fork. Hold `_turn` for this."""
        if self._opened is None and self._copy:
            self._opened = self._fresh_copy(self._copy)
        if self._opened is None:
            self._check_same_file()
            self._opened = self._connect(may_create=False)
            try:
                self._prepare()
            except BaseException:
                self._disconnect()
                raise
        return self._opened

    def _disconnect(self) -> None:
        connection, self._opened, self._data_version = self._opened, None, None
        if connection is not None:
            with suppress(apsw.Error):
                connection.close()

    def close(self) -> None:
        with self._turn, suppress(apsw.Error):
            self._is_closed = True
            if self._opened is not None:
                self._opened.close()

    def rows(self, sql: str, *values: Any) -> list[Any]:
        with self._turn:
            try:
                if self._copy and not self._connection.in_transaction and self._copy.is_stale():
                    self._opened = self._fresh_copy(self._copy)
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
        """Commit everything inside to the disk, or none of it.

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
                    if self._opened is not None and self._opened.in_transaction:
                        self.rows("ROLLBACK")
                raise
        failpoints.reach("ledger.committed")

    def _begin(self, synced: bool) -> None:
        _ = self._connection  # first, since opening it sets how it syncs
        sql = _BEGIN if synced == self._is_syncing else _SET_SYNCING[synced] + _BEGIN
        self._is_syncing = None  # a signal may come in between
        data_version = self.value(sql)
        self._is_syncing = synced
        self._check_same_file()
        if data_version != self._data_version:  # a newer Foundry may have migrated it meanwhile
            self._check_version(self.value("PRAGMA user_version"))
            self._data_version = data_version

    def mark(self) -> object:
        """Return a value that changes with every write, whoever makes it. Ask in a transaction."""
        connection = self._connection
        return connection, self._data_version, connection.total_changes()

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
            copy = apsw.Connection(str(destination))
            with self._turn, copy.backup("main", self._connection, "main") as backup:
                backup.step()
            copy.close()
        except apsw.Error as cause:
            raise self._translate(cause) from None

    def _check_same_file(self) -> None:
        """Raise if the file was replaced, since SQLite would go on committing to a deleted one."""
        if not self._copy and self._inode_now() != self._inode:
            raise Integrity(
                f"{self.path} was removed or replaced while in use; nothing was written",
                "run the command again",
            )

    def _inode_now(self) -> int | None:
        try:
            return os.stat(self._name).st_ino
        except FileNotFoundError:
            return None

    def _fresh_copy(self, copy: "LedgerCopy") -> apsw.Connection:
        try:
            connection = copy.take()
            version = self._check_version(connection.pragma("user_version"))
            connection.execute(_migration_from(version)).fetchall()
        except apsw.Error as cause:
            raise self._translate(cause) from None
        return connection

    def _prepare(self) -> None:
        version = self._version()
        if self._is_read_only:
            self.rows("PRAGMA query_only = ON")
            return
        self.rows("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        self._is_syncing = True
        # An append syncs three pages or so, and a WAL that grows syncs more slowly than one that
        # is written over. So pages are small, and the WAL wraps early.
        self.rows(f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA wal_autocheckpoint = {_WAL_PAGES}")
        self._switch_to_wal()
        if version < SCHEMA_VERSION:
            with self.transaction():
                self.rows(_migration_from(self._version()))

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


# A private copy of a ledger, for a user who may read it but not write it.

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
