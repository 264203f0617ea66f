import click

from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command, command_group
from foundry_git.programs import plumbing
from foundry_git.sharing.open_run import with_token

lease_command = command_group(
    "lease", "Take, renew and release a run's lease.", example="git foundry lease acquire import-42"
)


@command("acquire", group=lease_command, example="git foundry lease acquire import-42 --ttl 5m")
@options.run
@options.ttl("How long it lasts unrenewed.")
@click.option("--takeover", is_flag=True, help="Take it even if another controller has it.")
@click.option(
    "--wait",
    "wait_s",
    metavar="DURATION",
    callback=options.seconds,
    help="Wait this long for another holder.",
)
@options.remote()
def _acquire(
    call: Invocation,
    run: str,
    ttl_s: float | None,
    takeover: bool,
    wait_s: float | None,
    remote: str | None,
) -> None:
    """Take the lease, and print its token. It lasts 60s, or 10m on a shared run."""
    lease = plumbing.acquire_lease(
        call.runs,
        run,
        remote,
        takeover=takeover,
        ttl_s=ttl_s,
        wait_s=wait_s or 0.0,
        reporter=call.reporter,
    )
    call.result({"token": lease.token, "expiresAt": lease.expires_at}, str(lease.token))


@command("renew", group=lease_command, example="git foundry lease renew import-42 --token 1")
@options.run
@options.token
@options.ttl("How long it lasts unrenewed.")
def _renew(call: Invocation, run: str, token: int, ttl_s: float | None) -> None:
    """Extend the lease by its length, from now."""
    until = plumbing.renew_lease(call.runs, run, token, ttl_s)
    call.result({"token": token, "expiresAt": until}, f"held until {until:%Y-%m-%d %H:%M:%S} UTC")


@command("release", group=lease_command, example="git foundry lease release import-42 --token 1")
@options.run
@options.token
def _release(call: Invocation, run: str, token: int) -> None:
    """Give up the lease. Its token is fenced from then on."""
    session = with_token(call.runs, run, token)
    session.release()
    call.show_run(session.state)
