"""Review and a failed test's feedback name the new files that were left out as ignored."""

import pytest

from tests.engine.support import REVIEW, Driver, agent, check, work
from tests.helpers import Project

WRITE = "mkdir -p src/lib; echo code > src/lib/util.js; echo more >> app.txt"
REPAIRED = 'test -s "$GIT_FOUNDRY_FEEDBACK"'


@pytest.fixture(autouse=True)
def ignores(project):
    project.commit({".gitignore": "lib/\n__pycache__/\nenv/\nmade\n"})


@pytest.mark.parametrize("isolation", ["private", "none"])
def test_review_names_them_but_no_cache_kept_path_or_file_of_setup(driver, isolation):
    others = "mkdir __pycache__ env; touch __pycache__/a.pyc env/b"
    keys = {"setup": "touch made", "keep": ["env"], "isolation": isolation}
    driver.run(work(f"{WRITE}; {others}"), REVIEW, **keys)
    assert driver.warnings()["ignored-files"] == ["src/lib/"]


@pytest.mark.parametrize(
    "mend", ["echo '!src/lib/' >> .gitignore", "git add -f src", "mv src/lib l"]
)
def test_a_failed_test_names_them_and_review_does_not_once_they_are_in(driver, world, mend):
    test = check("git ls-files | grep util.js", repair="work")
    driver.run(agent(f"if {REPAIRED}; then {mend}; else {WRITE}; fi"), test, REVIEW)
    assert "src/lib/" in (world / "stdin").read_text()
    assert "ignored-files" not in driver.warnings()


def test_they_stay_named_after_the_workspace_has_been_cleaned(driver):
    run = f"if {REPAIRED}; then echo again >> app.txt; else {WRITE}; fi"
    driver.run(work(run), REVIEW | {"repair": "work"})
    driver.reject("More")
    driver.resume()
    assert driver.warnings()["ignored-files"] == ["src/lib/"]


def test_they_stay_named_after_more_work_in_the_same_checkout(driver):
    driver.run(work(WRITE), work(name="more"), REVIEW)
    assert driver.warnings()["ignored-files"] == ["src/lib/"]


def test_a_fork_names_them_too(driver):
    driver.run(work(WRITE), REVIEW)
    driver.project.foundry("fork", "r", "--id", "other", status=3)
    assert Driver(driver.project, "other").warnings()["ignored-files"] == ["src/lib/"]


@pytest.mark.slow
def test_another_clone_names_them_in_its_review_and_report(project, tmp_path):
    project.profile(work(WRITE), REVIEW)
    project.git("clone", "-q", "--bare", ".", tmp_path / "host.git")
    project.git("remote", "add", "origin", tmp_path / "host.git")
    project.foundry("run", "Do it", "--id", "r", "--remote", "origin", status=3)
    project.git("clone", "-q", tmp_path / "host.git", tmp_path / "other")
    other = Project(tmp_path / "other")
    assert "src/lib/" in other.foundry("review", "r", "--remote", "origin").stdout
    other.foundry("report", "r", "--output", tmp_path / "report.html")
    assert "src/lib/" in (tmp_path / "report.html").read_text()


def test_what_a_step_lists_in_its_own_exclude_file_is_left_out_named_and_saved(driver):
    hide = "echo '*.note' >> .git/info/exclude; touch a.note forced.note b; git add -f forced.note"
    driver.run(work(hide), work("touch c", "more"), REVIEW)
    assert driver.changes() == ["b", "c", "forced.note"]
    assert driver.warnings()["ignored-files"] == ["a.note"]
    assert (driver.saved() / "a.note").exists()
