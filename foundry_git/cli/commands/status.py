import msgspec

from foundry_git.cli import display, options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.review.logs import controller_output
from foundry_git.review.situation import situation
from foundry_git.review.status import details, read_run, summary_of


@command("status", example="git foundry status fix-overflow")
@options.optional_run
@options.remote()
def status_command(call: Invocation, run: str | None, remote: str | None) -> None:
    """Show where a run stands, and what to do next. RUN defaults to the latest."""
    state = read_run(call.runs, run, remote, archived_too=True)
    now = situation(call.runs, state)
    summary = summary_of(now)
    more = details(call.runs, state)
    text = display.status_text(summary, now, len(more["effects"]), more["orphans"])
    if summary.status == "interrupted" and controller_output(call.repo.home, summary.id):
        text += f"\nwhy it stopped: git foundry logs {summary.id}"
    if remote is None and summary.shared_through and state.head.can_go_on and not summary.archived:
        text += "\nthis is what this clone last saw; for the latest, add --remote NAME"
    call.result(msgspec.to_builtins(summary) | more, text)
