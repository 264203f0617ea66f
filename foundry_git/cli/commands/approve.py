import click

from foundry_git.base.ids import abbreviates, short
from foundry_git.cli import options
from foundry_git.cli.driving import WAITING, after_decision
from foundry_git.cli.invocation import Invocation, command
from foundry_git.steering.decide import approve, warn_of_hand_edits


@command("approve", example="git foundry approve fix-overflow --request 3fa9c2e1 --resume")
@options.run
@options.request
@click.option("--sign", is_flag=True, help="Sign with the SSH key in foundry.signingKey.")
@options.resume
@click.option("--rebase", is_flag=True, help="As --resume, and rebase whenever that is needed.")
@options.remote()
def approve_command(
    call: Invocation,
    run: str,
    request: str,
    sign: bool,
    resume: bool,
    rebase: bool,
    remote: str | None,
) -> int:
    """Approve a run, exactly as `review` showed it.

    This only records the approval. Add --resume, or use `land`, to carry the run on.
    """
    state = approve(call.runs, run, request, sign=sign, remote=remote, rebase=rebase)
    warn_of_hand_edits(call.runs, state.head.id, call.reporter)
    if state.head.request and abbreviates(request, state.head.request.digest):  # others must sign
        fetch = f", after git foundry fetch {state.head.id}" * bool(state.head.remote)
        call.show_run(state, f"signed {short(request)}; the next signer does what follows{fetch}")
        return WAITING if resume or rebase else 0
    return after_decision(
        call, state, f"approved {short(request)}", remote, then_resume=resume or rebase
    )
