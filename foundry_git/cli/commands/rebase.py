from foundry_git.base.ids import short
from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.steering.rebase import rebase


@command("rebase", example="git foundry rebase fix-overflow && git foundry resume fix-overflow")
@options.run
@options.remote()
def rebase_command(call: Invocation, run: str, remote: str | None) -> None:
    """Move a run onto the tip of the branch that it will land on.

    Its tests run again. You are asked again too, unless the checkpoint has `carry` and the change
    is still the same.
    """
    state = rebase(call.runs, run, remote=remote, reporter=call.reporter)
    call.show_run(state, f"the base is {short(state.head.base)}")
