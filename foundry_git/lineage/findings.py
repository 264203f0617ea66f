"""What verification says about a commit. These fields are the JSON of `verify`."""

from typing import Literal

from foundry_git.base.codec import Record
from foundry_git.base.errors import Hint
from foundry_git.base.ids import Digest, Oid, short
from foundry_git.base.text import one_line
from foundry_git.plan.isolation import Isolated

Verdict = Literal["verified", "untested-merge", "broken", "unknown", "unclaimed"]


class Tested(Record, frozen=True):
    step: str
    test_result_digest: Digest | None
    skipped: bool = False  # the change touches none of its paths


class Approved(Record, frozen=True):
    step: str
    request: Digest
    by: str  # as the approver gave it
    signer: str | None  # the listed principal, at a `signed` checkpoint
    carried_from: Oid | None = None  # the tree that the person saw, if it is not this one
    signers: tuple[str, ...] = ()  # `signer`, and any others who had to sign


class Published(Record, frozen=True):
    name: str
    digest: Digest


class Chain(Record, frozen=True):
    """The plan, tests and approvals behind a commit."""

    title: str
    plan_digest: Digest
    profile: str | None
    sealed_base: Oid
    base: Oid
    tree: Oid | None
    tests: list[Tested]
    approvals: list[Approved]
    artifacts: list[Published]
    isolation: list[Isolated]
    params: dict[str, str]
    left_out: list[str]  # the steps whose `when` did not match


class Finding(Record, frozen=True):
    oid: Oid
    subject: str
    verdict: Verdict
    run: str | None
    reason: str
    chain: Chain | None = None
    #: Whether the policy demands `verified` of this commit.
    required: bool = False

    @property
    def refused(self) -> bool:
        return self.required and self.verdict != "verified"

    def __str__(self) -> str:
        return f"{short(self.oid)} is {self.verdict}: {one_line(self.reason)}"


def hints_for(refused: list[Finding], run_from: str) -> list[Hint]:
    known = next((finding for finding in refused if finding.verdict != "unknown"), None)
    if known is None:
        return []
    again = Hint("to have the change tested and approved as it is now", run_from)
    if known.run is None:
        return [again]
    return [Hint("to see what the run has passed", f"git foundry status {known.run}"), again]
