"""`share` and `fetch`: taking runs to and from a remote."""

from foundry_git.base.errors import Usage
from foundry_git.base.text import count
from foundry_git.cli import display, options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.cli.options import option
from foundry_git.review.status import summarise
from foundry_git.sharing.fetch import fetch
from foundry_git.sharing.share import share


@command("share", "fix-overflow", "--moved-from old --remote origin")
@options.optional_run
@options.remote_only("The Git remote (default: the team's, or that of git push).")
@option("--restore", "Put the run back on a remote that has lost it.")
@option("--with-unpushed", "Upload bases that the remote lacks, too.")
@option("--moved-from OLD", "Move every run from this remote or address.")
@option("--gone", "Promise that nobody can push to OLD any more.")
def share_command(
    call: Invocation,
    run: str | None,
    remote: str | None,
    moved_from: str | None,
    gone: bool,
    **how: bool,
) -> None:
    """Push a run to a remote, so that other clones can carry it on.

    From then on the run belongs to that one remote.
    """
    if moved_from is not None:
        if run is not None or how["restore"]:
            raise Usage("--moved-from moves every run", "leave out the run and --restore")
        _move(call, moved_from, remote, gone=gone)
    elif run is None or gone:
        raise Usage("name one run, or pass --moved-from OLD", "see git foundry share -h")
    else:
        state = share(call.runs, run, remote, **how)
        where = state.head.remote
        call.show_run(state, f"shared through {where}" if where else "its evidence is shared")


def _move(call: Invocation, moved_from: str, remote: str | None, *, gone: bool) -> None:
    from foundry_git.sharing.move_runs import move_runs

    states = move_runs(call.runs, moved_from, remote, call.reporter, gone=gone)
    text = "no run was shared through that host"
    if states:
        text = (
            f"{count(len(states), 'run')} moved to {states[0].head.remote}\n"
            "if .foundry/profiles.toml has `shared`, commit the new address there\n"
            "next, in every clone: git remote set-url origin URL && git foundry fetch"
        )
    call.result([summarise(call.runs, state) for state in states], text)


@command("fetch", "fix-overflow")
@options.optional_run
@options.remote_only("The Git remote (default: the team's, or that of git fetch).")
def fetch_command(call: Invocation, run: str | None, remote: str | None) -> None:
    """Bring one shared run, or all of them, into this clone. This runs nothing."""
    states = fetch(call.runs, run, remote, call.reporter)
    if run is not None:
        call.show_run(states[0])
        return
    fetched = [summarise(call.runs, state) for state in states]
    call.result(fetched, display.list_text(fetched) or "the remote has no runs")
