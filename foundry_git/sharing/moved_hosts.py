"""The notice on a host whose runs have moved, which keeps new runs from starting there.

Without it, a stale clone could start an id, or a key of `once`, that is also used on the new host.
It is an artifact, so it moves by compare-and-set and the server hook checks it.
"""

import shlex
from contextlib import suppress

from foundry_git.base import codec, limits
from foundry_git.base.codec import Record
from foundry_git.base.errors import ArtifactConflict, Hint, RemoteMismatch
from foundry_git.git.objects import FILE, Entry
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.sharing.remotes import remote_with_identity
from foundry_git.sharing.revisions import revisions_on
from foundry_git.store import locations
from foundry_git.store.revisions import RevisionLog, StoredRevision, content_of

_NAME = "foundry.moved"
NOTICE_REF = locations.REVISIONS["artifact"] + _NAME


class _Notice(Record, frozen=True):
    #: The old host's identities. A mirror has the notice too, and is not bound by it.
    old: tuple[str, ...]
    new: str | None  # None: the runs have come back


class HostMoved(RemoteMismatch):
    """A command has reached the host that the runs have left."""


def moved(repo: Repo, what: str, old: Remote, new_host: str) -> HostMoved:
    hint = Hint(
        "give that remote the new address", f"git remote set-url {shlex.quote(old.name)} URL"
    )
    if known := remote_with_identity(repo, new_host):
        hint = Hint(command=f"git foundry fetch --remote {shlex.quote(known.name)}")
    return HostMoved(
        f"{what} has moved from {old.name} to {new_host}; nothing was done here",
        hint,
        Hint("if that move was cut short", "git foundry share --moved-from OLD --remote NEW"),
    )


def refuse_new_run(remote: Remote) -> None:
    if new_host := moved_to(remote):
        raise moved(remote.repo, "this project", remote, new_host)


def moved_to(remote: Remote) -> str | None:
    return _read(remote, _log(remote).latest())


def post(remote: Remote, new_host: str | None) -> str | None:
    """Record on the remote where its runs go. None takes the notice down.

    Returns what it says in the end, so that of two moves to different hosts only one goes on.
    """
    log = _log(remote)
    latest = log.latest()
    if (now := _read(remote, latest)) == new_host or (now and new_host):
        return now
    data = codec.encode(_Notice(remote.identities, new_host))
    record = log.describe([data], "moved.json", expected=latest and latest.digest, provenance=None)
    with suppress(ArtifactConflict):
        log.publish(record, lambda: Entry(FILE, remote.repo.objects.write_blob(data)))
        return new_host
    return moved_to(remote)


def _log(remote: Remote) -> RevisionLog:
    return revisions_on(remote.repo, "artifact", _NAME, remote)


def _read(remote: Remote, revision: StoredRevision | None) -> str | None:
    if revision is None:
        return None
    what = f"the artifact {_NAME} on {remote.name}"
    limits.check_size(what, revision.record.size_bytes, limits.CONFIG_BYTES, "delete its ref")
    notice = codec.decode(b"".join(content_of(remote.repo.objects, revision)), _Notice, what)
    return notice.new if any(map(remote.is_at, notice.old)) else None
