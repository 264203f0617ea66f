"""The gate: whether a candidate may be shown for approval, landed or acted on."""

from collections.abc import Callable, Iterator
from functools import cache, partial

from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.lineage.acceptance import Standing
from foundry_git.lineage.branches import Branch
from foundry_git.lineage.commits import names_run
from foundry_git.lineage.evidence import check_evidence, check_signatures
from foundry_git.lineage.required_signers import check_still_enough
from foundry_git.lineage.run_index import GatePass
from foundry_git.lineage.trust import Trust
from foundry_git.lineage.verdicts import MissingHistory
from foundry_git.lineage.verify import Verifier, lands_with_the_commit
from foundry_git.model.candidate import profile_changed
from foundry_git.model.errors import GateFailed, Hint, LineageBroken
from foundry_git.model.ids import Oid, short
from foundry_git.model.kinds.checkpoint import Checkpoint
from foundry_git.model.kinds.land import Land, target_branch
from foundry_git.model.schedule import resume_command
from foundry_git.model.state import State
from foundry_git.store.revisions import RevisionLog


def check_gate(
    repo: Repo, remote: Remote | None, trust: Trust, state: State, before: str | None
) -> None:
    """The whole gate before a step (None: the run's end), as a controller runs it."""
    check_evidence(repo, state, before)
    trusted = cache(partial(trust.signers_commit, state))  # it may take a fetch
    check_approvals(repo, remote, state, before, trusted)
    # One that is in doubt has been let through, and must still be able to ask its probe.
    step = state.plan.step(before) if before and before not in state.head.reserved else None
    if remote and step and step.acts_outside and not isinstance(step, Land):
        check_still_enough(repo, state, step.name, trusted())
    if remote:
        _check_on_remote(repo, remote, state, before)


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
            yield from Verifier(repo, remote, repo.warn).as_accepted(state)

    check_signatures(repo, state, before, standings)


def check_finished(repo: Repo, remote: Remote | None, state: State, before: str | None) -> None:
    """Run the gate for a run that has landed or succeeded, and ended, as `attest` does."""
    check_evidence(repo, state, before)
    verifier = Verifier(repo, remote, repo.warn)
    check_signatures(repo, state, before, partial(verifier.in_retrospect, state))


def check_landing(repo: Repo, remote: Remote | None, state: State, step: Land) -> None:
    """Ask what `verify` will ask, before the branch moves."""
    if state.head.candidate == state.head.base:
        return
    verifier, missing = Verifier(repo, remote, lambda _: None), None
    for _ in remote.deepening(target_branch(state.plan) or "") if remote else [None]:
        try:
            verifier.check_landing(GatePass(state, step.name))
            return
        except MissingHistory as cause:
            missing = cause
        except LineageBroken as cause:
            raise profile_changed(state, cause.message) from None
    assert missing is not None
    raise GateFailed(f"{missing.message}; nothing was landed", *missing.hints)


def _check_on_remote(repo: Repo, remote: Remote, state: State, before: str | None) -> None:
    """A run may have landed or published on one machine before it was shared."""
    head = state.head
    for step in state.plan.before(before):
        if isinstance(step, Land):
            branch = Branch(repo, remote, step.merged_into or step.branch_for(head.id))
            if not branch.holds(head.candidate, branch.tip()):
                raise GateFailed(
                    f"run {head.id} has landed {short(head.candidate)}, but {branch} lacks it",
                    Hint("push that commit there, then", f"{resume_command(state)}"),
                )
        elif link := head.steps[step.name].revision:
            history = RevisionLog(repo, link.kind, link.name, remote).history()
            if all(revision.digest != link.digest for revision in history):
                raise GateFailed(
                    f"run {head.id} has published {link.name} {short(link.digest)}, "
                    f"but {remote.name} lacks that revision",
                    Hint("where it was published", f"git foundry share {head.id}"),
                )
