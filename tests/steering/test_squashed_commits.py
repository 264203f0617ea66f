"""What a person's or an agent's commits say is in the commit that lands."""

import pytest

from tests.engine.support import LAND, REVIEW, Driver, check, statuses, work
from tests.helpers import Project


def message(project, commit):
    return project.git("show", "-s", "--format=%B", commit).partition("Foundry-Run")[0].strip()


def test_a_branch_lands_with_its_markers_applied_and_its_breaking_change(project, driver):
    project.profile(check(), LAND)
    project.git("switch", "-qc", "topic")
    project.commit({"a": "1"}, "chore: move it\n\nCloses: #1")
    project.commit({"a": "2"}, "feat!: drop teh flag")
    project.commit({"a": "3"}, "fixup! chore: move it")
    project.commit({"a": "4"}, "amend! feat!: drop teh flag\n\nfeat!: drop the flag")
    assert driver.seal(None, source="topic").title == "feat!: drop the flag"
    driver.resume()
    assert message(project, "main") == "feat!: drop the flag\n\nchore: move it\n\nCloses: #1"
    assert driver.verdict() == "verified"


@pytest.fixture
def edit(project, driver):
    project.profile(work(), check(), REVIEW, LAND)
    driver.seal("Do it", message="fix: teh count")
    driver.resume()
    return Project(driver.call("checkout"))


def test_the_commits_of_a_hand_edit_are_squashed_in_once(project, driver, edit):
    edit.commit({"a": "1"}, "fixup! fix: teh count")
    edit.commit({"a": "2"}, "feat: add a\n\nCloses: #2")
    wanted = "feat: add a\n\nfix: teh count\n\nCloses: #2"
    assert message(project, driver.call("amend").candidate) == wanted
    edit.commit({"a": "3"}, "fixup! fix: teh count")
    assert message(project, driver.call("amend").candidate) == wanted
    assert message(project, Driver(project, driver.call("fork").id).status().candidate) == wanted


@pytest.mark.parametrize(
    "flags",
    [
        ("--allow-empty", "-m", "amend! fix: teh count\n\nfix: the count"),
        ("--amend", "-m", "fix: the count"),
    ],
)
def test_a_message_that_is_reworded_with_git_keeps_the_approval(project, driver, edit, flags):
    driver.approve()
    edit.git("commit", "-q", *flags)
    run = driver.call("amend")
    assert message(project, run.candidate) == "fix: the count"
    assert statuses(run)["review"] == ("succeeded", 1)
    assert driver.call("amend") == run
