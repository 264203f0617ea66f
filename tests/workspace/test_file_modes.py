"""An executable bit survives a snapshot, a hand edit and an artifact."""

import os

import pytest

from foundry_git import Store
from tests.engine.support import LAND, REVIEW, check, work
from tests.helpers import Project, step


def executables(project, commit):
    rows = (row.split() for row in project.git("ls-tree", "-r", commit).split("\n"))
    return [row[3] for row in rows if row[0] == "100755"]


@pytest.mark.parametrize("isolation", ["private", "none"])
@pytest.mark.parametrize("file_mode", ["true", "false"])
def test_a_step_sets_it_on_the_file_or_in_the_index(project, driver, isolation, file_mode):
    project.git("config", "core.fileMode", file_mode)
    run = """touch staged undone; chmod +x undone; git add --chmod=+x staged undone
        touch new; chmod +x new app.txt
        until test undone -nt "$(git rev-parse --git-path index)"; do touch undone; done
        chmod -x undone"""
    driver.run(work(run), check("test -x staged"), LAND, isolation=isolation)
    assert executables(project, "main") == ["app.txt", "new", "staged"]


@pytest.mark.parametrize("file_mode", ["true", "false"])
def test_a_person_commits_it_in_a_checkout(project, driver, file_mode):
    project.git("config", "core.fileMode", file_mode)
    driver.run(work(), REVIEW, LAND)
    edit = Project(driver.call("checkout"))
    edit.git("update-index", "--chmod=+x", "app.txt")
    edit.git("commit", "-qm", "Let it run")
    assert executables(project, driver.call("amend").candidate) == ["app.txt"]


def test_an_artifact_keeps_it(project, driver, tmp_path):
    build = check('cd "$GIT_FOUNDRY_OUT"; touch tool; chmod +x tool')
    driver.run(build, step("publish", "publish", artifact="built", **{"from": "test/tool"}))
    project.foundry("artifact", "get", "built", "-o", tmp_path / "built")
    with Store.open(project.path) as store:
        for name, path in (("again", tmp_path / "built"), ("text", project.path / "app.txt")):
            store.publish_artifact(name, path, expected=None)
            store.get_artifact(name, tmp_path / name)
    modes = [os.access(tmp_path / name, os.X_OK) for name in ("built", "again", "text")]
    assert modes == [True, True, False]
