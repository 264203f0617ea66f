"""An approval can be withdrawn from any clone. Of a withdrawal and a landing, exactly one wins."""

import pytest

from foundry_git.base import errors
from tests.sharing.support import CI, LAND, RELEASE, REVIEW, TEST, WORK

pytestmark = pytest.mark.slow

STEPS = (WORK, TEST, REVIEW | {"repair": "work"}, LAND, RELEASE)
MAIN = "refs/heads/main"


def withdraw(clone, request):
    return clone.call("reject", "fix", request=request, message="Wrong after all")


def rejecting(clone, request):
    return f"cd {clone.path} && git-foundry reject fix --request {request} -m 'Wrong after all'"


@pytest.mark.parametrize(("verb", "is_atomic"), [("land", True), ("resume", False)])
def test_a_withdrawal_that_reaches_the_remote_first_stops_the_landing(
    world, network, verb, is_atomic
):
    world.server.git("config", "receive.advertiseAtomic", str(is_atomic))
    run = world.approved(*STEPS)
    with network.before_push(1, rejecting(world.ci(), run.request.digest)):
        done = world.laptop.foundry(verb, "fix", *CI, status=None)
    assert done.returncode and "Wrong after all" in done.stdout + done.stderr
    assert world.tip(MAIN) == run.base
    assert world.laptop.call("resume", "fix").needs == "approval"


def test_a_withdrawal_that_loses_to_the_landing_is_told_so(world, network):
    run = world.approved(*STEPS)
    rival = f"cd {world.ci().path} && git-foundry resume fix {' '.join(CI)}"
    with (
        network.before_push(1, rival),
        pytest.raises(errors.CheckpointMismatch, match="has landed"),
    ):
        withdraw(world.laptop, run.request.digest)
    assert "checkpoint.rejected" not in [event["type"] for event in world.events()]
    assert world.laptop.call("get_run", "fix").status == "succeeded"


@pytest.mark.parametrize("is_same_clone", [True, False])
def test_a_withdrawal_takes_the_run_from_a_controller_that_is_testing(world, is_same_clone):
    script = world.path / "meanwhile"
    smoke = TEST | {"name": "smoke", "runner": "ci", "run": f"sh {script}"}
    run = world.approved(*STEPS[:3], smoke, LAND)
    clone = world.laptop if is_same_clone else world.clone()
    # The step stands for a person at another terminal.
    then = "sleep 600" if is_same_clone else "true"  # in the same clone, the step is ended
    script.write_text(f"unset GIT_FOUNDRY_INSIDE; {rejecting(clone, run.request.digest)}; {then}")
    with pytest.raises(errors.Fenced, match="has rejected run fix meanwhile"):
        world.laptop.resume_ci()
    assert world.tip(MAIN) == run.base
    assert world.laptop.call("resume", "fix").needs == "approval"


def test_a_failed_runs_approval_is_withdrawn_too_and_the_timeline_says_so(world):
    run = world.approved(*STEPS[:3], TEST | {"name": "smoke", "run": "false"}, LAND)
    with pytest.raises(errors.StepFailed):
        world.laptop.call("resume", "fix")
    assert withdraw(world.laptop, run.request.digest).status == "waiting"
    assert withdraw(world.laptop, run.request.digest).status == "waiting"  # a repeated call
    assert "withdrawing the approval" in world.laptop.foundry("review", "fix").stdout


def test_a_withdrawn_approval_verifies_nothing(world):
    run = world.approved(WORK, TEST, REVIEW, LAND)
    world.hook("update", f'test "$1" != {MAIN}')
    with pytest.raises(errors.RemoteDeclined):
        world.laptop.resume_ci()

    def verdict():
        return world.laptop.call("verify", run.candidate).commits[0].verdict

    assert verdict() == "verified"
    assert withdraw(world.laptop, run.request.digest).status == "rejected"
    assert verdict() != "verified"
    world.laptop.foundry("archive", "fix")
    assert verdict() != "verified"
