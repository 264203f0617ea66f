"""What people do around deploys: wait, cancel, undo, go out of order, and race."""

from tests.stateful import clock, profiles
from tests.stateful.actions import FAILPOINTS, action, command, runs
from tests.stateful.queue_actions import RUNNERS, shared
from tests.stateful.repositories import CLONES

DEPLOY_FAILPOINTS = [
    *FAILPOINTS,
    *(f"*:{n}" for n in range(40, 120, 4)),
    *(f"{name}.*:{n}" for name in ("environment", "push", "ledger") for n in range(1, 13)),
]
MISHAPS = [
    *[""] * 3,
    *["unhealthy"] * 3,
    "unhealthy undo-fails-before",
    "unhealthy undo-fails-after",
    "effect-fails-before",
    "effect-fails-after",
]
RIVALS = ["resume", "resume", "resume", "cancel --undo", "cancel --undo", "cancel"]


def deploying(weight):
    return lambda world: weight * ("undo = " in (world.folder / "a" / profiles.PATH).read_text())


def landed(world):
    return [run.id for run in world.open_runs() if run.id in world.oracle.environments.landed]


def _expect(world, mishaps):
    for mishap in mishaps.split():
        (world.folder / f"trouble-{mishap}").touch()


@action(deploying(60), killable=DEPLOY_FAILPOINTS, run=runs(), clone=CLONES, mishaps=MISHAPS)
def deploy(world, run, clone, mishaps=""):
    """Carry one run on, after an hour if it is waiting for one."""
    if world.runs[run].run.needs == "time":
        wait_an_hour(world)
    _expect(world, mishaps)
    command(world, "resume", run, clone, "--rebase", *RUNNERS)


@action(lambda world: 4 * any(run.needs == "time" for run in world.open_runs()))
def wait_an_hour(world):
    clock.set_hour(world.folder, clock.Clock.hours + 1)


@action(
    deploying(30),
    killable=DEPLOY_FAILPOINTS,
    run=landed,
    clone=CLONES,
    flags=["--undo", "--undo", "--undo", ""],
    mishaps=["", "", "", "undo-fails-before", "undo-fails-after"],
)
def call_off(world, run, clone, flags, mishaps=""):
    _expect(world, mishaps)
    command(world, "cancel", run, clone, *flags.split())


@action(
    deploying(25),
    killable=DEPLOY_FAILPOINTS,
    run=runs(lambda run: run.needs in ("environment", "attention")),
    clone=CLONES,
)
def go_out_of_order(world, run, clone):
    command(world, "resume", run, clone, "--out-of-order", *RUNNERS)


def _not_landed(world):
    return [run.id for run in world.open_runs() if run.id not in landed(world)]


@action(deploying(25), killable=DEPLOY_FAILPOINTS, one=_not_landed, other=runs(), clone=CLONES)
def overtake(world, one, other, clone):
    """One run is killed at the door. Another lands and is sent through, and then the first is."""
    if not {one, other} <= world.runs.keys():  # a shortened history may lack them
        return
    last_kill, world.failpoint = world.failpoint, "environment.before:1"
    command(world, "resume", one, clone, "--rebase", *RUNNERS)
    for _ in range(2):
        command(world, "resume", other, clone, "--rebase", "--out-of-order", *RUNNERS)
        if world.runs[other].run.needs != "time":
            break
        wait_an_hour(world)
    world.failpoint = last_kill
    go_out_of_order(world, one, clone)


@action(
    deploying(60),
    killable=True,
    run=lambda world: [name for name, known in world.runs.items() if known.run.in_doubt],
    clone=CLONES,
)
def resolve_all(world, run, clone):
    """Truthfully."""
    doubts = world.runs[run].run.in_doubt
    is_done = doubts and all((run, key) in world.oracle.acted for key in doubts)
    outcome = command(world, "resolve", run, clone, "--all", "--done" if is_done else "--retry")
    world.counts["doubts resolved together"] += outcome.code == "ok" and bool(doubts)


def _open_and_shared(world):
    return shared(world, [run.id for run in world.open_runs()])


@action(
    deploying(90),
    killable=DEPLOY_FAILPOINTS,
    one=_open_and_shared,
    other=_open_and_shared,
    clones=["a b", "b a"],
    rival=RIVALS,
    mishaps=MISHAPS,
)
def deploy_from_both(world, one, other, clones, rival, mishaps=""):
    """One clone carries a run on, while the other does something to that run or another."""
    if any(run.needs == "time" for run in world.open_runs()):
        wait_an_hour(world)
    _expect(world, mishaps)
    first, second = clones.split()
    verb, *flags = rival.split()
    flags += RUNNERS if verb == "resume" else ()
    where = "--remote", "origin"
    world.race((first, ("resume", one, *RUNNERS, *where)), (second, (verb, other, *flags, *where)))
    world.counts["races for an environment"] += 1
