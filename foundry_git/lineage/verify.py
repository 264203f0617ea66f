"""`verify`: the verdict on a commit or a range. What a journal claims is checked against Git."""

import shlex
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Literal, get_args

from msgspec.structs import replace

from foundry_git.base import errors
from foundry_git.base.codec import ProblemSummary, Record, Value
from foundry_git.base.errors import Hint, LineageBroken, Usage
from foundry_git.base.ids import Digest, Oid, is_name, short
from foundry_git.base.text import one_line
from foundry_git.git.objects import Unreadable
from foundry_git.git.remote_refs import remembering
from foundry_git.git.repo import Repo, home_remote, warn_if_ambiguous
from foundry_git.lineage import commits
from foundry_git.lineage.commits import ListedCommit
from foundry_git.lineage.evidence import GatePass, MissingHistory, check_gate_pass
from foundry_git.lineage.protected_branches import (
    Accepted,
    Policies,
    ProtectedBranches,
    Standing,
    profile_changes,
)
from foundry_git.lineage.run_index import Recorded, RunIndex
from foundry_git.lineage.signatures import ProgramMissing, check_signers_kept
from foundry_git.plan.candidate import revisions_for
from foundry_git.plan.keys import is_branch
from foundry_git.plan.kinds.checkpoint import change_checkpoints
from foundry_git.plan.kinds.land import land_step
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.state import Isolated, State, gate_gap, isolated_steps
from foundry_git.profile.resolve import UNRESOLVED, Policy, same_profile

if TYPE_CHECKING:
    from foundry_git.git.remote import Remote

Require = Literal["foundry", "all"]
#: The best first.
Verdict = Literal["verified", "untested-merge", "unknown", "broken", "unclaimed"]
_CANNOT_TELL = (MissingHistory, Unreadable, errors.SchemaTooNew)
#: What a run's own data can cause. Trouble with the disk or the network is not a verdict.
_RUNS_FAULT = (*_CANNOT_TELL, LineageBroken, errors.GateFailed, errors.Integrity, *UNRESOLVED)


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
    """The verdict on one commit. Its fields, and those of its chain, are the JSON of `verify`."""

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


class Verification(Value, frozen=True):
    """It is true only if the policy accepts every commit."""

    commits: tuple[Finding, ...]
    problem: ProblemSummary | None

    def __bool__(self) -> bool:
        return self.problem is None


@remembering()
def verify(
    repo: Repo, revisions: str, require: Require | None, remote_name: str | None
) -> Verification:
    """Judge REV or A..B. With a remote, a shallow clone is deepened until it can tell."""
    from foundry_git.git.remote import named_remote

    remote = named_remote(repo, remote_name)
    if "..." in revisions:
        raise Usage(f"{revisions!r} has three dots", "give one commit, or a range A..B")
    if require not in (None, *get_args(Require)):
        raise Usage(f"require cannot be {require!r}", "choose foundry or all")
    for name in filter(None, revisions.split("..")):
        warn_if_ambiguous(repo, name)
    findings, objection = _Verifier(repo, remote, require).judge(revisions)
    refused = [finding for finding in findings if finding.refused]
    if not refused and not objection:
        return Verification(tuple(findings), None)
    index, hints = RunIndex(repo), []
    findable = [f for f in refused if not (f.run and index.is_forgotten(f.run))]
    # A squash without trailers is unclaimed until its run has been fetched.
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


def hints_for(refused: list[Finding], run_from: str) -> list[Hint]:
    known = next((finding for finding in refused if finding.verdict != "unknown"), None)
    if known is None:
        return []
    again = Hint("to have the change tested and approved as it is now", run_from)
    if known.run is None:
        return [again]
    return [Hint("to see what the run has passed", f"git foundry status {known.run}"), again]


def rewrites(old: Oid) -> str:
    return (
        f'under require = "all", the branch may only grow, and {short(old)} is not among the first '
        "parents of its new tip"
    )


class _Verifier:
    """Chooses the standings by which each commit is judged, and which commits must verify."""

    def __init__(self, repo: Repo, remote: "Remote | None", require: Require | None) -> None:
        self._repo, self._remote, self._require = repo, remote, require
        self._branches = ProtectedBranches(repo, remote)

    def judge(self, revisions: str) -> tuple[list[Finding], str | None]:
        """Return the findings, and any objection to the range as a whole."""
        (start, dots, end), deeper = revisions.partition(".."), self._deepening()
        while True:
            self._policies = Policies(self._repo)  # more history may show an earlier one
            try:
                first = self._commit(start)
                found = self._range(first, self._commit(end)) if dots else self._one(first)
            except (errors.NotFound, errors.ConfigInvalid):
                if next(deeper, False):
                    continue
                raise
            is_unsure = found[1] or any(finding.verdict == "unknown" for finding in found[0])
            if not (is_unsure and next(deeper, False)):
                return found

    def _one(self, oid: Oid) -> tuple[list[Finding], None]:
        branches = list(self._branches.tips(oid))
        default = next(chain.from_iterable(branches), None)
        commit = commits.read_commit(self._repo, oid)  # now, since that may have fetched its parent
        parent = None if commit.cut else next(iter(commit.parents), None)
        standings = [*Accepted(self._repo, branches, parent).standings(commit)]
        standings = standings or [Standing(parent and (default or parent))]
        must, *_ = (self._is_strict(one.trusted, warn=True) for one in standings)
        return [judge(self._index([commit]), self._policies, commit, standings, must=must)], None

    def _range(self, old: Oid, new: Oid) -> tuple[list[Finding], str | None]:
        """Judge what was accepted as its branch stood then, and the rest as landing on `old`."""
        repo, branches, is_strict = self._repo, self._branches, self._is_strict(old, warn=True)
        names = dict.fromkeys((*branches.names(None), *branches.names(old)))
        target = old if any(old in branches.tips_of(name) for name in names) else None
        accepted = Accepted(repo, branches.tips(new, target), old)
        judged, line = commits.between(repo, old, new), commits.first_parent_line(repo, old, new)
        on_line = {commit.oid for commit in line}
        joining = on_line if target and is_strict else set()
        standings = [[*accepted.standings(c, as_first_parent=c.oid in joining)] for c in judged]
        self._policies.preload({one.trusted or old for each in standings for one in each})
        index, findings = self._index(judged), []
        for commit, each in zip(judged, standings, strict=True):
            each = each or [Standing(old)]
            must = commit.oid in joining or (
                commit.oid in on_line and self._is_strict(each[0].trusted)
            )
            findings.append(judge(index, self._policies, commit, each, must=must))
        # A merge that has A as its second parent could put back any older tree.
        if is_strict and line and line[-1].parents[:1] != (old,) and repo.is_ancestor(old, new):
            return findings, rewrites(old)
        return findings, None

    def _is_strict(self, trusted: Oid | None, *, warn: bool = False) -> bool:
        policy = self._policies.at(trusted, warn=warn)
        return (self._require or policy.require) == "all"

    def _index(self, judged: list[ListedCommit]) -> RunIndex:
        index = RunIndex(self._repo, remote=self._remote)
        index.prefetch(name for commit in judged if not commit.cut for name in commit.runs)
        return index

    def _commit(self, revision: str) -> Oid:
        repo, remote, revision = self._repo, self._remote, revision or "HEAD"
        if found := repo.find(revision):
            return found
        from foundry_git.sharing.branches import Branch

        # A CI checkout has no copy of the branch that a pull request is for.
        name = revision.removeprefix(f"{remote.name}/") if remote else ""
        fetched = Branch(repo, remote, name).tip() if name and is_branch(name) else None
        return fetched or repo.commit(revision)

    def _deepening(self) -> Iterator[bool]:
        if self._remote and self._repo.shallow_commits() and self._branches.default:
            # Finding the default branch may itself have brought more history.
            yield from (True for _ in self._remote.deepening(self._branches.default))


def judge(
    index: RunIndex,
    policies: Policies,
    commit: ListedCommit,
    standings: list[Standing],
    *,
    must: bool,
) -> Finding:
    """Give the best verdict under any of `standings`: one for each branch that the commit is on.

    A commit that names a run has to verify. With `must`, so does any other.
    """
    found = _best(_Case(index, commit, one, policies.at(one.trusted)).judge() for one in standings)
    assert found is not None
    return replace(found, required=bool(commit.runs or commit.cut or must))


class _Case:
    """The judging of one commit under one policy."""

    def __init__(
        self, index: RunIndex, commit: ListedCommit, standing: Standing, policy: Policy
    ) -> None:
        self.repo, self.index, self.commit = index.repo, index, commit
        self.standing, self.policy = standing, policy

    def judge(self) -> Finding:
        if self.commit.cut:
            why = "history is missing: this clone is cut off at that commit"
            return self._finding("unknown", next(iter(self.commit.runs), None), why)
        if not self.commit.runs:
            return self._search()
        # Each run that a commit names must support it, whatever other runs might.
        for run_id in self.commit.runs:
            if (finding := self._named(run_id)).verdict != "verified":
                break
        return finding

    def _named(self, run_id: str) -> Finding:
        if not is_name(run_id):
            return self._finding("broken", None, f"{run_id[:120]!r} is not a run id")
        if not self.commit.parents:
            return self._finding("broken", run_id, "it has no parent, as every candidate has")
        try:
            found = _best(self._against(run_id, tip) for tip in self.index.tips(run_id))
        except (errors.Integrity, errors.SchemaTooNew) as cause:  # from fetching or finding it
            return self._failure(run_id, cause)
        if not (found and found.verdict == "verified") and self.index.is_forgotten(run_id):
            return self._finding("unknown", run_id, f"run {run_id} was forgotten")
        return found or self._finding("unknown", run_id, f"run {run_id} is not here")

    def _search(self) -> Finding:
        similar = self.index.resembling(self.commit) if self.commit.parents else iter(())
        known = (hint for hint in similar if not self.index.has_tombstone(hint.run_id))
        found = _best(self._against(hint.run_id, hint.tip) for hint in known)
        if found and found.verdict == "broken":  # it made no claim, so it has broken none
            why = f"it resembles run {found.run}, which does not support it: {found.reason}"
            return self._finding("unclaimed", None, why)
        return found or self._finding("unclaimed", None, "it matches no run")

    def _against(self, run_id: str, tip: Oid) -> Finding:
        try:
            run, commit = self.index.read(run_id, tip), self.commit
            if run.state.plan.is_external:
                raise LineageBroken(f"run {run_id} has no profile, and so verifies nothing")
            if commit.runs and commit.plans and run.state.head.plan_digest not in commit.plans:
                raise LineageBroken(f"it names another plan than that of run {run_id}")
            found = _best(self._supported(run, *match) for match in self._matches(run))
            return found or self._finding("broken", run_id, self._mismatch(run))
        except _RUNS_FAULT as cause:
            return self._failure(run_id, cause)

    def _matches(self, run: Recorded) -> Iterator[tuple[GatePass, bool]]:
        """Yield the gate passes of this change, and whether each was on exactly these trees."""
        repo, commit, elsewhere = self.repo, self.commit, []
        parent_tree = repo.objects.commit(commit.parents[0]).tree
        for gate_pass in reversed(run.gate_passes):
            if repo.objects.commit(gate_pass.state.head.base).tree != parent_tree:
                elsewhere.append(gate_pass)
            elif gate_pass.state.head.tree == commit.tree:
                yield gate_pass, True
        for gate_pass in elsewhere:
            if commits.same_patch(repo, gate_pass.state.head, commit.parents[0], commit.oid):
                yield gate_pass, False

    def _supported(self, run: Recorded, gate_pass: GatePass, exact: bool) -> Finding:
        head, parent = gate_pass.state.head, self.commit.parents[0]
        try:
            check_profile(self.repo, gate_pass, parent, self.standing.trusted, self.policy)
            signers = check_gate_pass(self.repo, gate_pass, lambda _: [self.standing])
        except _RUNS_FAULT as cause:
            return self._failure(head.id, cause)
        why = f"this tree passed the gate of run {head.id}"
        if not exact:
            why = f"it makes the change of run {head.id}, but that was tested on "
            why += f"{short(head.base)} and this is on {short(parent)}"
        found = self._finding("verified" if exact else "untested-merge", head.id, why)
        return replace(found, chain=_chain(run.state, gate_pass, signers))

    def _mismatch(self, run: Recorded) -> str:
        commit, state, land = self.commit, run.state, land_step(run.state.plan)
        heads = [gate_pass.state.head for gate_pass in run.gate_passes]
        if same := next((head for head in heads if head.tree == commit.tree), None):
            return (
                f"its tree passed the gate on {short(same.base)}, but its parent is "
                f"{short(commit.parents[0])}, so it undoes or adds other work"
            )
        if heads and state.head.tree != commit.tree:
            return (
                f"its tree {short(commit.tree)} is not the tree {short(heads[-1].tree)} that "
                f"passed the gate of run {state.head.id}: it was amended, or the trailer was copied"
            )
        waiting = f"it has not {'come to its land step' if land else 'succeeded'}"
        gap = gate_gap(state, land.name if land else None) or waiting
        return f"run {state.head.id} has not passed the gate for this tree: {gap}"

    def _failure(self, run_id: str, cause: errors.FoundryError) -> Finding:
        if isinstance(cause, ProgramMissing):
            raise cause
        verdict: Verdict = "unknown" if isinstance(cause, _CANNOT_TELL) else "broken"
        return self._finding(verdict, run_id, cause.message)

    def _finding(self, verdict: Verdict, run: str | None, reason: str) -> Finding:
        return Finding(self.commit.oid, self.commit.subject, verdict, run, reason)


def _best(findings: Iterable[Finding]) -> Finding | None:
    """Return the best finding, and work out none after one that is `verified`."""
    seen = []
    for finding in findings:
        if finding.verdict == "verified":
            return finding
        seen.append(finding)
    return min(seen, key=lambda one: get_args(Verdict).index(one.verdict), default=None)


def check_profile(
    repo: Repo, gate_pass: GatePass, parent: Oid, trusted: Oid | None, policy: Policy
) -> None:
    """Raise unless the run's profile counts for a commit on `parent`, by the branch `trusted`."""
    plan, plan_base = gate_pass.state.plan, gate_pass.state.plan_base
    name, source = plan.profile, plan.baseline_ref or plan_base
    assert name is not None
    if policy.profiles is not None and name not in policy.profiles:
        raise LineageBroken(f"its run used profile {name!r}, which the policy does not list")
    # Ask of the first parent: through a second one, any commit can be made an ancestor.
    descends = repo.is_ancestor(plan_base, parent)
    if descends is None:
        raise MissingHistory(f"its run's sealed base {short(plan_base)} is not in sight")
    if not descends:
        raise LineageBroken(
            f"its run was sealed at {short(plan_base)}, on a side branch that this "
            "commit does not follow"
        )
    if plan.baseline_ref and policy.pinned_overlays:
        earlier = profile_changes(repo, trusted or parent)
        if any(same_profile(repo, name, source, commit) for commit in earlier):
            return
        if repo.shallow_commits():
            raise MissingHistory("the profile that its overlay pins is not in sight")
    if not same_profile(repo, name, source, parent):
        raise _outdated(name, source, parent)
    if not trusted or same_profile(repo, name, source, trusted):
        return
    # A profile may arrive with its run, unless the branch has changed it since they forked.
    fork = Oid((repo.git.ask("merge-base", trusted, parent) or b"").decode().strip())
    if not fork and repo.shallow_commits():
        raise MissingHistory("the commit from which it forks is not in sight")
    ever = any(same_profile(repo, name, at, at) for at in (fork, trusted) if at)
    if ever and not (fork and same_profile(repo, name, fork, trusted)):
        raise _outdated(name, source, trusted)
    # Without this, dropping `signed` from the profile would do what editing the signers cannot.
    check_signers_kept(repo, plan, gate_pass.before, trusted)


def _outdated(name: str, source: Oid, current: Oid) -> LineageBroken:
    return LineageBroken(
        f"its run used profile {name!r} as it was at {short(source)}, "
        f"which is not how it is at {short(current)}"
    )


def _chain(final: State, gate_pass: GatePass, signers: dict[str, list[str]]) -> Chain:
    (state, before), tests, approvals = gate_pass, [], []
    plan, head = state.plan, state.head
    for step in plan.steps_of(Test, before=before):
        done = head.steps[step.name]
        tests.append(Tested(step.name, done.test_result_digest, done.is_skipped))
    for checkpoint in change_checkpoints(plan, before=before):
        name, names = checkpoint.name, tuple(signers.get(checkpoint.name, ()))
        if approval := head.steps[name].approval:
            request, signer = approval.request, names[-1] if names else None
            seen = request.tree if head.steps[name].is_carried else None
            approvals.append(Approved(name, request.digest, approval.by, signer, seen, names))
    published = revisions_for(final.head, head.tree)
    return Chain(
        title=head.title,
        plan_digest=head.plan_digest,
        profile=plan.profile,
        sealed_base=plan.sealed_base,
        base=head.base,
        tree=head.tree,
        tests=tests,
        approvals=approvals,
        artifacts=[Published(link.name, link.digest) for link in published],
        isolation=isolated_steps(final),
        params=plan.values,
        left_out=[step.name for step in plan.left_out or ()],
    )
