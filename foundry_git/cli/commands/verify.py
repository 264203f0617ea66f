"""`verify` and `gate`: checking the evidence for a commit."""

from functools import partial
from typing import Any, Literal

import click

from foundry_git.base.errors import LineageBroken
from foundry_git.base.ids import short
from foundry_git.base.text import one_line
from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command, say
from foundry_git.cli.options import option
from foundry_git.lineage.gate import ask_gate, tests_without_a_pass
from foundry_git.lineage.verify import Finding, verify
from foundry_git.plan.keys import assignments
from foundry_git.plan.state import isolation_text
from foundry_git.sharing.team import asking_team


@command("verify", "origin/main..HEAD")
@click.argument("revisions", metavar="[REV | A..B]", default="HEAD")
@click.option(
    "--require",
    type=click.Choice(["foundry", "all"]),
    help="Which commits must verify, in place of the policy's choice.",
)
@options.remote("Fetch the runs and history that it needs from this remote.")
def verify_command(
    call: Invocation, revisions: str, require: Literal["foundry", "all"] | None, **where: Any
) -> None:
    """Trace commits back to their approvals, tests and plans.

    A commit that a protected branch has accepted is judged as that branch stood then. In A..B,
    any other is judged by the policy and the signers at A.
    """
    found = asking_team(call.repo, partial(verify, call.repo, revisions, require), **where)
    text = "\n".join(map(_finding_text, found.commits)) or f"there are no commits in {revisions}"
    call.fields = {"commits": found.commits}
    if found.problem is None:
        call.result(call.fields, text)
        return
    if not call.json:
        say(text)
    raise LineageBroken(found.problem.message, found.problem.hint)


def _finding_text(finding: Finding) -> str:
    headline = f"{short(finding.oid)} {finding.verdict}  {one_line(finding.subject)}"
    chain = finding.chain
    rows = [("run", finding.run)] if finding.run else []
    if finding.verdict != "verified" and (finding.run or finding.required):
        rows.append(("reason", finding.reason))
    if chain:
        sealed = (
            f" (sealed at {short(chain.sealed_base)})" if chain.sealed_base != chain.base else ""
        )
        rows += [
            ("story", chain.title),
            ("plan", f"{short(chain.plan_digest)}, profile {chain.profile}"),
            *(("param", text) for text in assignments(chain.params)),
            *([("left out", ", ".join(chain.left_out))] if chain.left_out else []),
            ("base", short(chain.base) + sealed),
        ]
        for test in chain.tests:
            result = f"passed on tree {short(chain.tree)}, result {short(test.test_result_digest)}"
            skipped = "was skipped: the change touches none of its paths"
            rows.append(("test", f"{test.step} {skipped if test.skipped else result}"))
        rows += [("isolation", text)] if (text := isolation_text(chain.isolation)) else []
        for approval in chain.approvals:
            who = f"signed by {' and '.join(approval.signers)}"
            who = who if approval.signer else f"by {approval.by} (not authenticated)"
            what = f"request {short(approval.request)}"
            if approval.carried_from:
                what += f", carried from tree {short(approval.carried_from)}"
            rows.append(("approval", f"{approval.step} {who}, {what}"))
        rows += [("artifact", f"{item.name} {short(item.digest)}") for item in chain.artifacts]
    return "\n".join([headline, *(f"  {name:<9} {one_line(value)}" for name, value in rows)])


@command("gate", "fix-overflow")
@options.optional_run
@option("--test-result-digest DIGEST", "Require this stored test result.")
@options.changing()
def gate_command(
    call: Invocation, run: str | None, test_result_digest: str | None, remote: str | None
) -> None:
    """Check that a run's candidate has passing, intact test results."""
    call.run_id = call.runs.get(run).head.id if run is None else run
    state = ask_gate(call.runs, call.run_id, test_result_digest, remote=remote)
    later = ", ".join(tests_without_a_pass(state))
    lead = f"the gate passes for tree {short(state.head.tree)}"
    if later:
        lead += f"; these tests come later, and have no pass yet: {later}"
    call.show_run(state, lead)
