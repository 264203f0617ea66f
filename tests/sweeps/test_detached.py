"""A detached controller can be killed at any write. The inbox shows it, and no notice repeats."""

import shutil

import pytest

from foundry_git import Store
from foundry_git.git.repo import Repo
from foundry_git.store import leases
from tests.engine.support import LAND, REVIEW, Driver, effect, lines, work
from tests.helpers import FULL, Project
from tests.review.notify_support import listen, notices, wait_for_detached
from tests.store.support import as_original

pytestmark = pytest.mark.slow

DEPLOY = effect('echo x >> "$WORLD/deployed"', probe='test -s "$WORLD/deployed" || exit 10')


@pytest.mark.parametrize("stage", ["approval", "landing"])
def test_a_kill_at_any_write_is_seen_and_repeats_no_notice(tmp_path, monkeypatch, stage):
    top, saved = tmp_path / "top", tmp_path / "saved"
    project, world = Project.create(top / "project"), top / "world"
    world.mkdir()
    monkeypatch.setenv("WORLD", str(world))
    project.profile(work(), REVIEW, LAND, DEPLOY)
    run = Driver(project)
    run.seal()
    if stage == "landing":
        run.resume()
        run.approve()
    listen(project)
    assert len(project.json("inbox")) == 1
    shutil.copytree(top, saved, symlinks=True)
    listed = project.foundry("resume", "r", "--waiting-ok", env=_at("*:0:list")).stderr
    notices(project, world)
    points = listed.count("failpoint ")
    stride = 1 if FULL else points // 3
    told = [("r", "approval")] * (stage == "approval") + [("r", "succeeded")]

    for point in range(1, points + 1, stride):
        shutil.rmtree(top)
        shutil.copytree(saved, top, symlinks=True)
        as_original(top)
        done = project.foundry("resume", "r", "--detach", env=_at(f"*:{point}:kill"), status=None)
        assert done.returncode == 0 or "(signal 9)" in done.stderr, done.stderr
        wait_for_detached(project, "r")
        assert leases.commands_ended(Repo(project.path), "r")
        # Killed after its last event, it has nobody left to tell. The inbox still has the need.
        left = run.status()
        is_untold = left.status in ("waiting", "succeeded") and _has_let_go(run)
        with Store.open(project.path) as store:
            assert [one.id for one in store.inbox()] == ["r"] * (left.status != "succeeded"), point
            if request := store.resume("r", rebase=True).request:
                store.approve("r", request=request.digest)
            assert store.resume("r").status == "succeeded" and store.fsck().problems == []
        assert notices(project, world) in (told, told[is_untold:]), point
        assert lines(world / "deployed") == ["x"] and run.verdict() == "verified", point


def _at(failpoint):
    return {"GIT_FOUNDRY_FAILPOINT": failpoint}


def _has_let_go(run):
    return run.events()[-1]["type"] == "lease.released"
