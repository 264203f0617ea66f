"""A kill at each write of `archive` and `forget`; the same command then finishes the job."""

import re

import pytest

from foundry_git import FoundryError
from tests.helpers import FULL
from tests.retention.support import (
    SECRET,
    files_holding,
    finish,
    job,
    neighbour,
    objects_hold,
    refs,
    set_up,
    verdict,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("remote", ["origin", None])
@pytest.mark.parametrize(
    "args", [("archive", "fix"), ("forget", "fix", "--yes")], ids=["archive", "forget"]
)
def test_a_kill_at_every_write(world, remote, args):
    laptop, near = world.laptop, neighbour("fix")
    set_up(world)
    finish(world, remote=remote)
    job(laptop, near, remote)
    laptop.call("archive", [near])
    restore = world.save()
    listed = laptop.foundry(*args, env={"GIT_FOUNDRY_FAILPOINT": "*:0:list"}).stderr
    points = re.findall(r"failpoint (\S+) passed", listed)
    assert {"archive.added", "archive.removed", "ledger.committed"} <= set(points)
    sample = {points.index("ledger.committed", points.index("archive.removed"))}
    sample |= {points.index(name) for name in points if name == "archive.added"}
    for number in range(len(points)) if FULL else sorted(sample):
        restore()
        laptop.foundry(*args, status=-9, env={"GIT_FOUNDRY_FAILPOINT": f"*:{number + 1}:kill"})
        assert laptop.call("fsck").problems == [], points[number]
        if args[0] == "archive":
            assert verdict(laptop) == "verified"
        repeating = world.clone() if remote else laptop
        try:
            repeating.call("seal", "Do fix", run_id="fix", remote=remote)
            assert repeating.call("resume", "fix").status == "succeeded"
        except FoundryError as error:
            assert args[0] == "forget" and "forgotten" in error.message
        assert len(world.effects()) == 1

        laptop.foundry(*args)

        report = laptop.call("fsck")
        assert (report.runs, report.problems, report.notes) == (0, [], []), points[number]
        assert not objects_hold(laptop, SECRET) and not objects_hold(world.server, SECRET)
        assert not files_holding(laptop.path, SECRET)
        assert refs(world.server, "refs/foundry/runs") == []
        assert laptop.call("get_run", near).archived
