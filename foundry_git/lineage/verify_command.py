"""`verify`: the verdicts on commits, and what to do about those that are refused."""

import shlex

from foundry_git.base.errors import Hint, LineageBroken
from foundry_git.base.values import ProblemSummary, Value
from foundry_git.git.names import home_remote
from foundry_git.git.remote import named_remote
from foundry_git.git.repo import Repo
from foundry_git.lineage.findings import Finding, hints_for
from foundry_git.lineage.run_index import RunIndex
from foundry_git.lineage.trusted_policy import Warn
from foundry_git.lineage.verify import Require, Verifier

__all__ = ["Finding", "Verification", "verify"]


class Verification(Value, frozen=True):
    """It is true only if the policy accepts every commit."""

    commits: tuple[Finding, ...]
    problem: ProblemSummary | None

    def __bool__(self) -> bool:
        return self.problem is None


def verify(
    repo: Repo, revisions: str, require: Require | None, remote: str | None, warn: Warn
) -> Verification:
    findings, objection = Verifier(repo, named_remote(repo, remote), warn).verify(
        revisions, require
    )
    refused = [finding for finding in findings if finding.refused]
    if not refused and not objection:
        return Verification(tuple(findings), None)
    hints = []
    # A squash without trailers is unclaimed until its run has been fetched.
    index = RunIndex(repo)
    findable = [f for f in refused if not (f.run and index.is_forgotten(f.run))]
    if not remote and any(finding.verdict in ("unknown", "unclaimed") for finding in findable):
        again = f"git foundry verify {shlex.join([revisions, '--remote', home_remote(repo)])}"
        hints.append(
            Hint("to fetch runs and history", again + f" --require {require}" * bool(require))
        )
    if missing := next((f.run for f in findable if f.verdict == "unknown"), None):
        hints.append(Hint("if the run was never shared", f"git foundry share {missing}"))
    if objection:
        hints.append(Hint("rebase the branch, in place of merging its target into it"))
    lines = [*filter(None, [objection]), *map(str, refused[:20])]
    error = LineageBroken(
        "\n".join(lines), *hints, *hints_for(refused, "git foundry run --from BRANCH")
    )
    return Verification(tuple(findings), ProblemSummary(error.code, error.message, error.hint))
