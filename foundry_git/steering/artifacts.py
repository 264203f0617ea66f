"""`artifact` and `overlay`: publishing files as revisions of a name, and reading them back."""

import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from foundry_git.base import files, limits
from foundry_git.base.errors import NotFound, Usage
from foundry_git.base.ids import Digest, Oid, parse_digest
from foundry_git.base.reporter import Reporter, watched
from foundry_git.git.objects import EXECUTABLE, FILE, Entry
from foundry_git.git.remote import named_remote
from foundry_git.git.repo import Repo
from foundry_git.plan.keys import Place
from foundry_git.profile.overlay import read_overlay
from foundry_git.profile.resolve import OverlayFile, with_generation
from foundry_git.review.values import Revision
from foundry_git.sharing import team
from foundry_git.sharing.revisions import revisions_on
from foundry_git.store.events import RevisionKind
from foundry_git.store.revisions import (
    Provenance,
    RevisionLog,
    RevisionRecord,
    StoredRevision,
    content_of,
)
from foundry_git.workspace import index


def revision_log(
    repo: Repo,
    kind: RevisionKind,
    name: str,
    *,
    remote: str | None = None,
    local: bool = False,
    to_read: bool = False,
) -> RevisionLog:
    """Return the log that a caller means. A name that only this clone has stays here.

    With `to_read`, this clone's also stands in for that of a team's remote that is away.
    """
    here = RevisionLog(repo, kind, name)

    def on(chosen: str | None) -> RevisionLog:
        log = revisions_on(repo, kind, name, named_remote(repo, chosen))
        return here if chosen != remote and here.latest() and not log.latest() else log

    if to_read:
        return team.asking_team(repo, on, remote, local=local)
    return on(team.chosen_remote(repo, remote, local=local))


def as_value(stored: StoredRevision) -> Revision:
    record, made_by = stored.record, stored.record.provenance
    return Revision(
        name=record.name,
        digest=stored.digest,
        content_digest=record.content_digest,
        predecessor=record.predecessor,
        oid=stored.oid,
        run=made_by.run if made_by else None,
        commit=made_by.commit if made_by else None,
        file_name=record.file_name,
        size_bytes=record.size_bytes,
    )


def describe_file(
    revisions: RevisionLog,
    path: Path,
    expected: str | None,
    provenance: Provenance | None,
    reporter: Reporter,
) -> tuple[RevisionRecord, Callable[[], Entry]]:
    """Return the record that publishing the file would make, and a function that stores it."""
    predecessor = _parse_expected(expected)
    seen = _identify(path)
    limits.check_size(str(path), seen[0], limits.FILE_BYTES, "publish it in parts")
    chunks = watched(reporter, f"reading {path.name}", files.chunks_of(path), seen[0])
    record = revisions.describe(chunks, path.name, expected=predecessor, provenance=provenance)

    def store() -> Entry:
        reporter.progress(f"storing {path.name}", 0, seen[0])
        blob = revisions.repo.objects.write_file(path)
        reporter.progress(f"storing {path.name}", seen[0], seen[0])
        if _identify(path) != seen:
            raise Usage(f"{path} changed while it was being read", "publish it once it is complete")
        return Entry(EXECUTABLE if path.stat().st_mode & stat.S_IXUSR else FILE, blob)

    return record, store


def publish(
    revisions: RevisionLog, path: Path, expected: str | None, reporter: Reporter
) -> Revision:
    return as_value(revisions.publish(*describe_file(revisions, path, expected, None, reporter)))


def history(revisions: RevisionLog) -> list[Revision]:
    """Return the revisions, newest first. Raise if there are none."""
    return [as_value(stored) for stored in revisions.history(revisions.get().oid)]


def content(
    revisions: RevisionLog, revision: str | None, reporter: Reporter
) -> tuple[Revision, Iterator[bytes]]:
    stored = revisions.get(revision)
    return as_value(stored), _chunks(revisions, stored, reporter)


def save(revisions: RevisionLog, revision: str | None, path: Path, reporter: Reporter) -> Revision:
    """Write a revision to `path`, which is executable if the published file was."""
    stored = revisions.get(revision)
    files.write_out(path, _chunks(revisions, stored, reporter))
    if stored.is_executable and path.is_file():
        index.set_executable(path, wanted=True)
    return as_value(stored)


def _chunks(revisions: RevisionLog, stored: StoredRevision, reporter: Reporter) -> Iterator[bytes]:
    chunks = content_of(revisions.repo.objects, stored)
    return watched(reporter, revisions.name, chunks, stored.record.size_bytes)


def _parse_expected(typed: str | None) -> Digest | None:
    return None if typed is None else parse_digest("the expected revision", typed)


def _identify(path: Path) -> tuple[int, int, int]:
    if not path.exists():
        raise NotFound(f"{path}: no such file", "check the path")
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        raise Usage(f"{path} is not a regular file", "put it in a file or an archive first")
    if not os.access(path, os.R_OK):
        raise Usage(f"{path}: permission denied", "name a file that you can read")
    return found.st_size, found.st_mtime_ns, found.st_ino


def save_overlay(revisions: RevisionLog, path: Path, expected: str | None) -> Revision:
    data = files.read_input(path, limits.CONFIG_BYTES)
    read_overlay(data, Place(str(path)))
    predecessor = _parse_expected(expected)
    record = revisions.describe([data], path.name, expected=predecessor, provenance=None)
    objects = revisions.repo.objects
    return as_value(revisions.publish(record, lambda: Entry(FILE, objects.write_blob(data))))


def set_generation(repo: Repo, path: Path, generation: Literal[1, 2]) -> Oid | None:
    """Rewrite the overlay file, and return the commit to which it is now pinned, if any."""
    before, head = files.read_input(path, limits.CONFIG_BYTES), repo.commit("HEAD")
    if (after := with_generation(repo, OverlayFile(str(path), before), head, generation)) != before:
        files.write_out(path, after)
    return head if generation == 1 else None
