"""Several controllers reach for one run."""

import json
import os
import signal
import time
from datetime import datetime

import pytest

from foundry_git.base import errors
from foundry_git.sharing.open_run import open_run
from tests.helpers import FULL, TIMEOUT_S, step, wait_for
from tests.sharing.support import CI, NOTE, PROBE, RELEASE, RUN_REF

#: Says which process it is, then waits for the test.
HELD = (
    'echo $$ > "$EFFECTS.pid"; touch "$EFFECTS.started"; '
    'until [ -e "$EFFECTS.go" ]; do sleep 0.05; done; '
)


def outcome(process):
    stdout, stderr = process.communicate(timeout=TIMEOUT_S)
    assert "Traceback" not in stderr, stderr
    result = json.loads(stdout)
    return result["error"]["code"] if "error" in result else result["status"]


def flag(world, name):
    return world.effects_file.with_suffix(f".{name}")


def step_is_gone(world):
    try:
        os.kill(int(flag(world, "pid").read_text()), 0)
    except ProcessLookupError:
        return True
    return False


def gather_first_pushes(world, count):
    """Hold pushes in the server until `count` have arrived, so that they really race."""
    arrived = world.server.path / "arrived"
    arrived.write_text("")
    world.hook(
        "pre-receive",
        "echo >> arrived; for _ in $(seq 1200); do "
        f"[ $(wc -l < arrived) -ge {count} ] && exit; sleep 0.1; done",
    )


def wait_until_suspended(process):
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])


@pytest.mark.slow
def test_eight_clones_race_for_a_run_and_its_effect_happens_once(world, background):
    world.profile(RELEASE)
    clones = [world.ci() for _ in range(8)]
    for number in range(50 if FULL else 1):
        run = f"race-{number}"
        world.shared(run=run)
        gather_first_pushes(world, 8)
        racers = [background(clone, "resume", run, *CI, "--json") for clone in clones]
        assert sorted(map(outcome, racers)) == ["LEASE_HELD"] * 7 + ["succeeded"]
        assert [line.split()[0] for line in world.effects()[number:]] == [run]


@pytest.mark.slow
def test_four_workers_drain_the_ready_runs_each_effect_once(world, background, record_property):
    world.profile(RELEASE)
    ids = [f"run-{number}" for number in range(40 if FULL else 6)]
    for run in ids:
        world.laptop.call("seal", "Release", run_id=run, remote="origin")
    clones = [world.ci() for _ in range(4)]
    gather_first_pushes(world, 4)

    workers = [background(clone, "resume", "--all", *CI, "--json") for clone in clones]
    outputs = [worker.communicate(timeout=TIMEOUT_S * 5) for worker in workers]

    assert [worker.returncode for worker in workers] == [0] * 4, outputs
    taken = [[run["id"] for run in json.loads(stdout)] for stdout, _ in outputs]
    assert sorted(run for share in taken for run in share) == sorted(ids)
    assert sorted(line.split()[0] for line in world.effects()) == sorted(ids)
    assert world.ci().json("list", *CI) == []
    record_property("shares", [len(share) for share in taken])


@pytest.mark.slow
def test_only_ready_runs_are_listed_and_drained_and_a_failure_hides_none(world, network):
    failing = step("check", "test", run='[ "$GIT_FOUNDRY_RUN" != failing ]', runner="ci")
    world.profile(failing, RELEASE)
    for run in ("ready", "failing", "held"):
        world.laptop.call("seal", "Release", run_id=run, remote="origin")
    world.laptop.foundry("lease", "acquire", "held")
    world.laptop.call("seal", "Release", run_id="copied")
    world.laptop.git("push", "-q", "origin", "refs/foundry/runs/copied", f"main:{RUN_REF}")
    ci = world.ci()

    listed = ci.foundry("list", *CI, "--json")
    assert {run["id"] for run in json.loads(listed.stdout)} == {"ready", "failing"}
    assert "never shared" in listed.stderr and "run fix: journal commit" in listed.stderr
    assert ci.json("list", "--remote", "origin", "--runner", "default") == []
    with network.failing("push", 1):  # after the listing
        assert len(world.ci().json("resume", "--all", *CI, status=6)) == 1
    drained = ci.json("resume", "--all", *CI, status=1)
    assert {run["id"]: run["status"] for run in drained} == {
        "ready": "succeeded",
        "failing": "failed",
    }


@pytest.mark.slow
def test_two_jobs_that_run_the_same_id_at_once_make_one_run(world, background):
    world.profile(RELEASE)
    clones = [world.ci(), world.ci()]
    gather_first_pushes(world, 2)
    command = ("run", "Release", "--id", "fix", *CI)
    outcomes = [outcome(job) for job in [background(c, *command, "--json") for c in clones]]
    assert "succeeded" in outcomes and set(outcomes) <= {"succeeded", "LEASE_HELD"}
    assert any(clone.orphans() for clone in clones)
    assert world.ci().json(*command)["status"] == "succeeded"
    assert world.ci().error("run", "Another story", "--id", "fix", *CI)["code"] == "RUN_EXISTS"
    assert len(world.effects()) == 1


@pytest.mark.slow
def test_a_suspended_laptop_is_taken_over_and_starts_no_effect_when_it_wakes(world, background):
    world.profile(step("check", "test", run="true"), RELEASE | {"runner": "default"})
    world.laptop.call("seal", "Fix it", run_id="fix", remote="origin")
    # Its first push took the lease; its second would reserve the effect.
    env = {"GIT_FOUNDRY_FAILPOINT": "push.before:2:stop"}
    laptop = background(world.laptop, "resume", "fix", "--json", env=env)
    wait_until_suspended(laptop)
    ci = world.ci()
    with pytest.raises(errors.LeaseHeld):
        ci.call("resume", "fix")
    assert ci.call("resume", "fix", takeover=True).status == "succeeded"
    theirs = world.tip()

    laptop.send_signal(signal.SIGCONT)

    assert outcome(laptop) == "FENCED"
    assert (len(world.effects()), world.tip()) == (1, theirs)
    status = world.laptop.json("status", "fix")
    assert status["status"] == "succeeded"
    (orphan,) = status["orphans"]
    assert "effect.reserved" in world.laptop.git("show", f"{orphan}:events.jsonl")


@pytest.mark.slow
def test_a_laptop_that_sleeps_past_its_lease_does_not_act_on_its_reservation(world, background):
    world.shared(RELEASE)
    env = {"GIT_FOUNDRY_FAILPOINT": "push.after:1:stop"}
    laptop = background(world.laptop, "resume", "fix", *CI, "--ttl", "15s", "--json", env=env)
    wait_until_suspended(laptop)
    ci = world.ci()
    assert ci.error("resume", "fix", *CI, "--wait", "2m")["code"] == "EFFECT_IN_DOUBT"
    ci.foundry("resolve", "fix", "release", "--retry")
    ci.resume_ci()
    laptop.send_signal(signal.SIGCONT)
    assert outcome(laptop) == "FENCED"
    assert len(world.effects()) == 1


@pytest.mark.slow
def test_a_controller_that_cannot_renew_stops_its_step(world, network, background):
    world.profile(step("work", "work", run=HELD + NOTE))
    world.laptop.call("seal", "Fix it", run_id="fix", remote="origin")
    laptop = background(world.laptop, "resume", "fix", "--ttl", "12s", "--json")
    wait_for(flag(world, "started").exists)
    with network.failing("push", 1):
        assert outcome(laptop) == "REMOTE_UNAVAILABLE"
    assert "push" in network.fired()
    assert step_is_gone(world) and world.effects() == []
    leases = [event["data"] for event in world.events() if "expiresAt" in event["data"]]
    assert datetime.fromisoformat(leases[-1]["expiresAt"]).timestamp() <= time.time()


@pytest.mark.slow
def test_cancel_from_another_clone_stops_a_running_step_at_its_next_renewal(world, background):
    world.profile(step("work", "work", run=HELD + NOTE))
    world.laptop.call("seal", "Fix it", run_id="fix", remote="origin")
    other = world.ci()
    laptop = background(world.laptop, "resume", "fix", "--ttl", "12s", "--json")
    wait_for(flag(world, "started").exists)
    assert other.json("cancel", "fix")["status"] == "cancelled"
    assert outcome(laptop) == errors.RunCancelled.code
    assert step_is_gone(world) and world.effects() == []
    assert world.laptop.git("rev-parse", RUN_REF) == world.tip()


@pytest.mark.slow
@pytest.mark.parametrize("acted", [True, False])
def test_a_killed_jobs_effect_is_settled_elsewhere_only_by_a_probe_that_finds_it(
    world, background, acted
):
    world.shared(RELEASE | {"run": f"{NOTE}; {HELD}" if acted else HELD + NOTE, "probe": PROBE})
    job = background(world.ci(), "resume", "fix", *CI)
    wait_for(flag(world, "started").exists)
    job.kill()
    wait_for(lambda: step_is_gone(world))
    flag(world, "go").touch()
    again = world.ci()
    if not acted:
        with pytest.raises(errors.EffectInDoubt, match="may still be running"):
            again.resume_ci(takeover=True)
        world.laptop.foundry("resolve", "fix", "release", "--retry")
    assert again.resume_ci(takeover=True).status == "succeeded"
    assert len(world.effects()) == 1


def test_a_run_that_is_shared_while_resume_opens_it_is_not_driven_as_a_local_one(world):
    world.profile(RELEASE)
    world.laptop.call("seal", "Fix it", run_id="fix")
    with world.laptop.runs() as runs:
        opened = open_run(runs, "fix", None)
        world.laptop.call("share", "fix")
        with pytest.raises(errors.LeaseHeld, match="where run fix is shared"):
            opened.acquire_lease()
    assert world.laptop.resume_ci().status == "succeeded"
