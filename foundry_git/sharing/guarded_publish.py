"""Publishing a revision on a run's behalf: an effect whose probe is built in."""

from collections.abc import Callable

from foundry_git.base import codec
from foundry_git.base.errors import ArtifactConflict, RemoteDeclined, Usage
from foundry_git.base.ids import Digest, digest_of
from foundry_git.git.objects import Entry
from foundry_git.plan.state import State
from foundry_git.sharing.session import Session
from foundry_git.store import effects
from foundry_git.store.revisions import Provenance, RevisionLog, RevisionRecord


def provenance_of(state: State, step: str | None) -> Provenance:
    head = state.head
    return Provenance(head.id, head.origin, head.plan_digest, step, head.candidate)


def result_of(record: RevisionRecord) -> str:
    digest = digest_of(codec.encode(record))
    return codec.encode({"artifact": record.name, "revision": digest}).decode()


def publish(
    session: Session,
    revisions: RevisionLog,
    record: RevisionRecord,
    content: Callable[[], Entry],
    key: str,
    request: Digest,
) -> Digest:
    """Publish `record` under a reservation, unless this run has done so. Returns its digest."""
    digest = digest_of(codec.encode(record))
    result = result_of(record)

    def probe() -> effects.Found | bool:
        found = revisions.find(record)
        return effects.Found(result, found.link) if found else False

    if effects.begin(session, key, request, probe=probe, idempotent=True) is None:
        try:
            revision = revisions.publish(record, content)
        except (ArtifactConflict, RemoteDeclined, Usage) as error:
            # An earlier controller of this run may have got there since the probe.
            if isinstance(error, RemoteDeclined) or not (found := revisions.find(record)):
                effects.abandon(session, key, f"nothing was published ({error.code})")
                raise
            revision = found
        done = effects.completion(key, result, by="controller", revision=revision.link)
        effects.complete(session, done)
    return digest
