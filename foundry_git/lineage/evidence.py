"""A candidate's evidence, read again from Git: its test results and its signatures."""

from collections.abc import Callable, Iterable

from foundry_git.base import codec
from foundry_git.base.errors import FSCK_HINT, GateFailed, Hint, Integrity
from foundry_git.base.ids import Oid, digest_of, short
from foundry_git.base.text import some_of
from foundry_git.git.repo import Repo
from foundry_git.lineage.acceptance import Standing
from foundry_git.lineage.carried_approvals import check_approval
from foundry_git.lineage.protected_paths import check_protected
from foundry_git.lineage.signatures import limit_on_key, signatures_in, signers_of
from foundry_git.plan.kinds.checkpoint import Checkpoint, change_checkpoints
from foundry_git.plan.kinds.test import Test, TestResult
from foundry_git.plan.plan import SIGNERS_PATH
from foundry_git.plan.schedule import require_gate
from foundry_git.plan.state import State

#: For a checkpoint: what its approval may answer to. It is enough that one of them takes it.
Standings = Callable[[Checkpoint], Iterable[Standing]]


class SignatureRefused(GateFailed):
    def __init__(
        self, run_id: str, step: Checkpoint, signers: list[str], limit: str | None
    ) -> None:
        who = f"{step.approvals} different people" if signers else "anyone"
        who += f" from among {some_of(step.signers)}" if step.signers else ""
        only = f", only by {', '.join(signers)}" if signers else ""
        only += f"; a listed key does not count, since {limit}" if limit else ""
        super().__init__(
            f"the approval at {step.name!r} is not signed by {who} in the trusted branch's "
            f"{SIGNERS_PATH}{only}",
            Hint("have a listed signer approve it with --sign", f"git foundry review {run_id}"),
        )
        self.step = step


def check_evidence(repo: Repo, state: State, before: str | None) -> None:
    """Run the gate before a step (None: the run's end), apart from signatures."""
    require_gate(state, before)
    head = state.head
    commit = repo.objects.commit(head.candidate)
    # Only a forge's merge may have a second parent; it would bring in history that nobody saw.
    parents = commit.parents[:1] if head.landed else commit.parents
    if commit.tree != head.tree or (head.candidate != head.base and parents != (head.base,)):
        raise GateFailed(
            f"candidate {short(head.candidate)} is not the recorded tree on the recorded base",
            FSCK_HINT,
        )
    for step in state.plan.steps_of(Test, before=before):
        _check_test(repo, state, step)
    for checkpoint in change_checkpoints(state.plan, before=before):
        # A forge may merge the tree onto any base. That is for `verify` to report.
        if not head.landed or head.steps[checkpoint.name].is_carried:
            check_approval(repo, state, checkpoint)
    check_protected(repo, state)


def check_signatures(
    repo: Repo, state: State, before: str | None, standings: Standings
) -> dict[str, list[str]]:
    """Return the signers of each earlier `signed` checkpoint, or raise if one has too few."""
    steps = (step for step in state.plan.steps_of(Checkpoint, before=before) if step.signed)
    return {step.name: _signers(repo, state, step, standings(step)) for step in steps}


def _signers(
    repo: Repo, state: State, step: Checkpoint, standings: Iterable[Standing]
) -> list[str]:
    approval, signers, limit = state.head.steps[step.name].approval, list[str](), None
    if approval is None:
        raise SignatureRefused(state.head.id, step, signers, limit)
    request = approval.request.digest
    for standing in standings:
        at, trusted = standing.time_for(repo, approval.time), standing.trusted
        signers = signers_of(repo, step, approval, trusted, at)
        if len(signers) >= step.approvals:
            return signers
        for signature in signatures_in(approval):
            limit = limit or limit_on_key(repo, signature, request, trusted, at=at)
    raise SignatureRefused(state.head.id, step, signers, limit)


def read_test_result(repo: Repo, state: State, name: str) -> TestResult:
    """Read a test step's stored result, and check it against its recorded digest."""
    done = state.head.steps[name]
    what = f"the stored result of test {name!r}"
    try:
        data = repo.objects.read(done.test_result) if done.test_result else b""
        if (digest := digest_of(data)) != done.test_result_digest:
            recorded = short(done.test_result_digest)
            raise Integrity(f"its digest is {short(digest)}, not the recorded {recorded}")
        return codec.decode(data, TestResult, "it")
    except Integrity as cause:
        raise GateFailed(f"{what} is not intact: {cause.message}", FSCK_HINT) from None


def _check_test(repo: Repo, state: State, step: Test) -> None:
    if state.head.steps[step.name].is_skipped:
        if not may_skip(repo, state, step):
            raise GateFailed(f"test {step.name!r} was skipped, but the change needs it", FSCK_HINT)
        return
    head, result = state.head, read_test_result(repo, state, step.name)
    wanted = (head.plan_digest, step.name, head.tree, step.run, head.steps[step.name].outputs)
    found = (result.plan_digest, result.step, result.tree, result.command, result.outputs)
    if found != wanted or result.exit_code != 0 or result.failure is not None:
        raise GateFailed(
            f"the stored result of test {step.name!r} is not a pass of its sealed command "
            f"on tree {short(head.tree)}",
            FSCK_HINT,
        )


def may_skip(repo: Repo, state: State, step: Test) -> bool:
    head = state.head
    if not step.paths or repo.objects.commit(head.base).tree == head.tree:
        return False
    # Asked apart, so that an exclusion in one list does not reach the other.
    for pathspecs in filter(None, (step.paths, state.plan.setup_files or ())):
        if repo.changed_paths(head.base, head.candidate, *pathspecs):
            return False
    return not unmatched_paths(repo, state, step)


def unmatched_paths(repo: Repo, state: State, step: Test) -> list[str]:
    """List the pathspecs that match no file, so that a typo cannot switch a test off."""
    nothing = Oid(repo.git.text("hash-object", "-t", "tree", "--stdin"))
    candidate, setup_files = state.head.candidate, state.plan.setup_files or ()
    unmatched = [one for one in step.paths if not repo.changed_paths(nothing, candidate, one)]
    # `setupFiles` may name files that the project has yet to gain, so one match is enough.
    if setup_files and not repo.changed_paths(nothing, candidate, *setup_files):
        unmatched += setup_files
    return unmatched
