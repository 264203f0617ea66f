"""An effect is not repeated for want of a look at the remote."""

import pytest

from foundry_git import Store
from foundry_git.steering import sealing
from tests.engine.support import refusal
from tests.helpers import step
from tests.sharing.support import NOTE, REVIEW, WORK

pytestmark = pytest.mark.slow

RELEASE = step("release", "effect", run=NOTE)


@pytest.mark.parametrize("is_archived", [False, True])
def test_an_unshared_run_stops_if_the_remote_has_its_id(world, is_archived):
    world.shared(RELEASE, run="v1")
    if is_archived:
        world.laptop.call("archive", ["v1"], remote="origin")
    clone = world.clone()
    error = clone.error("run", "Release", "--id", "v1")
    assert error["code"] == clone.error("resume", "v1")["code"] == "RUN_EXISTS"
    assert len(world.effects()) == 1
    assert clone.follow(error["hint"])["status"] == "succeeded"


def test_a_program_looks_once_and_not_if_it_is_local(world, network):
    world.profile(RELEASE)
    world.laptop.call("create_run", "Job", run_id="taken", remote="origin")

    def work(run_id, **options):
        with store.control(store.create_run("Job", run_id=run_id, **options).id) as controller:
            return [controller.effect(key, lambda: "ran") for key in "ab"]

    with Store.open(world.clone().path) as store:
        refusal("RUN_EXISTS", work, "taken")
        with network.failing("ls-remote fetch", 2):
            assert work("taken", local=True) == work(None) == work("free") == ["ran", "ran"]
            assert network.fired() == []
        with network.failing("fetch", 1):
            assert work("offline") == ["ran", "ran"]
            assert network.fired() == ["fetch"]
        refusal("USAGE", work, "both", local=True, remote="origin")


def test_a_backup_of_the_runs_own_journal_is_no_other_run(world):
    world.profile(RELEASE)
    world.laptop.call("seal", "Release", run_id="v1")
    world.laptop.git("push", "-q", "origin", "refs/foundry/runs/v1")
    assert world.laptop.call("resume", "v1").status == "succeeded"


@pytest.mark.parametrize("clone", ["clone", "ci"])
def test_a_fork_sees_a_fork_that_was_never_fetched(world, clone):
    world.shared(WORK, REVIEW, RELEASE)
    world.laptop.call("fork", "fix", run_id="first", replace=True)
    other = getattr(world, clone)()
    refusal("USAGE", other.call, "fork", "fix", run_id="second", remote="origin")
    assert not world.tip("refs/foundry/runs/second")


def test_of_two_forks_made_at_once_the_later_is_cancelled(world, monkeypatch):
    world.shared(WORK, REVIEW, RELEASE)
    world.laptop.call("cancel", "fix")
    other, seal = world.clone(), sealing.seal_new

    def after_a_rival(*args, **options):
        other.foundry("fork", "fix", "--id", "first", "--remote", "origin", status=3)
        return seal(*args, **options)

    monkeypatch.setattr(sealing, "seal_new", after_a_rival)
    refusal("USAGE", world.laptop.call, "fork", "fix", run_id="second")
    assert other.call("get_run", "second", remote="origin").status == "cancelled"
