"""Which of an approval's signatures count: those of different people whom the checkpoint takes."""

from collections.abc import Iterable
from datetime import datetime

from foundry_git.git.repo import Repo
from foundry_git.lineage.signatures import Signer, identify
from foundry_git.model.head import Approval
from foundry_git.model.ids import Digest, Oid
from foundry_git.model.kinds.checkpoint import Checkpoint


def counted(
    repo: Repo,
    step: Checkpoint,
    request: Digest,
    signatures: Iterable[str],
    trusted: Oid | None,
    at: datetime | None = None,
) -> dict[str, Signer]:
    """By signature. A person's second one is left out. `trusted` is the commit that lists them."""
    found: dict[str, Signer] = {}
    for signature in signatures:
        who = identify(repo, signature, request, trusted, among=step.signers, at=at)
        if who is None or (who.may_be_anyone and step.approvals > 1):
            continue
        if not any(map(who.is_same_person, found.values())):
            found[signature] = who
    return found


def signers_of(
    repo: Repo,
    step: Checkpoint,
    approval: Approval,
    trusted: Oid | None,
    at: datetime | None = None,
) -> list[str]:
    """Worked out from the signatures. The names that a journal records are never believed."""
    people = counted(repo, step, approval.request.digest, signatures_in(approval), trusted, at)
    return [who.name for who in people.values()]


def signatures_in(approval: Approval) -> list[str]:
    return [one.signature for one in approval.signatures] or [*filter(None, [approval.signature])]
