"""Outputs and logs: exact bytes, bounded memory, and quick refusals."""

import random
import resource
import sys

import pytest

from foundry_git.base import limits
from tests.engine.support import check, effect, work
from tests.helpers import FULL, step

MEMORY_CAP_BYTES = 192 * limits.MIB
needs_a_cap = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))


def test_outputs_reach_later_steps_as_they_were_recorded(driver):
    write = """cd "$GIT_FOUNDRY_OUT"; mkdir -p a/b empty; echo deep > a/b/c; : > zero
        echo 'echo ran' > tool; chmod +x tool"""
    read = """cd "$GIT_FOUNDRY_IN"; test "$(work/tool) $(cat work/a/b/c work/zero)" = "ran deep" &&
        rm -r work && test -z "$(ls "$GIT_FOUNDRY_OUT")" && echo x > "$GIT_FOUNDRY_OUT/x" """
    run = driver.run(
        work(write), check(read), effect(read), check('cat "$GIT_FOUNDRY_IN/release/x"', "last")
    )
    assert run.status == "succeeded"


@pytest.mark.slow
def test_20_mb_of_any_bytes_pass_through_as_output_log_and_feedback(project, driver, world):
    data = b"'\"\0\xff\xfe$(x)\x1b[2J\r\n" + random.Random(1).randbytes(20_000_000)
    (world / "data").write_bytes(data)
    emit = """cat "$WORLD/data"; cp "$WORLD/data" "$GIT_FOUNDRY_OUT"; grep -q 2 app.txt"""
    mend = 'cp "$GIT_FOUNDRY_FEEDBACK" "$WORLD/feedback"; echo $GIT_FOUNDRY_ATTEMPT > app.txt'
    same = 'cmp "$WORLD/data" "$GIT_FOUNDRY_IN/test/data"'
    project.profile(work(mend), check(emit, repair="work"), check(same, "reader"))

    assert project.json("run", "Do it", "--id", "r")["status"] == "succeeded"
    assert driver.log("test", 2) == data
    assert (world / "feedback").read_bytes() == data


def test_log_says_how_much_goes_into_git(project, driver):
    talk = "seq 20000; touch new"
    driver.run(work(talk), check(talk), check(talk, "full", log="full"))
    whole = "".join(f"{n}\n" for n in range(1, 20001))
    tail, full = (event["data"]["log"] for event in driver.events("test.finished"))

    assert driver.events("work.finished")[0]["data"]["log"] is None
    assert project.git("cat-file", "blob", tail) == whole[-limits.LOG_TAIL_BYTES :].strip()
    assert project.git("cat-file", "blob", full) == whole.strip()
    assert driver.log("work") == whole.encode()


@pytest.mark.parametrize(
    "command",
    [
        "ln -s ../story.md link",
        "mkfifo pipe",
        "mkdir .GIT; touch .GIT/x",
        "mkdir .gitattributes; touch .gitattributes/x",
        r"touch 'a\.git'",
        "touch .g\u200cit",
    ],
)
def test_an_output_that_git_would_not_take_fails_the_step(driver, command):
    error = driver.stops("STEP_FAILED", check(f'cd "$GIT_FOUNDRY_OUT"; {command}'))
    assert "its output" in error.message


@pytest.mark.slow
@needs_a_cap
@pytest.mark.parametrize(
    "command",
    [
        f"dd if=/dev/null of=sparse bs=1 seek={limits.FILE_BYTES + 1}",
        f"seq {limits.OUTPUT_FILES + 1} | xargs touch",
        f"mkdir -p {'d/' * (limits.NESTING + 1)}",
    ],
    ids=["size", "entries", "depth"],
)
def test_outputs_past_a_limit_are_refused_before_any_is_stored(project, driver, command):
    write = f'cd "$GIT_FOUNDRY_OUT"; echo small > a; {command}'
    project.profile(work(), check(write, repair="work"))
    failed = project.json("run", "Do it", "--id", "r", status=2, preexec_fn=cap_memory)

    assert (failed["status"], failed["error"]["code"]) == ("failed", "LIMIT_EXCEEDED")
    assert failed["steps"][0]["attempts"] == 1
    small = project.git("hash-object", "--stdin", input="small\n")
    assert project.git("cat-file", "-t", small, check=False) == ""


@needs_a_cap
def test_an_endless_story_is_refused(project):
    project.profile(work())
    error = project.error("run", "--story-file", "/dev/zero", status=2, preexec_fn=cap_memory)

    assert error["code"] == "LIMIT_EXCEEDED"
    assert not (project.path / ".git/foundry").exists()


def test_a_story_may_be_as_long_as_the_limit_even_if_the_step_never_reads_it(project, driver):
    project.profile(work())
    driver.refused("LIMIT_EXCEEDED", driver.seal, "é" * (limits.STORY_BYTES // 2 + 1))
    driver.seal("é" * (limits.STORY_BYTES // 2))
    assert driver.resume().status == "succeeded"


@pytest.mark.parametrize(("kind", "code"), [(check, "LIMIT_EXCEEDED"), (effect, "EFFECT_IN_DOUBT")])
def test_a_command_that_prints_without_end_is_stopped(driver, monkeypatch, kind, code):
    monkeypatch.setattr(limits, "LOG_BYTES", limits.MIB)

    assert "larger than the limit" in driver.stops(code, kind("yes", name="loud")).message
    assert 0 < len(driver.log("loud")) <= limits.MIB


@pytest.mark.slow
@needs_a_cap
@pytest.mark.skipif(not FULL, reason="writes 2 GiB; set FOUNDRY_TEST_FULL=1")
def test_the_real_log_limit_is_reached_in_bounded_memory(project):
    project.profile(check("yes"))
    error = project.error("run", "Do it", "--id", "r", status=2, preexec_fn=cap_memory)

    log = project.path / ".git/foundry/logs/r/test.1.log"
    assert error["code"] == "LIMIT_EXCEEDED"
    assert limits.LOG_BYTES - limits.MIB < log.stat().st_size <= limits.LOG_BYTES
    log.unlink()


@pytest.mark.slow
@needs_a_cap
def test_an_output_larger_than_memory_is_streamed(project, world):
    size_bytes = limits.GIB if FULL else MEMORY_CAP_BYTES + limits.MIB
    make = f"yes 0123456789 | head -c {size_bytes}"
    project.profile(
        check(f'{make} > "$GIT_FOUNDRY_OUT/big"'),
        step("publish", "publish", artifact="big", **{"from": "test/big"}),
        check(f'{make} | cmp - "$GIT_FOUNDRY_IN/test/big"', "reader"),
    )
    project.foundry("run", "Do it", preexec_fn=cap_memory)

    assert project.json("artifact", "history", "big")[0]["sizeBytes"] == size_bytes
