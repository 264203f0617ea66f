"""Parameters, keys of `once`, and a move to another host."""

from tests.helpers import Project
from tests.stateful import keys, profiles
from tests.stateful.actions import MOST_FORKS, action, command
from tests.stateful.repositories import CLONES
from tests.stateful.violation import require

KEY_FAILPOINTS = [f"*:{n}" for n in range(20, 75)]
KEY_TROUBLES = [None, None, "once-fails-before", "once-fails-after"]


@action(0)
def work_as_a_team(world):
    """From now on people commit `shared`, use keys of `once`, and may move to another host."""
    world.is_team = True
    _point_key_at_origin(world)


def _point_key_at_origin(world):
    """`shared` names a link, which follows a move with no commit."""
    (world.folder / "team").unlink(missing_ok=True)
    (world.folder / "team").symlink_to(world.repos["origin"].path)


def flavoured(world):
    return [name for name, known in world.runs.items() if known.run.params]


def _other_flavour(world, run):
    return "flavour=" + ("y" if world.oracle.flavours[run] == "x" else "x")


@action(
    lambda world: 5 * (world.forked < MOST_FORKS),
    killable=True,
    run=flavoured,
    clone=CLONES,
    flags=["--replace", "--replace --repeat-effects"],
)
def fork_with_another_value(world, run, clone, flags):
    command(world, "fork", run, clone, *flags.split(), "--param", _other_flavour(world, run))


@action(2, run=lambda world: [run for run in flavoured(world) if run in world.starts])
def start_again_with_another_value(world, run):
    clone, *args = world.starts[run]
    if profiles.has_flavours(world.folder / clone):
        outcome = world.foundry(clone, *args, "--param", _other_flavour(world, run))
        require(outcome.code != "ok", "joined a run with another value", run)
        world.counts["other values refused"] += outcome.code == "RUN_EXISTS"


@action(
    lambda world: 9 * world.is_team,
    killable=KEY_FAILPOINTS,
    key=keys.KEYS,
    clones=["a", "b", "a b", "b a", "a a"],
    mishap=KEY_TROUBLES,
)
def call_once(world, key, clones, mishap):
    if mishap:
        (world.folder / f"trouble-{mishap}").touch()
    keys.call(world, clones.split(), key)


@action(3, key=lambda world: sorted(world.keys), clone=CLONES)
def settle_key(world, key, clone):
    keys.settle(world, clone, key)


@action(
    lambda world: 4 * (world.is_team and not world.counts["moves"] and world.can_edit()),
    killable=[f"push.*:{n}" for n in range(1, 9)],
    clone=CLONES,
)
def move_host(world, clone):
    """The other clone hears of it late, and first tries a key on the old host."""
    new = Project(world.folder / "new-host")
    if not new.path.exists():
        world.repos["origin"].git("init", "-q", "--bare", "--template=", new.path)
    words = ("share", "--moved-from", "origin", "--remote", "new")
    world.repos[clone].git("remote", "add", "new", new.path)
    outcome = world.foundry(clone, *words)
    if outcome.code == "killed":
        outcome = world.foundry(clone, *words)
    world.repos[clone].git("remote", "remove", "new")
    if outcome.code == "LEASE_HELD" and "nothing was changed" in outcome.message:
        return
    require(outcome.code == "ok", "not moved", outcome.message)
    stale = keys.call(world, [next(other for other in CLONES if other != clone)], "plain")
    is_from_archive = stale.code == "ok" and stale.result["archived"] and not stale.result["ran"]
    is_refused = stale.code == "REMOTE_MISMATCH"
    require(is_refused or is_from_archive, "the old host still decides", stale.code)
    world.repos["origin"].git("push", "-q", new.path, "refs/heads/*:refs/heads/*")
    world.repos["origin"] = new
    _point_key_at_origin(world)
    (world.folder / "has-moved").touch()
    for name in CLONES:
        world.repos[name].git("remote", "set-url", "origin", new.path)
        world.foundry(name, "fetch")
    world.counts["moves"] += 1
