"""With no XDG_CACHE_HOME, workspaces are in a plain, short folder that is the user's alone."""

import os
import shutil
import stat

import pytest

from foundry_git import Store
from foundry_git.workspace import pool
from foundry_git.workspace.pool import cache_dir
from tests.engine.support import LAND, REVIEW, Driver, check, effect, lines, work
from tests.workspace.isolation_support import needs_sandbox


@pytest.fixture
def own(tmp_path, monkeypatch):
    """The user's folder, in a stand-in for /var/tmp."""
    (shared := tmp_path / "var-tmp").mkdir()
    shared.chmod(0o1777)
    monkeypatch.setattr(pool, "TEMPORARY", shared)
    monkeypatch.delenv("XDG_CACHE_HOME")
    return shared / f"foundry-{os.geteuid()}"


def test_a_workspaces_path_is_short_and_has_no_dot_folder(project, own, world):
    where = 'pwd >> "$WORLD/paths"'
    steps = work(f"{where}; touch a"), check(where), effect(where)
    Driver(project, "long" * 12).run(*steps)
    below = [path.removeprefix(f"{own}/") for path in lines(world / "paths")]
    assert len(below) == 3 and all(len(path) < 60 and "/." not in f"/{path}" for path in below)
    assert stat.S_IMODE(own.stat().st_mode) == 0o700


@pytest.mark.parametrize("fault", ["a link", "open to all", "another's", "anyone can rename it"])
def test_a_folder_that_another_user_could_change_is_not_used(own, tmp_path, isolated, fault):
    if fault == "a link":
        (tmp_path / "theirs").mkdir(mode=0o700)
        own.symlink_to(tmp_path / "theirs")
    else:
        own.mkdir(mode=0o700)
    if fault == "open to all":
        own.chmod(0o777)
    elif fault == "anyone can rename it":
        own.parent.chmod(0o777)
    elif fault == "another's":
        if os.geteuid():
            pytest.skip("only root can make another user's folder")
        os.chown(own, 54321, -1)
    assert cache_dir().is_relative_to(isolated)


def test_a_purge_of_old_files_leaves_no_half_install_and_no_false_edit(project, driver, world):
    setup = 'test -d deps || { mkdir deps; touch deps/a deps/b; echo >> "$WORLD/cold"; }'
    steps = check("test -e deps/a -a -e app.txt"), REVIEW, check("test -e deps/a", "again")
    driver.run(*steps, setup=setup, keep=["deps"])
    top = driver.workspace("test")
    for path in (top / "deps/a", top / "app.txt", *driver.workspaces.glob("*.made")):
        path.unlink()
    driver.approve()
    assert driver.resume().status == "succeeded" and driver.heard.warnings == []
    assert len(lines(world / "cold")) == 2


def test_an_edit_is_saved_even_if_a_purge_has_taken_the_marks(project, driver):
    driver.run(work(), REVIEW)
    (driver.workspace("work") / "mine").touch()
    for path in filter(os.path.isfile, driver.workspaces.iterdir()):
        path.unlink()
    with Store.open(project.path) as store:
        store.prune()
    assert list(project.path.glob(".git/foundry/edited/*/*/mine"))


@pytest.mark.slow
@needs_sandbox
def test_the_sandbox_hides_the_other_workspaces_there(project, own):
    Driver(project, "other").run(work(), REVIEW)
    other = Driver(project, "other").workspace("work")
    look = check(f"test -e app.txt && test ! -e {other}")
    assert (
        Driver(project).run(look, isolation="sandbox", writable=[str(own.parent)]).status
        == "succeeded"
    )


def test_a_prune_that_cannot_see_the_folder_leaves_a_running_steps_worktree(project, driver):
    hide = 'up=$(dirname "$PWD"); mv "$up" "$up.away"'
    prunes = f'{hide}; git -C "$GIT_FOUNDRY_CHECKOUT" worktree prune; mv "$up.away" "$up"'
    driver.run(work(f"{prunes}; git status; touch a"), REVIEW, LAND, isolation="none")
    assert driver.changes() == ["a"] and "locked" not in project.git("worktree", "list")


def test_prune_unregisters_a_worktree_that_was_left_locked_and_then_purged(project, driver):
    driver.run(work(), REVIEW, isolation="none")
    project.git("worktree", "lock", driver.workspace("work"))
    shutil.rmtree(driver.workspaces)
    with Store.open(project.path) as store:
        store.prune()
    assert len(project.git("worktree", "list").splitlines()) == 1
