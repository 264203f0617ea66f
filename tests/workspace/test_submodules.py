import shutil

import pytest

from tests.engine.support import LAND, Driver, check, work
from tests.helpers import Project

PINNED = 'test "$(cat "my lib/app.txt" "my lib/deep/app.txt")" = "$(printf "one\\none")"'


@pytest.fixture
def project(project, tmp_path, isolated):
    """A project with a submodule that has a submodule. Both have moved on from their pins."""
    project.git("config", "--global", "protocol.file.allow", "always")
    library, deep = Project.create(tmp_path / "library"), Project.create(tmp_path / "deep")
    for outer, url, path in ((library, "../deep", "deep"), (project, "../library", "my lib")):
        outer.git("submodule", "-q", "add", url, path)
        outer.git("commit", "-qm", "Add a submodule")
    for inner in (library, deep):
        inner.commit({"app.txt": "newer\n"})
    return project


def config(project):
    return {path: path.read_text() for path in (project.path / ".git").rglob("config")}


@pytest.mark.slow
def test_steps_get_the_pinned_content_from_the_users_clones_with_no_network(project, tmp_path):
    project.git("submodule", "-q", "update", "--init", "--recursive")
    project.write({"my lib/app.txt": "the user's edit\n"})
    for name in ("library", "deep"):
        shutil.rmtree(tmp_path / name)
    before, driver = config(project), Driver(project)
    litter = check(f'{PINNED} && touch "my lib/deep/left"')
    clean = check('test ! -e "my lib/deep/left"', "second")
    driver.run(work(f"{PINNED} && touch new"), litter, clean, LAND)

    assert (driver.changes(), config(project)) == (["new"], before)
    assert (project.path / "my lib/app.txt").read_text() == "the user's edit\n"


def test_a_nested_submodule_that_the_user_lacks_is_fetched(driver):
    assert driver.run(check(PINNED)).status == "succeeded"


@pytest.mark.slow
def test_uninitialised_submodules_are_fetched_and_stay_uninitialised(project, tmp_path):
    project.profile(work(), check(PINNED), LAND)
    project.git("clone", "-q", ".", tmp_path / "clone")
    clone = Project(tmp_path / "clone")
    clone.git("remote", "set-url", "origin", project.path)
    before = config(clone)

    assert Driver(clone).run().status == "succeeded"
    assert (config(clone), list((clone.path / "my lib").iterdir())) == (before, [])


@pytest.mark.slow
def test_a_submodule_that_cannot_be_had_is_named_and_can_be_left_empty(driver, tmp_path):
    shutil.rmtree(tmp_path / "deep")
    error = driver.stops("REMOTE_UNAVAILABLE", check('test ! -e "my lib/deep/app.txt"'))

    assert "git config --global submodule.deep.update none" in error.hint
    assert driver.events("test.finished") == []
    driver.project.git("config", "--global", "submodule.deep.update", "none")
    assert driver.resume().status == "succeeded"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (work('echo x > "my lib/app.txt"'), "edited files in the submodule my lib"),
        (work('git -C "my lib" commit -qm x --allow-empty'), "exists nowhere else"),
        (check('echo x > "my lib/app.txt"'), "changed tracked files (my lib)"),
    ],
)
def test_edits_inside_a_submodule_are_never_dropped_silently(driver, step, cause):
    assert cause in driver.stops("STEP_FAILED", step).message


@pytest.mark.slow
def test_work_may_move_a_submodule_to_a_published_commit(driver):
    bump = work('cd "my lib" && git fetch -q && git checkout -q origin/main')
    driver.run(bump, check('grep newer "my lib/app.txt"'))
    assert driver.changes() == ["my lib"]


def test_a_run_works_inside_a_submodule(project):
    inner = Project(project.path / "my lib")
    assert Driver(inner).run(work(), check(), LAND).status == "succeeded"
    assert (inner.path / "app.txt").read_text() == "one\nmore\n"
