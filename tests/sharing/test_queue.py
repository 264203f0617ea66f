"""The queue of a remote: two workers at once, few pushes, and a forge that limits the rate."""

import json

import pytest

from foundry_git.base.errors import GateFailed
from foundry_git.engine import driver
from foundry_git.git import transport
from foundry_git.git.remote_refs import forget_remotes
from tests.engine.support import LAND, Driver, lines
from tests.helpers import FULL
from tests.scheduler.queue_support import (
    AGENT,
    CARRY,
    DEPLOY,
    TEST,
    check_main,
    land,
    landed,
    start,
)

LIMIT = "echo 'API rate limit exceeded' >&2; exit 1"


@pytest.fixture(autouse=True)
def outside(world, monkeypatch):
    monkeypatch.setenv("WORLD", str(world.path))


def queue(world, names, *later_steps):
    world.profile(AGENT, TEST, CARRY, LAND, *later_steps)
    return [start(world.laptop, name, remote="origin") for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("round_", range(20 if FULL else 2))
def test_two_queues_in_two_clones_land_each_run_once(world, background, round_):
    queue(world, "abcdef", DEPLOY)
    clones = [world.ci(), world.clone()]
    words = ("land", "--remote", "origin", "--jobs", 2 + round_ % 2, "--json")
    workers = [background(clone, *words) for clone in clones]
    pushed = world.clone()
    pushed.commit({"theirs": "by hand\n"})
    while not pushed.git("branch", "-r", "--contains", "HEAD"):
        pushed.git("pull", "-q", "--rebase")
        pushed.git("push", "-q", check=False)
    for worker in workers:
        stdout, stderr = worker.communicate()
        assert worker.returncode == 0, stdout + stderr
        assert isinstance(json.loads(stdout), list)
    assert sorted(landed(world.server)) == list("abcdef")
    # A worker leaves a run whose deploy has to wait for one that the other worker holds.
    land(world.laptop, remote="origin")

    assert lines(world.path / "deployed") == landed(world.server)
    assert {*"abcdef", "theirs"} <= set(world.server.git("ls-tree", "--name-only", "main").split())
    assert lines(world.path / "calls") == list("abcdef")
    for name in "abcdef":
        assert [event["type"] for event in world.events(name)].count("checkpoint.approved") == 1
    check_main(world.laptop, world.path, world.server)


@pytest.mark.slow
def test_what_a_stale_copy_of_a_run_meets_is_not_reported_as_the_runs_fault(world, monkeypatch):
    def land_elsewhere_and_refuse(*_):
        world.laptop.foundry("land", "--remote", "origin")
        raise GateFailed("only the stale copy is refused")

    queue(world, "a", DEPLOY)
    monkeypatch.setattr(driver, "check_gate", land_elsewhere_and_refuse)
    assert land(world.clone(), remote="origin") == {}  # it is skipped
    assert lines(world.path / "deployed") == landed(world.server) == ["a"]


@pytest.mark.slow
def test_a_run_is_left_to_a_worker_that_has_pushed_the_same_commit_and_not_yet_said_so(
    world, monkeypatch
):
    def land_elsewhere_first(*arguments):
        kill = {"GIT_FOUNDRY_FAILPOINT": "push.after:1:kill"}
        world.laptop.foundry("land", "--remote", "origin", env=kill, status=-9)
        assert landed(world.server) == ["a"]
        forget_remotes()
        return check_gate(*arguments)

    queue(world, "a", DEPLOY)
    check_gate = driver.check_gate
    monkeypatch.setattr(driver, "check_gate", land_elsewhere_first)
    assert land(world.clone(), remote="origin") == {}  # it is skipped
    monkeypatch.setattr(driver, "check_gate", check_gate)
    assert land(world.laptop, remote="origin") == {"a": "succeeded"}
    assert lines(world.path / "deployed") == landed(world.server) == ["a"]


@pytest.mark.slow
def test_a_forge_that_limits_the_rate_is_waited_for(world, monkeypatch):
    monkeypatch.setattr(transport, "_BACKOFF_S", (0.01, 0.02, 0.04))
    queue(world, "ab")
    world.hook("pre-receive", f'for n in 1 2 3; do mkdir "$WORLD/$n" && {{ {LIMIT}; }}; done; true')
    assert land(world.laptop, remote="origin") == dict.fromkeys("ab", "succeeded")
    assert (world.path / "3").exists()
    check_main(world.laptop, world.path, world.server)


@pytest.mark.slow
def test_a_limit_that_lasts_stops_the_queue_and_loses_nothing(world, monkeypatch):
    monkeypatch.setattr(transport, "_BACKOFF_S", (0.01, 0.02))
    queue(world, "abc")
    hook = world.hook("pre-receive", f'echo >> "$WORLD/asked"; {LIMIT}')
    error = Driver(world.laptop).refused(
        "REMOTE_UNAVAILABLE", land, world.laptop, remote="origin", jobs=1
    )
    assert "goes on limiting the rate" in error.message
    assert len(lines(world.path / "asked")) == 2 * 3  # to take the first run, and to give it back
    hook.unlink()
    assert land(world.laptop, remote="origin") == dict.fromkeys("abc", "succeeded")


@pytest.mark.slow
def test_a_run_does_not_wait_for_a_stale_copy_of_one_that_was_only_listed(world):
    world.profile(AGENT, CARRY, LAND)
    other = world.clone()
    for clone, name in zip((world.laptop, world.laptop, other), "abc", strict=True):
        start(clone, name, f"echo {name} >> app.txt", remote="origin")
    assert land(world.laptop) == {"a": "succeeded", "b": "waiting"}
    assert "c: waiting for run b" in other.foundry("land", "--remote", "origin", status=3).stdout
    world.laptop.accept("b")
    assert land(world.laptop) == {"b": "succeeded"}

    assert "c: waiting for approval" in other.foundry("land", status=3).stdout
    assert [run["id"] for run in other.json("list")] == ["c"]
