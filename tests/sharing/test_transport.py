"""The user's own `git` does the talking, but never prompts in CI, hangs, or shows a credential."""

import os
import pty
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from foundry_git.base import errors
from foundry_git.git.addresses import identity_of
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from tests.outside_programs import script
from tests.sharing.support import RELEASE


@pytest.mark.parametrize(
    "url",
    [
        "https://forge.example/team/app",
        "https://user:s3cret@Forge.example:8443/Team/App.git/",
        "https://forge.example/team/app.git?token=s3cret",
        "helper::https://user:s3cret@forge.example/team/app",
        "git@forge.example:team/app.git",
        "ssh://git@forge.example:2222/team/app.git",
    ],
)
def test_every_spelling_of_an_address_is_one_identity_with_no_credential(url):
    assert identity_of(url, Path("/")) == "forge.example/team/app"


def test_a_stated_identity_that_is_an_address_loses_its_credential(world):
    world.laptop.git("config", "remote.origin.foundryIdentity", "https://u:s3cret@forge.example/a")
    assert Remote(Repo(world.laptop.path), "origin").identity == "forge.example/a"


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("remote set-url --add origin ../other.git", "pushes to 2 addresses"),
        ("config foundry.remoteTimeout 30", "foundry.remoteTimeout: '30' is not a duration"),
        ("config foundry.remoteTimeout 0s", "foundry.remoteTimeout: it must be above zero"),
    ],
)
def test_a_remote_that_cannot_work_is_refused_before_any_transfer(world, command, said):
    world.laptop.git(*command.split())
    with pytest.raises(errors.FoundryError, match=said):
        Remote(Repo(world.laptop.path), "origin")


def over_ssh(world, before):
    """Reach the server through a stand-in for ssh that first runs `before`."""
    ssh = script(world.path / "ssh", f'[ "$1" = -G ] && exit 1\n{before}\neval "git ${{2#git-}}"')
    world.laptop.git("config", "core.sshCommand", ssh)
    world.laptop.git("config", "ssh.variant", "simple")
    world.laptop.git("remote", "set-url", "origin", f"forge.invalid:{world.server.path}")


@pytest.mark.slow
def test_a_silent_remote_is_given_up_on_after_one_timeout(world):
    os.mkfifo(pipe := world.path / "never")
    over_ssh(world, f'echo >> "$EFFECTS"; trap "" HUP; read line < {pipe}')
    world.laptop.git("config", "foundry.remoteTimeout", "5s")
    error = world.laptop.error("fetch", status=6)
    assert "no answer within 5 s (foundry.remoteTimeout)" in error["message"]
    assert len(world.effects()) == 1
    with pytest.raises(OSError):  # nobody is left reading it
        os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)


def test_a_connection_master_that_outlives_git_holds_nothing_up(world):
    world.profile(RELEASE)
    over_ssh(world, 'sleep 600 </dev/null >/dev/null & echo $! >> "$EFFECTS"')
    try:
        world.laptop.foundry("seal", "Fix it", "--id", "fix", "--remote", "origin")
    finally:
        for pid in world.effects():
            os.kill(int(pid), signal.SIGKILL)
    assert world.tip() and world.effects()


@pytest.fixture
def locked_url():
    """A server on loopback that wants a password and accepts none."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/app.git"
        server.shutdown()


@pytest.mark.slow
def test_ci_with_a_terminal_gets_an_error_and_no_password_prompt(world, locked_url, background):
    world.laptop.git("remote", "set-url", "origin", locked_url)
    ours, theirs = pty.openpty()
    name = os.ttyname(theirs)
    job = background(
        world.laptop,
        *("fetch", "--json"),
        env={"CI": "true", "no_proxy": "127.0.0.1"},
        stdin=theirs,
        stderr=theirs,
        start_new_session=True,
        preexec_fn=lambda: os.close(os.open(name, os.O_RDWR)),  # makes it the controlling one
    )
    assert job.wait(timeout=120) == 6
    assert "terminal prompts disabled" in job.stdout.read()
    os.close(ours)
    os.close(theirs)


def test_no_message_quotes_a_credential(world, locked_url, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    laptop, head = world.laptop, world.laptop.git("rev-parse", "HEAD")
    laptop.git("remote", "set-url", "origin", locked_url.replace("//", "//s3cret@"))
    remote = Remote(Repo(laptop.path), "origin")
    for attempt in (
        lambda: remote.fetch("refs/heads/main"),
        lambda: remote.push("refs/heads/main", expected=None, new=head, hooks=True),
        lambda: Remote(remote.repo, locked_url.replace("//", "//user:s3/cret@")),
    ):
        with pytest.raises(errors.FoundryError, match=r"127\.0\.0\.1") as raised:
            attempt()
        assert "cret" not in raised.value.message + raised.value.hint


def test_a_branch_that_cannot_exist_there_is_declined_and_not_left_in_doubt(world):
    world.laptop.git("push", "-q", "origin", "main:foundry")
    remote, head = Remote(Repo(world.laptop.path), "origin"), world.tip("foundry")
    with pytest.raises(errors.RemoteDeclined, match="refs/heads/foundry' exists"):
        remote.push("refs/heads/foundry/fix", expected=None, new=head, hooks=True)


def test_retries_are_bounded(world, network):
    with network.failing("fetch", 1), pytest.raises(errors.RemoteUnavailable):
        world.laptop.call("fetch")
    assert network.fired() == ["fetch"] * 3
