"""Careless steps, and a person who has things to lose. Only a history with hazards has these."""

import os
from pathlib import Path

from tests.stateful import profiles
from tests.stateful.actions import STORIES, action, command, runs, start, trouble
from tests.stateful.leaks import SECRETS
from tests.stateful.repositories import CLONES

MOST_RUNS = 5
SLIPS = [
    "agent-drops-dependency",
    "repair-drops-dependency",
    "agent-adds-unknown-dependency",
    "agent-writes-secret",
    "agent-encodes-secret",
    "agent-tells-secret",
    "test-outputs-secret",
]
PLACES = ["a shared", "a shared", "b shared", "a"]
ALL_RUNNERS = ("--runner", "default", "--runner", "ci")


@action(0)
def add_hazards(world, setup_files=True):
    """Only at the start of a history, before its first profile."""
    world.has_hazards = True
    (world.folder / "hazards").touch()
    world.profile_keys.pop("setupFiles", None)
    world.profile_keys |= {"setup": profiles.script("setup") + "\necho installed", "keep": ["site"]}
    world.profile_keys |= {"setupFiles": ["needs"]} if setup_files else {}


def _with_hazards(weight):
    return lambda world: weight * (world.has_hazards and world.can_edit())


def _starting(weight):
    return lambda world: _with_hazards(weight)(world) * (world.started < MOST_RUNS)


@action(_starting(12), killable=True, slip=SLIPS, edits=STORIES, place=PLACES)
def start_with_a_slip(world, slip, place, edits="new.txt:end"):
    edits += " c.txt:bug" if slip.startswith("repair") else ""
    start(world, edits, "run", place, mishap=slip, flags=ALL_RUNNERS)


@action(_with_hazards(3), what=SLIPS)
def slip_later(world, what):
    trouble(world, what)


@action(_starting(6), killable=True)
def land_a_change(world):
    """What it installed may then serve the tests of later runs."""
    start(world, "new.txt:end", "run", "a", flags=ALL_RUNNERS)
    run = f"r{world.started}"
    if run in world.runs and (request := world.runs[run].run.request):
        command(world, "approve", run, "a", "--request", request.digest, "--sign")
        command(world, "resume", run, "a", *ALL_RUNNERS)


@action(_starting(5), killable=True, place=["a", "a", "a shared"])
def start_with_a_folder_in_the_way(world, place):
    """The person has an ignored folder, and the agent writes a file of that name."""
    world.belongings.write(world.folder / f"a/s{world.started + 1}.data/results")
    start(world, "new.txt:end", "run", place, mishap="agent-writes-in-the-way", flags=ALL_RUNNERS)


@action(lambda world: _starting(4)(world) * (world.profile_keys.get("isolation") != "none"))
def start_with_a_stash(world):
    """Under `isolation = "none"`, the person has chosen to share their stash with the agent."""
    world.belongings.stash()
    start(world, "new.txt:end", "run", "a", mishap="agent-pops-stash")


def _workspaces(world):
    """After a kill, Foundry cannot tell a person's edits from those of the step that was there."""
    found = Path(os.environ["XDG_CACHE_HOME"]).glob("git-foundry/a-*/*-[0-9]/*/notes")
    return [] if world.counts["kills that fired"] else sorted(path.parent for path in found)


@action(
    lambda world: _with_hazards(4)(world) * bool(_workspaces(world)),
    which=range(4),
    name=["draft", "mine.data/draft"],
)
def write_in_a_workspace(world, which, name):
    if folders := _workspaces(world):
        world.edits += 1
        path = folders[which % len(folders)] / f"{name}-{world.edits}"
        world.belongings.write(path, is_movable=True)
        world.counts["files written in workspaces"] += 1


@action(
    _with_hazards(3),
    killable=True,
    run=runs(lambda run: run.request),
    clone=CLONES,
    name=[*SECRETS],
)
def reject_with_a_secret(world, run, clone, name):
    if request := world.runs[run].run.request:
        words = ("--request", request.digest, "-m", f"It fails with {SECRETS[name]}")
        command(world, "reject", run, clone, *words)
