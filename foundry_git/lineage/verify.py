"""`verify`: the verdicts on a commit or a range, in any clone."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from foundry_git.git.names import USUAL_BRANCHES, default_branch_name, warn_if_ambiguous
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.lineage import commits, trusted_policy
from foundry_git.lineage.branches import Branch
from foundry_git.lineage.findings import Finding
from foundry_git.lineage.push_check import rewrites
from foundry_git.lineage.run_index import GatePass, RunIndex
from foundry_git.lineage.trusted_policy import Policies, Warn
from foundry_git.lineage.verdicts import Case, Judge, check_gate_pass
from foundry_git.model.errors import ConfigInvalid, NotFound, Usage
from foundry_git.model.ids import Oid
from foundry_git.model.key_checks import is_branch
from foundry_git.model.kinds.land import target_branch

Require = Literal["foundry", "all"]


class Report(NamedTuple):
    findings: list[Finding]
    objection: str | None  # to the range as a whole


class Verifier:
    def __init__(self, repo: Repo, remote: Remote | None, warn: Warn) -> None:
        self._repo, self._remote, self._warn = repo, remote, warn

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

    def trusted_for(self, commit: commits.Commit) -> Oid | None:
        """A protected branch just before `commit` joined it, or else the default branch's tip."""
        if not commit.parents:
            return None
        first = None
        for tip in self._protected_tips(commit.oid):
            first = first or tip
            if before := trusted_policy.before_joining(self._repo, commit, tip):
                return before
        return first or commit.parents[0]

    def check_landing(self, gate_pass: GatePass) -> None:
        """Raise unless the candidate would be `verified` once it is on its target branch."""
        repo, (state, _) = self._repo, gate_pass
        base, target = state.head.base, target_branch(state.plan)
        # A protected branch that is at the base now is the one just before the commit joins it.
        protected = list(self._protected_tips(base))
        trusted = base if base in protected or not protected else protected[0]
        if not state.plan.baseline_ref:  # a pinned overlay lands, and the policy says if it counts
            policy, joins = Policies(repo, self._warn).at(trusted, quietly=True), trusted
            # A branch that is not protected may keep a profile of its own.
            if not policy.protects(target, default=self._default_name()):
                policy = policy._replace(profiles=None)
                joins = (target and Branch(repo, self._remote, target).tip()) or base
            commit = commits.one(repo, state.head.candidate)
            Case(repo, RunIndex(repo), commit, joins, policy).check_profile(gate_pass)
        check_gate_pass(repo, gate_pass, trusted)

    def _protected_tips(self, wanted: Oid) -> Iterator[Oid]:
        """The default branch and those that its policy names, each deep enough to show `wanted`."""
        repo, remote = self._repo, self._remote
        if remote is None:
            defaults = trusted_policy.known_default_tips(repo)
        elif self._default:
            defaults = [self._default[1]]
            self._default[0].holds(wanted, defaults[0])
        else:
            return
        yield from defaults
        listed = Policies(repo, self._warn).at(next(iter(defaults), None), quietly=True).branches
        # Both usual names are listed unasked, and on a forge anyone may create the unused one.
        for name in (name for name in listed if name not in USUAL_BRANCHES):
            if remote is None:
                yield from trusted_policy.known_tips(repo, name)
            elif tip := (branch := Branch(repo, remote, name)).tip():
                branch.holds(wanted, tip)
                yield tip

    def _attempt(self, revisions: str, require: Require | None) -> Report:
        repo = self._repo
        start, dots, end = revisions.partition("..")
        old = self._commit(start or "HEAD") if dots else None
        new = self._commit((end if dots else start) or "HEAD")
        if old:
            trusted: Oid | None = old
            judged = commits.between(repo, old, new)
        else:
            trusted = self.trusted_for(commits.one(repo, new))
            judged = [commits.one(repo, new)]  # read again, since that may have fetched its parent
        policy = Policies(repo, self._warn).at(None if not old and judged[0].cut else trusted)
        line, objection = [], None
        if (require or policy.require) == "all":
            line = commits.first_parent_line(repo, old, new) if old else judged
            # A merge that has A as its second parent could put back any older tree.
            if old and line and line[-1].parents[:1] != (old,) and repo.is_ancestor(old, new):
                objection = rewrites(old)
        index = RunIndex(repo, remote=self._remote)
        index.prefetch(name for commit in judged if not commit.cut for name in commit.runs)
        judge, on_line = Judge(repo, index), {c.oid for c in line}
        findings = [
            replace(
                judge.judge(commit, trusted, policy),
                required=bool(commit.runs or commit.cut or commit.oid in on_line),
            )
            for commit in judged
        ]
        return Report(findings, objection)

    def _commit(self, revision: str) -> Oid:
        repo, remote = self._repo, self._remote
        if found := repo.find(revision):
            return found
        # A CI checkout has no copy of the branch that a pull request is for.
        name = revision.removeprefix(f"{remote.name}/") if remote else ""
        fetched = Branch(repo, remote, name).tip() if name and is_branch(name) else None
        return fetched or repo.commit(revision)

    def _deepening(self) -> Iterator[bool]:
        if self._remote and self._repo.shallow_commits() and self._default:
            for _ in islice(self._remote.deepening(self._default[0].name), 1, None):
                yield True

    def _default_name(self) -> str | None:
        if self._remote is None:
            return default_branch_name(self._repo)
        return self._default[0].name if self._default else None

    @cached_property
    def _default(self) -> tuple[Branch, Oid] | None:
        assert self._remote is not None
        for name in dict.fromkeys(filter(None, (self._remote.default_branch(), *USUAL_BRANCHES))):
            branch = Branch(self._repo, self._remote, name)
            if tip := branch.tip():
                return branch, tip
        return None
