import click

from foundry_git.base.ids import short
from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.lineage.gate import ask_gate, tests_without_a_pass


@command("gate", example="git foundry gate fix-overflow")
@options.optional_run
@click.option("--test-result-digest", metavar="DIGEST", help="Require this stored test result.")
@options.remote()
def gate_command(
    call: Invocation, run: str | None, test_result_digest: str | None, remote: str | None
) -> None:
    """Check that a run's candidate has passing, intact test results."""
    call.run_id = call.runs.get(run).head.id if run is None else run
    state = ask_gate(call.runs, call.run_id, test_result_digest, remote=remote)
    later = ", ".join(tests_without_a_pass(state))
    lead = f"the gate passes for tree {short(state.head.tree)}"
    call.show_run(
        state, lead + f"; these tests come later, and have no pass yet: {later}" * bool(later)
    )
