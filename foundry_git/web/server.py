"""`inbox --web`: serving the page on loopback until it is stopped."""

import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import closing, suppress

import uvicorn

from foundry_git.base.errors import Hint, Usage
from foundry_git.runs.inside_step import refuse_inside_step
from foundry_git.runs.runs import Runs
from foundry_git.web.owner_only import HOST, OwnerOnly
from foundry_git.web.routes import application
from foundry_git.web.site import Site

_GRACE_S = 3


def serve(
    runs: Runs,
    *,
    remote: str | None,
    port: int | None,
    open_browser: bool,
    announce: Callable[[str], None],
    browser_env: Mapping[str, str] | None = None,
) -> None:
    """Call `announce` with the page's address once it answers. Returns on Ctrl-C or SIGTERM."""
    refuse_inside_step(runs.repo, "open the inbox page")
    with listen(port or 0) as listener, closing(Site(runs, remote)) as site:
        address = f"http://{HOST}:{listener.getsockname()[1]}/"
        server = server_for(site, listener)
        with suppress(KeyboardInterrupt):
            announce(f"{address}?token={site.keys.token}")
            if open_browser:
                _open(f"{address}?ticket={site.keys.new_ticket()}", browser_env)
            server.run([listener])


def _open(link: str, env: Mapping[str, str] | None) -> None:
    """Apart from this terminal: a browser must not print on it, hold it, or get its Ctrl-C."""
    subprocess.Popen(
        [sys.executable, "-I", "-m", "webbrowser", "-t", link],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=env,
        start_new_session=True,
    )


def listen(port: int) -> socket.socket:
    hint = Hint("for any free port", "git foundry inbox --web")
    try:
        return socket.create_server((HOST, port))
    except OverflowError:
        raise Usage(f"{port} is not a port: they end at 65535", hint) from None
    except OSError as cause:
        reason = (cause.strerror or "").partition(" (")[0].lower()
        raise Usage(f"cannot listen on port {port}: {reason}", hint) from None


def server_for(site: Site, listener: socket.socket) -> uvicorn.Server:
    config = uvicorn.Config(
        OwnerOnly(application(site), site.keys, listener.getsockname()[1]),
        interface="asgi3",
        http="h11",
        loop="asyncio",
        ws="none",
        lifespan="off",
        workers=1,
        proxy_headers=False,
        server_header=False,
        access_log=False,  # it would hold the token
        log_config=None,
        log_level="critical",
        timeout_graceful_shutdown=_GRACE_S,
    )
    return uvicorn.Server(config)
