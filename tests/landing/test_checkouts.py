import subprocess
from contextlib import ExitStack

import pytest

from foundry_git.base.errors import CheckoutDirty
from foundry_git.git.refs import RefMoved, Refs
from foundry_git.git.repo import Repo
from foundry_git.landing import checkouts
from tests.helpers import Project

MAIN = "refs/heads/main"


@pytest.fixture
def other(project, tmp_path):
    """A second worktree with main checked out, while `project` is on the commit to land."""
    project.commit({"notes.txt": "notes\n", "thing": "a file\n"})
    project.git("switch", "-qc", "next")
    project.git("rm", "-q", "thing")
    project.commit({"app.txt": "two\n", "new é.txt": "new\n", "thing/inside": "a folder\n"})
    project.git("worktree", "add", "-q", tmp_path / "other", "main")
    return Project(tmp_path / "other")


def land(project, expected="main"):
    old, new = project.git("rev-parse", expected, "next").split()
    checkouts.move_branch(Repo(project.path), MAIN, expected=old, new=new, why="", retrying=False)


def test_a_checkout_in_another_worktree_follows_and_keeps_unrelated_edits(project, other):
    other.write({"notes.txt": "staged\n", "mine.txt": "untracked\n"})
    other.git("add", "notes.txt")
    land(project)
    assert other.git("rev-parse", "@") == project.git("rev-parse", "next")
    assert other.git("status", "--porcelain") == "M  notes.txt\n?? mine.txt"
    assert (other.path / "thing/inside").read_text() == "a folder\n"


@pytest.mark.parametrize(
    ("name", "staged"),
    [("app.txt", False), ("app.txt", True), ("new é.txt", False), ("thing", False)],
)
def test_an_edit_in_the_way_refuses_the_landing_and_changes_nothing(project, other, name, staged):
    other.write({name: "mine\n"})
    if staged:
        other.git("add", name)
    before = other.git("status", "--porcelain"), other.git("rev-parse", "@")
    with pytest.raises(CheckoutDirty):
        land(project)
    assert (other.git("status", "--porcelain"), other.git("rev-parse", "@")) == before
    assert (other.path / name).read_text() == "mine\n"
    other.git("add", "-A")  # the index is not left locked


def test_a_branch_that_has_moved_is_left_alone_with_its_checkout(project, other):
    tip = other.commit({"notes.txt": "later\n"})
    with pytest.raises(RefMoved):
        land(project, "main^")
    assert (other.git("rev-parse", "@"), other.git("status", "--porcelain")) == (tip, "")


def test_a_branch_that_is_being_rebased_is_not_moved(project, other):
    other.git("rebase", "--exec", "false", "main^", check=False)
    with pytest.raises(CheckoutDirty, match="being rebased"):
        land(project)


@pytest.mark.slow
def test_gits_own_index_lock_is_never_removed(project, other):
    (lock := project.path / ".git/worktrees/other/index.lock").touch()
    with pytest.raises(CheckoutDirty, match="another Git process"):
        land(project)
    assert lock.exists() and other.git("rev-parse", "@") != project.git("rev-parse", "next")


#: What a user may have done in a checkout that a small landing is about to change.
HABITS = [
    "true",
    "echo mine > notes.txt; git add notes.txt; touch mine",
    "echo mine > app.txt",
    "echo mine > app.txt; git update-index --assume-unchanged app.txt",
    "echo mine > app.txt; git add app.txt",
    "echo mine > old/gone",
    "mkdir new; echo mine > new/file",
    "echo mine > new",
    "echo mine > new; git add new; rm new",
    "mkdir -p new/file; echo mine > new/file/x; git add new; rm -r new",
    "mkdir elsewhere; ln -s elsewhere new",
    "touch -t 200101010000 app.txt; touch old/mine",
    "rm app.txt",
    "echo '* text eol=crlf' > .gitattributes; git add .gitattributes",
    "git sparse-checkout set old",
    'printf "0 $(git rev-parse @)\\tnotes.txt\\n100644 $(git rev-parse @:tool) 2\\tnotes.txt\\n" '
    "| git update-index --index-info",
]


@pytest.mark.parametrize(
    "habit", [*HABITS[:3], *(pytest.param(one, marks=pytest.mark.slow) for one in HABITS[3:])]
)
def test_a_small_landing_ends_as_gits_own_fast_forward_does(project, tmp_path, habit):
    project.commit({"notes.txt": "notes\n", "old/gone": "1\n", "tool": "1\n"})
    project.git("switch", "-qc", "next")
    project.git("rm", "-qr", "old")
    (project.path / "tool").chmod(0o755)
    project.commit({"app.txt": "two\n", "new/file": "new\n", "tool": "1\n"})
    project.git("worktree", "add", "-q", tmp_path / "ours", "main")
    project.git("worktree", "add", "-q", "-b", "twin", tmp_path / "gits", "main")

    def shell(name, command):
        done = subprocess.run(command, shell=True, cwd=tmp_path / name, capture_output=True)
        return done.returncode, done.stdout

    assert shell("ours", habit)[0] == shell("gits", habit)[0] == 0
    with (
        pytest.raises(CheckoutDirty)
        if shell("gits", "git merge --ff-only next")[0]
        else ExitStack()
    ):
        land(project)
    look = "git rev-parse @; git ls-files -sv; git diff-files --name-only --diff-filter=m; "
    look += "git status -s; find * | sort; grep -r . * | sort"
    assert shell("ours", look) == shell("gits", look)


def test_an_edit_made_while_the_branch_moves_is_not_overwritten(project, tmp_path, monkeypatch):
    project.git("switch", "-qc", "next")
    project.commit({"app.txt": "two\n"})
    project.git("switch", "-q", "main")
    monkeypatch.setattr(Refs, "move", lambda *_, **__: project.write({"app.txt": "mine\n"}))
    with pytest.raises(CheckoutDirty, match="edits in the way"):
        land(project)
    assert (project.path / "app.txt").read_text() == "mine\n"
