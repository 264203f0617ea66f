"""What a sandbox stops. Each test sets up the files, sockets and servers that a step tries."""

import shlex
import socket
import sys

import pytest

from tests.engine.support import LAND, REVIEW, check, effect, work
from tests.helpers import wait_for
from tests.outside_programs import script
from tests.workspace.isolation_support import needs_sandbox, pool_of

pytestmark = needs_sandbox
slow = pytest.mark.slow


def sandboxed(driver, *steps, **keys):
    return driver.run(*steps, isolation="sandbox", **keys)


def those_that_work(driver, tries, step_keys=None, **keys):
    """The names of the commands that succeed in a test step."""
    lines = [f"({command}) >/dev/null 2>&1 && echo {name}" for name, command in tries.items()]
    sandboxed(driver, check("\n".join([*lines, "true"]), **step_keys or {}), **keys)
    return driver.log("test").decode().split()


def connects(address):
    family = "AF_INET" if isinstance(address, tuple) else "AF_UNIX"
    code = f"from socket import *; socket({family}).connect({address!r})"
    return shlex.join([sys.executable, "-Ic", code])


def test_only_its_own_folders_and_writable_can_be_written(project, driver, isolated, world):
    folders = {"home": "~", "checkout": project.path, "objects": project.path / ".git/objects"}
    folders |= {"pool": pool_of(project), "here": ".", "out": "$GIT_FOUNDRY_OUT", "tmp": "$TMPDIR"}
    folders |= {"made": "~/.cache/tool", "listed": world}
    tries = {name: f"touch {folder}/new" for name, folder in folders.items()}
    found = those_that_work(driver, tries, writable=["~/.cache/tool", str(world), "~/absent.json"])
    assert found == ["here", "out", "tmp", "made", "listed"]
    assert (world / "new").exists() and not (isolated / "absent.json").exists()


def test_credentials_the_checkout_and_hide_cannot_be_read(project, driver, isolated, monkeypatch):
    secret = (".ssh/id", ".git-credentials", ".config/gh/hosts.yml", ".netrc", "key", "cloud/key")
    secret += ("tls", "ssh-1", "ssh-2", ".mozilla/cookies", ".config/chromium/History")
    secret += (".aws/credentials", ".kube/config", ".config/gcloud/db", ".azure/tokens", ".pypirc")
    secret += (".cargo/credentials.toml", "cluster")
    project.write({isolated / name: "s3cret" for name in (*secret, "plain")} | {".env": "s3cret"})
    project.write({isolated / ".npmrc": "registry=https://r.test/\n//r.test/:_authToken=s3cret\n"})
    project.write({isolated / ".oci/config": "s3cret"})
    project.git("config", "user.signingkey", "~/key.pub")
    project.git("config", "http.https://example.com.sslKey", "~/tls")
    project.git("config", "core.sshCommand", "ssh -i~/ssh-1 -o IdentityFile=$HOME/ssh-2")
    project.git("config", "--global", "http.proxy", "me:s3cret@example.com:3128")
    project.git("config", "http.extraheader", "Authorization: s3cret")
    project.git("config", "--global", "url.https://me:s3cret@example.com/.insteadOf", "x:")
    project.git("remote", "add", "origin", "https://me:s3cret@example.com/a")
    given = {"GITHUB_TOKEN": "s3cret", "GH_TOKEN": "asked-for", "GIT_CONFIG_COUNT": "1"}
    given |= {"GIT_CONFIG_KEY_0": "http.extraheader", "GIT_CONFIG_VALUE_0": "s3cret"}
    given |= {"AWS_SECRET_ACCESS_KEY": "s3cret", "KUBECONFIG": f"/absent:{isolated}/cluster"}
    given |= {"CARGO_HOME": ""}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    wanted = "grep 's3[c]ret'"
    tries = {name: f"{wanted} ~/{name}" for name in (*secret, "plain", ".gitconfig", ".npmrc")}
    tries |= {"checkout": f"{wanted} {project.path}/.env", "ledger": f"ls {project.path}/.git/f*"}
    tries |= {"config": f"git config -l | {wanted}", "env": f"{wanted} /proc/*/environ"}
    tries |= {"own-secret": 'test "$GH_TOKEN"', "name": "git config user.name"}
    tries |= {"registry": "grep ^registry ~/.npmrc", "listed": f"{wanted} ~/.oci/config"}
    keys = {"hide": ["~/cloud"], "writable": ["~/.cargo", "~/.oci"]}
    found = those_that_work(driver, tries, {"secrets": ["GH_TOKEN"]}, **keys)
    assert found == ["plain", "own-secret", "name", "registry", "listed"]


@slow
def test_a_submodules_address_loses_its_password(project, driver, world):
    library = type(project).create(world / "library")
    project.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", library.path, "lib")
    project.git("commit", "-qm", "Add it")
    project.git("-C", "lib", "remote", "set-url", "origin", "https://me:s3cret@example.com/a")
    tries = {"password": "grep -r 's3[c]ret' .git", "host": "git -C lib remote -v | grep example"}
    assert those_that_work(driver, tries) == ["host"]


@slow
@pytest.mark.parametrize("network", [True, False])
def test_sockets_are_hidden_and_the_network_can_be_cut(driver, isolated, monkeypatch, network):
    monkeypatch.chdir(isolated)  # a socket's name is short
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as agent:
        agent.bind("agent")
        agent.listen()
        monkeypatch.setenv("SSH_AUTH_SOCK", str(isolated / "agent"))
        own = "from socket import *; s = create_server(('127.0.0.1', 0)); "
        own += "socket().connect(s.getsockname())"
        tries = {"agent": f"cd; {connects('agent')}", "server": connects(server.getsockname())}
        tries["own"] = shlex.join([sys.executable, "-Ic", own])
        found = those_that_work(driver, tries, {"network": network})
    assert found == ["server"] * network + ["own"]


@slow
def test_any_socket_that_listens_in_a_readable_folder_is_hidden(driver, isolated):
    if len(name := str(isolated / "s")) > 100:
        pytest.skip("the temporary folder's name is too long for a socket")
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(name)
        daemon.listen()
        assert those_that_work(driver, {"daemon": connects(name), "shell": "true"}) == ["shell"]


@slow
@pytest.mark.parametrize("folder", ["$GIT_FOUNDRY_OUT", "$PWD"])
def test_the_controller_follows_no_link_that_a_step_leaves(project, driver, isolated, folder):
    project.write({isolated / ".ssh/id": "s3cret"})
    project.profile(work(f"rm -rf {folder}; ln -s ~/.ssh {folder}"), isolation="sandbox")
    driver.refused("STEP_FAILED" if folder == "$PWD" else "NO_CHANGE", driver.run)
    assert [path.name for path in (isolated / ".ssh").iterdir()] == ["id"]
    assert "s3cret" not in project.git("cat-file", "--batch-all-objects", "--batch")


@pytest.mark.slow
def test_review_verify_and_the_attestation_say_how_each_step_ran(project, driver):
    sandboxed(driver, work(), check(network=False), REVIEW, LAND, effect("true"))
    words = "sandbox for work, test (no network)"
    assert f"isolation: {words}" in project.foundry("review", "r").stdout
    driver.approve()
    driver.resume()
    assert f"isolation {words}; none for release" in project.foundry("verify", "main").stdout
    stated = driver.call("attest")["predicate"]["buildDefinition"]["internalParameters"]
    assert [tuple(one.values()) for one in stated["isolation"]] == [
        ("work", "sandbox", True),
        ("test", "sandbox", False),
        ("release", "none", True),
    ]
    assert words in driver.call("report")


@slow
def test_with_no_sandbox_the_run_stops_and_doctor_names_the_mend(project, driver, tmp_path):
    script(tmp_path / "bin/bwrap", "echo 'bwrap: No permissions to create a namespace' >&2; exit 1")
    project.profile(work(), LAND, isolation="sandbox")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
        done = project.json("run", "Do it", "--id", "r", status=5)
        checks = project.json("doctor", status=None)["checks"]
    assert done["error"]["code"] == "SANDBOX_UNAVAILABLE" and done["steps"][0]["attempts"] == 0
    (found,) = (one for one in checks if one["name"] == "sandbox")
    assert found["status"] == "problem" and "namespaces" in found["hint"]
    assert driver.resume().status == "succeeded"


@slow
def test_a_kill_ends_the_daemons_in_a_sandbox(project, driver, world):
    beat = f"setsid sh -c 'trap \"\" TERM; while :; do touch {world}/beat; sleep 0.02; done' &"
    edit = f"test -e {world}/beat || {{ {beat} sleep 100; }}; touch new"
    project.profile(work(edit), LAND, isolation="sandbox", writable=[str(world)])
    with project.start("run", "Do it", "--id", "r") as process:
        wait_for((world / "beat").exists)
        process.kill()
    assert driver.resume().status == "succeeded" and driver.verdict() == "verified"
    (world / "beat").unlink()
    project.foundry("prune")
    assert not (world / "beat").exists()


@pytest.mark.parametrize("keys", [{"hide": ["~/x"]}, {"writable": ["x"]}, {"network": False}])
def test_a_guard_that_cannot_hold_is_refused(driver, keys):
    step, keys = (check(**keys), {}) if "network" in keys else (check(), keys)
    driver.stops("CONFIG_INVALID", step, isolation="private", **keys)


@pytest.mark.parametrize("key", ["hide", "writable"])
def test_the_whole_machine_cannot_be_listed(driver, key):
    driver.stops("CONFIG_INVALID", check(), isolation="sandbox", **{key: ["/"]})
