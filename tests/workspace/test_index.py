"""A tree that is written without Git is the one that Git would write."""

import os
import subprocess

import pytest

from foundry_git.git.repo import Repo
from foundry_git.workspace import index
from foundry_git.workspace.git_folder import Template
from foundry_git.workspace.private_worktree import PrivateWorktree

CHANGES = [
    "mkdir -p a/b/c z; touch a/b/c/1 a/b/2 a/3 a.b a-b a0 z/4 'caf\udce9' 'new\nline'",
    "true",
    "echo 1 > a/b/c/1; chmod +x a/3; ln -s a link",
    "rm -r a/b; touch a/b",
    "rm a.b a/b; mkdir a.b; mv z a/b; touch a.b/5",
    "rm -r a",
    *(f"touch {'n' * size}" for size in range(1, 9)),  # each way to pad an entry
]


@pytest.fixture
def worktree(project):
    template = Template(Repo(project.path), with_credentials=True)
    made = PrivateWorktree(template, project.path.parent / "slot/work")
    made.create(commit := project.git("rev-parse", "@"))
    made.check_out(commit, keep=())
    return made


def after(worktree, command, known):
    subprocess.run(command, shell=True, cwd=worktree.path, check=True)
    tree = worktree.snapshot(known, leave_out=(), keep=())
    worktree.set_head(worktree.repo.git.text("commit-tree", "-m", "Work", tree))
    return tree


def test_only_the_first_of_a_row_of_snapshots_asks_git_for_its_tree(project, worktree, monkeypatch):
    asked, write_tree = [], index.write_tree
    monkeypatch.setattr(index, "write_tree", lambda git: asked.append(git) or write_tree(git))
    tree, copy = project.git("rev-parse", "@^{tree}"), worktree.path.with_name("index")
    for command in CHANGES:
        tree = after(worktree, command, tree)
        copy.write_bytes((worktree.admin / "index").read_bytes())
        assert tree == write_tree(worktree.git.with_index(copy)), command
    assert len(asked) == 1


@pytest.mark.parametrize(
    "command",
    [
        "git update-index --index-version 4",
        "git update-index --split-index",
        "git update-index --assume-unchanged app.txt",
        "touch new; git add -N new",
    ],
)
def test_an_index_that_is_not_plain_is_left_to_git(project, command):
    path, oid_bytes = project.path / ".git/index", Repo(project.path).formats.oid_bytes
    assert "app.txt" in index.read_if_small(path, oid_bytes)
    subprocess.run(command, shell=True, cwd=project.path, check=True)
    assert index.read_if_small(path, oid_bytes) is None


@pytest.mark.parametrize("snapshots_before", [0, 1])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 0)])
def test_a_file_that_is_pruned_or_emptied_once_added_is_stored_again(
    project, worktree, monkeypatch, harm, snapshots_before
):
    tree, add_all = project.git("rev-parse", "@^{tree}"), index.add_all
    for _ in range(snapshots_before):
        tree = after(worktree, "touch first", tree)

    def add_and_harm(git, leave_out):
        monkeypatch.setattr(index, "add_all", add_all)
        add_all(git, leave_out)
        oid = git.text("rev-parse", ":new")
        (path := project.path / ".git/objects" / oid[:2] / oid[2:]).chmod(0o644)
        harm(path)

    monkeypatch.setattr(index, "add_all", add_and_harm)
    assert project.git("show", after(worktree, "echo fresh > new", tree) + ":new") == "fresh"
