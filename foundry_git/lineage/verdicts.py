"""Judging one commit. Every claim in a journal is checked again against Git's objects."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from foundry_git.base import errors, limits
from foundry_git.base.errors import Hint, LineageBroken
from foundry_git.base.ids import Oid, is_name, short
from foundry_git.git.objects import Unreadable
from foundry_git.git.repo import Repo
from foundry_git.lineage.acceptance import Standing
from foundry_git.lineage.carried_approvals import check_approval
from foundry_git.lineage.change import ListedCommit, patch_ids, same_patch
from foundry_git.lineage.evidence import Standings, check_evidence, check_signatures
from foundry_git.lineage.findings import Approved, Chain, Finding, Published, Tested, Verdict
from foundry_git.lineage.plan_snapshot import why_not_recomputed
from foundry_git.lineage.run_index import GatePass, Recorded, RunIndex
from foundry_git.lineage.signatures import ProgramMissing
from foundry_git.lineage.trusted_policy import profile_changes
from foundry_git.plan.candidate import revisions_for
from foundry_git.plan.isolation import isolated_steps
from foundry_git.plan.kinds.checkpoint import change_checkpoints
from foundry_git.plan.kinds.land import land_step
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.plan import SIGNERS_PATH, Plan
from foundry_git.plan.schedule import gate_gap
from foundry_git.plan.state import State
from foundry_git.profile.policy import Policy, same_profile
from foundry_git.profile.resolve import UNRESOLVED, committed_profile, steps_of

_BEST_FIRST: tuple[Verdict, ...] = ("verified", "untested-merge", "unknown", "broken", "unclaimed")


class MissingHistory(LineageBroken):
    def __init__(self, what: str) -> None:
        super().__init__(f"history is missing, so {what}", Hint(command="git fetch --unshallow"))


_CANNOT_TELL = (MissingHistory, Unreadable, errors.SchemaTooNew)
# What a run's own data can cause. Trouble with the disk or the network is not a verdict.
_UNSOUND = (LineageBroken, errors.GateFailed, errors.Integrity, *UNRESOLVED)


def check_gate_pass(repo: Repo, gate_pass: GatePass, standings: Standings) -> dict[str, list[str]]:
    """Run the gate again as it stood, and recompute the plan. Returns the signers, by step."""
    state, before = gate_pass
    plan, head = state.plan, state.head
    if plan.baseline_ref and repo.is_ancestor(plan.baseline_ref, state.plan_base) is None:
        raise MissingHistory("the profile that its overlay pins cannot be found")
    if why := why_not_recomputed(repo, state, state.plan_base):
        raise LineageBroken(
            f"its plan does not follow from the committed profile and its overlay ({why})"
        )
    check_evidence(repo, state, before)
    for step in change_checkpoints(plan, before=before) if head.landed else ():
        check_approval(repo, state, step)  # a merge may have moved the base, and kept the approval
    return check_signatures(repo, state, before, standings)


def judge(
    index: RunIndex, commit: ListedCommit, rules: Iterable[tuple[Standing, Policy]]
) -> Finding:
    """Give the best verdict under any of `rules`: one for each branch that the commit is on."""
    if commit.cut:
        why = "history is missing: this clone is cut off at that commit"
        return _finding(commit, "unknown", next(iter(commit.runs), None), why)
    found = _best(Case(index, commit, *one).finding() for one in rules)
    assert found is not None
    return found


class Case:
    """The judging of one commit under one policy."""

    def __init__(
        self, index: RunIndex, commit: ListedCommit, standing: Standing, policy: Policy
    ) -> None:
        self.repo, self.index, self.commit = index.repo, index, commit
        self.standing, self.trusted, self.policy = standing, standing.trusted, policy

    def finding(self) -> Finding:
        if not self.commit.runs:
            return self.search()
        # Each run that a commit names must support it, whatever other runs might.
        for run_id in self.commit.runs:
            if (finding := self.named(run_id)).verdict != "verified":
                break
        return finding

    def named(self, run_id: str) -> Finding:
        commit = self.commit
        if not is_name(run_id):
            return _finding(commit, "broken", None, f"{run_id[:120]!r} is not a run id")
        if not commit.parents:
            return _finding(commit, "broken", run_id, "it has no parent, as every candidate has")
        try:
            found = _best(self._against(run_id, tip) for tip in self.index.tips(run_id))
        except (errors.Integrity, errors.SchemaTooNew) as cause:  # from fetching or finding it
            return self._failure(run_id, cause)
        if not (found and found.verdict == "verified") and self.index.is_forgotten(run_id):
            return _finding(commit, "unknown", run_id, f"run {run_id} was forgotten")
        return found or _finding(commit, "unknown", run_id, f"run {run_id} is not here")

    def search(self) -> Finding:
        commit = self.commit
        found = _best(self._unnamed()) if commit.parents else None
        if found is None:
            return _finding(commit, "unclaimed", None, "it matches no run")
        if found.verdict == "broken":  # it made no claim, so it has broken none
            why = f"it resembles run {found.run}, which does not support it: {found.reason}"
            return _finding(commit, "unclaimed", None, why)
        return found

    def _unnamed(self) -> Iterator[Finding]:
        commit, index = self.commit, self.index
        for hint in index.with_tree(commit.tree):
            yield self._against(hint.run_id, hint.tip)
        if index.hints:
            patch = patch_ids(self.repo, [(commit.parents[0], commit.oid)]).get(commit.oid)
            for hint in index.with_patch(patch):
                yield self._against(hint.run_id, hint.tip)

    def _against(self, run_id: str, tip: Oid) -> Finding:
        try:
            run = self.index.read(run_id, tip)
            head, commit = run.state.head, self.commit
            if run.state.plan.is_external:
                raise LineageBroken(f"run {run_id} has no profile, and so verifies nothing")
            if commit.runs and commit.plans and head.plan_digest not in commit.plans:
                raise LineageBroken(f"it names another plan than that of run {run_id}")
            if found := _best(self._supported(run, *match) for match in self._matches(run)):
                return found
            raise LineageBroken(self._mismatch(run))
        except (*_CANNOT_TELL, *_UNSOUND) as cause:
            return self._failure(run_id, cause)

    def _matches(self, run: Recorded) -> Iterator[tuple[GatePass, bool]]:
        """Yield the gate passes of this change, and whether each was on exactly these trees."""
        repo, commit = self.repo, self.commit
        parent_tree, elsewhere = _tree(repo, commit.parents[0]), []
        for gate_pass in reversed(run.gate_passes):
            if _tree(repo, gate_pass.state.head.base) != parent_tree:
                elsewhere.append(gate_pass)
            elif gate_pass.state.head.tree == commit.tree:
                yield gate_pass, True
        for gate_pass in elsewhere:
            if same_patch(repo, gate_pass.state.head, commit.parents[0], commit.oid):
                yield gate_pass, False

    def _supported(self, run: Recorded, gate_pass: GatePass, exact: bool) -> Finding:
        head = gate_pass.state.head
        try:
            self.check_profile(gate_pass)
            signers = check_gate_pass(self.repo, gate_pass, lambda _: [self.standing])
        except (*_CANNOT_TELL, *_UNSOUND) as cause:
            return self._failure(head.id, cause)
        chain = _chain(run.state, gate_pass, signers)
        if exact:
            why = f"this tree passed the gate of run {head.id}"
            return _finding(self.commit, "verified", head.id, why, chain)
        why = (
            f"it makes the change of run {head.id}, but that was tested on {short(head.base)} "
            f"and this is on {short(self.commit.parents[0])}"
        )
        return _finding(self.commit, "untested-merge", head.id, why, chain)

    def check_profile(self, gate_pass: GatePass) -> None:
        plan, plan_base = gate_pass.state.plan, gate_pass.state.plan_base
        repo, name, parent = self.repo, plan.profile, self.commit.parents[0]
        assert name is not None
        if self.policy.profiles is not None and name not in self.policy.profiles:
            raise LineageBroken(f"its run used profile {name!r}, which the policy does not list")
        # Of the parent: through a second parent, any commit can be made an ancestor.
        descends = repo.is_ancestor(plan_base, parent)
        if descends is None:
            raise MissingHistory(f"its run's sealed base {short(plan_base)} is not in sight")
        if not descends:
            raise LineageBroken(
                f"its run was sealed at {short(plan_base)}, on a side branch that this "
                "commit does not follow"
            )
        source = plan.baseline_ref or plan_base
        if plan.baseline_ref and self.policy.pinned_overlays:
            earlier = profile_changes(repo, self.trusted or parent)
            if any(same_profile(repo, name, source, commit) for commit in earlier):
                return
            if repo.shallow_commits():
                raise MissingHistory("the profile that its overlay pins is not in sight")
        if not same_profile(repo, name, source, parent):
            raise _outdated(name, source, parent)
        if self.trusted and not same_profile(repo, name, source, self.trusted):
            self._check_new_profile(name, source, self.trusted)
            # Or dropping `signed` from the profile would do what editing the signers cannot.
            _check_signers_kept(repo, plan, gate_pass.before, self.trusted)

    def _check_new_profile(self, name: str, source: Oid, trusted: Oid) -> None:
        """Raise if the branch has changed that profile since the commit forked from it."""
        repo = self.repo
        found = repo.git.ask("merge-base", trusted, self.commit.parents[0]) or b""
        fork = Oid(found.decode().strip())
        if not fork and repo.shallow_commits():
            raise MissingHistory("the commit from which it forks is not in sight")
        ever = any(same_profile(repo, name, at, at) for at in (fork, trusted) if at)
        if ever and not (fork and same_profile(repo, name, fork, trusted)):
            raise _outdated(name, source, trusted)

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
        return _finding(self.commit, verdict, run_id, cause.message)


def _check_signers_kept(repo: Repo, plan: Plan, before: str | None, trusted: Oid) -> None:
    """Raise if a profile that arrives with its run asks for fewer signatures."""
    if repo.read_file(trusted, SIGNERS_PATH, limits.CONFIG_BYTES) is None:
        return
    own = [step for step in change_checkpoints(plan, before=before) if step.signed]
    there = _as_written(repo, plan, trusted)
    if not own and (there is None or any(s.signed for s in change_checkpoints(there, before=None))):
        raise LineageBroken(
            f"its profile {plan.profile!r} arrives with it and has no signed checkpoint, though "
            "the branch lists signers; that profile must be pushed first"
        )
    land = there and land_step(there)
    for step in change_checkpoints(there, before=land.name if land else None) if there else ():
        if step.signed and not any(one.asks_no_less_than(step) for one in own):
            raise LineageBroken(
                f"its profile {plan.profile!r} arrives with it and takes fewer or other signers "
                f"than the branch's own does at {step.name!r}; that profile must be pushed first"
            )


def _as_written(repo: Repo, plan: Plan, commit: Oid) -> Plan | None:
    """Return the plan with the steps that its profile has at `commit`, parameters apart."""
    profile = committed_profile(repo, plan.profile or "", commit)
    return None if profile is None else replace(plan, steps=tuple(steps_of(profile)))


def _outdated(name: str, source: Oid, current: Oid) -> LineageBroken:
    return LineageBroken(
        f"its run used profile {name!r} as it was at {short(source)}, "
        f"which is not how it is at {short(current)}"
    )


def _chain(final: State, gate_pass: GatePass, signers: dict[str, list[str]]) -> Chain:
    plan, head = gate_pass.state.plan, gate_pass.state.head
    steps = [(step, head.steps[step.name]) for step in plan.before(gate_pass.before)]
    return Chain(
        title=head.title,
        plan_digest=head.plan_digest,
        profile=plan.profile,
        sealed_base=plan.sealed_base,
        base=head.base,
        tree=head.tree,
        tests=[
            Tested(s.name, done.test_result_digest, done.is_skipped)
            for s, done in steps
            if isinstance(s, Test)
        ],
        approvals=[
            Approved(
                s.name,
                done.approval.request.digest,
                done.approval.by,
                signers[s.name][-1] if s.name in signers else None,
                done.approval.request.tree if done.is_carried else None,
                tuple(signers.get(s.name, ())),
            )
            for s, done in steps
            if done.approval and s in change_checkpoints(plan, before=None)
        ],
        artifacts=[
            Published(link.name, link.digest) for link in revisions_for(final.head, head.tree)
        ],
        isolation=isolated_steps(final),
        params=plan.values,
        left_out=[step.name for step in plan.left_out or ()],
    )


def _best(findings: Iterable[Finding]) -> Finding | None:
    """Return the best finding, and work out none after one that is `verified`."""
    seen = []
    for finding in findings:
        if finding.verdict == "verified":
            return finding
        seen.append(finding)
    return min(seen, key=lambda one: _BEST_FIRST.index(one.verdict), default=None)


def _tree(repo: Repo, commit: Oid) -> Oid:
    return repo.objects.commit(commit).tree


def _finding(
    commit: ListedCommit, verdict: Verdict, run: str | None, reason: str, chain: Chain | None = None
) -> Finding:
    return Finding(commit.oid, commit.subject, verdict, run, reason, chain)
