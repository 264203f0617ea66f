"""Writing thousands of objects, or moving thousands of refs, in one call of `git`."""

import tempfile
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from os.path import commonpath
from pathlib import Path
from typing import IO, NamedTuple

from foundry_git.base import failpoints, files
from foundry_git.base.ids import Oid
from foundry_git.git.command import failure
from foundry_git.git.objects import Entry
from foundry_git.git.refs import FOUNDRY_REFS
from foundry_git.git.repo import FOUNDRY_IDENTITY, Repo

#: `fast-import` builds on a branch. This one is reset before the end, so it is never written.
_BRANCH = b"refs/foundry/import"

#: An object that exists, new bytes, a file's bytes, or None to remove the path.
Content = Entry | bytes | Path | None


class NewCommit(NamedTuple):
    message: str
    #: The first parent, whose tree the changes start from; None starts from no files.
    after: Oid | None
    more_parents: Iterable[Oid]
    #: Paths need no quoting: they hold no line break, and do not start with a quote.
    changes: Iterable[tuple[str, Content]]


def write_commits(repo: Repo, commits: Mapping[str, NewCommit]) -> dict[str, Oid]:
    """Write the commits, and return their ids by the same keys.

    All is on the disk on return, and no ref has moved.
    """
    if not commits:
        return {}
    with tempfile.TemporaryFile() as orders:
        for mark, commit in enumerate(commits.values(), 1):
            _order(orders, mark, commit)
        orders.write(b"done\n")
        orders.seek(0)
        ids = repo.git.with_files("fast-import", "--quiet", "--done", stdin=orders)
    written = dict(zip(commits, map(Oid, ids.decode().split()), strict=True))
    # Git syncs its files, but not the folders that name them.
    objects = repo.common_dir / "objects"
    for folder in (*objects.glob("pack"), *objects.glob("??"), objects):
        files.sync(folder)
    failpoints.reach("object.written")
    return written


def _order(orders: IO[bytes], mark: int, commit: NewCommit) -> None:
    who = f"{FOUNDRY_IDENTITY} {int(datetime.now(UTC).timestamp())} +0000".encode()
    orders.write(b"commit %s\nmark :%d\ncommitter %s\n" % (_BRANCH, mark, who))
    orders.write(_data(commit.message.encode()))
    if commit.after:
        orders.write(f"from {commit.after}\n".encode())
    orders.writelines(f"merge {oid}\n".encode() for oid in commit.more_parents)
    for path, content in commit.changes:
        if content is None:
            orders.write(f"D {path}\n".encode())
        elif isinstance(content, Entry):
            orders.write(f"M {content.mode:06o} {content.oid} {path}\n".encode())
        elif isinstance(content, bytes):
            orders.write(f"M 100644 inline {path}\n".encode() + _data(content))
        else:
            orders.write(f"M 100644 inline {path}\ndata {content.stat().st_size}\n".encode())
            orders.writelines(files.chunks_of(content))
            orders.write(b"\n")
    orders.write(b"\nget-mark :%d\nreset %s\n\n" % (mark, _BRANCH))


def _data(data: bytes) -> bytes:
    return b"data %d\n%s\n" % (len(data), data)


_TRIES = 5


class Move(NamedTuple):
    """A compare-and-set of one ref."""

    expected: Oid | None
    new: Oid | None  # None deletes it


def move_refs(repo: Repo, moves: Mapping[str, Move]) -> dict[str, Oid | None]:
    """Move the refs, and return where each is: at its new value, or at another writer's."""
    assert all(ref.startswith(FOUNDRY_REFS) for ref in moves)
    found: dict[str, Oid | None] = {}
    nothing, complaint = repo.formats.no_oid, b""
    for _ in range(_TRIES):
        if not moves:
            return found
        orders = (
            f"update {ref} {new or nothing} {old or nothing}\n" for ref, (old, new) in moves.items()
        )
        failpoints.reach("ref.before")
        # If this process dies before Git has read "commit", Git changes nothing.
        text = f"start\n{''.join(orders)}commit\n"
        done = repo.refs.attempt("update-ref", "--no-deref", "--stdin", stdin=text.encode())
        failpoints.reach("ref.moved")
        if done.returncode == 0:
            return found | {ref: move.new for ref, move in moves.items()}
        complaint, folder = done.stderr, commonpath([ref.rpartition("/")[0] for ref in moves]) + "/"
        repo.refs.clear_stale_locks(folder)
        there = repo.list_refs(folder)
        found |= {ref: there.get(ref) for ref in moves}
        moves = {ref: move for ref, move in moves.items() if found[ref] == move.expected}
    raise failure("update-ref", complaint)


def delete_refs(repo: Repo, refs: Mapping[str, Oid]) -> None:
    """Delete the refs. One that has moved meanwhile stays."""
    move_refs(repo, {ref: Move(tip, None) for ref, tip in refs.items()})
