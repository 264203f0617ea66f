"""A reftable has one lock for all refs: a stale one stops the user, and a live one is theirs."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from foundry_git.base.errors import StoreBusy
from foundry_git.git import stale_locks
from foundry_git.git.refs import Reftable
from foundry_git.git.repo import Repo
from tests import repository_kinds
from tests.helpers import Project, wait_for

OURS = "refs/foundry/runs/a"
MOVE = f"""
    repo = Store.open()._repo
    repo.refs.move("{OURS}", expected=None, new=repo.commit("HEAD"))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    repository_kinds.use("reftable", monkeypatch)
    monkeypatch.setattr(stale_locks, "STALE_AFTER_S", 0.1)
    return Project.create(tmp_path / "project")


def lock_of(project):
    return project.path / ".git/reftable/tables.list.lock"


def move(project):
    repo = Repo(project.path)
    repo.refs.move(OURS, expected=None, new=repo.commit("HEAD"))
    assert project.git("rev-parse", OURS) == project.git("rev-parse", "@")


def holding_the_lock(spawn):
    """A Foundry process that is stopped inside a write."""
    child = spawn(
        MOVE, env={"GIT_FOUNDRY_FAILPOINT": "ref.locked:1:stop"}, stderr=subprocess.DEVNULL
    )
    os.waitpid(child.process.pid, os.WUNTRACED)
    return child


@contextmanager
def users_transaction(project):
    command, pipe = ["git", "update-ref", "--stdin"], subprocess.PIPE
    with subprocess.Popen(command, cwd=project.path, stdin=pipe, stdout=pipe, text=True) as git:
        print("start\ncreate refs/heads/theirs @\nprepare", file=git.stdin, flush=True)
        assert [git.stdout.readline() for _ in range(2)] == ["start: ok\n", "prepare: ok\n"]
        yield lambda: print("commit", file=git.stdin, flush=True)
        assert git.stdout.readline() == "commit: ok\n"
    assert git.returncode == 0 and project.git("rev-parse", "theirs")


def test_a_kill_inside_a_write_leaves_no_lock(project, spawn):
    holding_the_lock(spawn).kill()
    wait_for(lambda: not lock_of(project).exists())
    assert Repo(project.path).refs.read(OURS) is None


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a lock cannot be proved stale")
def test_the_lock_of_a_git_that_was_killed_with_foundry_is_cleared(project, spawn):
    child = holding_the_lock(spawn)
    pid = child.process.pid
    for git in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        os.kill(int(git), signal.SIGKILL)
    child.kill()
    checks = {check["name"]: check["status"] for check in project.json("doctor")["checks"]}
    assert checks["refs"] == "warning"
    move(project)
    project.commit({"app.txt": "the user can commit again\n"})


def test_a_users_lock_is_never_cleared_though_it_follows_a_kill(project, spawn, monkeypatch):
    monkeypatch.setattr(Reftable, "patience_s", 0.1)
    holding_the_lock(spawn).kill()
    wait_for(lambda: not lock_of(project).exists())
    with users_transaction(project) as commit:
        with pytest.raises(StoreBusy, match="locked by another"):
            move(project)
        commit()


def test_a_stale_lock_that_is_not_foundrys_is_named_and_left(project, monkeypatch):
    monkeypatch.setattr(Reftable, "patience_s", 0.1)
    lock_of(project).touch()
    with pytest.raises(StoreBusy) as refusal:
        move(project)
    Path(refusal.value.hint.rpartition("remove ")[2]).unlink()
    move(project)


def test_a_write_waits_for_the_users(project):
    with users_transaction(project) as commit:
        threading.Timer(0.7, commit).start()  # longer than Git itself would wait
        move(project)
