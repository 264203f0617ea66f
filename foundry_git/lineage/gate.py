"""The gate: whether a candidate may be shown for approval, landed or acted on."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain

from foundry_git.base.errors import GateFailed, Hint, LineageBroken, RunRemoved
from foundry_git.base.ids import Digest, Oid, abbreviates, short
from foundry_git.git.remote import Remote, named_remote
from foundry_git.git.repo import Repo
from foundry_git.lineage.commits import names_run
from foundry_git.lineage.evidence import (
    GatePass,
    MissingHistory,
    check_evidence,
    check_gate_pass,
    why_not_recomputed,
)
from foundry_git.lineage.protected_branches import (
    Policies,
    ProtectedBranches,
    Standing,
    lands_with_the_commit,
)
from foundry_git.lineage.signatures import check_signatures, check_still_enough
from foundry_git.lineage.trust import Trust
from foundry_git.lineage.verify import check_profile
from foundry_git.plan.candidate import profile_changed
from foundry_git.plan.kinds.checkpoint import Checkpoint, approve_command
from foundry_git.plan.kinds.land import Land, target_branch
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.state import State, next_gated, resume_command
from foundry_git.profile.resolve import same_profile
from foundry_git.runs.runs import Runs
from foundry_git.sharing.branches import Branch
from foundry_git.sharing.open_run import open_run
from foundry_git.sharing.revisions import revisions_on


def check_gate(
    repo: Repo, remote: Remote | None, trust: Trust, state: State, before: str | None
) -> None:
    """Run the whole gate before a step (None: the run's end), as a controller does."""
    check_evidence(repo, state, before)
    trusted = cache(partial(trust.signers_commit, state))  # it may take a fetch
    check_approvals(repo, remote, state, before, trusted)
    # One that is in doubt has been let through, and must still be able to ask its probe.
    step = state.plan.step(before) if before and before not in state.head.reserved else None
    if step and step.acts_outside and not isinstance(step, Land):
        if remote:
            check_still_enough(repo, state, step.name, trusted())
        _check_merged_under_its_profile(repo, state)
    if remote:
        _check_on_remote(repo, remote, state, before)


def _check_merged_under_its_profile(repo: Repo, state: State) -> None:
    """Raise if a forge has merged the change onto a newer profile, whose steps it has not had."""
    plan, base = state.plan, state.head.base
    if not state.head.landing.is_merged or plan.baseline_ref:
        return
    is_same = same_profile(repo, plan.profile or "", state.plan_base, base)
    if not is_same and (why := why_not_recomputed(repo, state, base)):
        raise profile_changed(state, f"profile {plan.profile!r} changed before its merge ({why})")


def check_approvals(
    repo: Repo,
    remote: Remote | None,
    state: State,
    before: str | None,
    trusted: Callable[[], Oid | None],
) -> None:
    """Check the signatures that a step needs, by the signers at `trusted()` and today's date.

    An approval that landed on a protected branch also holds if it did when it landed.
    """

    def standings(step: Checkpoint) -> Iterator[Standing]:
        yield Standing(trusted())
        # Anyone can write a journal that says it landed some old commit, so the commit must agree.
        if lands_with_the_commit(state, step) and names_run(repo, state.head):
            yield from ProtectedBranches(repo, remote).as_accepted(state)

    check_signatures(repo, state, before, standings)


def check_landing(repo: Repo, remote: Remote | None, state: State, step: Land) -> None:
    """Ask what `verify` will ask, before the branch moves."""
    if state.head.candidate == state.head.base:
        return
    branches, missing = ProtectedBranches(repo, remote), None
    for _ in remote.deepening(target_branch(state.plan) or "") if remote else [None]:
        try:
            _check_would_verify(repo, remote, branches, GatePass(state, step.name))
            return
        except MissingHistory as cause:
            missing = cause
        except LineageBroken as cause:
            raise profile_changed(state, cause.message) from None
    assert missing is not None
    raise GateFailed(f"{missing.message}; nothing was landed", *missing.hints)


def _check_would_verify(
    repo: Repo, remote: Remote | None, branches: ProtectedBranches, gate_pass: GatePass
) -> None:
    """Raise unless the candidate would be `verified` once it is on its target branch."""
    state = gate_pass.state
    base, target = state.head.base, target_branch(state.plan)
    # A protected branch that is at the base now is the one just before the commit joins it.
    protected = list(chain.from_iterable(branches.tips(base)))
    trusted = base if base in protected or not protected else protected[0]
    if not state.plan.baseline_ref:  # a pinned overlay lands, and the policy says if it counts
        policy, joins = Policies(repo).at(trusted), trusted
        # A branch that is not protected may keep a profile of its own.
        if not policy.protects(target, default=branches.default):
            policy = policy._replace(profiles=None)
            joins = (target and Branch(repo, remote, target).tip()) or base
        check_profile(repo, gate_pass, base, joins, policy)
    check_gate_pass(repo, gate_pass, lambda _: [Standing(trusted)])


def _check_on_remote(repo: Repo, remote: Remote, state: State, before: str | None) -> None:
    """Raise if the remote lacks what the run landed or published before it was shared."""
    head = state.head
    for step in state.plan.before(before):
        if isinstance(step, Land):
            branch = Branch(repo, remote, step.merged_into or step.branch_for(head.id))
            if not branch.holds(head.candidate, branch.tip()):
                raise GateFailed(
                    f"run {head.id} has landed {short(head.candidate)}, but {branch} lacks it",
                    Hint("push that commit there, then", resume_command(state)),
                )
        elif link := head.steps[step.name].revision:
            history = revisions_on(repo, link.kind, link.name, remote).history()
            if all(revision.digest != link.digest for revision in history):
                raise GateFailed(
                    f"run {head.id} has published {link.name} {short(link.digest)}, "
                    f"but {remote.name} lacks that revision",
                    Hint("where it was published", f"git foundry share {head.id}"),
                )


def ask_gate(
    runs: Runs, run_id: str | None, test_result_digest: str | None, *, remote: str | None
) -> State:
    """Run the gate as it stands before the next gated step, and change nothing."""
    run_id = runs.get(None).head.id if run_id is None else run_id
    try:
        _, state, deciding = open_run(runs, run_id, remote)
    except RunRemoved:
        state, deciding = runs.locate(run_id).state(), named_remote(runs.repo, remote)
    head, plan = state.head, state.plan
    if plan.is_external:
        hint = Hint("to seal a run that has one", 'git foundry seal "what to do"')
        raise GateFailed(f"run {run_id} has no profile, and so no tests", hint)
    before = next_gated(state)
    # A checkpoint may come before the tests, but they all come before anything that they guard.
    first_outside = next((step.name for step in plan.steps if step.acts_outside), None)
    needed = plan.steps_of(Test, before=before) + plan.steps_of(Test, before=first_outside)
    lacking = tests_without_a_pass(state)
    if lacking and (not needed or any(step.name in lacking for step in needed)):
        names = ", ".join(map(repr, lacking))
        message = f"test {names} has" if len(lacking) == 1 else f"tests {names} have"
        go_on = approve_command(state) if head.request else resume_command(state)
        raise GateFailed(f"{message} no pass on tree {short(head.tree)}", Hint(command=go_on))
    if head.outcome == "succeeded" or (head.landed and not head.can_go_on):
        check_evidence(runs.repo, state, before)
        standings = partial(ProtectedBranches(runs.repo, deciding).in_retrospect, state)
        check_signatures(runs.repo, state, before, standings)  # as `attest` does
    else:
        check_gate(runs.repo, deciding, Trust(runs, deciding), state, before)
    tests = [step.name for step in plan.steps_of(Test, before=before)]
    digests = [head.steps[name].test_result_digest or Digest("") for name in tests]
    wanted = test_result_digest
    if wanted is not None and not any(abbreviates(wanted, digest) for digest in digests):
        raise GateFailed(
            f"{short(wanted)} is not a stored test result for tree {short(head.tree)} "
            f"(those are: {', '.join(map(short, digests)) or 'none'})",
            Hint(command=f"git foundry status {run_id} --json"),
        )
    return state


def tests_without_a_pass(state: State) -> list[str]:
    return [step.name for step in state.plan.steps_of(Test) if step.gap(state.head)]
