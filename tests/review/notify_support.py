"""A `foundry.notify` that keeps what it is given, and a way to wait until it has."""

import json
from pathlib import Path

from foundry_git.base import locks
from foundry_git.review.history import controller_log
from tests.engine.support import lines
from tests.helpers import wait_for


def listen(project):
    project.git("config", "foundry.notify", 'cat >> "$WORLD/notices"')


def notices(project, world):
    """Every notice so far, in the order of their events, once no notify command is running."""
    wait_for(lambda: not is_notifying(project), "the notify commands")
    runs = sorted(map(json.loads, lines(world / "notices")), key=lambda run: run["updatedAt"])
    return [(run["id"], run["needs"] or run["status"]) for run in runs]


def is_notifying(project):
    return locks.is_held(project.path / ".git/foundry/notify.log", by_sharers=True)


def wait_for_detached(project, run_id):
    log = controller_log(Path(project.path, ".git/foundry"), run_id)
    wait_for(lambda: not locks.is_held(log, by_sharers=True), "the detached controller")
