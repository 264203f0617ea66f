"""A landing destroys no ignored file, by whichever way the checkout follows."""

import subprocess

import pytest

from foundry_git.base.errors import CheckoutDirty
from foundry_git.git.refs import Refs
from foundry_git.git.repo import Repo
from foundry_git.landing import checkouts
from foundry_git.workspace import index
from tests.engine.support import LAND, REVIEW, work
from tests.helpers import Project

MAIN = "refs/heads/main"


@pytest.fixture
def user(project, tmp_path):
    """A linked worktree on main. Everything is ignored, and `next` is to land."""
    project.git("update-index", "--add", "--cacheinfo", f"160000,{project.git('rev-parse', '@')},m")
    project.commit({"was-folder/tracked": "1\n", "kept/a": "1\n"})
    project.git("worktree", "add", "-qf", tmp_path / "user", "main")
    project.git("switch", "-qc", "next")
    project.git("rm", "-qr", "was-folder", "m")
    project.commit(dict.fromkeys([".env", "data", "new/a", "was-folder", "kept/a", "m"], "new\n"))
    project.write({".git/info/exclude": "*\n"})
    return Project(tmp_path / "user")


def land(project, old=None):
    old, new = project.git("rev-parse", old or "main", "next").split()
    checkouts.move_branch(Repo(project.path), MAIN, expected=old, new=new, why="", retrying=False)


@pytest.mark.parametrize(
    ("mine", "before"),
    [
        (".env", "true"),
        ("data/deep/db", "true"),
        ("new", "true"),
        ("was-folder/mine", "true"),
        ("m/in-a-submodule", "true"),
        ("kept", "rm -r kept"),
        ("data/db", "git sparse-checkout set kept"),
    ],
)
def test_an_ignored_file_in_the_way_refuses_the_landing(project, user, mine, before):
    subprocess.run(before, shell=True, cwd=user.path, check=True)
    user.write({mine: "mine\n"})
    old = project.git("rev-parse", "main")
    with pytest.raises(CheckoutDirty, match=f"in the way: {mine.partition('/')[0]}"):
        land(project)
    assert project.git("rev-parse", "main") == old
    assert (user.path / mine).read_text() == "mine\n"
    (user.path / mine).unlink()
    land(project)


def test_ignored_files_beside_the_change_and_empty_folders_refuse_nothing(project, user):
    user.write({"new/mine": "mine\n", "kept/mine": "mine\n"})
    (user.path / "data/empty").mkdir(parents=True)
    land(project)
    assert (user.path / "new/mine").exists() and user.git("status", "--porcelain") == ""


@pytest.mark.parametrize("most_paths", [0, index.MOST_PATHS])
@pytest.mark.parametrize("is_killed", [False, True])
def test_one_that_appears_once_the_branch_has_moved_is_kept(
    project, monkeypatch, most_paths, is_killed
):
    old = project.git("rev-parse", "@")
    project.git("switch", "-qc", "next")
    new = project.commit({".env": "sample\n"})
    project.git("switch", "-q", "main")
    project.write({".git/info/exclude": "*\n"})
    monkeypatch.setattr(index, "MOST_PATHS", most_paths)
    move = Refs.move

    def move_and_write(*args, **options):
        move(*args, **options)
        project.write({".env": "mine\n"})
        if is_killed:
            raise KeyboardInterrupt

    monkeypatch.setattr(Refs, "move", move_and_write)
    with pytest.raises(KeyboardInterrupt if is_killed else CheckoutDirty):
        land(project)
    with pytest.raises(CheckoutDirty):
        checkouts.finish_move(Repo(project.path), MAIN, old=old, new=new)
    (project.path / ".env").rename(project.path / "aside")
    checkouts.finish_move(Repo(project.path), MAIN, old=old, new=new)
    assert [(project.path / n).read_text() for n in ("aside", ".env")] == ["mine\n", "sample\n"]


def test_checkout_does_not_bring_a_candidate_over_an_ignored_file(project, driver):
    project.commit({".gitignore": ".env\n"})
    run = 'test "$GIT_FOUNDRY_ATTEMPT" = 1 || { touch .env; git add -f .env; }; echo x >> app.txt'
    driver.run(work(run), REVIEW | {"repair": "work"}, LAND)
    (mine := driver.call("checkout") / ".env").write_text("mine\n")
    driver.reject("Add a sample")
    driver.resume()
    driver.refused("CHECKOUT_DIRTY", driver.call, "checkout")
    assert mine.read_text() == "mine\n"
