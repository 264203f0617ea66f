"""No command outlives its attempt, and one controller drives a run at a time."""

import os
import resource
import signal
import sys
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial

import pytest

from foundry_git.base import locks
from tests.engine.support import LAND, Driver, check, effect, lines, statuses, work
from tests.helpers import TIMEOUT_S, wait_for

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper and /proc")

# A grandchild that ignores SIGTERM. Its lock is free exactly when it is dead.
LINGER = """
import fcntl, os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if sys.argv[1:] == ["daemon"]:
    os.setsid()
    if os.fork():
        sys.exit()
    os.closerange(0, 256)
os.chdir(os.environ["WORLD"])
lock = open("lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
open("alive", "w").close()
time.sleep(100)
open("late", "w").close()
"""
# It exits with an error, in place of doing its work, if an earlier attempt is still alive.
ALONE = "import fcntl, os; fcntl.flock(open(os.environ['WORLD'] + '/lock'), 6)"


class Lingering:
    """A command whose first attempt hangs in a grandchild, and whose second ends at once."""

    def __init__(self, world):
        self.world = world
        (world / "linger.py").write_text(LINGER)

    def command(self, how="", then="sleep 100"):
        return f"""
            echo $GIT_FOUNDRY_ATTEMPT >> "$WORLD/attempts"; echo $PPID > "$WORLD/supervisor"
            if test $GIT_FOUNDRY_ATTEMPT != 1; then python -S -c "{ALONE}"; exit; fi
            (python -S "$WORLD/linger.py" {how} &)
            until test -e "$WORLD/alive"; do sleep 0.05; done; {then}
        """

    def work(self, how="", **keys):
        return work("touch try$GIT_FOUNDRY_ATTEMPT" + self.command(how), **keys)

    def wait(self):
        wait_for((self.world / "alive").exists, "the grandchild")

    @property
    def alive(self):
        assert (self.world / "alive").exists() and not (self.world / "late").exists()
        return locks.is_held(self.world / "lock")


@pytest.fixture
def lingering(world):
    return Lingering(world)


@pytest.fixture
def start(project, background):
    return partial(background, project)


def end_of(process):
    stderr = process.communicate(timeout=TIMEOUT_S)[1]
    assert "Traceback" not in stderr
    return process.returncode, stderr


@pytest.mark.slow
def test_a_timeout_ends_the_whole_process_tree(driver, world):
    hold = "trap '' TERM; (sleep 100; touch \"$WORLD/late\") & echo begun; sleep 100"
    error = driver.stops("STEP_FAILED", work(hold, timeout="2s"))

    assert "timed out after 2 s" in error.message
    assert driver.log("work") == b"begun\n"
    # Every process of a command inherits this lock.
    assert not locks.is_held(driver.project.path / ".git/foundry/locks/r.steps", by_sharers=True)
    assert not (world / "late").exists()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["", pytest.param("daemon", marks=linux_only)])
def test_what_a_command_leaves_running_is_ended_when_it_exits(driver, lingering, how):
    assert driver.run(check(lingering.command(how, then="true"))).status == "succeeded"
    assert not lingering.alive


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_step_and_releases_the_lease(driver, start, lingering, number):
    driver.project.profile(lingering.work(), LAND)

    def heed_signals():  # the suite itself may run in the background, or under nohup
        signal.signal(number, signal.SIG_DFL)

    controller = start("run", "Do it", "--id", "r", process_group=0, preexec_fn=heed_signals)
    lingering.wait()
    os.killpg(controller.pid, number)

    assert end_of(controller)[0] == 130
    assert not lingering.alive
    assert (driver.status().status, driver.events()[-1]["type"]) == (
        "interrupted",
        "lease.released",
    )
    assert driver.resume().status == "succeeded"
    assert driver.changes() == ["try2"]


@pytest.mark.slow
def test_a_signal_stops_parallel_tests(driver, start, lingering):
    slow = check("test $GIT_FOUNDRY_ATTEMPT = 2 || sleep 100", "slow", parallel=True)
    driver.project.profile(slow, check(lingering.command(), parallel=True))
    controller = start("run", "Do it", "--id", "r")
    lingering.wait()
    wait_for(lambda: statuses(driver.status())["slow"] == ("running", 1))
    controller.terminate()

    assert end_of(controller)[0] == 130
    assert not lingering.alive
    assert set(statuses(driver.status()).values()) == {("interrupted", 1)}
    assert driver.resume().status == "succeeded"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["", pytest.param("daemon", marks=linux_only)])
def test_a_killed_controller_leaves_no_orphan_and_lands_no_partial_edit(
    driver, start, lingering, how
):
    driver.project.profile(lingering.work(how), LAND)
    controller = start("run", "Do it", "--id", "r")
    lingering.wait()
    controller.kill()
    controller.wait()

    assert driver.status().status == "interrupted"
    assert driver.resume().status == "succeeded"
    assert not lingering.alive
    assert driver.changes() == ["try2"]
    assert (driver.saved() / "try1").exists()


@linux_only
def test_a_killed_supervisor_leaves_no_orphan(driver, start, lingering, world):
    driver.project.profile(lingering.work())
    controller = start("run", "Do it", "--id", "r")
    lingering.wait()
    os.kill(int((world / "supervisor").read_text()), signal.SIGKILL)

    status, stderr = end_of(controller)
    assert status == 130 and "supervisor was killed" in stderr
    wait_for(lambda: not lingering.alive)
    assert driver.resume().status == "succeeded"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "keys", "code"),
    [
        (check, {}, "LEASE_HELD"),
        (effect, {"idempotent": True}, "LEASE_HELD"),
        (effect, {"probe": "exit 10"}, "EFFECT_IN_DOUBT"),
    ],
)
def test_nothing_runs_beside_a_command_that_outlived_both_its_parents(
    driver, start, world, monkeypatch, kind, keys, code
):
    command = """echo $PPID >> "$WORLD/attempts"; n=0
        until test -e "$WORLD/go" -o $n = 1000; do sleep 0.1; n=$((n + 1)); done"""
    driver.project.profile(kind(command, **keys))
    controller = start("run", "Do it", "--id", "r")
    [supervisor] = wait_for(lambda: lines(world / "attempts"))
    controller.send_signal(signal.SIGSTOP)
    os.waitpid(controller.pid, os.WUNTRACED)
    os.kill(int(supervisor), signal.SIGKILL)
    controller.kill()
    controller.wait()

    with monkeypatch.context() as patch:
        patch.setattr("foundry_git.store.leases.CLEANUP_WAIT_S", 0.1)
        driver.refused(code, driver.resume)
    assert len(lines(world / "attempts")) == 1
    (world / "go").touch()
    assert driver.resume().status == "succeeded"


@pytest.mark.slow
def test_cancel_stops_the_running_step_and_ends_the_run(driver, start, lingering):
    base = driver.project.profile(lingering.work(), LAND)
    controller = start("run", "Do it", "--id", "r")
    lingering.wait()

    assert driver.project.json("cancel", "r")["status"] == "cancelled"
    assert not lingering.alive
    status, stderr = end_of(controller)
    assert status == 1 and "RUN_CANCELLED" in stderr
    driver.cancel()
    driver.refused("RUN_CANCELLED", driver.resume)
    assert driver.project.git("rev-parse", "main") == base


@pytest.mark.slow
def test_a_cancelled_effect_stays_in_doubt_until_it_is_resolved(driver, start, lingering):
    driver.project.profile(effect(lingering.command()))
    controller = start("run", "Do it", "--id", "r")
    lingering.wait()
    driver.cancel()

    assert (end_of(controller)[0], driver.status().in_doubt) == (1, ("release",))
    driver.resolve("release", done=True)
    assert (driver.status().status, driver.status().in_doubt) == ("cancelled", ())


@pytest.mark.slow
@pytest.mark.parametrize(("probe", "attempts"), [(None, 1), ("found", 1), ("not found", 2)])
def test_an_effect_killed_midway_is_repeated_only_on_evidence(
    driver, start, lingering, world, probe, attempts
):
    probes = {"found": 'test -e "$WORLD/alive" || exit 10', "not found": "exit 10"}
    driver.project.profile(effect(lingering.command(), **{"probe": probes[probe]} if probe else {}))
    controller = start("run", "Do it", "--id", "r")
    lingering.wait()
    assert driver.status().in_doubt == ()
    controller.kill()
    controller.wait()

    assert (driver.status().status, driver.status().in_doubt) == ("blocked", ("release",))
    if probe:
        assert driver.resume().status == "succeeded"
    else:
        driver.refused("EFFECT_IN_DOUBT", driver.resume)
    assert len(lines(world / "attempts")) == attempts
    wait_for(lambda: not lingering.alive)


@pytest.mark.slow
def test_the_end_of_an_effect_that_a_signal_stopped_is_recorded(driver, start, lingering):
    driver.project.profile(effect(lingering.command()))
    controller = start("run", "Do it", "--id", "r")
    lingering.wait()
    controller.terminate()

    assert (end_of(controller)[0], lingering.alive) == (130, False)
    assert [event["data"]["key"] for event in driver.events("effect.exited")] == ["release"]
    driver.refused("EFFECT_IN_DOUBT", driver.resume)


@pytest.mark.slow
def test_of_eight_resumes_after_a_crash_one_executes(driver, start, world):
    hold = """echo $GIT_FOUNDRY_ATTEMPT >> "$WORLD/attempts"; touch x
        until test -e "$WORLD/go"; do sleep 0.1; done"""
    driver.project.profile(work(hold), effect('echo x >> "$WORLD/acts"'))
    crashed = start("run", "Do it", "--id", "r")
    wait_for(lambda: lines(world / "attempts"))
    crashed.kill()
    crashed.wait()

    rivals = [start("resume", "r") for _ in range(8)]
    wait_for(lambda: sum(rival.poll() is not None for rival in rivals) >= 7)
    (world / "go").touch()
    ends = sorted(map(end_of, rivals))

    assert [status for status, _ in ends] == [0] + [4] * 7
    assert all("LEASE_HELD" in stderr for _, stderr in ends[1:])
    assert (lines(world / "attempts"), lines(world / "acts")) == (["1", "2"], ["x"])


@pytest.mark.slow
def test_a_controller_woken_after_its_replacement_writes_nothing(driver, start, lingering):
    driver.project.profile(lingering.work(), LAND)
    sleeper = start("run", "Do it", "--id", "r", "--ttl", "6s")
    lingering.wait()
    # Just after a renewal, so that it is not suspended inside a transaction.
    renewals = len(driver.events("lease.renewed"))
    wait_for(lambda: len(driver.events("lease.renewed")) > renewals)
    driver.status()
    sleeper.send_signal(signal.SIGSTOP)
    expiry = datetime.fromisoformat(driver.events("lease.renewed")[-1]["data"]["expiresAt"])
    wait_for(lambda: datetime.now(UTC) > expiry)

    assert driver.resume(wait_s=TIMEOUT_S).status == "succeeded"
    assert not lingering.alive
    before = driver.events(), driver.project.git("for-each-ref")
    sleeper.send_signal(signal.SIGCONT)

    status, stderr = end_of(sleeper)
    assert status == 4 and "FENCED" in stderr
    assert (driver.events(), driver.project.git("for-each-ref")) == before
    assert driver.changes() == ["try2"]


def test_a_program_with_thousands_of_open_files_can_drive_a_run(project):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        for _ in range(1100):
            stack.enter_context(open(os.devnull))
        assert Driver(project).run(work("sleep 0.1; touch new")).status == "succeeded"
