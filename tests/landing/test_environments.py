"""One run at a time in an environment, and never an older commit, in one clone."""

import json

import pytest

from foundry_git import Store
from foundry_git.git.objects import Objects
from tests.engine.support import LAND, REVIEW, Driver, check, effect, lines
from tests.helpers import step
from tests.scheduler.queue_support import AGENT, CARRY, TEST, check_main, land, start

pytestmark = pytest.mark.slow

DEPLOY = 'test ! -e "$WORLD/break-$GIT_FOUNDRY_RUN" && echo $GIT_FOUNDRY_RUN >> "$WORLD/deployed"'
PROBE = 'grep -qsx $GIT_FOUNDRY_RUN "$WORLD/deployed" || exit 10'
REBASING = step("land", "land", rebase=True)
RECORD = "refs/foundry/environments/main.record"
BOTH = ("default", "ci")


def call(project, method, *args, **keys):
    with Store.open(project.path) as store:
        return getattr(store, method)(*args, **keys)


def story(project, name="main"):
    return [(one.run, one.outcome) for one in call(project, "environments", name)]


def started(project, *names):
    """Start runs with no land step, each on a commit of its own, and drive none."""
    for name in names:
        project.commit({name: name})
        Driver(project, name).seal()
    return [Driver(project, name) for name in names]


def test_deploys_and_publications_follow_the_order_of_the_landings(project, world):
    build = check('ls > "$GIT_FOUNDRY_OUT/files"', "build")
    publish = step("publish", "publish", artifact="files", **{"from": "build/files"})
    project.profile(AGENT, TEST, CARRY, LAND, build, publish, effect(DEPLOY))
    for name in "abc":
        start(project, name)
    assert land(project) == dict.fromkeys("abc", "succeeded")
    assert lines(world / "deployed") == list("abc")
    assert [one.run for one in call(project, "artifact_history", "files")] == list("cba")
    assert story(project) == [(name, "succeeded") for name in "cba"]
    check_main(project, world)


def test_the_older_commit_goes_first_however_each_run_landed(project, world):
    project.profile(AGENT, REBASING, effect(DEPLOY, runner="ci"))
    a, b, c = (Driver(project, name) for name in "abc")
    for run in c, b, a:
        run.seal(f"touch {run.id}")
    for run in a, b, c:
        run.resume()
    assert (c.resume(runners=BOTH).needs, c.status().after) == ("environment", "b")
    said = project.foundry("resume", "c", "--runner", "ci", status=3).stdout
    assert said.splitlines() == [
        "c: waiting for run b to take its older commit through main",
        "look: git foundry status b",
        "next: git foundry resume c --runner ci",
    ]
    assert len(c.events("lease.acquired")) == 2  # looking again wrote nothing
    assert call(project, "inbox") == []
    call(project, "resume_all", runners=BOTH)
    assert lines(world / "deployed") == list("abc")


def test_a_run_that_needs_a_person_is_overtaken_and_blocks_nobody(project, world):
    project.profile(AGENT, REBASING, REVIEW, effect(DEPLOY))
    a, b, c = (start(project, name, approve=False) for name in "abc")
    c.approve()
    assert c.resume().status == "succeeded"
    for run in a, b:
        run.approve()
        assert f"resume {run.id} --out-of-order" in run.refused("GATE_FAILED", run.resume).hint
    assert (a.status().status, a.status().next) == ("blocked", "git foundry cancel a")
    project.foundry("resume", "a", "--out-of-order")
    b.refused("GATE_FAILED", b.resume)  # going back to a has let in nothing older than c
    assert lines(world / "deployed") == ["c", "a"]
    assert [bool(one.out_of_order_by) for one in call(project, "environments", "main")] == [1, 0]


@pytest.mark.parametrize("then", ["reset", "archive", "forget", "lose", "archive, lose", "rebuild"])
def test_a_failed_run_does_not_follow_a_newer_one(project, world, then):
    project.profile(AGENT, TEST, CARRY, LAND, effect(DEPLOY, probe=PROBE))
    a, _ = start(project, "a"), start(project, "b")
    (world / "break-a").touch()
    assert land(project) == {"a": "STEP_FAILED", "b": "succeeded"}
    (world / "break-a").unlink()
    if then == "reset":
        project.git("reset", "-q", "--hard", "main~")  # that takes no deploy back
    if "archive" in then:
        project.foundry("archive", "b")
    if then == "forget":
        project.foundry("forget", "b", "--yes")
    if "lose" in then:  # as in a store from before there were records
        project.git("update-ref", "-d", RECORD)
    if then == "rebuild":
        project.foundry("rebuild", "--from-refs")
    assert story(project) == [("b", "succeeded"), ("a", "failed")]
    a.refused("GATE_FAILED", a.resume)
    a.resume(out_of_order=True)
    assert lines(world / "deployed") == ["b", "a"]
    assert story(project) == [("a", "succeeded"), ("b", "succeeded"), ("a", "failed")]
    assert call(project, "fsck").problems == []


def test_a_doubt_keeps_the_environment_from_everyone_until_it_is_resolved(project, world):
    project.profile(AGENT, TEST, CARRY, LAND, effect(DEPLOY))
    a, b = start(project, "a"), start(project, "b")
    (world / "break-a").touch()
    assert land(project) == {"a": "EFFECT_IN_DOUBT", "b": "waiting"}
    a.cancel()
    assert b.resume(out_of_order=True).why == "waiting for run a to leave main"
    assert project.json("environments")[0]["holder"] == "a"
    events = b.events()
    assert land(project) == {"b": "waiting"}
    assert b.events() == events
    a.resolve("release", done=False)
    assert b.status().needs == "resume"
    assert land(project) == {"b": "succeeded"}
    assert story(project) == [("b", "succeeded"), ("a", "cancelled")]


def test_watch_carries_a_run_on_once_the_holder_has_left(project, world):
    deploy = effect(DEPLOY, environment="live")
    project.profile(deploy, REVIEW | {"environment": "live"})
    a, b = started(project, "a", "b")
    assert [a.resume().needs, b.resume().needs] == ["approval", "environment"]
    with project.start("resume", "--all", "--watch", "--json") as watcher:
        a.approve()
        next(line for line in watcher.stdout if json.loads(line)["id"] == "b")
        watcher.terminate()
        assert watcher.wait() == 130
    assert (b.status().needs, lines(world / "deployed")) == ("approval", ["a", "b"])
    assert call(project, "environments", "live")[1].approvers == (
        a.events("checkpoint.approved")[0]["data"]["by"],
    )


def test_an_effect_and_its_probe_are_told_the_environment_and_what_passed_there(project, world):
    told = 'echo "$GIT_FOUNDRY_ENVIRONMENT:$GIT_FOUNDRY_PREVIOUS" >> "$WORLD/told"'
    deploy = effect(told, environment="live-{region}", probe=f"{told}; exit 10")
    health = check('test ! -e "$WORLD/sick"', environment="live-{region}")
    project.profile(deploy, health, params={"region": {"default": "eu"}})
    a, b, c = started(project, "a", "b", "c")
    first = a.resume().base
    (world / "sick").touch()
    b.refused("STEP_FAILED", b.resume)
    [there] = call(project, "environments")
    assert (there.commit, there.run, there.last.run, there.last.outcome) == (
        first,
        "a",
        "b",
        "failed",
    )
    assert project.foundry("environments").stdout.split()[-4:] == ["a", "then", "b:", "failed"]
    (world / "sick").unlink()
    c.resume()
    assert lines(world / "told") == ["live-eu:"] * 2 + [f"live-eu:{first}"] * 4
    assert len(project.json("environments", "live-eu", "--since", "1h")) == 3
    assert project.json("environments", "--since", "2999-01-01") == []
    assert project.json("environments", "live") == []
    assert project.error("environments", "../x")["code"] == "USAGE"


def test_a_run_that_only_finishes_its_checks_does_not_claim_to_be_there(project, world):
    health = check('test ! -e "$WORLD/sick"', environment="live")
    project.profile(effect(DEPLOY, environment="live"), health)
    a, b = started(project, "a", "b")
    (world / "sick").touch()
    a.refused("STEP_FAILED", a.resume)
    (world / "sick").unlink()
    b.resume()
    assert a.resume(out_of_order=True).status == "succeeded"
    assert lines(world / "deployed") == ["a", "b"]
    assert call(project, "environments")[0].run == "b"
    assert call(project, "fsck").problems == []


def test_a_hotfix_on_another_line_takes_a_persons_word(project, world):
    project.profile(effect(DEPLOY, environment="live"))
    project.git("branch", "old")
    [new] = started(project, "new")
    project.git("checkout", "-q", "old")
    [hotfix] = started(project, "hotfix")
    new.resume()
    hotfix.refused("GATE_FAILED", hotfix.resume)
    assert hotfix.resume(out_of_order=True).status == "succeeded"
    assert started(project, "next")[0].resume().status == "succeeded"


def test_a_span_is_checked_before_a_run_starts(project):
    project.profile(check(environment="{where}"), LAND, params={"where": {"default": "live"}})
    assert project.error("run", "Ship")["code"] == "CONFIG_INVALID"
    project.profile(check(environment="{where}"), params={"where": {}})
    assert project.error("run", "Ship", "--param", "where=../x")["code"] == "USAGE"
    assert call(project, "list_runs") == []


@pytest.mark.parametrize("point", ["before:1", "after:1", "before:2", "after:2"])
def test_a_kill_at_either_write_loses_nothing_and_lets_nobody_in(project, world, point):
    project.profile(effect(DEPLOY, environment="live"))
    a, b = started(project, "a", "b")
    killed = {"GIT_FOUNDRY_FAILPOINT": f"environment.{point}:kill"}
    project.foundry("resume", "a", env=killed, status=-9)
    if point == "after:1":
        assert b.resume().after == "a"
    if point != "before:2":
        a.resume()
    else:
        project.foundry("forget", "a", "--yes")  # only its events said how it left
    b.resume()
    assert lines(world / "deployed") == ["a", "b"]
    assert story(project, "live") == [("b", "succeeded"), ("a", "succeeded")]
    assert call(project, "fsck").problems == []


def test_reading_an_environment_does_not_grow_with_its_history(project, world, monkeypatch):
    project.profile(effect("true", environment="live"))
    reads, counts = [], []
    for method in "read", "commit", "entries":
        real = getattr(Objects, method)
        monkeypatch.setattr(
            Objects, method, lambda *args, real=real: reads.append(1) or real(*args)
        )
    for number in range(6):
        [run] = started(project, f"r{number}")
        reads.clear()
        run.resume()
        call(project, "environments")
        counts.append(len(reads))
    assert counts[2] == counts[5] > 0
