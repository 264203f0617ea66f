"""Every hint leads somewhere: wherever a run stops, the printed command moves it on."""

import re

import pytest

from tests.engine.support import LAND, REVIEW, check, effect, work
from tests.helpers import Project, step, wait_for

#: Fails the first time that it is run, as a network or a flaky test may.
ONCE = 'test -e "$WORLD/$GIT_FOUNDRY_STEP" || { touch "$WORLD/$GIT_FOUNDRY_STEP"; exit 1; }'
ONLY_FIRST = 'test -s "$GIT_FOUNDRY_FEEDBACK" || echo mine > app.txt'
KEEP_BOTH = f"{ONLY_FIRST}; sed -i -E '/^[<=>]{{7}}/d' app.txt"
BUILD = check('echo x > "$GIT_FOUNDRY_OUT/x"', "build")
PUBLISH = step("publish", "publish", artifact="x", **{"from": "build/x"})
MOVE = "echo x > other; git add other; git commit -qm Other"
HOOK = "echo 'grep -q MESSAGE $1' > .git/hooks/commit-msg; chmod +x .git/hooks/commit-msg"
BRANCH = (
    "git foundry checkout r; echo mine > ../project-r/app.txt; git foundry amend r;"
    "echo x > app.txt; git commit -qam Other"
)
#: What a person does in a checkout.
MEND = "cd ../project-r; rm -f .foundry/b; sed -i -E '/^[<=>]{7}/d' app.txt"

#: By the state in which the run stops: its steps, what happens once it is sealed, and its end.
STOPS = {
    "approval": ([work(), REVIEW, LAND], "", "succeeded"),
    "another runner": ([work(runner="ci"), check(runner="gpu"), LAND], "", "succeeded"),
    "failed work": ([work(f"{ONCE}; touch a", runner="ci")], "", "succeeded"),
    "failed test": ([work(), check(ONCE, runner="ci")], "", "succeeded"),
    "flaky test, nothing to repair": (
        [work(ONLY_FIRST), check(ONCE, repair="work")],
        "",
        "succeeded",
    ),
    "no change": ([work(f"({ONCE}) && touch a; true")], "", "succeeded"),
    "effect in doubt": ([effect(ONCE)], "", "succeeded"),
    "idempotent effect": ([effect(ONCE, idempotent=True, runner="ci")], "", "succeeded"),
    "effect not done": ([effect(ONCE, probe="exit 10")], "", "succeeded"),
    "target moved": ([work(), LAND], MOVE, "succeeded"),
    "target rewritten": ([work(), LAND], "git commit -q --amend -m New", "succeeded"),
    "conflict": ([work(KEEP_BOTH), LAND], "echo x > app.txt; git commit -qam Other", "succeeded"),
    "artifact moved": (
        [BUILD, PUBLISH],
        "git foundry artifact publish x app.txt --expect none",
        "succeeded",
    ),
    "protected path": ([work("touch a .foundry/b"), LAND], "", "succeeded"),
    "question": (
        [work(f'({ONCE}) && touch a || echo Why > "$GIT_FOUNDRY_QUESTION"'), LAND],
        "",
        "succeeded",
    ),
    "message refused": ([work(), LAND | {"commitHooks": True}], HOOK, "succeeded"),
    "conflict for a person": ([check(), LAND], BRANCH, "succeeded"),
    "profile changed": (
        [work(), LAND],
        "sed -i s/more/less/ .foundry/*; git commit -qam New",
        "cancelled",
    ),
}


def printed_command(done):
    """The last command that the output names, as a person whose profile is right would copy it."""
    found = re.findall(
        r"(?m)^ *(?:next|hint): (?!if the profile|to guide)(?:.*: )?"
        r"(git foundry (?!logs|review|artifact).*)$",
        done.stdout + done.stderr,
    )
    assert found, done.stdout + done.stderr
    if found[-1].startswith("git foundry checkout"):
        return f"{found[-1]} && ({MEND}) && git foundry amend r --resume"
    return next((one for one in found if "amend" in one), found[-1]).replace(
        "(--done | --retry)", "--retry"
    )


@pytest.mark.slow
@pytest.mark.parametrize("stop", STOPS)
def test_following_the_printed_command_brings_a_run_to_its_end(project, driver, world, stop):
    steps, meanwhile, end = STOPS[stop]
    project.profile(*steps)
    driver.seal()
    assert project.shell(meanwhile).returncode == 0
    command = "git foundry resume r"
    for _ in range(6):
        before = len(driver.events())
        done = project.shell(command)
        assert len(driver.events()) > before, (command, done.stderr)
        if driver.status().next is None:
            break
        command = printed_command(done)
        assert command == printed_command(project.shell("git foundry status")), "one next command"
    assert driver.status().status == end


@pytest.mark.slow
def test_a_held_run_of_a_program_is_not_sent_to_resume(project):
    project.foundry("create", "A job", "--id", "job")
    project.foundry("lease", "acquire", "job")
    refused = project.shell("git foundry lease acquire job")
    assert (
        "LEASE_HELD" in refused.stderr and project.shell(printed_command(refused)).returncode == 0
    )
    project.foundry("lease", "acquire", "job")


@pytest.mark.slow
def test_a_fresh_clone_is_told_how_to_follow_a_rewritten_branch(project, driver, tmp_path):
    project.profile(work(), LAND | {"runner": "ci"})
    project.git("clone", "-q", "--bare", ".", tmp_path / "origin.git")
    project.git("remote", "add", "origin", tmp_path / "origin.git")
    driver.seal(remote="origin")
    driver.resume()
    project.git("commit", "-q", "--amend", "-m", "Rewritten")
    project.git("push", "-qf", "origin", "main")
    project.git("clone", "-q", "--depth=1", f"file://{tmp_path}/origin.git", tmp_path / "ci")
    ci = Project(tmp_path / "ci")

    hint = ci.error("resume", "r", "--runner", "ci")["hint"].splitlines()[0]
    assert ci.shell(hint.partition(": ")[2]).returncode == 0
    (commit,) = ci.json("verify", ci.json("status", "r")["candidate"], "--remote", "origin")[
        "commits"
    ]
    assert commit["verdict"] == "verified"


@pytest.mark.slow
@pytest.mark.parametrize("runners", ["--runner ci", "--runner ci --runner default"])
def test_the_hint_to_take_over_keeps_the_runners(project, driver, background, world, runners):
    project.profile(work('touch "$WORLD/work"; sleep 600', runner="ci"))
    driver.seal()
    background(project, "resume", "r", "--runner", "ci")
    wait_for((world / "work").exists)
    assert "unless renewed" in project.foundry("status", "r").stdout
    command = printed_command(project.shell(f"git foundry resume r {runners}"))
    assert command == f"git foundry resume r {runners} --takeover"
