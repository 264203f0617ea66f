"""Records that are named by their digest: requests and revisions."""

from typing import Literal

from foundry_git.model.codec import Record, encode
from foundry_git.model.ids import Digest, Name, Oid, digest_of

RevisionKind = Literal["artifact", "overlay"]


class Request(Record, frozen=True):
    """Everything that an approval stands for."""

    run: Name
    origin: Digest  # the run's first event, so that no other run can reuse a signature
    step: Name
    attempt: int
    plan_digest: Digest
    base: Oid
    tree: Oid
    test_result_digests: dict[str, Digest]
    outputs: dict[str, Oid]

    @property
    def digest(self) -> Digest:
        return digest_of(encode(self))


class Provenance(Record, frozen=True):
    """The run that published a revision."""

    run: Name
    origin: Digest
    plan_digest: Digest
    step: Name | None
    commit: Oid | None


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
    """The revision that an event publishes, or the overlay's that a run was sealed with."""
    return getattr(fact, "revision", None) or getattr(fact, "overlay_revision", None)
