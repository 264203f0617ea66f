"""How a command ends: at a line that fails, without a terminal, or with a service left running."""

import os
import signal
from contextlib import suppress

import pytest

from foundry_git.base import locks
from foundry_git.base.errors import EffectInDoubt
from foundry_git.git.repo import Repo
from foundry_git.plan.plan import run_id_of
from foundry_git.store import leases
from tests.engine.support import check, effect, lines, work
from tests.helpers import wait_for
from tests.workspace.isolation_support import needs_sandbox

FAILS_FIRST = 'false\necho went on >> "$WORLD/seen"'
#: Each time that it is asked through a pipe, it prints more than a pipe holds and then answers.
SERVICE = """\
cd /
{start} sh -c 'while read -r word < "$WORLD/asked"; do
  head -c 200000 /dev/zero && echo "$word" >> "$WORLD/answers"
done' &
echo $! > "$WORLD/pid"
"""


@pytest.mark.parametrize(
    ("code", "step", "keys"),
    [
        ("STEP_FAILED", work(FAILS_FIRST), {}),
        ("STEP_FAILED", check(FAILS_FIRST), {}),
        ("STEP_FAILED", check(), {"setup": FAILS_FIRST}),
        ("EFFECT_IN_DOUBT", effect(FAILS_FIRST), {}),
        pytest.param(
            "STEP_FAILED", check("false\ntrue"), {"isolation": "sandbox"}, marks=needs_sandbox
        ),
    ],
)
def test_a_line_that_fails_ends_the_command(driver, world, code, step, keys):
    driver.stops(code, step, **keys)
    assert lines(world / "seen") == []


def test_a_probe_and_a_teardown_go_on_after_a_line_that_fails(driver, world):
    run = driver.run(effect("false", probe=FAILS_FIRST), teardown=FAILS_FIRST)
    assert (run.status, set(lines(world / "seen")), driver.heard.warnings) == (
        "succeeded",
        {"went on"},
        [],
    )


def test_a_command_that_wanted_a_terminal_is_told_so(driver):
    error = driver.stops("EFFECT_IN_DOUBT", effect("read -r code < /dev/tty"))
    assert "terminal" in error.message and "secrets" in driver.heard.warnings[0]


@pytest.fixture
def ask(world):
    """Ask the service for an answer. It is ended afterwards."""
    os.mkfifo(world / "asked")
    pipe = os.open(world / "asked", os.O_RDWR)

    def ask(word):
        os.write(pipe, f"{word}\n".encode())
        wait_for(lambda: word in lines(world / "answers"))

    yield ask
    if is_running(world):
        os.kill(int((world / "pid").read_text()), signal.SIGKILL)
    os.close(pipe)


def is_running(world):
    with suppress(ProcessLookupError, FileNotFoundError):
        os.kill(int((world / "pid").read_text()), 0)
        return True
    return False


def holds_a_lock(project, run_id):
    return locks.is_held(leases.commands_file(Repo(project.path), run_id), by_sharers=True)


@pytest.mark.parametrize("start", ["", "nohup"])
def test_what_an_effect_that_succeeded_has_detached_keeps_running(project, driver, ask, start):
    later = check('test -e "$WORLD/ready"', name="later")
    driver.stops("STEP_FAILED", effect(SERVICE.format(start=start)), effect("true", "next"), later)
    ask("after later steps")
    assert not holds_a_lock(project, "r")

    driver.refused("STEP_FAILED", driver.resume)
    ask("after a resume")


@pytest.mark.parametrize(
    "step", [effect(SERVICE + "false"), effect("true", probe=SERVICE), check(SERVICE)]
)
def test_what_any_other_command_has_detached_is_ended(driver, world, ask, step):
    step = {key: str(value).replace("{start}", "") for key, value in step.items()}
    with suppress(EffectInDoubt):
        driver.run(step)
    assert lines(world / "pid") and not is_running(world)


def test_what_the_command_of_once_has_detached_holds_no_lock(project, ask):
    quiet = "exec > /dev/null 2>&1\n" + SERVICE.format(start="")
    project.foundry("once", "deploy", "--", "sh", "-c", quiet)
    ask("afterwards")
    assert not holds_a_lock(project, run_id_of("deploy"))
