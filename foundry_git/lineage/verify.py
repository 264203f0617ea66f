"""`verify`: the verdicts on a commit or a range, in any clone."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from foundry_git.archive.shards import ARCHIVE_REFS
from foundry_git.base.errors import ConfigInvalid, NotFound, Usage
from foundry_git.base.ids import Oid
from foundry_git.git.names import (
    USUAL_BRANCHES,
    default_branch_name,
    home_remote,
    warn_if_ambiguous,
)
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.lineage import change, trusted_policy
from foundry_git.lineage.acceptance import Accepted, Standing
from foundry_git.lineage.findings import Finding
from foundry_git.lineage.push_check import rewrites
from foundry_git.lineage.run_index import GatePass, RunIndex
from foundry_git.lineage.trusted_policy import Policies, Warn
from foundry_git.lineage.verdicts import Case, Judge, check_gate_pass
from foundry_git.plan.key_checks import is_branch
from foundry_git.plan.kinds.checkpoint import Checkpoint
from foundry_git.plan.kinds.land import land_step, target_branch
from foundry_git.plan.state import State
from foundry_git.profile.policy import Policy
from foundry_git.sharing.branches import Branch
from foundry_git.store import locations

Require = Literal["foundry", "all"]


class Report(NamedTuple):
    findings: list[Finding]
    objection: str | None  # to the range as a whole


class Verifier:
    def __init__(self, repo: Repo, remote: Remote | None, warn: Warn) -> None:
        self._repo, self._remote, self._warn = repo, remote, warn
        self._tips: dict[str, list[Oid]] = {}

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

    def as_accepted(self, state: State) -> Iterator[Standing]:
        """Yield how each protected branch that holds a run's candidate stood when it took it."""
        head = state.head
        # From the base, not the parent: with no work step they differ, and it may list the signer.
        commit = change.one(self._repo, head.candidate)._replace(parents=(head.base,))
        since = head.base if head.base != head.candidate else None
        return Accepted(self._repo, self._protected(commit.oid), since).standings(commit)

    def in_retrospect(self, state: State, step: Checkpoint) -> Iterator[Standing]:
        """Yield what an approval answers to once its run has landed or succeeded."""
        repo, head = self._repo, state.head
        first = None
        for standing in self.as_accepted(state):
            first = first or standing
            yield standing
        approval = head.steps[step.name].approval
        copies = self._tips_of(self._default) if self._default else []
        if first is None:
            yield Standing(next(iter(copies), head.base))
        elif copies and approval and not lands_with_the_commit(state, step):
            # It came after the commit, and so may its signer have.
            tip = next((at for at in copies if repo.is_ancestor(head.candidate, at)), copies[0])
            until = f"--min-age={int(first.time_for(repo, approval.time).timestamp())}"
            if then := repo.git.text("rev-list", "-1", "--first-parent", until, tip, "--"):
                yield first._replace(trusted=Oid(then))

    def check_landing(self, gate_pass: GatePass) -> None:
        """Raise unless the candidate would be `verified` once it is on its target branch."""
        repo, (state, _) = self._repo, gate_pass
        base, target = state.head.base, target_branch(state.plan)
        # A protected branch that is at the base now is the one just before the commit joins it.
        protected = list(chain.from_iterable(self._protected(base)))
        trusted = base if base in protected or not protected else protected[0]
        if not state.plan.baseline_ref:  # a pinned overlay lands, and the policy says if it counts
            policy, joins = Policies(repo, self._warn).at(trusted, quietly=True), trusted
            # A branch that is not protected may keep a profile of its own.
            if not policy.protects(target, default=self._default):
                policy = policy._replace(profiles=None)
                joins = (target and Branch(repo, self._remote, target).tip()) or base
            commit = change.one(repo, state.head.candidate)
            Case(repo, RunIndex(repo), commit, Standing(joins), policy).check_profile(gate_pass)
        check_gate_pass(repo, gate_pass, lambda _: [Standing(trusted)])

    def _protected(self, wanted: Oid, target: Oid | None = None) -> Iterator[list[Oid]]:
        """Yield the tips of each protected branch's copies, deep enough to show `wanted`.

        `target` is the tip of the branch that it is about to land on, if it is.
        """
        remote = self._remote
        for name in self._protected_names(target):
            tips = self._tips_of(name)
            if target and not remote and self._pushed_tip(name) == target:
                continue  # what our own copy has beyond that is yet to be pushed
            if remote and tips:
                remote.holds(name, tips[0], wanted)
            yield tips

    def _protected_names(self, target: Oid | None) -> list[str]:
        default = self._default
        tip = next(iter(self._tips_of(default)), None) if default else None
        return Policies(self._repo, self._warn).protected(default, tip, target)

    def _tips_of(self, name: str) -> list[Oid]:
        """Return the remote's tip of a branch; with no remote, the copies that this clone has."""
        repo, remote = self._repo, self._remote
        if name not in self._tips:
            if remote:
                self._tips[name] = [*filter(None, [self._remote_tip(remote, name)])]
            elif name == self._default:
                self._tips[name] = trusted_policy.known_default_tips(repo)
            else:
                self._tips[name] = trusted_policy.known_tips(repo, name)
        return self._tips[name]

    def _remote_tip(self, remote: Remote, name: str) -> Oid | None:
        """Return the remote's tip of a branch, fetching it only if it has moved."""
        branch = Branch(self._repo, remote, name)
        listed = self._listing[1].get(branch.ref)
        return listed if listed is None or listed in remote.known_branch_tips() else branch.tip()

    @cached_property
    def _listing(self) -> tuple[str | None, dict[str, Oid]]:
        """The remote's default branch, and all the refs that a verdict may need."""
        prefixes = ("refs/heads/", locations.RUNS, ARCHIVE_REFS)
        if self._remote is None:
            return None, {}
        return self._remote.default_branch_and_refs(*(f"{prefix}*" for prefix in prefixes))

    def _pushed_tip(self, name: str) -> Oid | None:
        return self._repo.find(f"refs/remotes/{home_remote(self._repo)}/{name}")

    def _attempt(self, revisions: str, require: Require | None) -> Report:
        start, dots, end = revisions.partition("..")
        if not dots:
            return Report([self._judge_one(self._commit(start or "HEAD"), require)], None)
        return self._judge_range(
            self._commit(start or "HEAD"), self._commit(end or "HEAD"), require
        )

    def _judge_one(self, oid: Oid, require: Require | None) -> Finding:
        repo, policies = self._repo, Policies(self._repo, self._warn)
        branches = list(self._protected(oid))
        default = next(chain.from_iterable(branches), None)
        commit = change.one(repo, oid)  # only now, since that may have fetched its parent
        parent = None if commit.cut else next(iter(commit.parents), None)
        accepted = Accepted(repo, branches, parent)
        standings = [*accepted.standings(commit)] or [Standing(parent and (default or parent))]
        rules = [(one, policies.at(one.trusted)) for one in standings]
        is_strict = (require or rules[0][1].require) == "all"
        return _judged(self._judge([commit]), commit, rules, must_verify=is_strict)

    def _judge_range(self, old: Oid, new: Oid, require: Require | None) -> Report:
        """Judge what was accepted as its branch stood then, and the rest as landing on `old`."""
        repo, policies = self._repo, Policies(self._repo, self._warn)
        policy = policies.at(old)
        names = dict.fromkeys((*self._protected_names(None), *self._protected_names(old)))
        target = old if any(old in self._tips_of(name) for name in names) else None
        accepted = Accepted(repo, self._protected(new, target), old)
        judged, line = change.between(repo, old, new), change.first_parent_line(repo, old, new)
        is_strict, on_line = (require or policy.require) == "all", {c.oid for c in line}
        joining = on_line if target and is_strict else set()
        standings = [[*accepted.standings(c, as_first_parent=c.oid in joining)] for c in judged]
        then = policies.at_each({one.trusted or old for each in standings for one in each})
        judge, findings = self._judge(judged), []
        for commit, each in zip(judged, standings, strict=True):
            rules = [(one, then[one.trusted or old]) for one in each] or [(Standing(old), policy)]
            must = commit.oid in on_line and (require or rules[0][1].require) == "all"
            findings.append(
                _judged(judge, commit, rules, must_verify=must or commit.oid in joining)
            )
        # A merge that has A as its second parent could put back any older tree.
        if is_strict and line and line[-1].parents[:1] != (old,) and repo.is_ancestor(old, new):
            return Report(findings, rewrites(old))
        return Report(findings, None)

    def _judge(self, judged: list[change.Commit]) -> Judge:
        index = RunIndex(self._repo, remote=self._remote, listed=self._listing[1])
        index.prefetch(name for commit in judged if not commit.cut for name in commit.runs)
        return Judge(self._repo, index)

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
            for _ in islice(self._remote.deepening(self._default), 1, None):
                yield True

    @cached_property
    def _default(self) -> str | None:
        if self._remote is None:
            return default_branch_name(self._repo)
        names = filter(None, (self._listing[0], *USUAL_BRANCHES))
        return next(filter(self._tips_of, names), None)


def lands_with_the_commit(state: State, step: Checkpoint) -> bool:
    """Tell whether a checkpoint's approval is one that landing its run's change took."""
    land, head = land_step(state.plan), state.head
    return bool(land and step in state.plan.before(land.name) and head.candidate != head.base)


def _judged(
    judge: Judge,
    commit: change.Commit,
    rules: Iterable[tuple[Standing, Policy]],
    *,
    must_verify: bool,
) -> Finding:
    required = bool(commit.runs or commit.cut or must_verify)
    return replace(judge.judge(commit, rules), required=required)
