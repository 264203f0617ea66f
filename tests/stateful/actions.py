"""What people and accidents do.

An action is a function of the world and of JSON values, so that a history can be printed and
replayed. Its decorator gives its weight in the present state, and the choices for each argument.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from tests.helpers import Project
from tests.stateful import hints, profiles
from tests.stateful.hand_edits import Edit
from tests.stateful.repositories import CLONES, FILES

MOST_RUNS = 3
MOST_FORKS = 2
FAILPOINTS = [
    *(f"*:{n}" for n in range(1, 40, 2)),
    *(f"ledger.{when}:{n}" for when in ("before", "committed") for n in range(1, 8)),
    *(f"{name}:{n}" for name in ("ref.before", "ref.moved", "push.*") for n in range(1, 5)),
    *(f"{name}.*:{n}" for name in ("checkout", "worktree") for n in range(1, 4)),
    "edit.*:1",
]
STORIES = [
    "a.txt:title a.txt:end b.txt:end",
    "a.txt:title b.txt:title",
    "a.txt:end b.txt:end",
    "b.txt:title b.txt:end a.txt:bug",
    "new.txt:end",
]
TROUBLES = [
    "agent-crashes",
    "agent-asks",
    "agent-touches-protected",
    "agent-insists-on-protected",
    "agent-leaves-marks",
    "agent-leaves-marks",
    "test-flakes",
    "effect-fails-before",
    "effect-fails-after",
]


class Action(NamedTuple):
    perform: Callable
    weight: Callable
    choices: dict
    failpoints: list


ACTIONS = {}


def action(weight, *, killable=False, **choices):
    """A choice is a list, or a function from the world to one. An empty one rules it out.

    `killable` may be a list of the failpoints that suit the action.
    """
    failpoints = FAILPOINTS if killable is True else killable or []

    def register(perform):
        weigh = weight if callable(weight) else lambda world: weight
        ACTIONS[perform.__name__] = Action(perform, weigh, choices, failpoints)
        return perform

    return register


def choose(world, random):
    """The next action, as its name and its arguments."""
    possible = {}
    for name, one in ACTIONS.items():
        choices = {key: of(world) if callable(of) else of for key, of in one.choices.items()}
        if all(choices.values()):
            possible[name] = choices
    (name,) = random.choices(list(possible), [ACTIONS[name].weight(world) for name in possible])
    arguments = {key: random.choice(values) for key, values in possible[name].items()}
    if ACTIONS[name].failpoints and random.random() < 0.25:
        arguments["kill"] = random.choice(ACTIONS[name].failpoints)
    return name, arguments


def perform(world, name, arguments):
    arguments = dict(arguments)
    world.failpoint = arguments.pop("kill", None)
    if "run" not in arguments or arguments["run"] in world.runs:  # a shortened history may lack it
        ACTIONS[name].perform(world, **arguments)
    world.failpoint = None
    for run in world.open_runs():
        if world.runs[run.id].home == "b" and not run.shared_through:  # it was killed before that
            world.foundry("b", "share", run.id)
    world.sync()
    world.check_stores()


def runs(condition=lambda run: True):
    return lambda world: [run.id for run in world.open_runs() if condition(run)]


def behind(world):
    """The runs that main has moved away from."""
    tip = world.tip("a")
    return [run.id for run in world.open_runs() if run.base != tip and run.id not in world.landings]


def exposed(weight):
    """Moving main matters most under a run that is still on its tip."""

    def weigh(world):
        to_land = {run.id for run in world.open_runs()} - world.landings.keys()
        return world.can_edit() * weight * (1 if to_land - set(behind(world)) else 0.15)

    return weigh


def command(world, verb, run, clone, *flags):
    if not world.runs[run].run.shared_through:
        return world.decide(world.runs[run].home, verb, run, *flags)
    return world.decide(clone, verb, run, *flags, *world.naming_origin(clone))


# Runs


@action(
    lambda world: (world.started < MOST_RUNS) * (1 if world.open_runs() else 40),
    killable=True,
    edits=STORIES,
    verb=["run", "run", "run", "seal"],
    place=["a"] * 8 + ["a shared", "b shared"],
    source=["agent"] * 8 + ["main", "main~"],
    mishap=[None] * 14 + ["agent-asks", *TROUBLES[:4]],
)
def start(world, edits, verb, place, source="agent", mishap=None, flags=()):
    """From a story, or from a person's branch that starts at `source`."""
    world.started += 1
    clone, *shared = place.split()
    if clone == "b" and world.can_edit("b"):
        world.pull("b")
    story = f"s{world.started} {edits.replace('new', f's{world.started}')}"
    where = world.naming_origin(clone) if shared else ["--local"] * world.is_team
    run, flags = f"r{world.started}", [*flags, *where]
    world.oracle.stories[run] = f"s{world.started}"
    if source == "agent" and '"work"' not in (world.folder / clone / profiles.PATH).read_text():
        source = "main"
    if source != "agent":
        world.oracle.unscripted.add(world.oracle.stories[run])
        flags += ["--from", _branch(world, clone, run, story, source)]
    if mishap:
        trouble(world, mishap)
    world.starts[run] = clone, verb, story, "--id", run, *flags
    if world.started % 2 and profiles.has_flavours(world.folder / clone):
        world.oracle.flavours[run] = "y"
        flags += ["--param", "flavour=y"]
    world.foundry(clone, verb, story, "--id", run, *flags)


def _branch(world, clone, run, story, start):
    name, edits = story.split(" ", 1)
    edit = Edit(world.folder / name)
    world.repos[clone].git("worktree", "add", "-q", "-b", name, edit.folder, start)
    edit.write(edits, f"{name}-branch")
    Project(edit.folder).git("add", ".")
    Project(edit.folder).git("commit", "-q", "--no-gpg-sign", "-m", f"Write {name} by hand")
    world.oracle.finished[run] |= edit.added
    world.oracle.remove(run, edit.removed)
    return name


@action(
    5,
    killable=True,
    run=runs(lambda run: not run.request),
    clone=CLONES,
    flags=["", "--runner default --runner ci", "--runner default --runner ci --takeover"],
)
def resume(world, run, clone, flags):
    command(world, "resume", run, clone, *flags.split())


@action(6, killable=True, run=behind, clone=CLONES, flags=["", "--runner default --runner ci"])
def resume_with_rebase(world, run, clone, flags):
    command(world, "resume", run, clone, "--rebase", *flags.split())


@action(2, killable=True, run=behind, clone=CLONES)
def rebase(world, run, clone):
    command(world, "rebase", run, clone)


@action(6, killable=True, run=runs(lambda run: run.request), clone=CLONES, sign=[True, False])
def approve(world, run, clone, sign):
    """As the person of that clone, who may have signed already."""
    if request := world.runs[run].run.request:
        world.signer = clone
        command(world, "approve", run, clone, "--request", request.digest, *["--sign"] * sign)


@action(1, killable=True, run=runs(lambda run: run.request), clone=CLONES)
def reject(world, run, clone):
    if request := world.runs[run].run.request:
        command(world, "reject", run, clone, "--request", request.digest, "-m", "More, please")


@action(4, killable=True, run=runs(lambda run: run.needs == "decision"), clone=CLONES)
def retry_effect(world, run, clone):
    """Whether or not it happened."""
    for key in world.runs[run].run.in_doubt[:1]:
        command(world, "resolve", run, clone, key, "--retry")


@action(0.6, killable=True, run=runs(lambda run: not run.shared_through))
def share(world, run):
    world.foundry(world.runs[run].home, "share", run)


@action(2, killable=True, run=runs(lambda run: run.next))
def follow_hint(world, run):
    if world.runs[run].run.next:
        hints.follow(world, run)


# Changing a run's course


def unlanded(world):
    return [run.id for run in world.open_runs() if run.id not in world.landings]


def edited(world):
    """The checkouts that have something to take, as "RUN CLONE"."""
    changed = (key for key, edit in world.checkouts.items() if edit.added or edit.removed)
    return [f"{run} {clone}" for run, clone in changed if run in unlanded(world)]


@action(
    4,
    killable=True,
    run=runs(lambda run: run.question or run.status == "failed"),
    clone=CLONES,
    flags=["", "--resume"],
)
def reply(world, run, clone, flags):
    command(world, "reply", run, clone, "-m", "Go on", *flags.split())


@action(
    2.5,
    killable=True,
    run=unlanded,
    clone=CLONES,
    edits=["a.txt:title", "a.txt:end", "b.txt:end", "c.txt:title", "c.txt:end"],
    mend=[True, True, False],
)
def edit_by_hand(world, run, clone, edits, mend):
    clone = clone if world.runs[run].run.shared_through else world.runs[run].home
    if command(world, "checkout", run, clone).code == "ok":
        world.edits += 1
        edit = world.checkouts[run, clone]
        if mend:
            edit.mend()
        edit.write(edits, f"{world.oracle.stories[run]}-hand-{world.edits}")


@action(7, killable=True, checkout=edited, flags=["", "--resume"])
def amend_run(world, checkout, flags):
    run, clone = checkout.split()
    if (run, clone) in world.checkouts:
        command(world, "amend", run, clone, *flags.split())


@action(0.6, killable=True, run=unlanded, clone=CLONES)
def reword(world, run, clone):
    world.edits += 1
    command(world, "amend", run, clone, "-m", f"Say it better ({world.edits})")


@action(
    lambda world: 1.8 * (world.forked < MOST_FORKS),
    killable=True,
    run=lambda world: list(world.runs),
    clone=CLONES,
    flags=["", "--replace", "--replace", "--repeat-effects", "--replace --repeat-effects"],
    step=[None] * 6 + [0, 1, 2, 3],
)
def fork(world, run, clone, flags, step):
    """`step` counts the run's steps."""
    steps = world.runs[run].run.steps
    back = [] if step is None else ["--step", steps[step % len(steps)].name]
    command(world, "fork", run, clone, *flags.split(), *back)


@action(0)
def sign_landings(world):
    """Only at the start of a history, so that every landing must be signed."""
    world.oracle.signs_landings = True
    for clone in CLONES:
        world.repos[clone].git("config", "commit.gpgsign", "true")


@action(0)
def isolate(world, level, teardown):
    """For each profile that is set from now on."""
    world.profile_keys = profiles.isolated(level, world.folder)
    world.profile_keys |= {"teardown": "touch litter"} if teardown else {}


@action(lambda world: 0.3 * bool(world.profile_keys), clone=list(CLONES))
def prune(world, clone):
    world.foundry(clone, "prune")


# Main


def _commit(world, files, *flags):
    clone = world.repos["a"]
    world.edits += 1
    clone.write(files)
    clone.git("add", "--", *files)
    clone.git("commit", "-q", "--allow-empty", "--no-gpg-sign", "-m", f"Edit {world.edits}", *flags)


def _edited(world, file, where):
    lines = (world.folder / "a" / file).read_text().splitlines()
    stamp = f"person-{world.edits}"
    if where == "title":
        lines[0] = f"title-{stamp}"
    elif where == "middle":
        lines[4] = f"line-{stamp}"
    else:
        lines.append(f"line-{stamp}")
    return {file: "\n".join(lines) + "\n"}


@action(exposed(10), file=["a.txt", *FILES], where=["title", "title", "middle", "end"])
def commit(world, file, where):
    _commit(world, _edited(world, file, where))


@action(exposed(1.5), file=FILES, where=["title", "middle", "end"])
def amend(world, file, where):
    _commit(world, _edited(world, file, where), "--amend")


@action(exposed(1))
def reset(world):
    """Drop main's last commit, unless that is the one with the first profile."""
    if int(world.repos["a"].git("rev-list", "--count", "main")) > 2:
        world.repos["a"].git("reset", "-q", "--hard", "HEAD~")


@action(exposed(0.4), profile=list(profiles.PROFILES))
def set_profile(world, profile):
    shared = world.folder / "team" if world.is_team else None
    text = profiles.toml(
        profile, f"v{world.edits}", world.profile_keys, hazards=world.has_hazards, shared=shared
    )
    _commit(world, {profiles.PATH: text})


@action(exposed(2.5))
def change_test(world):
    text = (world.folder / "a" / profiles.PATH).read_text()
    _commit(world, {profiles.PATH: re.sub(r" [\w-]+-v", rf"\g<0>{world.edits}.", text)})


# Accidents


@action(lambda world: 0.8 * bool(world.runs) * world.can_edit(), repo=["a", "a", "b", "origin"])
def gc(world, repo):
    world.collect_garbage(repo)


@action(1.5, what=TROUBLES)
def trouble(world, what):
    """The next step that can go wrong in this way does."""
    (world.folder / f"trouble-{what}").touch()
