"""Progress: live on a terminal, plain everywhere else."""

import os
import re
import sys

import pytest

from foundry_git.cli import progress
from tests.cli.support import LAND, WORK, Terminal, masked
from tests.helpers import step, wait_for
from tests.outside_programs import script
from tests.scheduler.queue_support import AGENT, CARRY, landed, start

RUN = ["git-foundry", "run", "Add a line", "--id", "r"]


@pytest.fixture
def go(tmp_path):
    """A step that reads this waits until the test writes it."""
    os.mkfifo(tmp_path / "go")
    return tmp_path / "go"


def untimed(text):
    return re.sub(r"(\d+m)?\d+s\)", "Ns)", masked(text))


@pytest.mark.slow
def test_the_tail_is_shown_live_and_only_a_failure_s_output_stays(project, go):
    work = step("implement", "work", run="seq 101 120; echo $$ >> app.txt")
    check = f"test $GIT_FOUNDRY_ATTEMPT = 2 || {{ echo '[red]2 != 3'; exit 1; }}; seq 20; cat {go}"
    project.profile(work, step("test", "test", run=check, repair="implement"), LAND)
    with Terminal(RUN, project.path, rows=10) as terminal:  # so few that it has to scroll
        terminal.expect("│ 20")
        assert re.search(r"test \(attempt 2, \d+s\)\n  │ 15\n", terminal.text)
        go.write_text("")
        assert terminal.wait() == 0
        assert untimed(terminal.text).splitlines() == [
            "run r: plan ID on ID",
            "✓ implement: candidate ID (Ns)",
            "✗ test: exit code 1 (Ns)",
            "  │ [red]2 != 3",
            "✓ implement: candidate ID (attempt 2, Ns)",
            "✓ test: passed on tree ID (attempt 2, Ns)",
            "✓ land: ID is on main (Ns)",
            "r: succeeded",
        ]
        assert b"\x1b[32m" in terminal.raw


@pytest.mark.slow
def test_parallel_tests_share_the_screen_and_a_long_failure_says_where_its_start_is(project, go):
    project.profile(
        step("slow", "test", run=f"echo waiting; cat {go}", parallel=True),
        step("loud", "test", run="seq 100000; exit 1", parallel=True),
    )
    with Terminal(RUN, project.path) as terminal:
        terminal.expect("│ 100000")
        terminal.expect("│ waiting")
        go.write_text("")
        assert terminal.wait() == 1
        assert "│ (the start is in git foundry logs r --step loud)\n  │ 99961\n" in terminal.text
        assert "✓ slow" in terminal.text and "waiting" not in terminal.text


@pytest.mark.slow
def test_a_narrow_terminal_without_colour_keeps_no_leftovers(project, go):
    wide = "printf '\\033]0;title\\007\\033[2J%0300d 日本語\\nhalf\\rwhole\\n' 0"
    project.profile(step("test", "test", run=f"{wide}; cat {go}"))
    with Terminal(RUN, project.path, env={"NO_COLOR": "1"}, columns=20, rows=6) as terminal:
        terminal.expect("│ whole")
        go.write_text("")
        assert terminal.wait() == 0
        assert "│" not in terminal.text and terminal.text.startswith("run r: plan")
        assert terminal.screen.title == ""
        assert not re.search(rb"\x1b\[[\d;]*[39]\dm", terminal.raw)


@pytest.mark.slow
def test_ctrl_c_keeps_the_step_s_last_words_and_names_the_next_command(project, go):
    project.profile(step("test", "test", run=f"echo so far; cat {go}"))
    with Terminal(RUN, project.path) as terminal:
        terminal.expect("so far")
        terminal.type("\x03")
        assert terminal.wait() == 130
        assert "test: stopped" in terminal.text and terminal.text.count("so far") == 1
        assert terminal.text.endswith("hint: git foundry status r")


@pytest.mark.slow
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_queue_shows_its_line_and_leaves_only_the_summary(project, world, is_interrupted):
    held = 'while test -e "$WORLD/hold"; do sleep 0.05; done'
    project.profile(AGENT, step("test", "test", run=held), CARRY, LAND)
    for name in ("a", "b", "c"):
        start(project, name)
    project.commit({"moved": ""})
    (world / "hold").touch()
    with Terminal(["git", "foundry", "land", "--jobs", 3], project.path) as terminal:
        terminal.expect(" 1. a  first, at test\n 2. b  testing on a\n 3. c  testing on b\n")
        if is_interrupted:
            terminal.type("\x03")
        else:
            (world / "hold").unlink()
        assert terminal.wait() == (-2 if is_interrupted else 0)  # Git ends by the signal
        assert " 2. b" not in terminal.text
        last = "hint: run the command again" if is_interrupted else "  c  ID  touch c"
        assert masked(terminal.text).endswith(last)
    (world / "hold").unlink(missing_ok=True)
    project.foundry("land")
    assert landed(project) == ["a", "b", "c"]


@pytest.mark.slow
def test_a_password_prompt_from_git_is_not_painted_over(project, tmp_path):
    project.git("init", "-q", "--bare", tmp_path / "origin.git")
    project.git("remote", "add", "origin", tmp_path / "origin.git")
    project.profile(WORK, LAND)
    project.git("push", "-q", "origin", "main")
    # It runs under `git push` while the land step is being drawn, and asks as ssh does.
    ask = "printf 'Is this the host?\\nPassword: ' > /dev/tty; read -r answer < /dev/tty"
    script(project.path / ".git/hooks/pre-push", f"grep -q refs/heads/main || exit 0; {ask}")
    with Terminal([*RUN, "--remote", "origin"], project.path) as terminal:
        terminal.expect("Password:")
        frames = terminal.raw.count(b"\x1b7")
        wait_for(lambda: terminal.read() and terminal.raw.count(b"\x1b7") > frames + 2, "frames")
        assert "Is this the host?\nPassword:\n" in terminal.text
        assert terminal.screen.cursor.x == len("Password: ")
        terminal.type("sesame\n")
        assert terminal.wait() == 0
        assert "Password: sesame\n✓ land" in terminal.text


def test_long_work_has_a_bar_that_goes_when_it_is_done(tmp_path):
    program = (
        "from foundry_git.cli.invocation import Invocation\n"
        "shown = Invocation(json=False).reporter\n"
        "shown.progress('storing big.iso', 1, 4); input()\n"
        "shown.progress('storing big.iso', 4, 4); shown.note('stored')"
    )
    with Terminal([sys.executable, "-c", program], tmp_path) as terminal:
        terminal.expect("25%")
        assert "storing big.iso ━" in terminal.text
        terminal.type("\n")
        assert terminal.wait() == 0
        assert terminal.text.strip() == "stored"


@pytest.mark.parametrize("env", [{"TERM": "dumb"}, {"CI": "true"}], ids=["dumb", "ci"])
def test_a_dumb_terminal_or_ci_gets_plain_lines(project, env):
    project.profile(step("test", "test", run="printf '\\033[31m::error::red\\033[0m'"))
    with Terminal(RUN, project.path, env=env) as terminal:
        assert terminal.wait() == 0
        assert b"\x1b" not in terminal.raw
        assert "test: started\ntest | ::error::red\ntest: ok" in terminal.text


@pytest.mark.slow
def test_a_closed_pipe_does_not_stop_a_run(project):
    project.profile(WORK, step("test", "test", run="seq 1000"), LAND)
    reader, writer = os.pipe()
    os.close(reader)
    with project.start(*RUN[1:], stdout=writer, stderr=writer) as process:
        os.close(writer)
        assert process.wait() == 141
    assert project.json("status", "r")["status"] == "succeeded"


def test_plain_lines_are_whole_however_the_output_is_cut(capfdbinary):
    shown = progress.Progress()
    for byte in "é\r\nb\x07\nlast".encode():
        shown.step_output("s", bytes([byte]))
    shown.step_ended("s", ok=False, detail="exit\ncode")
    lines = capfdbinary.readouterr().err.decode().splitlines()
    assert lines == ["s | é", "s | b\\x07", "s | last", "s: failed, exit\\ncode"]


def test_plain_progress_speaks_only_of_slow_work(capfd, monkeypatch):
    times = iter([0, 1, 6, 7, 8])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(times)}))
    shown = progress.Progress()
    for done in range(5):
        shown.progress("checking", done, 4)
    assert capfd.readouterr().err == "checking: 50%\n"
