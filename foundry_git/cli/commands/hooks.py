"""`hooks`: verifying commits at every push. Each push waits for it, so it loads little."""

import os
import sys

import click

from foundry_git.base.errors import Hint, Usage
from foundry_git.cli.invocation import Invocation, command, command_group
from foundry_git.cli.options import option
from foundry_git.lineage import hooks, push_check

hooks_command = command_group("hooks", "Verify commits at every push.")


@command("install", "--server", group=hooks_command)
@option("--server", "Install pre-receive, for pushes to this repository.")
def _install(call: Invocation, server: bool) -> None:
    """Install the pre-push hook. An existing hook is kept, and still runs."""
    hook = hooks.PRE_RECEIVE if server else hooks.PRE_PUSH
    path, kept, warnings = hooks.install(call.repo, hook)
    for warning in (*warnings, *hooks.cautions(call.repo, hook)):
        call.reporter.warning(warning)
    data = {"hook": hook, "path": str(path), "kept": kept and str(kept)}
    earlier = f"the earlier hook runs next, from {kept}" if kept else ""
    call.result(data, f"installed {path}", earlier)


@command("uninstall", "", group=hooks_command)
def _uninstall(call: Invocation) -> None:
    """Remove Foundry's hooks, and put back what was there."""
    removed = list(map(str, hooks.uninstall(call.repo)))
    text = "\n".join(f"removed the hook from {path}" for path in removed)
    call.result({"removed": removed}, text or "no Foundry hook is installed here")


@command("run", 'pre-push "$1"', group=hooks_command)
@click.argument("hook", type=click.Choice(["pre-push", "pre-receive"]))
@click.argument("remote", default="origin")
@click.argument("url", required=False)
@option("--from-pre-commit", "Take the ref from the pre-commit framework, not stdin.")
def _run(call: Invocation, hook: str, remote: str, url: str | None, from_pre_commit: bool) -> None:
    """Check a push, given the hook's arguments and input. A good one passes in silence."""
    if sys.stdin.isatty() and not from_pre_commit:
        raise Usage(
            "this reads what Git gives a hook", Hint("to check by hand", "git foundry verify A..B")
        )
    try:
        if from_pre_commit:
            push_check.check_push_for_pre_commit(call.repo, remote)
        else:
            hook_input = os.fsdecode(sys.stdin.buffer.read())
            push_check.check_push(call.repo, hook_input, remote if hook == "pre-push" else None)
    except push_check.PushRefused as refused:
        call.fields = {"commits": refused.commits}
        raise
    call.result({"commits": []})
