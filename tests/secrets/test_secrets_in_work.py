"""Work that holds a secret is sent back, and never becomes a candidate."""

import subprocess

import pytest

from tests.engine.support import REVIEW, agent, lines

VALUE = "npm_MADEUP1234567890"
COMMIT = "git add -A; git commit -qm"


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TOKEN", VALUE)


def is_in_the_journal(project):
    """Look in every object that sharing the run would push."""
    listed = project.git("rev-list", "--objects", "--no-object-names", "--glob=refs/foundry/runs/*")
    words = ["git", "cat-file", "--batch"]
    assert listed
    return VALUE.encode() in subprocess.check_output(words, cwd=project.path, input=listed.encode())


@pytest.mark.parametrize("isolation", ["private", "none"])
@pytest.mark.parametrize(
    ("leak", "place"),
    [
        ("echo $TOKEN > leak", "leak"),
        ("touch leak$TOKEN", "the name of leak***"),
        (f"echo $TOKEN > leak; {COMMIT} Add", "leak"),
        (f'{COMMIT} "Use $TOKEN"', "the commit message"),
        ('echo "Use $TOKEN" > "$GIT_FOUNDRY_MESSAGE"', "the commit message"),
        ('echo $TOKEN > leak; echo "Which?" > "$GIT_FOUNDRY_QUESTION"', "leak"),
    ],
)
def test_it_is_sent_back_and_keeps_the_rest_of_its_work(driver, world, isolation, leak, place):
    run = f'if test -s "$GIT_FOUNDRY_FEEDBACK"; then rm -f leak*; else touch good; {leak}; fi'
    stopped = driver.run(agent(run, secrets=["TOKEN"], log="tail"), REVIEW, isolation=isolation)
    assert (stopped.status, driver.changes()) == ("waiting", ["good"])
    assert bool(stopped.request) == ("QUESTION" not in leak)
    assert f"TOKEN in {place}" in (world / "stdin").read_text()
    assert not is_in_the_journal(driver.project)


def test_a_clean_message_outlasts_the_return(driver, world):
    first = 'touch good; echo $TOKEN > leak; echo "Add good" > "$GIT_FOUNDRY_MESSAGE"'
    run = f"if test -e leak; then rm leak; else {first}; fi"
    candidate = driver.run(agent(run, secrets=["TOKEN"]), REVIEW).candidate
    assert driver.project.git("log", "-1", "--format=%s", candidate) == "Add good"


def test_work_that_keeps_it_fails_after_two_returns(driver, world):
    error = driver.stops("STEP_FAILED", agent("echo $TOKEN > .npmrc", secrets=["TOKEN"]), REVIEW)
    assert "TOKEN in .npmrc" in error.message
    assert len(lines(world / "calls")) == 3
    assert not is_in_the_journal(driver.project)
