"""`gate`: asking whether a run's candidate would pass now."""

from foundry_git.git.remote import named_remote
from foundry_git.lineage.gate import check_finished, check_gate
from foundry_git.lineage.trust import Trust
from foundry_git.model.archived import RunArchived
from foundry_git.model.errors import GateFailed, Hint
from foundry_git.model.ids import Digest, abbreviates, short
from foundry_git.model.kinds.checkpoint import approve_command
from foundry_git.model.kinds.test import Test
from foundry_git.model.schedule import next_gated, resume_command
from foundry_git.model.state import State
from foundry_git.operations.open_run import open_run
from foundry_git.store.runs import Runs


def ask_gate(
    runs: Runs, run_id: str | None, test_result_digest: str | None, *, remote: str | None
) -> State:
    """Run the gate as it stands before the next gated step, and change nothing."""
    run_id = runs.get(None).head.id if run_id is None else run_id
    try:
        _, state, deciding = open_run(runs, run_id, remote)
    except RunArchived:
        state, deciding = runs.get_or_archived(run_id), named_remote(runs.repo, remote)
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
        go_on = approve_command(state) + " --resume" if head.request else resume_command(state)
        raise GateFailed(f"{message} no pass on tree {short(head.tree)}", Hint(command=go_on))
    if head.outcome == "succeeded" or (head.landed and not head.can_go_on):
        check_finished(runs.repo, deciding, state, before)
    else:
        check_gate(runs.repo, deciding, Trust(runs, deciding), state, before)
    tests = [step.name for step in plan.steps_of(Test, before=before)]
    digests = [head.steps[name].test_result_digest or Digest("") for name in tests]
    if test_result_digest is not None and not any(
        abbreviates(test_result_digest, d) for d in digests
    ):
        raise GateFailed(
            f"{short(test_result_digest)} is not a stored test result for tree {short(head.tree)} "
            f"(those are: {', '.join(map(short, digests)) or 'none'})",
            Hint(command=f"git foundry status {run_id} --json"),
        )
    return state


def tests_without_a_pass(state: State) -> list[str]:
    return [step.name for step in state.plan.steps_of(Test) if step.gap(state.head)]
