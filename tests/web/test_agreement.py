"""The terminal, the inbox, the page and `resume --all` tell one story about each run."""

from contextlib import suppress

import pytest

from foundry_git.base.errors import FoundryError
from tests.engine.support import LAND, Driver, check
from tests.scheduler.queue_support import AGENT, CARRY, land, start


@pytest.mark.slow
def test_every_face_gives_a_run_the_same_need_and_command(project, world, served):
    project.profile(AGENT, check(), CARRY, LAND)
    start(project, "parent")
    start(project, "child", after="parent")
    land(project, "parent")
    start(project, "lost")
    start(project, "orphan", after="lost")
    Driver(project, "lost").cancel()
    start(project, "look", approve=False)
    with suppress(FoundryError):
        start(project, "bad", "exit 7")
    Driver(project, "new").seal("touch new")

    inbox = {run["id"]: run for run in project.json("inbox")}
    assert {name: run["needs"] for name, run in inbox.items()} == {
        "child": "resume",
        "orphan": "attention",
        "look": "approval",
        "bad": "attention",
        "new": "resume",
    }
    listed = {run["id"]: run for run in project.json("list")}
    blocks, front_page = project.foundry("inbox").stdout.split("\n\n"), served.get().words
    for (name, run), text in zip(inbox.items(), blocks, strict=True):
        assert listed[name] == run
        assert run.items() <= project.json("review", name).items()
        assert run.items() <= project.json("outputs", name).items()
        assert f"next: {run['next']}\n" in project.foundry("status", name).stdout
        block = text.splitlines()
        assert block[-1] == f"  next: {run['next']}"
        assert block[1].partition(": ")[2] in front_page
        assert run["next"] in served.get("runs", name).words

    # It also takes the orphan, to record the stop that the faces have shown already.
    ready = {run["id"] for run in project.json("list", "--runner", "default")}
    taken = {run["id"]: run for run in project.json("resume", "--all", status=None)}
    assert ready == taken.keys() == {"child", "new", "orphan"}
    assert taken["orphan"]["next"] == inbox["orphan"]["next"]
