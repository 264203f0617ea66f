"""The GitHub Actions workflow: read, linted, and executed."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from foundry_git.base.errors import FoundryError, LeaseHeld, Usage
from foundry_git.base.reporter import Reporter
from foundry_git.review.status import stuck_runs, wait_out_leases
from foundry_git.setup.github_actions import WORKFLOW_PATH, github_workflow
from foundry_git.sharing.open_run import open_run
from foundry_git.sharing.session import Session
from tests.helpers import TIMEOUT_S
from tests.outside_programs import needs, script
from tests.sharing.support import CI, LAND, NOTE, RELEASE, REVIEW, TEST, WORK

ROOT = Path(__file__).parents[2]
OFFLINE = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]


def test_no_value_is_pasted_into_a_script_and_only_the_resume_step_gets_secrets():
    secrets = {"a": ["NO", "NPM_TOKEN", "NO"], "b": ["NO"]}
    workflow = yaml.safe_load(github_workflow(branch="main", secrets=secrets))
    steps = [step for job in workflow["jobs"].values() for step in job["steps"]]
    assert not any("${{" in step.get("run", "") for step in steps)
    (resume,) = [step for step in steps if "secrets." in str(step)]
    assert resume["env"] == {
        "NO": "${{ (matrix.run.profile == 'a' || matrix.run.profile == 'b') && secrets.NO || '' }}",
        "NPM_TOKEN": "${{ (matrix.run.profile == 'a') && secrets.NPM_TOKEN || '' }}",
        "GIT_FOUNDRY_SECRETS": "NO NPM_TOKEN",
    }
    assert workflow["permissions"] == {}
    granted = [job["permissions"] for job in workflow["jobs"].values()]
    assert granted == [{"contents": "read"}, {"contents": "write"}, {"contents": "read"}]


def test_the_queue_goes_first_and_alone_and_its_failure_stops_no_other_job():
    secrets = {"a": ["KEY"], "release": ["OTHER"]}
    jobs = yaml.safe_load(github_workflow(branch="main", secrets=secrets, landing=["a"]))["jobs"]
    assert "secrets.KEY" in str(jobs["land"]) and "OTHER" not in str(jobs["land"])
    steps = [step for job in jobs.values() for step in job["steps"]]
    assert not any("${{" in step.get("run", "") for step in steps)
    assert [step["name"] for step in steps if "secrets." in str(step)] == ["Land", "Resume"]
    assert jobs["land"]["permissions"] == {"contents": "write"}
    assert jobs["land"]["concurrency"]["cancel-in-progress"] is False
    assert [job.get("needs") for job in jobs.values()] == [None, "list", "land", [*jobs][:3]]
    assert all("!cancelled()" in jobs[name]["if"] for name in ("resume", "check"))


def test_nobody_is_asked_for_a_secret_that_github_would_refuse(project):
    project.profile(RELEASE | {"secrets": ["GITHUB_TOKEN", "GITHUB_PAT", "KEY"]})
    notes = project.json("init", "--ci", "github")["notes"]
    assert "on GitHub, set the repository secrets FOUNDRY_GITHUB_PAT, KEY" in notes
    text = (project.path / WORKFLOW_PATH).read_text()
    assert "&& github.token ||" in text and "secrets.GITHUB_" not in text


def test_the_jobs_that_run_steps_have_tags_and_history():
    jobs = yaml.safe_load(github_workflow(branch="main", secrets={}, landing=["a"]))["jobs"]
    assert all(jobs[name]["steps"][0]["with"] == {"fetch-depth": 0} for name in ("land", "resume"))


@pytest.mark.parametrize(
    ("steps", "whose"),
    [
        ([TEST | {"run": "false", "runner": "ci"}], "ci"),
        ([TEST | {"run": "false"}, RELEASE], "default"),
        ([RELEASE | {"run": "false"}], "ci"),
        ([REVIEW, RELEASE], None),
    ],
)
def test_a_run_is_stuck_for_the_runner_of_the_step_at_fault(world, steps, whose):
    world.profile(*steps)
    world.laptop.call("seal", "Fix it", run_id="fix", remote="origin")
    with suppress(FoundryError):
        world.laptop.call("resume", "fix", runners=["default", "ci"])
    with world.laptop.runs() as runs:
        for runner in ("ci", "default"):
            found = stuck_runs(runs, "origin", Reporter(), runners=(runner,))
            assert [run.id for run in found] == ["fix"] * (runner == whose)


@pytest.mark.parametrize(
    ("branch", "pattern"),
    [("main", "main"), ("1.10", "1.10"), ('a"],#{é}', 'a"],#{é}'), ("!c++", r"\!c\+\+")],
)
def test_it_starts_on_dispatch_on_a_schedule_and_on_pushes_to_the_branch(branch, pattern):
    triggers = yaml.safe_load(github_workflow(branch=branch, secrets={}))[True]  # YAML 1.1's `on`
    assert triggers.keys() == {"workflow_dispatch", "schedule", "push"}
    assert triggers["push"] == {"branches": [pattern]}


def test_a_secrets_name_cannot_be_an_expression():
    with pytest.raises(Usage):
        github_workflow(branch="main", secrets={"a": ["A }} ${{ github.token"]})


@pytest.mark.slow
@needs("actionlint")
@pytest.mark.parametrize("secrets", [{}, {"a": ["GITHUB_TOKEN", "NPM_TOKEN"]}])
@pytest.mark.parametrize("landing", [[], ["a"]])
def test_it_passes_actionlint(secrets, landing):
    text = github_workflow(branch="c++", secrets=secrets, landing=landing)
    done = subprocess.run(["actionlint", "-"], input=text, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.slow
def test_the_run_of_a_job_that_was_just_killed_is_waited_for_and_then_reported(world):
    steps = yaml.safe_load(github_workflow(branch="main", secrets={}))["jobs"]["list"]["steps"]
    assert "--wait 15m" in steps[2]["run"] and steps[3]["id"] == "ready"
    world.shared(RELEASE)
    killed = {"GIT_FOUNDRY_FAILPOINT": "push.after:1:kill"}
    job, next_job = world.ci(), world.ci()
    job.foundry("resume", "fix", *CI, "--ttl", "6s", env=killed, status=-9)
    (run,) = next_job.json("list", "--stuck", *CI, "--wait", "2m", status=1)
    assert run["inDoubt"] == ["release"]


def test_a_lease_that_is_renewed_ends_the_wait_and_a_silent_one_fails_it(world, monkeypatch):
    world.shared(RELEASE)
    with world.laptop.runs() as ours, world.ci().runs() as theirs:
        session = Session(*open_run(ours, "fix", None)).acquire(takeover=False, locked=False)
        session.flush_and_push()
        wait = partial(wait_out_leases, theirs, "origin", Reporter())
        wait(runners=("other",), wait_s=0)
        with pytest.raises(LeaseHeld):
            wait(runners=("ci",), wait_s=0)
        clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: session.renew())
        monkeypatch.setattr("foundry_git.review.status.time", clock)
        wait(runners=("ci",), wait_s=TIMEOUT_S)


@pytest.fixture
def act(world, tmp_path):
    """Run the workflow on this host, with no network, in a fresh shallow clone."""
    if not shutil.which("act") or not shutil.which("jq"):
        pytest.skip("act and jq are not both on the PATH")
    if not shutil.which("unshare") or subprocess.run([*OFFLINE, "true"]).returncode:
        pytest.skip("unshare cannot take the network away here")
    secrets = {"default": ["NPM_TOKEN"], "other": ["OTHER"]}
    world.laptop.commit({WORKFLOW_PATH: github_workflow(branch="main", secrets=secrets)})
    # With no package index, the wheel borrows its dependencies from this environment.
    pip = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_IGNORE_INSTALLED": "1"}
    env = pip | {"PYTHONPATH": sysconfig.get_path("purelib"), "ACT_DISABLE_VERSION_CHECK": "1"}
    (tmp_path / "runner").mkdir()
    env["HOME"] = str(tmp_path / "runner")  # a hosted runner has no Git identity

    def run(*args):
        host = ["-P", "ubuntu-latest=-self-hosted", "--container-daemon-socket", "-"]
        quiet = ["--no-cache-server", "--artifact-server-addr", "127.0.0.1"]
        done = subprocess.run(
            [*OFFLINE, "act", "workflow_dispatch", *host, *quiet, *args],
            cwd=world.ci().path,
            env=os.environ | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S * 5,
        )
        return done.returncode, done.stdout + done.stderr

    return run


def jobs_in(said):
    return set(re.findall(r"^\[Foundry/([a-z]+).*Job (?:succeeded|failed)", said, re.MULTILINE))


@pytest.fixture
def requirement(world):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", world.path / "dist"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = (world.path / "dist").iterdir()
    return f"GIT_FOUNDRY_REQUIREMENT=foundry-git @ {wheel.as_uri()}"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A `python3 -m venv` whose result has this git-foundry already. A real one takes seconds."""
    links = f'ln -s {shutil.which("git-foundry")} "$3/bin"; ln -s /bin/true "$3/bin/pip"'
    script(tmp_path / "quick/python3", f'rm -rf "$3"; mkdir -p "$3/bin"; {links}')
    monkeypatch.setenv("PATH", str(tmp_path / "quick"), prepend=os.pathsep)
    return "GIT_FOUNDRY_REQUIREMENT=foundry-git"


@pytest.mark.slow
def test_it_says_what_to_set_when_the_requirement_is_missing(world, act):
    world.profile(RELEASE)
    status, said = act()
    assert status != 0 and "Failure - Main Install git foundry" in said
    # On a busy machine, act drops the output of a step that fails at once.
    steps = yaml.safe_load(github_workflow(branch="main", secrets={}))["jobs"]["list"]["steps"]
    text = next(step["run"] for step in steps if step.get("name") == "Install git foundry")
    done = subprocess.run(["bash", "-ec", text], env={}, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Set the repository variable GIT_FOUNDRY_REQUIREMENT" in done.stdout


@pytest.mark.slow
def test_it_installs_the_requirement_and_an_idle_repository_costs_one_job(world, act, requirement):
    world.profile(RELEASE)
    status, said = act("--var", requirement)
    assert status == 0 and jobs_in(said) == {"list"}, said


@pytest.mark.slow
def test_it_finishes_the_approved_run_and_does_nothing_the_second_time(world, act, installed):
    # The job of this profile's run does not have the other's secret at all.
    only_ours = '! grep -qa OTHER=not-ours /proc/$PPID/environ && [ "$NPM_TOKEN" = made-up ]'
    release = RELEASE | {"run": f"{only_ours} && {NOTE}", "secrets": ["NPM_TOKEN"]}
    run = world.approved(WORK, TEST, REVIEW, LAND, release)
    world.shared(run="unapproved")

    status, said = act("--var", installed, "-s", "NPM_TOKEN=made-up", "-s", "OTHER=not-ours")

    assert status == 0, said
    assert (world.effects(), world.tip("main")) == ([f"fix {run.candidate}"], run.candidate)
    assert "Fix it" in said.partition("Summary - ")[2] and "unapproved" not in said
    status, said = act("--var", installed)
    assert status == 0 and jobs_in(said) == {"list"}, said
    assert len(world.effects()) == 1


@pytest.mark.slow
def test_it_lands_the_approved_runs_and_resumes_the_rest_though_one_fails(world, act, installed):
    laptop = world.laptop
    work = WORK | {"run": 'touch "$GIT_FOUNDRY_RUN"'}
    test = TEST | {"run": "! test -e a || ! test -e clash", "runner": "ci"}
    release = RELEASE | {"run": f'[ "$NPM_TOKEN" = made-up ] && {NOTE}', "secrets": ["NPM_TOKEN"]}
    laptop.profile(work, test, REVIEW | {"carry": True}, LAND, release)
    laptop.git("rm", "-q", WORKFLOW_PATH)
    laptop.foundry("init", "--ci", "github")
    laptop.commit({WORKFLOW_PATH: (laptop.path / WORKFLOW_PATH).read_text()})
    laptop.git("push", "-q", "origin", "main")
    story = "::error::<b>[a](b)</b> $(touch it) ${{ github.token }}"
    for name in ("a", "clash", "b"):
        laptop.call("seal", story, run_id=name, remote="origin")
        laptop.call("resume", name, runners=["default", "ci"])
        laptop.accept(name)
    world.shared(run="untested")

    status, said = act("--var", installed, "--secret", "NPM_TOKEN=made-up")

    first, second = world.server.git("rev-parse", "main~", "main").split()
    assert status != 0 and world.effects() == [f"a {first}", f"b {second}"], said
    summary = said.partition("Summary - ")[2]
    assert "2 of 3 runs landed" in summary and f"\n      b  {second[:12]}  {story}\n" in summary
    verified = world.clone().json("verify", "main~2..main", "--remote", "origin")["commits"]
    assert [commit["verdict"] for commit in verified] == ["verified"] * 2
    laptop.call("fetch", "untested")
    assert [one["status"] for one in laptop.json("status", "untested")["steps"][:2]] == [
        "succeeded"
    ] * 2

    status, said = act("--var", installed)
    assert status != 0 and re.search(r"Foundry/check.*Summary.*clash +failed", said), said
    laptop.call("cancel", "clash")
    status, said = act("--var", installed)
    assert status == 0 and jobs_in(said) == {"list"}, said
    assert (world.tip("main"), len(world.effects())) == (second, 2)
