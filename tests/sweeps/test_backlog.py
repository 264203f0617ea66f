"""Two workers drain one backlog, and one of them is killed at any write."""

import shutil

import pytest

from foundry_git.git.repo import Repo
from foundry_git.store import leases
from tests.engine.support import lines
from tests.helpers import FULL, Project, step
from tests.scheduler.queue_support import AGENT, TEST, check_main, landed
from tests.store.support import as_original

pytestmark = pytest.mark.slow

NAMES = "abc"


@pytest.mark.parametrize("atomic", ["true", "false"])
def test_a_backlog_with_a_killed_worker_lands_each_story_once(
    tmp_path, monkeypatch, background, atomic
):
    top, saved = tmp_path / "top", tmp_path / "saved"
    project, world = Project.create(top / "project"), top / "world"
    world.mkdir()
    monkeypatch.setenv("WORLD", str(world))
    project.profile(AGENT, TEST, step("land", "land", rebase=True))
    origin = project.add_origin()
    origin.git("config", "receive.advertiseAtomic", atomic)
    other = origin.clone("other")
    for name in NAMES:
        (world / f"{name}.md").write_text(f"touch {name}")
    shutil.copytree(top, saved, symlinks=True)
    words = ["run", "--each", *sorted(world.glob("*.md")), "--jobs", "2", "--remote", "origin"]
    listed = project.foundry(*words, env={"GIT_FOUNDRY_FAILPOINT": "*:0:list"}).stderr
    points = listed.count("failpoint ")
    stride = 1 if FULL else points // 3

    for point in range(stride // (2 if atomic == "true" else 5) + 1, points + 1, stride):
        shutil.rmtree(top)
        shutil.copytree(saved, top, symlinks=True)
        as_original(top)
        second = background(other, *words, "--waiting-ok")
        kill = {"GIT_FOUNDRY_FAILPOINT": f"*:{point}:kill"}
        done = project.foundry(*words, "--waiting-ok", env=kill, status=None)
        # The workers share the stories out differently each time, so a point may not be reached.
        assert done.returncode == (-9 if " fired" in done.stderr else 0), done.stderr
        said = second.communicate()
        assert second.returncode == 0, said
        assert all(leases.commands_ended(Repo(project.path), name) for name in NAMES)
        project.foundry(*words)

        assert sorted(landed(origin)) == list(NAMES), point
        # Only an attempt that the kill cut short is made again, and there were two jobs.
        assert len(lines(world / "calls")) <= len(NAMES) + 2, point
        assert {run["status"] for run in other.json("list", "--remote", "origin")} == {"succeeded"}
        check_main(project, world, origin)
