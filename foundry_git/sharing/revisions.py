"""The revisions of an artifact or an overlay on a remote."""

from collections.abc import Callable
from contextlib import suppress

from foundry_git.base.ids import Oid, short
from foundry_git.git.refs import RefMoved
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.store.events import RevisionKind, RevisionLink
from foundry_git.store.revisions import RevisionLog, StoredRevision


def revisions_on(repo: Repo, kind: RevisionKind, name: str, remote: Remote | None) -> RevisionLog:
    """Return the log on that remote; with None, the one in this repository."""
    return RemoteRevisions(repo, kind, name, remote) if remote else RevisionLog(repo, kind, name)


class RemoteRevisions(RevisionLog):
    def __init__(self, repo: Repo, kind: RevisionKind, name: str, remote: Remote) -> None:
        super().__init__(repo, kind, name)
        self.remote = remote
        self._where = f" on {remote.name}"
        self._history_command += f" --remote {remote.name}"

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
        for _ in range(3):
            if any(revision.digest == link.digest for revision in self.history()):
                return
            there = self.latest()
            ours = RevisionLog(self.repo, self.kind, self.name).history(link.oid)
            if there and all(revision.oid != there.oid for revision in ours):
                break
            self.remote.push(self.ref, expected=there and there.oid, new=link.oid, hooks=False)
        raise self._error(
            f"{self.kind} {self.name} has other revisions on {self.remote.name}, "
            f"so {short(link.digest)} cannot be pushed there"
        )

    def _tip(self, depth: int) -> Oid | None:
        # A depth would cut the history of a local copy too.
        return self.remote.fetch(self.ref, depth=None if self.repo.refs.read(self.ref) else depth)

    def _move(
        self, expected: Oid | None, write: Callable[[], StoredRevision]
    ) -> StoredRevision | None:
        revision = write()
        there = self.remote.push(self.ref, expected=expected, new=revision.oid, hooks=False)
        if there != revision.oid and all(one.oid != revision.oid for one in self.history()):
            return None
        self.follow_locally(revision.oid)
        return revision
