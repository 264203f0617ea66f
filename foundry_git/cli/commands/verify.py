"""`verify`, `attest`, `gate` and `hooks`: the evidence for a commit."""

import json
import os
import sys
from typing import Literal

import click

from foundry_git.base.errors import Hint, LineageBroken, Usage
from foundry_git.base.ids import short
from foundry_git.base.text import one_line
from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command, command_group, say, warn
from foundry_git.lineage import hooks
from foundry_git.lineage.findings import Finding
from foundry_git.lineage.gate import ask_gate, tests_without_a_pass
from foundry_git.lineage.verify import verify
from foundry_git.plan.isolation import isolation_text
from foundry_git.plan.params import assignments
from foundry_git.review.attestation import statement


@command("verify", example="git foundry verify origin/main..HEAD --remote origin")
@click.argument("revisions", metavar="[REV | A..B]", default="HEAD")
@click.option(
    "--require",
    type=click.Choice(["foundry", "all"]),
    help="Which commits must verify, in place of the policy's choice.",
)
@options.remote("Fetch the runs and history that it needs from this remote.")
def verify_command(
    call: Invocation, revisions: str, require: Literal["foundry", "all"] | None, remote: str | None
) -> None:
    """Trace commits back to their approvals, tests and plans.

    A commit that a protected branch has accepted is judged as that branch stood then. In A..B,
    any other is judged by the policy and the signers at A.
    """
    found = verify(call.repo, revisions, require, remote, warn)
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


@command("attest", example="git foundry attest fix-overflow > provenance.json")
@options.run
@options.remote("Fetch the runs and history that it needs from this remote.")
def attest_command(call: Invocation, run: str, remote: str | None) -> None:
    """Print SLSA provenance for a run's commit and artifacts."""
    made = statement(call.runs, run, remote, warn)
    call.result(made, json.dumps(made, indent=2))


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
    if later:
        lead += f"; these tests come later, and have no pass yet: {later}"
    call.show_run(state, lead)


hooks_command = command_group(
    "hooks", "Verify commits at every push.", example="git foundry hooks install"
)


@command("install", example="git foundry hooks install --server", group=hooks_command)
@click.option("--server", is_flag=True, help="Install pre-receive, for pushes to this repository.")
def _install(call: Invocation, server: bool) -> None:
    """Install the pre-push hook. An existing hook is kept, and still runs."""
    hook, path, kept = hooks.install(call.repo, server=server, warn=warn)
    data = {"hook": hook, "path": str(path), "kept": kept and str(kept)}
    earlier = f"\nthe earlier hook runs next, from {kept}" if kept else ""
    call.result(data, f"installed {path}{earlier}")


@command("uninstall", example="git foundry hooks uninstall", group=hooks_command)
def _uninstall(call: Invocation) -> None:
    """Remove Foundry's hooks, and put back what was there."""
    removed = list(map(str, hooks.uninstall(call.repo)))
    text = "\n".join(f"removed the hook from {path}" for path in removed)
    call.result({"removed": removed}, text or "no Foundry hook is installed here")


@command("run", example='git foundry hooks run pre-push "$1"', group=hooks_command)
@click.argument("hook", type=click.Choice(["pre-push", "pre-receive"]))
@click.argument("remote", default="origin")
@click.argument("url", required=False)
@click.option(
    "--from-pre-commit", is_flag=True, help="Take the ref from the pre-commit framework, not stdin."
)
def _run(call: Invocation, hook: str, remote: str, url: str | None, from_pre_commit: bool) -> None:
    """Check a push, given the hook's arguments and input. A good one passes in silence."""
    if sys.stdin.isatty() and not from_pre_commit:
        raise Usage(
            "this reads what Git gives a hook", Hint("to check by hand", "git foundry verify A..B")
        )
    try:
        if from_pre_commit:
            hooks.check_push_for_pre_commit(call.repo, remote, warn)
        else:
            hook_input = os.fsdecode(sys.stdin.buffer.read())
            hooks.check_push(call.repo, hook_input, remote if hook == "pre-push" else None, warn)
    except hooks.PushRefused as refused:
        call.fields = {"commits": refused.commits}
        raise
    call.result({"commits": []}, "")
