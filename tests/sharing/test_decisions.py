"""A person decides from whichever clone they are in."""

import pytest

from foundry_git.base import errors
from foundry_git.steering import decide
from foundry_git.steering.intervene import resolve_effect
from tests.sharing.support import CI, LAND, NOTE, RELEASE, REVIEW, STORY, TEST, WORK


@pytest.mark.slow
def test_a_clone_that_has_never_seen_the_run_approves_it(world):
    request = world.shared(*STORY).request.digest
    world.ci().foundry("approve", "fix", "--request", request)
    assert world.laptop.resume_ci().status == "succeeded"


@pytest.mark.slow
def test_a_rejection_reaches_the_laptops_work_step_and_voids_the_request_everywhere(world):
    work = WORK | {"run": 'echo two >> app.txt; cat "$GIT_FOUNDRY_FEEDBACK" >> app.txt'}
    first = world.shared(work, TEST, REVIEW | {"repair": "work"}).request.digest
    stale = world.ci()
    stale.call("fetch", "fix")
    world.ci().foundry("reject", "fix", "--request", first, "-m", "Say three")
    run = world.laptop.call("resume", "fix")
    assert "Say three" in world.server.git("show", f"{run.candidate}:app.txt")
    with pytest.raises(errors.CheckpointMismatch):
        stale.accept(request=first)


@pytest.mark.slow
def test_an_approval_that_loses_to_a_rejection_is_not_recorded(world, network):
    request = world.shared(*STORY).request.digest
    rival = f"cd {world.ci().path} && git-foundry reject fix --request {request} -m No"
    with network.before_push(1, rival), pytest.raises(errors.LeaseHeld):
        world.laptop.accept(request=request)
    assert world.laptop.call("get_run", "fix").status == "rejected"
    assert "checkpoint.approved" not in [event["type"] for event in world.events()]


@pytest.mark.slow
def test_an_effect_that_failed_in_ci_is_read_and_resolved_elsewhere(world):
    world.shared(RELEASE | {"run": f"{NOTE}; echo the registry timed out; exit 1"})
    with pytest.raises(errors.EffectInDoubt):
        world.ci().resume_ci()
    other = world.ci()
    assert other.json("list", "--remote", "origin", "--runner", "ci") == []
    assert "registry timed out" in other.foundry("logs", "fix", "--remote", "origin").stdout
    other.foundry("resolve", "fix", "release", "--done")
    assert world.ci().resume_ci().status == "succeeded"
    assert len(world.effects()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("event", ["checkpoint.rejected", "effect.abandoned"])
def test_a_decision_whose_push_failed_is_delivered_by_repeating_it(world, network, event, when):
    rejecting = event == "checkpoint.rejected"
    run = world.shared(REVIEW if rejecting else RELEASE | {"run": "false"})
    if not rejecting:
        with pytest.raises(errors.EffectInDoubt):
            world.laptop.resume_ci()

    def deliver():
        with world.laptop.runs() as runs:
            if rejecting:
                decide.reject(runs, "fix", run.request.digest, "No", remote=None)
            else:
                resolve_effect(runs, "fix", "release", None, token=None, remote=None)

    with network.failing("push", 1, when), pytest.raises(errors.RemoteUnavailable):
        deliver()
    deliver()
    assert [there["type"] for there in world.events()].count(event) == 1


@pytest.mark.slow
def test_a_run_blocked_in_ci_is_ready_for_it_again_after_a_rebasing_resume_elsewhere(world):
    world.shared(WORK, LAND)
    tip = world.push_to_main({"other.txt": "other\n"})
    with pytest.raises(errors.RefConflict):
        world.ci().resume_ci()
    assert world.laptop.call("resume", "fix", rebase=True).base == tip
    assert [run["id"] for run in world.laptop.json("list", *CI)] == ["fix"]


@pytest.mark.slow
def test_cancel_outlasts_a_renewal_that_gets_in_first(world, network):
    world.approved()
    token = world.laptop.json("lease", "acquire", "fix")["token"]
    renewal = f"cd {world.laptop.path} && git-foundry lease renew fix --token {token}"
    with network.before_push(1, renewal):
        assert world.ci().json("cancel", "fix")["status"] == "cancelled"
    assert "lease.renewed" in [event["type"] for event in world.events()]
    with pytest.raises(errors.RunCancelled):
        world.laptop.resume_ci()
