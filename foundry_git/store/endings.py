"""A table that tells settled runs from open ones, so that finding the open ones reads no others.

It is a cache, made when it is first asked. Triggers keep it, so it stays true when an older release
writes to the same ledger. An index on `runs` would do that too, but would add a page to every sync.
"""

from foundry_git.model.errors import StoreIo
from foundry_git.store.database import Database


def _ended_at(head: str) -> str:
    """SQL for when a run ended; NULL while it can go on, is in doubt, or cannot be read."""
    return f"""CASE
        WHEN NOT json_valid({head}) THEN NULL
        WHEN {head} ->> 'outcome' IS NULL OR {head} ->> 'reserved' IS NOT NULL THEN NULL
        WHEN {head} ->> 'outcome' = 'failed' AND {head} ->> 'steps' IS NOT NULL THEN NULL
        ELSE coalesce({head} ->> 'moved_at', {head} ->> 'updated_at')
    END"""


_COMPUTED = f"SELECT number, {_ended_at('head')} AS ended_at FROM runs"
_KEEP = f"""
    INSERT INTO endings VALUES (new.number, {_ended_at("new.head")}) ON CONFLICT (number)
    DO UPDATE SET ended_at = excluded.ended_at WHERE ended_at IS NOT excluded.ended_at;
"""
_SCHEMA = f"""
CREATE TABLE endings (number INTEGER PRIMARY KEY, ended_at TEXT);
INSERT INTO endings {_COMPUTED};
CREATE INDEX endings_by_time ON endings (ended_at);
CREATE TRIGGER run_added AFTER INSERT ON runs BEGIN {_KEEP} END;
CREATE TRIGGER run_changed AFTER UPDATE ON runs BEGIN {_KEEP} END;
CREATE TRIGGER run_removed AFTER DELETE ON runs BEGIN
    DELETE FROM endings WHERE number = old.number;
END;
"""


def open_runs(database: Database) -> list[tuple[str, bytes]]:
    """The id and projection of each run that is not settled, the latest first."""
    return _select(database, "ended_at IS NULL ORDER BY number DESC")


def last_ended(database: Database, most: int) -> list[tuple[str, bytes]]:
    return _select(database, "ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT ?", most)


def _select(database: Database, which: str, *values: object) -> list[tuple[str, bytes]]:
    source = "endings" if _make(database) else f"({_COMPUTED})"
    # CROSS JOIN makes SQLite start from the left table.
    sql = f"SELECT id, CAST(head AS BLOB) FROM {source} CROSS JOIN runs USING (number) WHERE "
    return database.rows(sql + which, *values)


def _make(database: Database) -> bool:
    """False if the table is missing and the ledger cannot be written."""
    exists = "SELECT 1 FROM sqlite_schema WHERE name = 'endings'"
    if not database.value(exists):
        try:
            with database.transaction():
                if not database.value(exists):
                    database.rows(_SCHEMA)
        except StoreIo:
            return False
    return True
