import sys
from functools import partial

import click

from foundry_git.base.errors import Usage
from foundry_git.cli import options
from foundry_git.cli.approval_prompt import can_ask
from foundry_git.cli.invocation import Invocation, command, say
from foundry_git.retention.forget import Forgotten, forget


@command("forget", example="git foundry forget fix-overflow --yes")
@click.argument("run")
@options.remote("Take it from this remote too.")
@click.option("--yes", is_flag=True, help="Do not ask.")
def forget_command(call: Invocation, run: str, remote: str | None, yes: bool) -> None:
    """Take a finished run out for good, evidence and all.

    It goes from this clone and from the remote that decides for it. Its commits no longer verify,
    and its id stays taken. If it held a secret, change that secret too.
    """
    done = forget(
        call.runs,
        run,
        call.reporter,
        remote_name=remote,
        confirm=(lambda _: None) if yes else partial(_ask, call),
    )
    call.result(done, f"forgot {run}, {_places(done)}\n{_out_of_reach(done)}")


def _ask(call: Invocation, plan: Forgotten) -> None:
    what = f"this takes run {plan.id} out for good, {_places(plan)}; its commits will not verify"
    if not can_ask(call):
        raise Usage(f"{what}\nnothing was changed", "to go on, add --yes")
    say(f"{what}\n{_out_of_reach(plan)}", to=sys.stdout)
    try:
        answer = input("Type the run's id to go on: ").strip()
    except UnicodeDecodeError:
        answer = ""
    except EOFError:
        say("", to=sys.stdout)  # the terminal has not ended the question's line
        answer = ""
    if answer != plan.id:
        raise Usage("that is not the run's id; nothing was changed", "run the command again")


def _places(done: Forgotten) -> str:
    return " and on ".join(["here", *done.remotes])


def _out_of_reach(done: Forgotten) -> str:
    return "\n  ".join(["out of reach:", *done.out_of_reach])
