import shutil
import subprocess

import pytest

from foundry_git.base.errors import CheckoutDirty, StoreIo
from foundry_git.git.repo import Repo
from foundry_git.landing import checkouts
from tests.helpers import Project
from tests.landing.test_checkouts import MAIN, land, other

__all__ = ["other"]


def copy_of(project, path):
    return Project(shutil.copytree(project.path, path, symlinks=True))


def has_followed(checkout):
    is_new = (checkout.path / "app.txt").read_text() == "two\n"
    return is_new and not checkout.git("status", "--porcelain")


def test_a_moved_checkout_follows_a_landing_from_inside_it(other, tmp_path):
    moved = Project(other.path.rename(tmp_path / "moved"))
    land(moved)
    assert has_followed(moved)


@pytest.mark.parametrize("fate", ["moved", "replaced", "deleted", "locked", "repository moved"])
def test_a_checkout_that_cannot_be_found_refuses_the_landing_until_the_hint_is_followed(
    project, other, tmp_path, fate
):
    before, is_gone = project.git("rev-parse", "main"), fate in ("deleted", "locked")
    if fate == "locked":
        project.git("worktree", "lock", other.path)
    if is_gone:
        shutil.rmtree(other.path)
    elif fate == "repository moved":
        project = Project(project.path.rename(tmp_path / "moved"))
    else:
        other = Project(other.path.rename(tmp_path / "moved"))
    if fate == "replaced":
        Project.create(tmp_path / "other")
    with pytest.raises(CheckoutDirty) as refused:
        land(project)
    assert project.git("rev-parse", "main") == before

    hint = refused.value.hints[is_gone].command.replace("NEW-PATH", str(other.path))
    subprocess.run(hint, shell=True, cwd=project.path, check=True)
    land(project)
    assert is_gone or has_followed(other)


def test_a_copy_never_writes_to_the_originals_worktree(project, other, tmp_path):
    copy = copy_of(project, tmp_path / "copy")
    land(copy)
    assert copy.git("rev-parse", "main") == copy.git("rev-parse", "next")
    assert (other.path / "app.txt").read_text() == "one\n" and not other.git("status", "-s")


def test_landing_from_a_copy_of_a_linked_worktree_is_refused(other, tmp_path):
    with pytest.raises(CheckoutDirty, match="share one index"):
        land(copy_of(other, tmp_path / "copy"))


@pytest.mark.parametrize(
    "change",
    [
        "rm app.txt; mkdir -p app.txt/in; echo x > app.txt/in/x",
        "rm -r dir; echo x > dir",
        "rm link; mkdir link; echo x > link/x",
        "echo '*.txt text eol=crlf' >> .gitattributes; seq 2 | tee .a.txt app.txt > b.txt",
    ],
)
@pytest.mark.parametrize("stop_at", [".b.stop", "m.stop"])
def test_a_checkout_whose_git_was_killed_is_finished_by_the_next_try(
    project, world, change, stop_at
):
    (world / "x").write_text("x\n")
    (project.path / "link").symlink_to(world)
    project.git("add", "link")
    old = project.commit({".gitattributes": "*.stop filter=stop\n", "dir/file": "x\n"})
    project.git("switch", "-qc", "next")
    subprocess.run(f"{change}; git add -A", shell=True, cwd=project.path, check=True)
    new = project.commit({stop_at: "x\n"})
    project.git("switch", "-q", "main")
    project.git("config", "filter.stop.smudge", "kill -9 $PPID #")
    with pytest.raises(StoreIo, match="killed"):
        land(project)

    project.git("config", "--unset", "filter.stop.smudge")
    checkouts.finish_move(Repo(project.path), MAIN, old=old, new=new)
    assert (project.git("rev-parse", "@"), project.git("status", "-s")) == (new, "")
    assert not (project.path / ".git/index.lock").exists() and (world / "x").exists()
