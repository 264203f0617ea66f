"""The stored records of a revision. `revisions.py` reads and writes them."""

from typing import Literal

from msgspec import field

from foundry_git.base.codec import Record
from foundry_git.base.ids import Digest, Name, Oid

RevisionKind = Literal["artifact", "overlay"]


class Provenance(Record, frozen=True):
    """The run that published a revision."""

    run: Name
    origin: Digest
    plan_digest: Digest
    made_by: Name | None = field(name="step")  # the part of its plan, if it has parts
    commit: Oid | None = field()


class RevisionRecord(Record, frozen=True):
    """Stored as `revision.json`. The digest of that blob is the revision's."""

    format: int
    kind: RevisionKind
    name: Name
    file_name: str
    content_digest: Digest
    size_bytes: int
    predecessor: Digest | None
    provenance: Provenance | None


class RevisionLink(Record, frozen=True):
    """How an event names a revision."""

    kind: RevisionKind
    name: Name
    digest: Digest
    oid: Oid


def revision_named_by(fact: object) -> RevisionLink | None:
    """Return the revision that an event publishes, or that a run was sealed with."""
    return getattr(fact, "revision", None) or getattr(fact, "overlay_revision", None)
