"""A team upgrades one machine at a time, so two releases share a remote, and even a clone."""

import json

import pytest

from tests.operations.remote.conftest import world
from tests.operations.remote.support import CI, STORY
from tests.release.first_release import FirstRelease

__all__ = ["world"]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return FirstRelease(tmp_path_factory.mktemp("first-release"))


def effects(world):
    return [line.split()[0] for line in world.effects_file.read_text().splitlines()]


def test_this_release_finishes_the_old_ones_waiting_runs(world, old):
    world.profile(*STORY)
    assert "not a git foundry command" in old(world.laptop, "inbox", status=2).stderr
    old(world.laptop, "run", "Fix it", "--id", "fix", "--remote", "origin", status=3)
    world.clone().accept()
    assert world.ci().resume_ci().status == "succeeded"

    assert json.loads(old(world.laptop, "resume", "fix", "--json").stdout)["status"] == "succeeded"
    assert " verified " in old(world.clone(), "verify", "main", "--remote", "origin").stdout
    assert effects(world) == ["fix"]


def test_the_two_take_turns_in_one_clone(world, old):
    laptop = world.laptop
    world.profile(*STORY)
    old(laptop, "run", "Fix it", "--id", "fix", status=3)
    assert [run["id"] for run in laptop.json("inbox")] == ["fix"]
    laptop.approve("fix")
    old(laptop, "fsck")
    old(laptop, "resume", "fix", "--runner", "ci")
    assert laptop.json("status", "fix")["status"] == "succeeded" and laptop.json("inbox") == []
    assert laptop.json("fsck")["problems"] == [] and effects(world) == ["fix"]


def test_the_old_one_finishes_a_new_run_that_uses_nothing_new(world, old):
    request = world.shared(*STORY).request.digest
    old(world.clone(), "approve", "fix", "--request", request, "--remote", "origin")
    old(world.ci(), "resume", "fix", *CI)
    verdicts = world.clone().json("verify", "main", "--remote", "origin")["commits"]
    assert [one["verdict"] for one in verdicts] == ["verified"] and effects(world) == ["fix"]


@pytest.mark.parametrize("since", ["the seal", "an amendment"])
def test_the_old_one_refuses_a_run_in_format_2_and_changes_nothing(world, old, since):
    world.shared(*STORY, message="Fix it well" if since == "the seal" else None)
    if since == "an amendment":
        world.laptop.call("amend", "fix", message="Fix it well")
        world.laptop.call("resume", "fix")
    world.laptop.accept()
    before = world.server.git("for-each-ref")

    assert "error[SCHEMA_TOO_NEW]" in old(world.ci(), "resume", "fix", *CI, status=5).stderr
    assert world.server.git("for-each-ref") == before and effects(world) == []
    assert world.ci().resume_ci().status == "succeeded"
