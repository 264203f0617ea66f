"""Ways to damage a store, and to see whether anything in it has changed."""

from contextlib import closing

import apsw


def overwrite(path, data):
    path.unlink()  # Git's objects are read-only
    path.write_bytes(data)


DAMAGES = {
    "empty": lambda path: overwrite(path, b""),
    "truncated": lambda path: overwrite(path, path.read_bytes()[: path.stat().st_size // 2]),
}


def loose(project, revision):
    oid = project.git("rev-parse", revision)
    return project.path / ".git" / "objects" / oid[:2] / oid[2:]


def sql(story, statement, *values):
    with closing(apsw.Connection(str(story.home / "ledger.sqlite3"))) as connection:
        return connection.execute(statement, values).fetchall()


def remove_ledger(story):
    for path in story.home.glob("ledger.sqlite3*"):
        path.unlink()


def contents(folder):
    """Every file and folder, but for the index that SQLite's readers share."""
    paths = (path for path in folder.rglob("*") if not path.name.endswith("-shm"))
    return {path: path.is_file() and path.read_bytes() for path in paths}
