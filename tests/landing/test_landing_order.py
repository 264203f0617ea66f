"""What follows a queue's landings keeps their order, whoever drives it."""

import pytest

from foundry_git import Store
from tests.engine.support import LAND, Driver, check, effect, lines
from tests.helpers import step
from tests.scheduler.queue_support import AGENT, CARRY, TEST, check_main, land, start

DEPLOY = 'test ! -e "$WORLD/break-$GIT_FOUNDRY_RUN" && echo $GIT_FOUNDRY_RUN >> "$WORLD/deployed"'
CI = ("ci",)


@pytest.mark.slow
def test_deploys_and_publications_follow_the_order_of_the_landings(project, world):
    build = check('ls > "$GIT_FOUNDRY_OUT/files"', "build")
    publish = step("publish", "publish", artifact="files", **{"from": "build/files"})
    slow_first = f"test $GIT_FOUNDRY_RUN != a || sleep 0.5; {DEPLOY}"
    project.profile(AGENT, TEST, CARRY, LAND, build, publish, effect(slow_first))
    for name in "abc":
        start(project, name)
    assert land(project) == dict.fromkeys("abc", "succeeded")
    assert lines(world / "deployed") == list("abc")
    with Store.open(project.path) as store:
        assert [one.run for one in store.artifact_history("files")] == list("cba")
    check_main(project, world)


@pytest.mark.slow
def test_another_machine_holds_a_deploy_until_the_earlier_run_has_ended(project, world):
    project.profile(AGENT, TEST, CARRY, LAND, effect(DEPLOY, runner="ci"))
    origin = project.add_origin()
    for name in "abc":
        start(project, name, remote="origin")
    assert project.foundry("land", "--remote", "origin").returncode == 0
    ci = origin.clone("ci", "--depth=1")
    a, b, c = (Driver(ci, name) for name in "abc")
    assert (c.resume(runners=CI).needs, c.status().after) == ("parent", "b")
    assert "for run b, which landed before it, to end" in ci.foundry("status", "c").stdout
    b.cancel()
    assert c.resume(runners=CI).needs == "parent"  # a is still to come
    a.resume(runners=CI)
    assert c.resume(runners=CI).status == "succeeded" and lines(world / "deployed") == ["a", "c"]


@pytest.mark.slow
@pytest.mark.parametrize("main", ["main", "main~"])
def test_a_run_that_was_overtaken_is_reopened_only_on_a_persons_word(project, world, main):
    project.profile(AGENT, TEST, CARRY, LAND, effect(DEPLOY, probe="exit 10"))
    a, _ = start(project, "a"), start(project, "b")
    (world / "break-a").touch()
    assert land(project) == {"a": "STEP_FAILED", "b": "succeeded"}
    (world / "break-a").unlink()
    project.git("reset", "-q", "--hard", main)  # that takes no deploy back
    assert "resume a --out-of-order" in a.refused("GATE_FAILED", a.resume).hint
    assert (a.status().status, lines(world / "deployed")) == ("failed", ["b"])
    project.foundry("resume", "a", "--out-of-order")
    assert lines(world / "deployed") == ["b", "a"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["resolve", "out of order"])
def test_a_deploy_in_doubt_holds_the_later_ones_and_no_landing(project, world, how):
    project.profile(AGENT, TEST, CARRY, LAND, effect(DEPLOY))
    a, b = start(project, "a"), start(project, "b")
    (world / "break-a").touch()
    assert (
        land(project) == {"a": "EFFECT_IN_DOUBT", "b": "waiting"} and (project.path / "b").exists()
    )
    if how == "resolve":
        a.resolve("release", done=True)
        assert land(project) == {"a": "succeeded", "b": "succeeded"}
    else:
        assert "git foundry cancel a" in project.foundry("resume", "b", "--out-of-order").stderr
        assert b.status().status == "succeeded"
    assert lines(world / "deployed") == ["b"]


@pytest.mark.slow
def test_a_run_that_added_no_commit_holds_the_next_deploy_too(project, world):
    project.profile(AGENT, TEST, CARRY, LAND, effect(DEPLOY))
    for name, story in {"a": "touch a", "b": "touch a", "c": "touch c"}.items():
        start(project, name, story)
    (world / "break-b").touch()
    assert land(project) == {"a": "succeeded", "b": "EFFECT_IN_DOUBT", "c": "waiting"}
    assert lines(world / "deployed") == ["a"]
