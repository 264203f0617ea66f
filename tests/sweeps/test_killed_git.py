"""A `git` on the PATH that dies at its Nth call, before its work or after it."""

import os
import shutil

import pytest

from foundry_git.base.errors import StoreIo
from foundry_git.git.command import Git
from foundry_git.git.repo import Repo
from foundry_git.lineage.commits import patch_ids
from tests.helpers import FULL
from tests.sweeps.story import COMMANDS, RUN


def shim(folder, body, program="git"):
    """The PATH on which `program` runs `body` first. `$real` is the true one."""
    folder.mkdir(exist_ok=True)
    script = f'#!/bin/sh\nreal="{shutil.which(program)}"\n{body}\nexec "$real" "$@"\n'
    (folder / program).write_text(script)
    (folder / program).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.parametrize("death", ["kill -9 $$", "exit 137", "exit 128"])
def test_a_git_that_dies_has_not_said_no(project, tmp_path, monkeypatch, death):
    old, new = project.git("rev-parse", "@"), project.commit({"app.txt": "two\n"})
    repo = Repo(project.path)
    monkeypatch.setenv("PATH", shim(tmp_path / "bin", death))
    for question in (
        lambda: repo.find("main"),
        lambda: repo.branch_of("HEAD"),
        lambda: repo.config("user.name"),
        lambda: Git(project.path).ask("check-ignore", "x"),
        lambda: patch_ids(repo, [(old, new)]),
    ):
        with pytest.raises(StoreIo):
            question()


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "death",
    ["kill -9 $$", '"$real" "$@" >/dev/null; kill -9 $$', "exit 128"],
    ids=["before", "after", "fatal"],
)
def test_no_killed_git_leaves_a_wrong_result_or_a_stuck_run(story, tmp_path, command, death):
    calls = tmp_path / "calls"
    body = f'echo "$*" >> "{calls}"; if [ $(wc -l < "{calls}") = $DIE_AT ]; then {death}; fi'
    path = shim(tmp_path / "bin", body)

    def perform(number):
        calls.write_text("")
        arguments = story.restore(command).arguments(command)
        env = {"PATH": path, "DIE_AT": str(number)}
        return story.project.foundry(*arguments, env=env, status=None)

    perform(0)
    total = len(calls.read_text().splitlines())
    for number in range(1, total + 1, 1 if FULL else 5):
        done = perform(number)
        victim = calls.read_text().splitlines()[number - 1]  # so the fault did fire
        assert done.returncode in (0, 3, 5) and "INTEGRITY" not in done.stderr, (
            victim,
            done.stderr,
        )
        recorded = story.check_crashed([])
        story.finish()
        story.check(recorded)
        events = story.project.events(RUN)
        assert not [e for e in events if "failed" in e["type"] or e["data"].get("failure")], victim
