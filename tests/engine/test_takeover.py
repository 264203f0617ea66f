"""A controller that is overtaken between two of its own writes."""

import pytest

from foundry_git.engine import driver
from tests.engine.support import LAND, Driver, check, effect, lines, quoted, work
from tests.helpers import step

BUILD = check('echo built > "$GIT_FOUNDRY_OUT/app"', name="build")
PUBLISH = step("publish", "publish", artifact="app", **{"from": "build/app"})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["land", "publish", "release"])
def test_it_stops_at_a_step_that_its_successor_has_done(project, tmp_path, monkeypatch, name):
    may_start, turns = driver._check_may_start, []

    def let_another_finish_the_run(context, steps):
        may_start(context, steps)
        if steps[0].name == name:
            turns.append(name)
            assert len(turns) == 1, "it goes round in circles"
            project.foundry("resume", "r", "--takeover")

    monkeypatch.setattr(driver, "_check_may_start", let_another_finish_the_run)
    run, release = Driver(project), effect(f"echo x >> {quoted(tmp_path / 'released')}")
    run.stops("FENCED", work(), BUILD, PUBLISH, release, LAND)
    assert run.status().status == "succeeded"
    assert lines(tmp_path / "released") == ["x"]
