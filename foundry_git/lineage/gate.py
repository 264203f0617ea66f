"""The gate: the evidence for a candidate is read again from Git, and must hold."""

from foundry_git.git.repo import Repo
from foundry_git.lineage import signatures
from foundry_git.model import codec
from foundry_git.model.errors import GateFailed, Integrity
from foundry_git.model.evidence import TestResult
from foundry_git.model.ids import Oid, digest_of, short
from foundry_git.model.plan import SIGNERS_PATH, Step
from foundry_git.model.state import State
from foundry_git.model.step_rules import require_gate

_ALWAYS_PROTECTED = ":(top,icase).foundry"


class SignatureRefused(GateFailed):
    def __init__(self, run_id: str, step: Step) -> None:
        super().__init__(
            f"the approval at {step.name!r} is not signed by anyone in the trusted branch's "
            f"{SIGNERS_PATH}",
            f"have a listed signer approve it with --sign: git foundry review {run_id}",
        )
        self.step = step


def check_evidence(repo: Repo, state: State, before: str | None) -> None:
    """The gate before a step (None: the run's end), apart from signatures."""
    require_gate(state, before)
    head = state.head
    commit = repo.objects.commit(head.candidate)
    # Only a forge's merge may have a second parent; it would bring in history that nobody saw.
    parents = commit.parents[:1] if head.landed else commit.parents
    if commit.tree != head.tree or (head.candidate != head.base and parents != (head.base,)):
        raise GateFailed(
            f"candidate {short(head.candidate)} is not the recorded tree on the recorded base",
            codec.FSCK_HINT,
        )
    for step in state.plan.before(before):
        if step.kind == "test":
            _check_test(repo, state, step)
    if touched := protected_changes(repo, state):
        listed = ", ".join(touched[:5]) + (", ..." if touched[5:] else "")
        raise GateFailed(
            f"the candidate changes protected paths: {listed}",
            f"see git foundry review {head.id}; then git foundry cancel {head.id}, "
            "and start a run that leaves them alone",
        )


def check_signatures(
    repo: Repo, state: State, before: str | None, trusted: Oid | None
) -> dict[str, str]:
    """The signer of each earlier `signed` checkpoint, by the signers at commit `trusted`."""
    signers = {}
    for step in state.plan.before(before):
        if not step.signed:
            continue
        approval = state.head.steps[step.name].approval
        if approval and approval.signature:
            who = signatures.signer(repo, approval.signature, approval.request.digest, trusted)
            if who is not None:
                signers[step.name] = who
                continue
        raise SignatureRefused(state.head.id, step)
    return signers


def protected_changes(repo: Repo, state: State) -> list[str]:
    head, protect = state.head, state.plan.protect
    if head.candidate == head.base:
        return []
    # Asked apart, so that no exclusion in `protect` reaches .foundry.
    touched = repo.changed_paths(head.base, head.candidate, _ALWAYS_PROTECTED)
    if protect:
        touched += repo.changed_paths(head.base, head.candidate, *protect)
    return sorted(set(touched))


def read_test_result(repo: Repo, state: State, name: str) -> TestResult:
    """The stored result of a test step, which must match its recorded `testResultDigest`."""
    done = state.head.steps[name]
    what = f"the stored result of test {name!r}"
    try:
        data = repo.objects.read(done.test_result) if done.test_result else b""
        if (digest := digest_of(data)) != done.test_result_digest:
            recorded = short(done.test_result_digest)
            raise Integrity(f"its digest is {short(digest)}, not the recorded {recorded}")
        return codec.decode(data, TestResult, "it")
    except Integrity as cause:
        raise GateFailed(f"{what} is not intact: {cause.message}", codec.FSCK_HINT) from None


def _check_test(repo: Repo, state: State, step: Step) -> None:
    head, result = state.head, read_test_result(repo, state, step.name)
    wanted = (head.plan_digest, step.name, head.tree, step.run, head.steps[step.name].outputs)
    found = (result.plan_digest, result.step, result.tree, result.command, result.outputs)
    if found != wanted or result.exit_code != 0 or result.failure is not None:
        raise GateFailed(
            f"the stored result of test {step.name!r} is not a pass of its sealed command "
            f"on tree {short(head.tree)}",
            codec.FSCK_HINT,
        )
