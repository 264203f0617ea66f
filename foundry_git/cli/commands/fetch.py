from foundry_git.cli import display, options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.review.status import summarise
from foundry_git.sharing.fetch import fetch


@command("fetch", example="git foundry fetch fix-overflow")
@options.optional_run
@options.remote("The Git remote (default: origin).")
def fetch_command(call: Invocation, run: str | None, remote: str | None) -> None:
    """Bring one shared run, or all of them, into this clone. This runs nothing."""
    states = fetch(call.runs, run, remote, call.reporter)
    if run is not None:
        call.show_run(states[0])
        return
    fetched = [summarise(call.runs, state) for state in states]
    call.result(fetched, display.list_text(fetched) or "the remote has no runs")
