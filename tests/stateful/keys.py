"""Keys of `once`. A person settles each doubt truthfully, so no key may ever act twice."""

import os
import re
import shlex

from tests.stateful.violation import require

KEYS = ("plain", "probed")
REFUSALS = ("EFFECT_IN_DOUBT", "LEASE_HELD", "STEP_FAILED", "FENCED", "REMOTE_MISMATCH")


def acts(world, key):
    path = world.folder / f"key-{key}"
    return len(path.read_text().split()) if path.exists() else 0


def call(world, clones, key):
    """In all of those clones at once. Returns the first one's outcome."""
    probe = ["--probe", f'test -e "$WORLD/key-{key}" || exit 10'] * (key == "probed")
    command = ("sh", f"{os.environ['STEPS']}/once.sh", key)
    world.keys.add(key)
    outcomes = world.at_once(clones, "once", key, "--remote", "origin", *probe, "--", *command)
    require(acts(world, key) <= 1, "key done twice", key)
    for outcome in outcomes:
        require(outcome.code in ("ok", "killed", *REFUSALS), "key refused", outcome.message)
        require(outcome.code != "ok" or acts(world, key), "key never done", key)
    return outcomes[0]


def settle(world, clone, key):
    """Call it and do what it prints, until it is done."""
    for _ in range(4):
        outcome = call(world, [clone], key)
        if outcome.code == "ok":
            world.counts["keys done"] += 1
            return
        answer = "--done" if acts(world, key) else "--retry"
        if hint := re.search(rf"git foundry (lease release .*|resolve .* {answer})", outcome.hint):
            world.foundry(clone, *shlex.split(hint[1]))
            world.counts["keys settled"] += 1
        move_if_stranded(world, clone, outcome)
    require(False, "hints lead nowhere", f"key {key}: {outcome.message}")


def move_if_stranded(world, clone, outcome):
    """A kill has kept a run or a key from the old host, and so it missed the move."""
    if "--moved-from" in outcome.hint:
        old = str(world.folder / "origin")
        world.foundry(clone, "share", "--moved-from", old, "--remote", "origin")
