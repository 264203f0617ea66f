"""What each command costs in connections, and what it takes to keep them few."""

import os
import subprocess
import threading

import pytest

from foundry_git.base import errors
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.scheduler import queue
from tests.helpers import TIMEOUT_S, step
from tests.outside_programs import script
from tests.sharing.support import RUN_REF

WORK = step("work", "work", run='echo hi > "$GIT_FOUNDRY_RUN.txt"')
TEST = step("test", "test", run='eval "${MEANWHILE:-}"')
REVIEW = step("review", "checkpoint", repair="work", carry=True)
LAND = step("land", "land", rebase=True)


class Wire:
    """A stand-in for ssh that notes each connection, and what the server sends over it."""

    def __init__(self, world, home):
        self._calls, self._sent = world.path / "connections", world.path / "sent"
        ssh = script(
            world.path / "ssh",
            '[ "$1" = -G ] && exit 1\nfor command; do :; done\n'
            f'echo "${{command%% *}}" >> {self._calls}\n'
            f'eval "git ${{command#git-}}" | tee -a {self._sent}',
        )
        with (home / ".gitconfig").open("a") as config:
            config.write(f"[core]\nsshCommand = {ssh}\n[ssh]\nvariant = ssh\n")
        world.url = f"forge.invalid:{world.server.path}"
        world.laptop.git("remote", "set-url", "origin", world.url)

    def count(self, clone, *args, status=0):
        return self.during(lambda: clone.foundry(*args, status=status))

    def during(self, action):
        self._calls.write_text("")
        self._sent.write_bytes(b"")
        action()
        return len(self._calls.read_text().split())

    def sent(self):
        return self._sent.read_bytes()


@pytest.fixture
def wire(world, isolated):
    made = Wire(world, isolated)
    world.laptop.profile(WORK, TEST, REVIEW, LAND)
    profiles = (world.laptop.path / ".foundry/profiles.toml").read_text()
    world.laptop.commit({".foundry/profiles.toml": f'shared = "{world.url}"\n{profiles}'})
    world.laptop.git("push", "-qu", "origin", "main")
    world.server.git("update-ref", "refs/pull/1/head", "main")
    world.server.git("config", "receive.hideRefs", "refs/pull")  # as forges do
    return made


def approved(world, *names):
    for name in names:
        world.laptop.call("seal", f"Story {name}", run_id=name)
        world.laptop.accept(name, world.laptop.call("resume", name).request.digest)


def landed(world):
    return world.server.git("log", "--reverse", "--format=%s", "main").splitlines()[3:]


@pytest.mark.slow
def test_a_story_takes_few_connections_and_lists_no_pull_request(world, wire):
    laptop, reviewer = world.laptop, world.clone()

    def count(*args, **options):
        made = wire.count(*args, **options)
        assert b"refs/pull/" not in wire.sent()
        return made

    assert count(laptop, "run", "Fix it", "--id", "fix", status=3) == 6
    assert count(laptop, "run", "With no id", status=3) == 6
    request = laptop.call("get_run", "fix").request.digest
    assert count(reviewer, "reject", "fix", "--request", request, "-m", "Again") == 2
    for command in ("inbox",), ("list",), ("status", "fix"):
        assert count(world.clone(), *command) == count(laptop, *command) == 1
    approved(world, "next")
    request = laptop.call("seal", "Last", run_id="last") and laptop.call("resume", "last").request
    assert count(reviewer, "approve", "last", "--request", request.digest) == 2
    assert count(reviewer, "land", "next") == 3
    assert count(reviewer, "land") == 3
    assert landed(world) == ["Story next", "Last"]


@pytest.mark.slow
def test_once_takes_four_connections_and_then_one(world, wire):
    once = ("once", "migrate", "--", "sh", "-c", 'echo ran >> "$EFFECTS"')
    assert wire.count(world.laptop, *once) == 4
    assert wire.count(world.laptop, *once) == wire.count(world.clone(), *once) == 1
    assert world.effects() == ["ran"]


@pytest.mark.slow
@pytest.mark.parametrize(("atomic", "connections"), [("true", 12), ("false", 32)])
def test_ten_runs_land_in_one_connection_each(world, wire, atomic, connections):
    names = [f"r{number}" for number in range(10)]
    approved(world, *names)
    world.server.git("config", "receive.advertiseAtomic", atomic)
    assert wire.count(world.clone(), "land", "--jobs", "2") == connections
    assert landed(world) == [f"Story {name}" for name in names]
    assert {world.events(name)[-2]["type"] for name in names} == {"run.finished"}


@pytest.mark.slow
def test_the_ends_of_runs_that_were_slow_to_finish_go_in_one_push(world, wire, monkeypatch):
    names, after_landing = ["a", "b", "c"], queue._after_landing
    all_landed = threading.Barrier(len(names), timeout=TIMEOUT_S)

    def finish_late(*args):
        all_landed.wait()
        return after_landing(*args)

    approved(world, *names)
    monkeypatch.setattr(queue, "_after_landing", finish_late)
    clone = world.clone()
    assert wire.during(lambda: clone.call("land", jobs=3)) == len(names) + 2
    assert {world.events(name)[-2]["type"] for name in names} == {"run.finished"}


@pytest.mark.slow
@pytest.mark.parametrize("atomic", ["true", "false"])
def test_main_does_not_move_if_the_run_was_cancelled_just_before(world, wire, network, atomic):
    approved(world, "fix")
    world.server.git("config", "receive.advertiseAtomic", atomic)
    other = world.clone()
    with network.before_push(1, f"cd {other.path} && git foundry cancel fix"):
        [told] = world.laptop.json("land", "fix", status=None)
    assert "another clone got there first; cancelled" in told["error"]["message"]
    assert landed(world) == []


@pytest.mark.slow
def test_a_hotfix_that_is_pushed_during_the_queues_test_is_landed_on(world, wire, monkeypatch):
    approved(world, "first", "second")
    other = world.clone()
    world.laptop.call("land", ["first"])
    hotfix = "git pull -q && git commit -q --allow-empty -m Hotfix && git push -q"
    monkeypatch.setenv("MEANWHILE", f'mkdir "$EFFECTS.done" || exit 0; cd {other.path}; {hotfix}')
    world.laptop.call("land")
    assert landed(world) == ["Story first", "Hotfix", "Story second"]


@pytest.mark.slow
def test_the_next_land_sends_the_end_that_a_kill_kept_back(world, wire):
    approved(world, "fix")
    killed = {"GIT_FOUNDRY_FAILPOINT": "push.before:2:kill"}
    world.laptop.foundry("land", env=killed, status=-9)
    assert (landed(world), world.events()[-1]["type"]) == (["Story fix"], "effect.reserved")
    world.laptop.foundry("land")
    assert world.tip() == world.laptop.git("rev-parse", RUN_REF)
    assert world.events()[-2]["type"] == "run.finished"


@pytest.mark.slow
def test_the_end_of_a_deploy_is_not_kept_back_for_the_next_runs_push(world, monkeypatch):
    world.profile(WORK, TEST, REVIEW, LAND, step("deploy", "effect", run="true"))
    for name in ("first", "second"):
        world.laptop.accept(name, world.shared(run=name).request.digest)
    last = f"git -C {world.server.path} show refs/foundry/runs/first:events.jsonl"
    monkeypatch.setenv("MEANWHILE", f'{last} | grep -c run.finished >> "$EFFECTS" || true')
    world.laptop.call("land", jobs=1)
    assert world.effects() == ["1"]


@pytest.mark.slow
def test_what_was_known_before_a_test_that_led_to_no_landing_is_asked_again(
    world, wire, monkeypatch
):
    approved(world, "fix")
    world.push_to_main({"moved": "x\n"})
    other = world.clone()
    seal = f"cd {other.path}; git foundry seal Later --id later"
    monkeypatch.setenv("MEANWHILE", f'[ "$GIT_FOUNDRY_RUN" = later ] || {{ {seal}; false; }}')
    assert list(world.laptop.call("resume_all")) == ["fix", "later"]


@pytest.mark.slow
def test_a_decision_that_was_not_pushed_is_named_as_unseen(world, wire, network):
    world.laptop.call("seal", "Fix it", run_id="fix")
    request = world.laptop.call("resume", "fix").request.digest
    with network.failing("push", 1), pytest.raises(errors.RemoteUnavailable):
        world.laptop.accept("fix", request)
    assert "git foundry share fix" in world.laptop.foundry("inbox").stderr


def test_a_list_of_another_remote_leaves_plain_commands_as_they_were(world):
    world.approved(WORK, REVIEW, LAND)
    other = world.clone()
    assert [run.id for run in other.call("list_runs", remote="origin")] == ["fix"]
    assert other.call("list_runs") == list(other.call("land")) == []


def test_a_fetch_takes_just_the_refs_that_it_names_and_prunes_no_tag(world):
    laptop, tip = world.laptop, world.profile(WORK)
    laptop.git("push", "-q", "origin", "main:main-old", "main:maint")
    laptop.git("tag", "mine")
    laptop.git("config", "fetch.pruneTags", "true")
    remote = Remote(Repo(laptop.path), "origin")
    assert remote.look("refs/heads/main", "refs/heads/absent") == {"refs/heads/main": tip}
    kept = laptop.git("for-each-ref", "--format=%(refname)", "refs/foundry", "refs/tags")
    assert kept.split() == ["refs/foundry/remotes/origin/heads/main", "refs/tags/mine"]


def test_the_copy_of_a_deleted_branch_does_not_keep_one_with_a_clashing_name_away(world):
    tip, remote = world.profile(WORK), Remote(Repo(world.laptop.path), "origin")
    for names in (["release"], ["release/1", "release/2"], ["release"]):
        for name in names:
            world.server.git("branch", name, "main")
            assert remote.fetch_branch(name) == tip
        world.server.git("branch", "-D", *names)


@pytest.mark.parametrize("protocol", ["0", "2"])
@pytest.mark.parametrize("name", ["trunk", "主線"])
def test_the_default_branch_is_the_remotes_word_whatever_the_clone_believes(world, name, protocol):
    world.profile(WORK)
    world.laptop.git("config", "protocol.version", protocol)
    world.server.git("branch", name, "main")
    world.server.git("symbolic-ref", "HEAD", f"refs/heads/{name}")
    assert Remote(Repo(world.laptop.path), "origin").default_branch() == name


@pytest.mark.slow
def test_the_local_branch_follows_a_landing_unless_that_would_disturb_an_edit(world, wire):
    laptop = world.laptop
    approved(world, "first", "second")
    laptop.call("land", ["first"])
    assert laptop.git("rev-parse", "main") == (first := world.tip("main"))
    assert laptop.git("status", "--porcelain") == ""
    (laptop.path / "second.txt").write_text("mine\n")
    assert "stays behind" in laptop.foundry("land").stderr
    assert laptop.git("rev-parse", "main") == first != world.tip("main")
    assert (laptop.path / "second.txt").read_text() == "mine\n"


@pytest.mark.slow
@pytest.mark.parametrize("checked_out", ["main", "other"])
def test_an_unshared_run_does_not_make_a_branch_diverge_from_its_upstream(world, checked_out):
    laptop = world.laptop
    world.profile(WORK, REVIEW, LAND)
    laptop.git("branch", "--set-upstream-to=origin/main")
    laptop.call("seal", "Fix it", run_id="fix")
    request = laptop.call("resume", "fix").request.digest
    laptop.foundry("approve", "fix", "--request", request)
    hotfix = world.push_to_main({"hotfix": "x\n"})
    laptop.git("fetch", "-q")
    laptop.git("checkout", "-qB", checked_out)
    [error] = laptop.json("land", status=None)
    assert error["error"]["code"] == "REF_CONFLICT"
    hint = error["error"]["hint"]
    done = subprocess.run(hint, shell=True, cwd=laptop.path, env=os.environ, capture_output=True)
    assert b"nothing was pushed" in done.stderr
    assert laptop.git("rev-parse", "main~") == hotfix == world.tip("main")


@pytest.mark.slow
@pytest.mark.parametrize("depth", [(), ("--depth=1",)])
def test_an_environment_costs_a_run_at_most_two_more_connections(world, wire, depth):
    def cost(name, **keys):
        profile = f"generation = 2\nshared = '{world.url}'\n[profiles.default]\nsteps = [\n"
        more = "".join(f", {key} = '{value}'" for key, value in keys.items())
        profile += f"{{ name = 'deploy', kind = 'effect', run = 'true'{more} }},\n"
        profile += f"{{ name = 'health', kind = 'test', run = 'true'{more} }}]\n# {name}"
        world.laptop.commit({".foundry/profiles.toml": profile})
        world.laptop.git("push", "-q", "origin", "main")
        world.laptop.call("seal", "Ship", run_id=name)
        return wire.count(world.clone(*depth), "resume", name)

    plain = cost("plain")
    first, second = cost("first", environment="live"), cost("second", environment="live")
    # The first record starts from the archive too, which a shallow clone fetches by itself.
    assert first <= plain + 2 + bool(depth)
    assert second <= plain + 2
    assert wire.count(world.clone(*depth), "environments") == 1


@pytest.mark.slow
def test_so_does_the_one_after_landing_though_others_have_pushed(world, wire):
    def cost(name):
        world.push_to_main({name: "by hand"})
        approved(world, name)
        return wire.count(world.clone(), "land", name)

    text = (world.laptop.path / ".foundry/profiles.toml").read_text()
    text += "\n[[profiles.default.steps]]\nname = 'deploy'\nkind = 'effect'\nrun = 'true'\n"
    plain = cost("plain")
    world.laptop.git("pull", "-q")
    world.laptop.commit({".foundry/profiles.toml": text})
    world.laptop.git("push", "-q", "origin", "main")
    # Any effect takes two: for its reservation, and for the gate after it.
    assert max(cost("first"), cost("second")) <= plain + 2 + 2


def test_a_shallow_clone_takes_no_archive_though_its_first_fetch_makes_it_whole(world):
    world.laptop.profile(WORK)
    world.laptop.git("push", "-q", "origin", "main")
    world.laptop.foundry("run", "Old", "--id", "old", "--remote", "origin")
    world.laptop.foundry("archive", "old")
    job, reader = world.clone("--depth=1"), world.clone("--depth=1")
    job.foundry("resume", "--all", "--remote", "origin")
    assert job.git("rev-parse", "--is-shallow-repository") == "false"
    assert not job.git("for-each-ref", "refs/foundry/remotes/origin/archive")
    assert "old" in reader.foundry("list", "--archived", "--remote", "origin").stdout
