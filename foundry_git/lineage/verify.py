"""`verify`: the verdicts on a commit or a range, in any clone."""

import shlex
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from foundry_git.base.codec import ProblemSummary, Value
from foundry_git.base.errors import ConfigInvalid, Hint, LineageBroken, NotFound, Usage
from foundry_git.base.ids import Oid
from foundry_git.git.remote import Remote, named_remote
from foundry_git.git.repo import Repo, home_remote, warn_if_ambiguous
from foundry_git.lineage import change
from foundry_git.lineage.acceptance import Accepted, Standing
from foundry_git.lineage.findings import Finding, hints_for
from foundry_git.lineage.protected_branches import ProtectedBranches
from foundry_git.lineage.push_check import rewrites
from foundry_git.lineage.run_index import RunIndex
from foundry_git.lineage.trusted_policy import Policies, Warn
from foundry_git.lineage.verdicts import judge
from foundry_git.plan.key_checks import is_branch
from foundry_git.profile.policy import Policy
from foundry_git.sharing.branches import Branch

Require = Literal["foundry", "all"]


class Report(NamedTuple):
    findings: list[Finding]
    objection: str | None  # to the range as a whole


class Verifier:
    def __init__(self, repo: Repo, remote: Remote | None, warn: Warn) -> None:
        self._repo, self._remote, self._warn = repo, remote, warn
        self._branches = ProtectedBranches(repo, remote, warn)

    def verify(self, revisions: str, require: Require | None) -> Report:
        """Judge REV or A..B. With a remote, a shallow clone is deepened until it can tell."""
        if "..." in revisions:
            raise Usage(f"{revisions!r} has three dots", "give one commit, or a range A..B")
        if require not in (None, *get_args(Require)):
            raise Usage(f"require cannot be {require!r}", "choose foundry or all")
        for name in filter(None, revisions.split("..")):
            warn_if_ambiguous(self._repo, name)
        deeper = self._deepening()
        while True:
            try:
                report = self._attempt(revisions, require)
            except (NotFound, ConfigInvalid):
                if next(deeper, False):
                    continue
                raise
            unsure = any(finding.verdict == "unknown" for finding in report.findings)
            if not (unsure or report.objection) or not next(deeper, False):
                return report

    def _attempt(self, revisions: str, require: Require | None) -> Report:
        start, dots, end = revisions.partition("..")
        first = self._commit(start or "HEAD")
        if dots:
            return self._judge_range(first, self._commit(end or "HEAD"), require)
        return Report([self._judge_one(first, require)], None)

    def _judge_one(self, oid: Oid, require: Require | None) -> Finding:
        repo, policies = self._repo, Policies(self._repo, self._warn)
        branches = list(self._branches.tips(oid))
        default = next(chain.from_iterable(branches), None)
        commit = change.read_commit(repo, oid)  # only now, since that may have fetched its parent
        parent = None if commit.cut else next(iter(commit.parents), None)
        accepted = Accepted(repo, branches, parent)
        standings = [*accepted.standings(commit)] or [Standing(parent and (default or parent))]
        rules = [(one, policies.at(one.trusted)) for one in standings]
        is_strict = (require or rules[0][1].require) == "all"
        return _judged(self._index([commit]), commit, rules, must_verify=is_strict)

    def _judge_range(self, old: Oid, new: Oid, require: Require | None) -> Report:
        """Judge what was accepted as its branch stood then, and the rest as landing on `old`."""
        repo, policies = self._repo, Policies(self._repo, self._warn)
        policy = policies.at(old)
        names = dict.fromkeys((*self._branches.names(None), *self._branches.names(old)))
        target = old if any(old in self._branches.tips_of(name) for name in names) else None
        accepted = Accepted(repo, self._branches.tips(new, target), old)
        judged, line = change.between(repo, old, new), change.first_parent_line(repo, old, new)
        is_strict, on_line = (require or policy.require) == "all", {c.oid for c in line}
        joining = on_line if target and is_strict else set()
        standings = [[*accepted.standings(c, as_first_parent=c.oid in joining)] for c in judged]
        then = policies.at_each({one.trusted or old for each in standings for one in each})
        index, findings = self._index(judged), []
        for commit, each in zip(judged, standings, strict=True):
            rules = [(one, then[one.trusted or old]) for one in each] or [(Standing(old), policy)]
            must = commit.oid in on_line and (require or rules[0][1].require) == "all"
            must |= commit.oid in joining
            findings.append(_judged(index, commit, rules, must_verify=must))
        # A merge that has A as its second parent could put back any older tree.
        if is_strict and line and line[-1].parents[:1] != (old,) and repo.is_ancestor(old, new):
            return Report(findings, rewrites(old))
        return Report(findings, None)

    def _index(self, judged: list[change.ListedCommit]) -> RunIndex:
        index = RunIndex(self._repo, remote=self._remote, listed=self._branches.listing[1])
        index.prefetch(name for commit in judged if not commit.cut for name in commit.runs)
        return index

    def _commit(self, revision: str) -> Oid:
        repo, remote = self._repo, self._remote
        if found := repo.find(revision):
            return found
        # A CI checkout has no copy of the branch that a pull request is for.
        name = revision.removeprefix(f"{remote.name}/") if remote else ""
        fetched = Branch(repo, remote, name).tip() if name and is_branch(name) else None
        return fetched or repo.commit(revision)

    def _deepening(self) -> Iterator[bool]:
        if self._remote and self._repo.shallow_commits() and self._branches.default:
            for _ in islice(self._remote.deepening(self._branches.default), 1, None):
                yield True


def _judged(
    index: RunIndex,
    commit: change.ListedCommit,
    rules: Iterable[tuple[Standing, Policy]],
    *,
    must_verify: bool,
) -> Finding:
    required = bool(commit.runs or commit.cut or must_verify)
    return replace(judge(index, commit, rules), required=required)


class Verification(Value, frozen=True):
    """It is true only if the policy accepts every commit."""

    commits: tuple[Finding, ...]
    problem: ProblemSummary | None

    def __bool__(self) -> bool:
        return self.problem is None


def verify(
    repo: Repo, revisions: str, require: Require | None, remote: str | None, warn: Warn
) -> Verification:
    """Judge REV or A..B, and say what to do about the commits that are refused."""
    verifier = Verifier(repo, named_remote(repo, remote), warn)
    findings, objection = verifier.verify(revisions, require)
    refused = [finding for finding in findings if finding.refused]
    if not refused and not objection:
        return Verification(tuple(findings), None)
    hints = []
    # A squash without trailers is unclaimed until its run has been fetched.
    index = RunIndex(repo)
    findable = [f for f in refused if not (f.run and index.is_forgotten(f.run))]
    if not remote and any(finding.verdict in ("unknown", "unclaimed") for finding in findable):
        again = ["git", "foundry", "verify", revisions, "--remote", home_remote(repo)]
        again += ["--require", require] if require else []
        hints.append(Hint("to fetch runs and history", shlex.join(again)))
    if missing := next((f.run for f in findable if f.verdict == "unknown"), None):
        hints.append(Hint("if the run was never shared", f"git foundry share {missing}"))
    if objection:
        hints.append(Hint("rebase the branch, in place of merging its target into it"))
    lines = [*filter(None, [objection]), *map(str, refused[:20])]
    hints += hints_for(refused, "git foundry run --from BRANCH")
    error = LineageBroken("\n".join(lines), *hints)
    return Verification(tuple(findings), ProblemSummary(error.code, error.message, error.hint))
