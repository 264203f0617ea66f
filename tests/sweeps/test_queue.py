"""The queue can be killed at any write, and `land` again finishes what it began."""

import shutil

import pytest

from foundry_git.git.repo import Repo
from foundry_git.store import leases
from tests.engine.support import LAND, lines
from tests.helpers import FULL, Project
from tests.scheduler.queue_support import (
    AGENT,
    CARRY,
    DEPLOY,
    NUMBERS,
    TEST,
    check_main,
    land,
    landed,
    start,
)
from tests.store.support import as_original

pytestmark = pytest.mark.slow

#: The line of one file that each run changes. `c` conflicts with `a`, and `d` builds on `b`.
EDITS = {"a": 1, "b": 10, "c": 1, "d": 11}


@pytest.mark.parametrize("shared", [False, True], ids=["local", "shared"])
def test_a_queue_killed_at_any_write_lands_each_run_once(tmp_path, monkeypatch, shared):
    top, saved = tmp_path / "top", tmp_path / "saved"
    project, world = Project.create(top / "project"), top / "world"
    world.mkdir()
    monkeypatch.setenv("WORLD", str(world))
    project.commit({"app.txt": NUMBERS})
    project.profile(AGENT, TEST, CARRY, LAND, DEPLOY)
    origin, remote = (project.add_origin(), "origin") if shared else (None, None)
    runs = {}
    for name, at in EDITS.items():
        story, after = f"sed -i {at}s/.*/{name}/ app.txt", "b" if name == "d" else None
        runs[name] = start(project, name, story, remote=remote, after=after)
    shutil.copytree(top, saved, symlinks=True)
    words = ["land", "--jobs", "3", *(["--remote", remote] if remote else [])]
    listed = project.foundry(*words, env={"GIT_FOUNDRY_FAILPOINT": "*:0:list"}, status=3).stderr
    points = listed.count("failpoint ")
    stride = 1 if FULL else points // 5

    for point in range(stride // 2 + 1, points + 1, stride):
        shutil.rmtree(top)
        shutil.copytree(saved, top, symlinks=True)
        as_original(top)
        # The threads differ from one time to the next, so a late point may not be reached.
        done = project.foundry(
            *words, env={"GIT_FOUNDRY_FAILPOINT": f"*:{point}:kill"}, status=None
        )
        assert done.returncode == (-9 if " fired" in done.stderr else 3), done.stderr
        assert all(leases.commands_ended(Repo(project.path), name) for name in runs)
        land(project, remote=remote)
        assert runs["c"].status().needs == "approval", point
        runs["c"].approve()
        assert land(project, remote=remote) == {"c": "succeeded"}, point

        main = origin or project
        assert landed(main) == lines(world / "deployed") == list("abdc"), point
        assert set(EDITS) <= set(main.git("show", "main:app.txt").split())
        assert sum(len(run.events("checkpoint.approved")) for run in runs.values()) == 5
        assert {run.status().status for run in runs.values()} == {"succeeded"}
        check_main(project, world, origin)
