from functools import partial

import click

from foundry_git.base.errors import Hint, Integrity
from foundry_git.base.text import count
from foundry_git.cli import display
from foundry_git.cli.invocation import Invocation, command
from foundry_git.repair.rebuild import rebuild


@command("rebuild", example="git foundry rebuild\ngit foundry rebuild --from-refs")
@click.option("--from-refs", is_flag=True, help="Recompute the ledger from the journals too.")
def rebuild_command(call: Invocation, from_refs: bool) -> None:
    """Recompute each run's cached state from its events.

    A copy of the ledger is kept first. With --from-refs, events come from the journals, followed by
    the valid ones that only the ledger has. A damaged journal is written again from the ledger.
    """
    progress = partial(call.reporter.progress, "rebuilding")
    done = rebuild(call.repo, from_refs=from_refs, progress=progress)
    for fault in done.too_new.values():
        call.reporter.warning(f"{fault.message}; it was left as it is")
    repaired = [{"run": run_id, "action": what} for run_id, what in done.repaired.items()]
    data = {"runs": done.runs, "repaired": repaired, "kept": done.kept and str(done.kept)}
    lines = [
        display.first_lines([f"run {run_id}: {what}" for run_id, what in done.repaired.items()])
    ]
    lines += [f"{count(done.runs, 'run')} checked, {len(repaired)} repaired"]
    lines += [f"the ledger as it was is kept in {done.kept}"] * bool(done.kept)
    text = "\n".join(filter(None, lines))
    if done.failed:
        call.fields = data | {"failed": list(done.failed)}
        error = next(iter(done.failed.values()))
        left = [f"{run_id} was not rebuilt: {why.message}" for run_id, why in done.failed.items()]
        error.message = f"{display.first_lines(left)}\n{text}"
        if from_refs and isinstance(error, Integrity):
            advice = "restore those runs from another clone or a backup; to see their damage"
            error.hints = [Hint(advice, "git foundry fsck")]
        raise error
    call.result(data, text)
