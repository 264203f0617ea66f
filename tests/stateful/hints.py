"""A person who does only what Foundry prints."""

import re
import shlex
from collections import Counter

from foundry_git import Store
from foundry_git.base.errors import NotFound
from tests.helpers import Project
from tests.stateful import clock, forge, keys, profiles
from tests.stateful.commands import Outcome
from tests.stateful.violation import require
from tests.stateful.world import ENDS

MOST_TURNS = 120
MOST_REPEATS = 3


def finish_every_run(world):
    """A hint may start a run too. A run that is stuck lets the others go first."""
    for trouble in world.folder.glob("trouble-*"):
        trouble.unlink()
    for key in sorted(world.keys):
        keys.settle(world, "b", key)
    tries, ended = Counter(), set()
    while waiting := [known.run for name, known in world.runs.items() if name not in ended]:
        run = _look(world, min(waiting, key=lambda run: tries[_position(world, run)]).id)
        if run.status in (*ENDS, "failed") and run.next is None:
            if run.status in ENDS and run.shared_through:  # a kill may have kept its end here
                world.foundry(world.runs[run.id].home, "share", run.id)
            ended.add(run.id)
            continue
        position = _position(world, run)
        tries[position] += 1
        going = tries[position] <= MOST_REPEATS and tries.total() <= MOST_TURNS
        require(going, "hints lead nowhere", f"{run.id} is {run.status}: {run.problem or run.next}")
        if tries[position] > 1 and _has_a_bug(world, run):  # no agent is going to mend it
            home = world.runs[run.id].home
            if "has landed already" in _mend_by_hand(world, home, run.id).message:
                world.foundry(home, "cancel", run.id)  # its profile has no test before landing
        else:
            follow(world, run.id)


def _has_a_bug(world, run):
    repo = world.repos[world.runs[run.id].seen_in]
    is_buggy = profiles.is_buggy(world.oracle.lines(repo, run.candidate))
    return run.status == "failed" and (is_buggy or profiles.has_wrong_needs(repo, run.candidate))


def _mend_by_hand(world, clone, name):
    outcome = world.decide(clone, "checkout", name)
    if "new folder" in outcome.hint:  # the last one has edits of an older candidate
        world.edits += 1
        outcome = world.decide(clone, "checkout", name, f"../edit-{world.edits}")
    if outcome.code != "ok":
        return outcome
    edit, base = world.checkouts[name, clone], world.runs[name].run.base
    edit.mend()
    # The run that this one builds on may have that file, and then to remove it is to change it.
    Project(edit.folder).git("checkout", base, "--", profiles.PROTECTED, check=False)
    return world.decide(clone, "amend", name, "--resume")


def _position(world, run):
    """A run is somewhere new when another has ended, or has moved while it waits for that."""
    runs = [run, *world.open_runs()] if run.needs in ("parent", "environment") else [run]
    places = ((one.id, one.next, one.candidate, *(s.status for s in one.steps)) for one in runs)
    return len(world.open_runs()), *places


def follow(world, name):
    """Run the run's next command, and if that leaves it the next, what each new error says."""
    run, clone = world.runs[name].run, world.runs[name].home
    if run.status == "running":  # its controller was killed in the other clone
        if "--takeover" in world.foundry(clone, "resume", name).hint:
            world.foundry(clone, "resume", name, "--takeover")
        return
    require(run.next, "hints lead nowhere", f"{name} is {run.status}, with no next command")
    if run.problem and "push that commit" in run.problem.hint and _is_lost(world, run):
        world.foundry(clone, "cancel", name)
        return
    if run.needs == "time":
        clock.set_hour(world.folder, clock.Clock.hours + 1)
    # The author of a rejected change has nothing to add, and so gives it to the agent.
    to_the_agent = f"git foundry resume {name} --runner default --runner ci"
    command = to_the_agent if run.needs == "edit" else run.next
    outcome = _obey(world, clone, command)
    if outcome.code == "ok" and run.needs == world.runs[name].run.needs == "merge":
        outcome = _get_merged(world, clone, name)
    if outcome.code == "ok" and isinstance(outcome.result, list):  # `land` has an error for each
        errors = (one["error"] for one in outcome.result if one["id"] == name and "error" in one)
        outcome = next((Outcome(**error) for error in errors), outcome)
    heard = {"ok", "killed"}
    while outcome and outcome.code not in heard and world.runs[name].run.next == run.next:
        heard.add(outcome.code)
        is_repeat = "--repeat-effects" in outcome.hint
        command = f"{command} --repeat-effects" if is_repeat else outcome.hint
        outcome = _obey(world, clone, command)


def _is_lost(world, run):
    """It landed in a clone whose main has since given way to the remote's."""
    return run.candidate not in world.repos["origin"].git("rev-list", "main")


def _get_merged(world, clone, name):
    """Ask the forge, and rebase what it will not take. Give up a change that the agent dropped."""
    if forge.merge(world, name, "squash"):
        return world.foundry(clone, "resume", name)
    with Store.open(world.repos[clone].path) as store:
        run, types = store.get_run(name), {event["type"] for event in store.events(name)}
    was_dropped = run.candidate == run.base and "conflict.settled" in types
    return world.foundry(clone, "cancel" if was_dropped else "rebase", name)


def _look(world, name):
    known = world.runs[name]
    remote = "origin" if known.run.shared_through else None
    if remote or known.seen_in != known.home:
        try:
            _fetch(world, known, remote)
        except NotFound as error:  # its first push was cut short
            _obey(world, known.home, error.hint)
            if "git foundry share" not in error.hint:
                keys.move_if_stranded(world, known.home, world.foundry(known.home, "share", name))
            _fetch(world, known, remote)
    return known.run


def _fetch(world, known, remote):
    with Store.open(world.repos[known.home].path) as store:
        known.run, known.seen_in = store.get_run(known.run.id, remote=remote), known.home


def _obey(world, clone, text):
    """Run the first line of commands in `text` that fits the facts."""
    outcome = None
    for line in re.findall(r"git foundry [^;\n]*", text):
        calls = [shlex.split(part)[2:] for part in line.split(" && ")]
        if "--wait" in calls[0]:  # for the lease of a controller that is dead
            continue
        if calls[0][0] == "checkout":
            return _mend_by_hand(world, clone, calls[0][1])
        if calls[0][0] == "resolve":
            verb, run, key, *offered = calls[0]
            answer = "--done" if (run, key) in world.oracle.acted else "--retry"
            if answer not in " ".join(offered):
                continue
            calls[0] = [verb, run, key, answer] if "|" in offered else calls[0]
        for args in calls:
            outcome = (world.decide if args[1:] else world.foundry)(clone, *args)
            if outcome.code != "ok":
                break
        break
    return outcome
