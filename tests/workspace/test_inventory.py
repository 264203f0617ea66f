"""A used private workspace comes back as a fresh checkout would be, however little Git looks at."""

import os
import stat
import subprocess
import time

import pytest

from foundry_git.git.repo import Repo
from foundry_git.workspace import index
from foundry_git.workspace.git_folder import Template
from foundry_git.workspace.linked_worktree import LinkedWorktree
from foundry_git.workspace.private_worktree import PrivateWorktree
from tests.helpers import wait_for

SAME_TIME = 'touch -r {0} "$T"; {1}; touch -r "$T" {0}'
#: Each is done in a folder of its own, so that none gives another away.
DAMAGE = [
    SAME_TIME.format("file", "echo 2 1<> file"),
    SAME_TIME.format("id", 'sed \'s/Id: ./Id: x/\' id > "$T.id"; cat "$T.id" > id'),
    SAME_TIME.format(".", "touch new"),
    "chmod 400 file",
    "chmod 700 in",
    "chmod 000 in",
    'ln file "$T.link"',
    "rm file",
    "rm -r in",
    "rm link; ln -s id link",
    "rm file; mkdir file; touch file/x",
    "rm file; mkfifo file",
    "rm -r in; touch in",
    'mv in "$T.in"; ln -s "$T.in" in',
    "mv in was; mv other in; mv was other",
    "git init -q in",
    "mkdir in/empty",
    "mkfifo in/.gitattributes",
    "mkdir -p new/deep; mkfifo new/deep/.gitignore",
    "echo '* text eol=crlf' > in/.gitattributes; rm in/deep",
    "python -c \"import socket; socket.socket(socket.AF_UNIX).bind('in/socket')\"",
    "touch 'in/caf\udce9'",
]
MOVES = {
    "none": "true",
    "small": "cd 0; rm file; mkdir file; touch file/x; rm -r in; touch in; chmod +x id; "
    "cd ../8; rm -r in other; cd ../13; echo 2 > in/deep; touch in/more ':(odd) *'; "
    "rm -r ../15/in ../20/in",
    "large": f"rm -r 3 13/in 15/in 20/in; cd 1; touch $(seq {index.MOST_PATHS})",
    "attributes": "rm -r 3 15/in; echo 'deep text eol=crlf' > 0/.gitattributes",
}


def shell(folder, command, **env):
    subprocess.run(command, shell=True, cwd=folder, check=True, env=os.environ | env)


def contents(top):
    found = {}
    for folder, names, file_names in os.walk(top):
        if folder == str(top):
            (names if ".git" in names else file_names).remove(".git")
        for path in (os.path.join(folder, name) for name in names + file_names):
            mode = os.lstat(path).st_mode
            found[os.path.relpath(path, top)] = [mode, stat.S_ISLNK(mode) and os.readlink(path)]
            if stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    found[os.path.relpath(path, top)].append(file.read())
    return found


def checked_out(project, name, commit, kind=PrivateWorktree):
    repo = Repo(project.path)
    path = project.path.parent / name / name
    worktree = kind(Template(repo, with_credentials=True), path)
    worktree.create(commit)
    worktree.check_out(commit, keep=())
    return worktree


def settle(worktree, commit):
    """Git alone answers for the files that are from an earlier second than the inventory."""
    later = int(time.time()) + 1.02
    wait_for(lambda: time.time() > later)
    worktree.check_out(commit, keep=())


@pytest.fixture
def base(project):
    for number in range(len(DAMAGE)):
        names = {"file": "1\n", "id": "$Id$\n", "in/deep": "a\n", "other/deep": "b\n"}
        project.write({f"{number}/{name}": text for name, text in names.items()})
        (project.path / f"{number}/link").symlink_to("file")
    project.git("add", "-A")
    return project.commit({".gitattributes": "id ident\n"})


@pytest.mark.parametrize("age", ["young", "settled"])
@pytest.mark.parametrize(
    "move", [pytest.param(name, marks=[pytest.mark.slow] * (name != "small")) for name in MOVES]
)
@pytest.mark.parametrize("kind", [PrivateWorktree, LinkedWorktree])
def test_no_change_outlasts_the_next_checkout(project, tmp_path, base, age, move, kind):
    shell(project.path, MOVES[move])
    project.git("add", "-A")
    target = project.commit({"app.txt": "two\n"}) if move != "none" else base
    used = checked_out(project, "used", base, kind)
    if age == "settled":
        settle(used, base)
    for number, command in enumerate(DAMAGE):
        shell(used.path / str(number), command, T=str(tmp_path / f"t{number}"))
    used.reclaim_folders()
    used.check_out(target, keep=())

    assert contents(used.path) == contents(checked_out(project, "fresh", target).path)
    assert (tmp_path / "t13.in/deep").read_text() == "a\n"  # nothing went through the link
    assert (used.path / "6/file").stat().st_nlink == 1
    tree = project.git("rev-parse", "@^{tree}")
    assert used.snapshot(tree, leave_out=(), keep=()) == tree


@pytest.mark.slow
def test_an_edit_in_a_settled_folder_is_found(project, base):
    used = checked_out(project, "used", base)
    settle(used, base)
    shell(used.path, "touch 3/made 3/left")
    tree = used.snapshot(project.git("rev-parse", "@^{tree}"), leave_out=["3/left"], keep=())
    used.set_head(project.git("commit-tree", "-m", "Work", tree))
    since_ns = (used.path / ".git/HEAD").stat().st_ctime_ns
    assert used.differences(since_ns) == []
    wait_for(lambda: time.time_ns() > since_ns + 20_000_000)  # file clocks are coarse
    shell(used.path, "echo 2 >> 0/in/deep; rm 1/file 3/made; mkdir 2/new; touch 2/new/x 4/file")
    assert sorted(used.differences(since_ns)) == ["0/in/deep", "1/file", "2/new/", "3/made"]


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["inventory", "commit"])
def test_a_workspace_serves_without_its_inventory_or_its_last_commit(project, base, loss):
    gone = project.git("commit-tree", "-m", "Rejected", "@^^{tree}")
    used = checked_out(project, "used", gone)
    shell(used.path, "mkdir -p deps 0/in/.git; touch deps/kept 0/in/deps litter; echo 2 > app.txt")
    (used.admin / "inventory").unlink() if loss == "inventory" else project.git("prune")
    used.check_out(base, keep=["deps", "0/in/deps"])
    assert used.kept == ["0/in/deps", "deps/"]
    shell(used.path, "rm -r deps 0/in/deps")
    assert contents(used.path) == contents(checked_out(project, "fresh", base).path)
