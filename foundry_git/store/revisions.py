"""Named artifacts and saved overlays: one commit for each revision, moved by compare-and-set."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import NamedTuple

from blake3 import blake3

from foundry_git.git.objects import EXECUTABLE, FILE, Entry, Objects, Unreadable
from foundry_git.git.refs import RefMoved
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.model import codec
from foundry_git.model.errors import (
    FSCK_HINT,
    ArtifactConflict,
    FoundryError,
    Integrity,
    NotFound,
    OverlayConflict,
)
from foundry_git.model.evidence import Provenance, RevisionKind, RevisionLink, RevisionRecord
from foundry_git.model.fact import check_format
from foundry_git.model.ids import Digest, Oid, abbreviates, check_name, digest_of, short
from foundry_git.store import locations
from foundry_git.store.ledger import now
from foundry_git.store.runs import new_nonce

RECORD_FILE, CONTENT_FILE = "revision.json", "content"
_FORMAT = 1


class StoredRevision(NamedTuple):
    record: RevisionRecord
    digest: Digest
    oid: Oid
    content: Oid
    parent: Oid | None
    is_executable: bool

    @property
    def link(self) -> RevisionLink:
        return RevisionLink(self.record.kind, self.record.name, self.digest, self.oid)


def read_revision(objects: Objects, kind: RevisionKind, name: str, oid: Oid) -> StoredRevision:
    what = f"{kind} {name}: revision commit {short(oid)}"
    commit = objects.commit(oid)
    entries = objects.entries(commit.tree)
    data = objects.read(entries[RECORD_FILE].oid) if RECORD_FILE in entries else b""
    check_format(data, what, _FORMAT)
    record, digest = codec.decode(data, RevisionRecord, what), digest_of(data)
    sound = (
        (record.kind, record.name) == (kind, name)
        and entries.keys() == {RECORD_FILE, CONTENT_FILE}
        and len(commit.parents) == (record.predecessor is not None)
        and f"\nFoundry-Revision: {digest}\n" in commit.message
    )
    if not sound:
        raise Integrity(f"{what} does not match its record", FSCK_HINT)
    parent = commit.parents[0] if commit.parents else None
    mode, content = entries[CONTENT_FILE]
    return StoredRevision(record, digest, oid, content, parent, mode == EXECUTABLE)


def content_of(objects: Objects, revision: StoredRevision) -> Iterator[bytes]:
    """The revision's bytes. The end is reached only if they match its record."""
    hasher, record = blake3(), revision.record
    # Callers budget by the recorded size, so it is checked before a byte is handed on.
    sized = objects.header(revision.content)[1] == record.size_bytes
    for chunk in objects.stream(revision.content) if sized else ():
        hasher.update(chunk)
        yield chunk
    if not sized or f"blake3:{hasher.hexdigest()}" != record.content_digest:
        raise Integrity(
            f"{record.kind} {record.name}: the content of revision {short(revision.digest)} "
            "does not match its digest",
            FSCK_HINT,
        )


class RevisionLog:
    """The revisions of one name, in this repository or on a remote."""

    def __init__(self, repo: Repo, kind: RevisionKind, name: str, remote: Remote | None) -> None:
        self.repo, self.kind, self.remote = repo, kind, remote
        self.name = check_name(f"{kind} name", name)
        self.ref = locations.REVISIONS[kind] + name

    def latest(self) -> StoredRevision | None:
        return next(self.history(), None)

    def history(self, tip: Oid | None = None) -> Iterator[StoredRevision]:
        """Newest first, each checked against its successor. A shallow clone fetches as it goes."""
        oid, wanted, depth = tip or self._tip(1), None, 1
        while oid:
            if self.remote and not self.repo.objects.exists(oid):
                depth *= 16
                self._tip(depth)
            revision = read_revision(self.repo.objects, self.kind, self.name, oid)
            if wanted not in (None, revision.digest):
                raise Integrity(
                    f"{self.kind} {self.name}: revision commit {short(oid)} is not the "
                    f"predecessor {short(wanted)} that the next revision names",
                    FSCK_HINT,
                )
            yield revision
            oid, wanted = revision.parent, revision.record.predecessor

    def get(self, digest: str | None = None) -> StoredRevision:
        """The latest revision, or the one whose digest starts so."""
        for revision in self.history():
            if digest is None or abbreviates(digest, revision.digest):
                return revision
        where = f" on {self.remote.name}" if self.remote else ""
        if digest is None:
            hint = f"see the names with: git for-each-ref {locations.REVISIONS[self.kind]}"
            raise NotFound(f"there is no {self.kind} {self.name}{where}", hint)
        raise NotFound(f"{self.kind} {self.name}{where} has no revision {digest}", self._hint())

    def find(self, record: RevisionRecord) -> StoredRevision | None:
        """The revision with exactly this record, if it has been published."""
        for revision in self.history():
            if revision.record == record:
                return revision
            if revision.digest == record.predecessor:
                break
        return None

    def describe(
        self,
        chunks: Iterable[bytes],
        file_name: str,
        *,
        expected: Digest | None,
        provenance: Provenance | None,
    ) -> RevisionRecord:
        hasher, size_bytes = blake3(), 0
        for chunk in chunks:
            hasher.update(chunk)
            size_bytes += len(chunk)
        digest = Digest(f"blake3:{hasher.hexdigest()}")
        file_name = file_name.encode(errors="replace").decode()
        return RevisionRecord(
            _FORMAT, self.kind, self.name, file_name, digest, size_bytes, expected, provenance
        )

    def publish(self, record: RevisionRecord, content: Callable[[], Entry]) -> StoredRevision:
        """Add a revision, only if the latest is the record's predecessor. Durable on return."""
        current = self.latest()
        if (current.digest if current else None) != record.predecessor:
            raise self._conflict(record, current)
        expected = current.oid if current else None
        write = partial(self._write, record, content, expected, new_nonce(), now())
        revision = write()
        if self.remote:
            there = self.remote.push(self.ref, expected=expected, new=revision.oid, hooks=False)
            if there == revision.oid or any(r.oid == revision.oid for r in self.history()):
                self.follow_locally(revision.oid)
                return revision
        else:
            with suppress(RefMoved):
                # Until the ref has moved, `git gc --prune=now` can take these objects.
                try:
                    self.repo.refs.move(self.ref, expected=expected, new=revision.oid)
                except Unreadable:
                    self.repo.refs.move(self.ref, expected=expected, new=write().oid)
                return revision if self._is_whole(revision) else write()
        raise self._conflict(record, self.latest())

    def follow_locally(self, tip: Oid) -> None:
        """Move the local ref forward to a remote's revision, if that loses nothing."""
        ours = self.repo.refs.read(self.ref)
        if ours == tip or self.repo.shallow_commits():
            return
        if ours is None or self.repo.is_ancestor(ours, tip):
            with suppress(RefMoved):
                self.repo.refs.move(self.ref, expected=ours, new=tip)

    def offer(self, link: RevisionLink) -> None:
        """Put a revision that was published here on the remote, if it follows what is there."""
        assert self.remote is not None
        for _ in range(3):
            if any(revision.digest == link.digest for revision in self.history()):
                return
            there = self.latest()
            ours = RevisionLog(self.repo, self.kind, self.name, None).history(link.oid)
            if there and all(revision.oid != there.oid for revision in ours):
                break
            self.remote.push(self.ref, expected=there and there.oid, new=link.oid, hooks=False)
        raise self._error(
            f"{self.kind} {self.name} has other revisions on {self.remote.name}, "
            f"so {short(link.digest)} cannot be pushed there"
        )

    def _write(
        self,
        record: RevisionRecord,
        content: Callable[[], Entry],
        parent: Oid | None,
        nonce: str,
        when: datetime,
    ) -> StoredRevision:
        objects, data = self.repo.objects, codec.encode(record)
        digest = digest_of(data)
        # The nonce keeps two publishers of the same bytes from both believing that they won.
        message = f"{self.name}: {short(digest)}\n\nFoundry-Revision: {digest}\n"
        message += f"Foundry-Nonce: {nonce}\n"
        for _ in range(3):  # `git gc --prune=now` may come between two of these writes
            file = content()
            entries = {CONTENT_FILE: file, RECORD_FILE: Entry(FILE, objects.write_blob(data))}
            tree = objects.write_tree(entries)
            parents = [parent] if parent else []
            oid = objects.write_commit(tree, parents, message, author=self.repo.identity, when=when)
            revision = StoredRevision(
                record, digest, oid, file.oid, parent, file.mode == EXECUTABLE
            )
            if self._is_whole(revision):
                return revision
        raise Unreadable("new Git objects keep going missing", FSCK_HINT)

    def _is_whole(self, revision: StoredRevision) -> bool:
        objects = self.repo.objects
        with suppress(Unreadable):
            tree = objects.commit(revision.oid).tree
            blobs = (entry.oid for entry in objects.entries(tree).values())
            return all(map(objects.exists, (revision.oid, tree, *blobs)))
        return False

    def _tip(self, depth: int) -> Oid | None:
        ours = self.repo.refs.read(self.ref)
        # A depth would cut the history of a local copy too.
        return self.remote.fetch(self.ref, depth=None if ours else depth) if self.remote else ours

    def _conflict(self, record: RevisionRecord, current: StoredRevision | None) -> FoundryError:
        return self._error(
            f"{self.kind} {self.name} is at revision {current.digest if current else 'none'}, "
            f"not {short(record.predecessor)}; nothing was published"
        )

    def _error(self, message: str) -> FoundryError:
        kind = ArtifactConflict if self.kind == "artifact" else OverlayConflict
        return kind(message, self._hint())

    def _hint(self) -> str:
        where = f" --remote {self.remote.name}" if self.remote else ""
        return f"git foundry {self.kind} history {self.name}{where}"
