"""What people do with the landing queue, with stacks and with pull requests."""

from itertools import takewhile

from tests.stateful import forge, profiles
from tests.stateful.actions import (
    FAILPOINTS,
    action,
    amend_run,
    approve,
    command,
    edit_by_hand,
    fork,
    reject,
    runs,
    start,
    unlanded,
)
from tests.stateful.repositories import CLONES
from tests.stateful.violation import require

MOST_RUNS = 5
RUNNERS = ("--runner", "default", "--runner", "ci")
JOBS = [1, 2, 3, 3, 4]
#: Most merge cleanly with the others. Two with a clash pass alone, and fail together.
STORIES = [
    "a.txt:title",
    "a.txt:end",
    "a.txt:end b.txt:title",
    "b.txt:end",
    "b.txt:title a.txt:bug",
    "c.txt:title new.txt:end",
    "new.txt:end",
    "new.txt:clash",
    "new.txt:clash",
    "new.txt:clash c.txt:end",
]
LANDING_FAILPOINTS = [
    *FAILPOINTS,
    *(f"*:{n}" for n in range(40, 160, 4)),
    *(f"push.*:{n}" for n in range(5, 25)),
    *(f"checkout.*:{n}" for n in range(1, 10)),
]


def queued(world):
    """About those that `land` would take."""
    needs = ("resume", "runner", "parent", "attention")
    if _is_for_a_forge(world):
        return []
    return [run.id for run in world.open_runs() if run.needs in needs and _is_approved(run)]


def _is_approved(run):
    earlier = takewhile(lambda step: step.kind != "land", run.steps)
    return all(step.status == "succeeded" or step.kind == "test" for step in earlier)


def _is_for_a_forge(world):
    return "mergedInto" in (world.folder / "a" / profiles.PATH).read_text()


def shared(world, names):
    return [name for name in names if world.runs[name].run.shared_through]


def parents(world):
    return [name for name in unlanded(world) if any(r.after == name for r in world.open_runs())]


# Filling the queue


@action(
    lambda world: 1.5 * (world.started < MOST_RUNS),
    killable=True,
    edits=STORIES,
    place=lambda world: ["a shared", "b shared"] if shared(world, world.runs) else ["a"],
    stacked=[False, False, False, True],
    rebase=[False, False, False, True],
    approved=[True] * 5 + [False],
)
def line_up(world, edits, place, stacked=False, rebase=False, approved=True):
    """Start a run, perhaps on the last that has not landed, and approve it."""
    flags = ["--rebase"] * rebase
    if stacked and (below := unlanded(world)):
        flags += ["--after", below[-1]]
        place = place if shared(world, below[-1:]) else "a"
    start(world, edits, "run", place, flags=flags)
    if approved and (run := f"r{world.started}") in world.runs:
        home, request = world.runs[run].home, world.runs[run].run.request
        for person in CLONES if request and request.approvals > 1 else [home]:
            approve(world, run, person, sign=True)


@action(
    lambda world: 2 * (world.started < MOST_RUNS),
    killable=True,
    parent=unlanded,
    edits=STORIES,
    verb=["run", "run", "seal"],
    clone=CLONES,
)
def start_after(world, parent, edits, verb, clone):
    if parent in world.runs:
        place = f"{clone} shared" if shared(world, [parent]) else "a"
        start(world, edits, verb, place, flags=["--after", parent])


@action(3, killable=True, run=runs(lambda run: run.request), clone=CLONES)
def approve_with_rebase(world, run, clone):
    if request := world.runs[run].run.request:
        command(world, "approve", run, clone, "--request", request.digest, "--sign", "--rebase")


@action(
    7,
    run=parents,
    clone=CLONES,
    how=["repair", "repair", "amend", "amend", "cancel", "replace"],
    edits=["a.txt:end", "c.txt:title"],
)
def change_parent(world, run, clone, how, edits):
    if how == "cancel":
        world.counts["parents cancelled"] += command(world, "cancel", run, clone).code == "ok"
        return
    before = world.runs[run].run.candidate
    if how == "replace":
        fork(world, run, clone, "--replace", None)
    elif how == "repair" and world.runs[run].run.request:
        reject(world, run, clone)
        command(world, "resume", run, clone)
    else:
        clone = clone if shared(world, [run]) else world.runs[run].home
        edit_by_hand(world, run, clone, edits, mend=True)
        amend_run(world, f"{run} {clone}", "--resume")
    world.counts["parents changed"] += world.runs[run].run.candidate != before


# Landing


def _words(jobs, remote):
    return "land", "--jobs", str(jobs), *RUNNERS, *["--remote", "origin"] * remote


def _places(world):
    """A clone, and whether it asks the remote."""
    return ["a", "a remote", "b remote", "b remote"] if shared(world, queued(world)) else ["a"]


def _pressure(weight, among=queued):
    """A queue is worth most when it is long."""
    return lambda world: weight * min(len(among(world)), 3) ** 2


@action(
    _pressure(9),
    killable=LANDING_FAILPOINTS,
    place=_places,
    jobs=JOBS,
    mishap=[None] * 4 + ["push", "push", "test-flakes", "test-flakes", "effect-fails-before"],
)
def land(world, place, jobs, mishap=None):
    clone, *remote = place.split()
    if mishap == "push":
        # Git's own merge is not safe beside a landing in the same checkout, so there it is alone.
        is_local = not (remote or shared(world, queued(world)))
        mishap, jobs = ("push-to-a", 1) if is_local else ("push-to-origin", jobs)
    if mishap:
        (world.folder / f"trouble-{mishap}").touch()
    world.foundry(clone, *_words(jobs, bool(remote)))
    _call_off_pushes(world)


@action(1, killable=True, run=queued, clone=CLONES)
def land_one(world, run, clone):
    command(world, "land", run, clone, *RUNNERS)


@action(
    _pressure(5, lambda world: shared(world, queued(world))),
    killable=LANDING_FAILPOINTS,
    jobs=JOBS,
    push=[False, True],
)
def land_from_both(world, jobs, push):
    if push:
        (world.folder / "trouble-push-to-origin").touch()
    world.at_once(CLONES, *_words(jobs, remote=True))
    world.counts["races"] += 1
    _call_off_pushes(world)


@action(0)
def hire_workers(world):
    world.has_workers = True


@action(
    lambda world: 3 * world.has_workers * min(len(world.open_runs()), 3) ** 2,
    killable=LANDING_FAILPOINTS,
    jobs=JOBS,
    workers=["a", "a", "a b", "b a"],
    rebase=[False, True],
)
def resume_all(world, jobs, workers, rebase):
    """Have one or two workers do whatever is ready. Two work on the remote's runs."""
    clones = workers.split()
    flags = ["--rebase"] * rebase + ["--remote", "origin"] * (len(clones) > 1)
    world.at_once(clones, "resume", "--all", "--jobs", str(jobs), *RUNNERS, *flags)
    world.counts["drains by two workers" if clones[1:] else "drains"] += 1


def _call_off_pushes(world):
    for trouble in world.folder.glob("trouble-push-*"):
        trouble.unlink()


@action(_pressure(1.5), place=_places)
def land_dry_run(world, place):
    clone, *remote = place.split()
    before = _everything(world)
    world.foundry(clone, *_words(2, bool(remote)), "--dry-run")
    for was, now in zip(before, _everything(world), strict=True):
        require(was == now, "dry run changed something", f"{was} became {now}")
    world.counts["dry runs"] += 1


def _everything(world):
    """But for what a fetch brings."""
    return (
        world.repos["origin"].git("for-each-ref"),
        *(world.repos[clone].git("for-each-ref", "refs/heads") for clone in CLONES),
        {name: known.run.updated_at for name, known in world.runs.items()},
        (world.folder / "log").stat().st_size,
    )


# Pull requests


@action(
    lambda world: 10 * _is_for_a_forge(world),
    killable=True,
    run=runs(lambda run: run.needs in ("resume", "merge")),
    clone=CLONES,
    flags=["", "--rebase"],
)
def open_or_update_pull_request(world, run, clone, flags):
    command(world, "resume", run, clone, *flags.split())


@action(
    14,
    run=lambda world: [run for run in unlanded(world) if run in world.pull_requests],
    way=list(forge.WAYS),
)
def merge_pull_request(world, run, way):
    forge.merge(world, run, way)


def opening(random):
    """Actions that leave a few runs in the queue, all shared or none."""
    places = random.choice([["a"], ["a shared", "a shared", "b shared"]])
    for _ in range(random.choice([3, 3, 4])):
        yield (
            "line_up",
            {
                "edits": random.choice(STORIES),
                "place": random.choice(places),
                "stacked": random.random() < 0.3,
                "approved": random.random() < 0.85,
            },
        )
