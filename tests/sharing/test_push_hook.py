"""The user's pre-push hook can stop a run from leaving, and cannot change the user's files."""

import json
import os
import shutil

import pytest

from foundry_git.base import errors
from foundry_git.git.command import git_version
from foundry_git.git.settings import CONFIG_HOOKS_SINCE
from tests.helpers import step
from tests.lineage.conftest import each_git
from tests.outside_programs import script
from tests.sharing.support import RUN_REF, WORK

__all__ = ["each_git"]

needs_pre_commit = pytest.mark.skipif(
    not shutil.which("pre-commit"), reason="pre-commit is not on the PATH"
)
LEAK = step("work", "work", run="echo hunter2 > new.txt")


def use_pre_commit(world, monkeypatch, **hook):
    """With a configuration that is not committed."""
    monkeypatch.setenv("PRE_COMMIT_HOME", str(world.path / "pre-commit"))
    hook = {"id": "it", "name": "it", "language": "system", "stages": ["pre-push"], **hook}
    config = {"repos": [{"repo": "local", "hooks": [hook]}]}
    world.laptop.write({".pre-commit-config.yaml": json.dumps(config)})
    world.laptop.git("-c", "alias.it=!pre-commit install -t pre-push", "it")


def finished_here(world, *steps):
    world.profile(*steps)
    world.laptop.call("seal", "Fix it", run_id="fix")
    return world.laptop.call("resume", "fix")


@pytest.mark.parametrize("place", ["folder", "relative", "config"])
def test_a_fixer_changes_nothing_of_the_users_and_runs_no_script_of_the_candidates(
    each_git, world, place
):
    laptop = world.laptop
    if place == "config" and git_version() < CONFIG_HOOKS_SINCE:
        pytest.skip("this Git has no hooks in its settings")
    laptop.commit({"check": 'echo committed >> "$EFFECTS"\n', ".gitignore": "node_modules/\n_/\n"})
    finished_here(world, step("work", "work", run="sed -i s/committed/unread/ check"))
    script(laptop.path / "node_modules/.bin/fix", "echo fixed | tee *.txt && git commit -qam Fix")
    text = 'test -z "$GIT_DIR" && sh check && node_modules/.bin/fix && cat >> "$EFFECTS"'
    folder = {"folder": ".git/hooks", "relative": "tools/_", "config": ".git/other"}[place]
    hook = script(laptop.path / folder / "pre-push", text)
    if place == "relative":
        laptop.git("config", "core.hooksPath", folder)
    elif place == "config":
        laptop.git("config", "hook.mine.event", "pre-push")
        laptop.git("config", "hook.mine.command", hook)
    laptop.write({"app.txt": "my edit\n", "notes.txt": "mine\n"})
    before = laptop.git("status", "--porcelain=2", "--branch")

    laptop.call("share", "fix")

    tip = world.tip()
    assert world.effects() == ["committed", f"{tip} {tip} {RUN_REF} {'0' * len(tip)}"]
    assert (laptop.path / "app.txt").read_text() == "my edit\n"
    assert (laptop.path / "notes.txt").read_text() == "mine\n"
    assert laptop.git("status", "--porcelain=2", "--branch") == before
    assert (laptop.path / "node_modules/.bin/fix").exists()


def test_a_hook_that_stashes_and_pops_loses_none_of_the_users_stash(world):
    laptop = world.laptop
    finished_here(world, WORK)
    for text in ("older", "newer"):
        laptop.write({"app.txt": text})
        laptop.git("stash", "-qm", text)
    before = laptop.git("stash", "list", "--format=%H %gs")
    script(laptop.path / ".git/hooks/pre-push", 'git stash; git stash pop; cp app.txt "$EFFECTS"')
    laptop.call("share", "fix")
    assert world.effects() == ["newer"] and laptop.git("stash", "list", "--format=%H %gs") == before


@pytest.mark.slow
def test_a_sparse_checkout_stays_sparse_and_a_hook_can_be_left_out(world):
    laptop = world.laptop
    laptop.commit({"wanted/a": "", "other/b": ""})
    finished_here(world, WORK)
    laptop.git("sparse-checkout", "set", "wanted")
    script(laptop.path / ".git/hooks/pre-push", "echo */; exit 1")
    assert laptop.error("share", "fix")["message"].endswith(": wanted/")
    laptop.git("-c", "core.hooksPath=/dev/null", "foundry", "share", "fix")
    assert world.tip()


def test_the_hook_has_the_settings_that_hold_only_in_the_users_checkout(world, isolated):
    laptop = world.laptop
    finished_here(world, WORK)
    (isolated / "job").write_text("[job]\ntoken = made-up\n")
    laptop.git("config", f"includeIf.gitdir:{laptop.path}/.git.path", isolated / "job")
    laptop.git("config", "core.worktree", laptop.path)
    script(laptop.path / ".git/hooks/pre-push", 'git config job.token >"$EFFECTS"; git rm -qrf .')
    laptop.call("share", "fix")
    assert world.effects() == ["made-up"] and os.path.exists(laptop.path / "app.txt")


def test_a_scanner_that_reads_the_pushed_commits_stops_a_candidate(world):
    finished_here(world, LEAK)
    scan = 'read _ new _; ! git log --full-history -p "$new" -- new.txt | grep hunter2'
    script(world.laptop.path / ".git/hooks/pre-push", scan)
    with pytest.raises(errors.RemoteDeclined, match="hunter2"):
        world.laptop.call("share", "fix")
    assert not world.tip()


@pytest.mark.slow
@needs_pre_commit
def test_a_pre_commit_fixer_neither_rewrites_an_edit_nor_refuses_for_an_old_fault(
    world, monkeypatch
):
    world.laptop.commit({"old.txt": "committed \n"})
    world.profile(WORK, step("land", "land"))
    use_pre_commit(world, monkeypatch, entry="sed -i 's/ *$//'")
    world.laptop.write({"app.txt": "my edit \n"})
    assert world.shared().status == "succeeded"
    assert (world.laptop.path / "app.txt").read_text() == "my edit \n"
    assert (world.laptop.path / "old.txt").read_text() == "committed \n"


@pytest.mark.slow
@needs_pre_commit
@pytest.mark.parametrize("reads", ["files", "commits"])
def test_under_pre_commit_only_a_scanner_of_commits_sees_a_candidate(world, monkeypatch, reads):
    """As docs/sharing.md says."""
    finished_here(world, LEAK)
    if reads == "files":
        use_pre_commit(world, monkeypatch, entry="hunter2", language="pygrep", files="txt$")
        assert world.laptop.call("share", "fix").shared_through
        return
    log = 'git log --full-history -p "$PRE_COMMIT_LOCAL_BRANCH" --not --remotes -- new.txt'
    scan = script(world.path / "scan", f"! {log} | grep hunter2")
    use_pre_commit(world, monkeypatch, entry=str(scan), always_run=True)
    with pytest.raises(errors.RemoteDeclined, match="hunter2"):
        world.laptop.call("share", "fix")
