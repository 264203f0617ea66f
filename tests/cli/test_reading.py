"""Whole transcripts of the commands that only read."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from tests.cli.support import LAND, REVIEW, WORK, masked
from tests.helpers import step


@pytest.fixture
def waiting(project):
    check = "printf 'attempt %s' $GIT_FOUNDRY_ATTEMPT\ntest $GIT_FOUNDRY_ATTEMPT = 2"
    project.profile(WORK, step("test", "test", run=check, repair="implement"), REVIEW, LAND)
    project.foundry("run", "Fix \x1b[2Jit\n\nProperly.", "--id", "fix", status=3)
    return project


def check(project, transcript):
    for typed, expected in re.findall(
        r"(?ms)^\$ (.*?)\n(.*?)(?=^\$ |\Z)", textwrap.dedent(transcript)
    ):
        with project.start(*typed.split(), stderr=subprocess.STDOUT) as process:
            assert masked(process.communicate()[0]).rstrip() == expected.rstrip(), typed


@pytest.mark.slow
def test_a_waiting_run(waiting):
    check(
        waiting,
        r"""
        $ status
        fix: waiting for approval at review
          story      Fix \x1b[2Jit
          author     Test User <test@example.com>
          plan       ID
          base       ID
          candidate  ID (tree ID)

          implement  work        succeeded  2 attempts
          test       test        succeeded  2 attempts
          review     checkpoint  waiting
          land       land        pending

        look: git foundry review fix
        next: git foundry approve fix --request ID
        $ list
        fix  waiting for approval at review  TIME  Test User  Fix \x1b[2Jit
        $ list --status failed
        no such runs
        $ plan
        plan         blake3:ID
        sealed base  ID
        profile      default

        > Fix \x1b[2Jit
        >
        > Properly.

        implement (work)
          run      cat >> app.txt
          timeout  1h

        test (test)
          run       printf 'attempt %s' $GIT_FOUNDRY_ATTEMPT
                    test $GIT_FOUNDRY_ATTEMPT = 2
          timeout   1h
          log       tail
          repair    implement
          attempts  3

        review (checkpoint)
          repair  implement

        land (land)
          branch  main
        $ logs
        --- test, attempt 1
        attempt 1
        --- test, attempt 2
        attempt 2
        $ logs --step land
        no output is stored here for land
        $ logs --step tset
        error[NOT_FOUND]: run fix has no step 'tset'
        hint: did you mean 'test'? its steps are: implement, test, review, land
        """,
    )
    assert "did you mean 'fix'?" in waiting.error("status", "fx")["hint"]
    assert waiting.foundry("logs").stdout == "attempt 1attempt 2"
    assert waiting.json("logs")[1] == {"step": "test", "attempt": 2, "text": "attempt 2"}


@pytest.mark.slow
def test_a_repository_without_runs_then_a_sealed_run_then_a_failed_one(project):
    project.profile(step("test", "test", run="exit 7"))
    check(
        project,
        """
        $ list
        no runs yet; start one with: git foundry run "what to do"
        $ seal Check --id r
        r: sealed
        next: git foundry resume r
        $ events
           1  TIME  run.sealed            id=r title=Check planDigest=ID by="Test User <test@example.com>"
           2  TIME  base.set              base=ID tree=ID
        """,  # noqa: E501
    )
    project.foundry("resume", "r", status=1)
    lines = project.foundry("status").stdout.splitlines()
    assert lines[0] == "r: failed" and lines[-1] == "next: git foundry resume r"
    assert lines[-3].startswith("STEP_FAILED: ") and lines[-2].startswith("hint: git foundry logs")
    project.profile(step("test", "test", run="true"))
    assert "for yours: git foundry fork r --replace" in project.error("resume", "r")["hint"]


@pytest.mark.slow
def test_following_a_log_shows_it_as_it_grows_and_ends_with_the_run(project, tmp_path):
    os.mkfifo(tmp_path / "go")
    project.profile(step("test", "test", run=f"echo first; cat {tmp_path}/go"))
    with project.start("run", "Check", "--id", "r") as run:
        assert "test | first\n" in iter(run.stderr)
        with project.start("logs", "--follow") as follower:
            assert follower.stdout.readline() == "first\n"
            (tmp_path / "go").write_text("second\n")
            assert follower.communicate() == ("second\n", "--- test, attempt 1\nr: succeeded\n")
        run.communicate()
    assert (run.returncode, follower.returncode) == (0, 0)


def test_status_and_list_load_no_heavy_library(waiting):
    for args in (["status"], ["status", "fix", "--json"], ["list"]):
        trace = waiting.foundry(*args, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        loaded = set(re.findall(r"\| +(\w+)", trace))
        assert "apsw" in loaded and not loaded & {"pygit2", "tomlkit", "rich"}
        assert not loaded & {"hashlib", "logging", "shutil", "tempfile"}


@pytest.mark.parametrize("name", ["inbox", "logs", "hooks", "lease"])
def test_a_command_that_must_start_quickly_shares_no_module_with_a_heavy_one(name):
    code = (
        "import sys, click; from foundry_git.cli.main import foundry\n"
        f"foundry.get_command(click.Context(foundry), {name!r}); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pygit2", "tomlkit", "rich"} & set(loaded)


def test_a_reader_that_has_gone_gets_no_complaint(waiting):
    reader, writer = os.pipe()
    os.close(reader)
    done = waiting.foundry("events", stdout=writer, status=141)
    os.close(writer)
    assert done.stderr == ""


@pytest.mark.slow
def test_a_shared_run_says_whose_turn_it_is_and_when_that_may_be_out_of_date(project):
    project.profile(WORK, step("ship", "effect", run="exit 1"))
    project.add_origin()
    on_ci = ("--remote", "origin", "--runner", "ci")
    said = project.foundry("run", "x", "--id", "fix", *on_ci, status=3).stderr
    assert "add --runner default" in said
    assert "last saw" in project.foundry("status", "fix", "--local").stdout
    assert "last saw" not in project.foundry("status", "fix").stdout
    project.foundry("resume", "fix", "--runner", "ci", "--runner", "default", status=None)
    settled = project.foundry("resolve", "fix", "ship", "--done").stdout
    assert "fix: waiting to be resumed\n" in settled
    project.foundry("resume", "fix")
    assert "last saw" not in project.foundry("status", "fix", "--local").stdout
    assert len(project.json("list", "--limit", "9" * 30)) == 1
