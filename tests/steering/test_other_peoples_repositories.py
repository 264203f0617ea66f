"""A repository that a group shares, and one that the user may only read."""

import json
import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from foundry_git import Store
from tests.engine.support import LAND, REVIEW, check, work
from tests.helpers import TIMEOUT_S, Project
from tests.outside_programs import ssh_key
from tests.steering.test_start import listing
from tests.workspace import unprivileged

STORY = work(), check("echo checked"), REVIEW, LAND
GROUP = 61000


@pytest.fixture
def umask():
    before = os.umask(0o077)
    yield
    os.umask(before)


@pytest.mark.parametrize(("setting", "bits"), [("group", 0o060), ("all", 0o064), ("0640", 0o040)])
def test_everything_that_a_run_adds_is_open_to_the_group(umask, tmp_path, setting, bits):
    project = Project(tmp_path)
    project.git("init", "-q", f"--shared={setting}")
    project.profile(*STORY)
    before = {*(tmp_path / ".git").rglob("*")}
    with Store.open(tmp_path) as store:
        store.resume(store.seal("Do it").id)
        added = {*(tmp_path / ".git").rglob("*")} - before
        assert tmp_path / ".git/foundry/ledger.sqlite3-wal" in added
        for path in added:  # Git makes objects read-only
            wanted = bits & (0o044 if "objects" in path.parts and path.is_file() else 0o066)
            assert path.stat().st_mode & wanted == wanted, path
            assert setting == "all" or not path.stat().st_mode & stat.S_IRWXO, path


def test_a_store_from_before_the_repository_was_shared_is_opened_up(umask, project):
    with Store.open(project.path) as store:
        store.create_run("Do it")
    project.git("init", "-q", "--shared=group")
    Store.open(project.path).close()
    made = [*(project.path / ".git/foundry").rglob("*")]
    assert made and all(path.stat().st_mode & stat.S_IWGRP for path in made)


def test_a_home_that_holds_other_files_is_not_opened_up(umask, project, tmp_path):
    (key := tmp_path / "key").write_text("private")
    project.git("init", "-q", "--shared=all")
    project.git("config", "foundry.home", tmp_path)
    project.foundry("create", "Do it")
    assert [path.stat().st_mode & 0o077 for path in (tmp_path, key)] == [0, 0]


class Member:
    """Another user, in the group. They may read anything, so that this Python can start."""

    def __init__(self, uid, folder):
        self.uid, self.folder, self.home = uid, folder, folder / f"home-{uid}"
        self.home.mkdir()
        (self.home / ".gitconfig").write_text(
            f"[user]\nname = User {uid}\nemail = {uid}@example.com\n[safe]\ndirectory = *\n"
        )
        os.chown(self.home, uid, uid)

    def __call__(self, *command, cwd="app", status=0, **env):
        become = [f"--reuid={self.uid}", f"--regid={self.uid}", f"--groups={GROUP}"]
        reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        done = subprocess.run(
            ["setpriv", *become, *reading, *command],
            cwd=self.folder / cwd,
            env={
                **os.environ,
                "HOME": str(self.home),
                "XDG_CACHE_HOME": f"{self.home}/.cache",
                **env,
            },
            umask=0o022,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
        assert done.returncode == status, done.stderr
        return done.stdout


@pytest.fixture
def members():
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("acting as two users needs root and setpriv")
    with tempfile.TemporaryDirectory() as name:  # pytest's folders are closed to other users
        os.chown(name, 0, GROUP)
        os.chmod(name, 0o2775)
        yield Member(61001, Path(name)), Member(61002, Path(name))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "reftable-sha256"], indirect=True)
def test_two_users_take_turns_at_one_run(kind, members):
    first, second = members
    app = Project(first.folder / "app")
    Project(first.folder).git("init", "-q", "--shared=group", "app")
    app.commit({"app.txt": "one\n"})
    app.profile(*STORY)
    app.git("checkout", "-q", "--detach")
    start = ("git-foundry", "run", "Do it", "--id", "fix", "--base", "main")

    first(*start, status=-9, GIT_FOUNDRY_FAILPOINT="worktree.created:2:kill")
    request = json.loads(second("git-foundry", "resume", "fix", "--json", status=3))["request"]
    assert "checked" in first("git-foundry", "logs", "fix")
    first("git-foundry", "approve", "fix", "--request", request["digest"], "--resume")
    assert " verified " in second("git-foundry", "verify", "main")
    for member in members:
        member("git-foundry", "prune")
        member("git-foundry", "fsck")
        member("git", "tag", "-am", "Plain Git still works", f"by-{member.uid}", "main")
        member("git", "gc", "-q")


@pytest.mark.slow
def test_a_user_for_whom_ssh_keygen_cannot_start_gets_no_verdict(members):
    app, key = Project.create(members[0].folder / "app"), members[0].folder / "key"
    app.commit({".foundry/allowed_signers": f"owner {ssh_key(key)}"})
    app.profile(work(), REVIEW | {"signed": True}, LAND)
    app.git("config", "foundry.signingKey", key)
    app.foundry("run", "Do it", "--id", "fix", status=3)
    app.approve("fix", "--sign", "--resume")
    assert "/etc/passwd" in members[0]("git-foundry", "verify", "--json", status=2)


def close(path):
    subprocess.run(["chmod", "-R", "a-w", path], check=True)


@pytest.fixture
def waiting(project, driver):
    project.profile(*STORY)
    yield project.json("run", "Do it", "--id", "fix", status=3)
    subprocess.run(["chmod", "-R", "u+w", project.path], check=True)


@pytest.mark.slow
def test_commands_that_only_read_work_without_write_permission(project, waiting):
    commands = [
        "status",
        "list",
        "inbox",
        "review",
        "logs",
        "report",
        "events",
        "plan",
        "outputs fix",
    ]
    commands += ["fsck", "verify", "gate fix"]
    expected = {command: project.foundry(*command.split(), "--json").stdout for command in commands}
    close(project.path)
    for command in commands:
        assert unprivileged.foundry(project, *command.split(), "--json").stdout == expected[command]
    assert json.loads(unprivileged.foundry(project, "doctor", "--json").stdout)["ok"]


def test_a_reader_needs_no_ledger_and_can_record_nothing(project, waiting):
    shutil.rmtree(project.path / ".git/foundry")
    close(project.path)
    before = listing(project.path)
    seen = json.loads(unprivileged.foundry(project, "status", "--json").stdout)
    assert seen["request"] == waiting["request"]
    approval = ("approve", "fix", "--request", waiting["request"]["digest"])
    assert "STORE_IO" in unprivileged.foundry(project, *approval, status=5).stderr
    assert listing(project.path) == before


@pytest.mark.slow
@pytest.mark.parametrize("closed", [".", ".git/foundry/ledger.sqlite3"])
def test_a_reader_sees_what_is_in_a_wal_whose_index_is_gone(project, closed):
    home = project.path / ".git/foundry"
    project.foundry("create", "Do it", "--id", "first")
    killed = {"GIT_FOUNDRY_FAILPOINT": "ledger.committed:1:kill"}
    project.foundry("create", "Only in the WAL", "--id", "second", status=-9, env=killed)
    (home / "ledger.sqlite3-shm").unlink()  # backup tools often leave it out
    close(project.path / closed)
    before = {path: path.read_bytes() for path in home.glob("ledger*")}
    try:
        assert "Only in the WAL" in unprivileged.foundry(project, "list").stdout
    finally:
        subprocess.run(["chmod", "-R", "u+w", project.path], check=True)
    assert {path: path.read_bytes() for path in home.glob("ledger*")} == before


@pytest.mark.slow
def test_a_reader_sees_what_a_live_writer_has_committed(members):
    app = Project.create(members[0].folder / "app")
    with Store.open(app.path) as store, store.control(store.create_run("Go").id) as controller:
        controller.effect("send", lambda: None)
        assert "effect.completed" in members[0]("git-foundry", "events")
