"""Each transfer of a hand-over fails in turn, and each process is killed at each of its writes."""

import signal
from contextlib import suppress
from itertools import count

import pytest

from foundry_git.base import errors
from foundry_git.steering import decide
from foundry_git.steering.intervene import resolve_effect
from tests.helpers import FULL
from tests.sharing.support import CI, LAND, NOTE, PUBLISH, RELEASE, REVIEW, RUN_REF, TEST, WORK

# The effect notes the server's newest events, as they are when it starts.
WITNESS = RELEASE | {
    "run": f'git -C "$SERVER" show {RUN_REF}:events.jsonl > "$EFFECTS.saw"; {NOTE}'
}
STEPS = (WORK, TEST, REVIEW, LAND, PUBLISH, WITNESS) if FULL else (WORK, REVIEW, LAND, WITNESS)
READS = "fetch,ls-remote"
FAULTS = [
    ("push", "before", "outage"),
    ("push", "after", "outage"),
    ("push", "after", "once"),
    (READS, "before", "outage"),
    (READS, "after", "outage"),
    *([("push", "before", "once"), (READS, "before", "once"), (READS, "after", "once")] * FULL),
]


@pytest.fixture(params=["true", "false"], ids=["atomic", "not-atomic"])
def atomic(request, world):
    world.server.git("config", "receive.advertiseAtomic", request.param)


@pytest.fixture
def waiting(world, monkeypatch):
    """A run that waits for approval on the laptop, and is not shared yet."""
    monkeypatch.setenv("SERVER", str(world.server.path))
    world.profile(*STEPS)
    world.laptop.call("seal", "Fix it", run_id="fix")
    return world.laptop.call("resume", "fix")


def finish(world, clone, run):
    """Finish as an operator would: take over, and answer a doubt by looking at the outside."""
    try:
        clone.resume_ci(takeover=True)
    except errors.EffectInDoubt:
        with clone.runs() as runs:
            result = "" if world.effects() else None
            resolve_effect(runs, "fix", "release", result, token=None, remote=None)
        clone.resume_ci()
    check_finished(world, run)


def check_finished(world, run):
    assert world.effects() == [f"fix {run.candidate}"]
    assert world.tip("main") == run.candidate
    assert [event["type"] for event in world.events()[-2:]] == ["run.finished", "lease.released"]
    saw = world.effects_file.with_suffix(".saw").read_text().splitlines()[-1]
    assert '"effect.reserved"' in saw and '"release"' in saw
    if PUBLISH in STEPS:
        assert world.server.git("rev-list", "--count", "refs/foundry/artifacts/app") == "1"


def sweep(world, network, fault, action):
    """Yield the error of `action`, if any, with its first, second, ... transfer failed."""
    kinds, when, lasts = fault
    restore = world.save()
    for nth in count(1):
        error = None
        with network.failing(kinds, nth, when, lasts):
            try:
                action()
            except errors.RemoteUnavailable as raised:
                error = raised
        if not network.fired():
            assert nth > 1 and error is None
            return
        assert (error is None) == (lasts == "once")
        if error and kinds == "push":
            assert "may still take effect" in error.message
        yield error
        restore()


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS, ids="-".join)
def test_no_failed_transfer_loses_an_acknowledged_write_or_repeats_an_effect(
    world, network, waiting, fault, record_property
):
    laptop, points = world.laptop, 0
    for error in sweep(world, network, fault, lambda: laptop.call("share", "fix")):
        if error:
            laptop.call("share", "fix")
        assert world.tip() == laptop.git("rev-parse", RUN_REF)
        points += 1

    reviewer = world.ci()

    def approve():
        with reviewer.runs() as runs:
            decide.approve(runs, "fix", waiting.request.digest, sign=False, remote="origin")

    for error in sweep(world, network, fault, approve):
        if error:
            approve()
        assert [event["type"] for event in world.events()].count("checkpoint.approved") == 1
        points += 1

    ci, acknowledged = world.ci(), world.events()
    for error in sweep(world, network, fault, ci.resume_ci):
        if error is None:
            check_finished(world, waiting)
        elif FULL:  # the job's machine may be gone, or the job may be run again on it
            restore = world.save("after")
            finish(world, ci, waiting)
            restore()
        if error:
            finish(world, world.ci(), waiting)
        assert world.events()[: len(acknowledged)] == acknowledged
        points += 1
    record_property("points", points)


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("lasts", ["outage", "once"])
def test_no_failed_push_of_a_queue_lands_a_run_twice_or_unrecorded(
    world, atomic, network, when, lasts
):
    run = world.approved(WORK, REVIEW, LAND)
    ci = world.clone()

    def land():
        outcomes = ci.call("land", remote="origin", runners=["ci"]).values()
        assert all(one.status == "succeeded" for one in outcomes)

    for error in sweep(world, network, ("push", when, lasts), land):
        types = [event["type"] for event in world.events()]
        assert world.tip("main") != run.candidate or "effect.reserved" in types
        if error:
            land()
        assert world.tip("main") == run.candidate
        types = [event["type"] for event in world.events()]
        assert (types.count("effect.completed"), types[-2]) == (1, "run.finished")


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
def test_no_effect_starts_on_a_reservation_that_was_not_confirmed(world, network, when):
    world.shared(RELEASE)
    ci = world.ci()
    with network.failing("push", 1, when), pytest.raises(errors.RemoteUnavailable):
        ci.resume_ci()
    assert ("effect.reserved" in [event["type"] for event in world.events()]) == (when == "after")
    assert world.effects() == []
    # This clone knows that it never started the effect, so it needs nobody's word.
    assert ci.resume_ci().status == "succeeded"
    assert len(world.effects()) == 1


def test_a_server_that_dies_after_moving_the_ref_has_still_accepted_the_push(world):
    world.shared(RELEASE)
    world.hook("reference-transaction", '[ "$1" != committed ] || { echo >> died; kill -9 $PPID; }')
    assert world.ci().resume_ci().status == "succeeded"
    assert (world.server.path / "died").read_text() == "\n\n"
    assert len(world.effects()) == 1


def kills(world, clone, pattern, *args):
    """Yield after `args` was killed at the first, second, ... failpoint that matches."""
    restore = world.save()
    for nth in count(1):
        env = {"GIT_FOUNDRY_FAILPOINT": f"{pattern}:{nth}:kill"}
        done = clone.foundry(*args, env=env, status=None)
        if done.returncode != -signal.SIGKILL:
            assert nth > 1 and done.returncode == 0, done.stderr
            return
        assert "fired" in done.stderr
        yield nth
        restore()


@pytest.mark.slow
def test_a_job_killed_at_any_write_can_be_finished(world, atomic, waiting, record_property):
    world.laptop.call("share", "fix")
    world.laptop.accept()
    ci = world.ci()
    for nth in kills(world, ci, "*" if FULL else "push.*", "resume", "fix", *CI):
        finish(world, world.ci() if nth % 3 == 0 else ci, waiting)
    record_property("points", nth)


@pytest.mark.slow
def test_a_kill_while_a_tail_is_set_aside_loses_neither_history(
    world, network, waiting, record_property
):
    laptop = world.laptop
    laptop.call("share", "fix")
    with network.failing("push", 1), suppress(errors.RemoteUnavailable):
        laptop.accept(request=waiting.request.digest)
    tail = laptop.git("rev-parse", RUN_REF)
    assert tail != world.tip()
    other = world.ci()
    other.accept()
    other.resume_ci()
    for nth in kills(world, laptop, "*" if FULL else "[rs]*", "fetch", "fix"):  # noqa: B007
        assert laptop.resume_ci().status == "succeeded"
        assert laptop.orphans() == [f"refs/foundry/orphans/fix/{tail}"]
        assert laptop.git("rev-parse", RUN_REF) == world.tip()
        check_finished(world, waiting)
    record_property("points", nth)
