import shlex

import click

from foundry_git.base import files, limits
from foundry_git.base.errors import Hint, Usage
from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.plan.once import is_once
from foundry_git.steering.resolve import resolve_effect


@command("resolve", example="git foundry resolve fix-overflow release --done")
@options.run
@click.argument("key")
@click.option("--done", is_flag=True, help="It happened; do not run it again.")
@click.option("--result-file", metavar="F", help="With --done: the result to record.")
@click.option("--retry", is_flag=True, help="It did not happen; it may run again.")
@click.option("--token", type=int, metavar="N", help="Write under this lease, if you hold one.")
@options.remote()
def resolve_command(
    call: Invocation,
    run: str,
    key: str,
    done: bool,
    result_file: str | None,
    retry: bool,
    token: int | None,
    remote: str | None,
) -> None:
    """Say whether an effect that is in doubt has happened.

    KEY is the name of the effect step, or the key that your own controller reserved. In a copied
    or restored store, --retry also says that no other unrecorded effect of the run happened.
    """
    if done == retry or (retry and result_file):
        resolve = shlex.join(["git", "foundry", "resolve", run, key])
        raise Usage(
            "pass either --done (with --result-file if you like) or --retry",
            Hint("if the outside system shows that it happened", f"{resolve} --done"),
            Hint("if it did not", f"{resolve} --retry"),
        )
    result = (
        None
        if retry
        else ""
        if result_file is None
        else files.read_text(result_file, limits.DATA_BYTES)
    )
    state = resolve_effect(call.runs, run, key, result, token=token, remote=remote)
    lead = f"{key}: {'recorded as done' if done else 'may run again'}"
    if retry and is_once(state.plan):
        call.show_run(state, f"{lead}, at the next call of git foundry once with that key")
    else:
        call.show_run(state, lead)
