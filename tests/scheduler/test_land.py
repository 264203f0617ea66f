"""The queue lands approved runs in order, each on the tree that it was tested on."""

import signal

import pytest

from tests.engine.support import LAND, REVIEW, check, effect, lines, work
from tests.helpers import wait_for
from tests.scheduler.queue_support import (
    AGENT,
    CARRY,
    NUMBERS,
    TEST,
    TESTED,
    check_main,
    land,
    landed,
    start,
)

DONE = "succeeded"
A_WAITS_FOR_B = """test "$GIT_FOUNDRY_RUN$GIT_FOUNDRY_ATTEMPT" != a2 ||
    until test -e "$WORLD/b"; do sleep 0.02; done"""
#: While $WORLD/hold-RUN exists, that run's test waits.
HOLDS = check(
    'touch "$WORLD/at-$GIT_FOUNDRY_RUN"; while test -e "$WORLD/hold-$GIT_FOUNDRY_RUN"; '
    f"do sleep 0.02; done; {TESTED}",
    repair="work",
)


@pytest.fixture(autouse=True)
def numbered(project, world):
    project.commit({"app.txt": NUMBERS})


def hold(world, *names):
    for name in names:
        (world / f"at-{name}").unlink(missing_ok=True)
        (world / f"hold-{name}").touch()


def reached(world, *names):
    wait_for(lambda: all((world / f"at-{name}").exists() for name in names), "the tests")


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 3])
def test_six_stories_with_one_conflict_take_seven_approvals_and_one_more_call(project, world, jobs):
    project.profile(AGENT, TEST, CARRY, LAND)
    edits = {"a": 1, "b": 10, "c": 1, "d": 20, "e": 30, "f": 40}
    runs = {n: start(project, n, f"sed -i {at}s/.*/{n}/ app.txt") for n, at in edits.items()}
    assert land(project, jobs=jobs) == dict.fromkeys(edits, DONE) | {"c": "waiting"}
    assert runs["c"].status().needs == "approval"
    runs["c"].approve()
    assert land(project, jobs=jobs) == {"c": DONE}

    assert landed(project) == list("abdefc") and lines(world / "calls") == list("abcdefc")
    assert sum(len(run.events("checkpoint.approved")) for run in runs.values()) == 7
    assert set(edits) <= set(lines(project.path / "app.txt"))
    check_main(project, world)


@pytest.mark.slow
def test_runs_land_in_the_order_of_their_approvals_and_are_tested_at_once(project, world):
    project.profile(AGENT, HOLDS, CARRY, LAND)
    runs = {name: start(project, name, approve=False) for name in "abcd"}
    for name in "cab":
        runs[name].approve()
    project.commit({"moved": ""})
    hold(world, *"cab")
    with project.start("land", "--jobs", 3) as queue:
        reached(world, *"cab")
        ahead = runs["b"].events("base.predicted")
        was_landed = landed(project)
        for name in "bac":
            (world / f"hold-{name}").unlink()
        assert "3 of 3 runs landed" in queue.communicate()[0] and queue.returncode == 0
    assert was_landed == [] and ahead[-1]["data"]["run"] == "a"
    assert landed(project) == list("cab") and len(lines(world / "tested")) == 4 + 3
    check_main(project, world)


@pytest.mark.slow
def test_a_run_that_fails_ahead_is_repaired_after_the_others_have_landed(project, world):
    project.profile(AGENT, TEST, CARRY, LAND)
    runs = [start(project, n, f"touch {n}.bad" if n in "ab" else None) for n in "abcd"]
    assert land(project) == {"a": DONE, "b": "waiting", "c": DONE, "d": DONE}
    assert lines(world / "calls") == list("abcdb") and "not-carried" in runs[1].warnings()
    check_main(project, world)


@pytest.mark.slow
def test_with_no_checkpoint_a_repaired_run_lands_too_and_each_conflict_costs_one_call(
    project, world
):
    project.profile(AGENT, TEST, LAND | {"runner": "queue"})
    for name in "abcd":
        start(project, name, f"sed -i 1s/.*/{name}/ app.txt")
    assert land(project) == {}
    assert land(project, runners=["default", "queue"]) == dict.fromkeys("abcd", DONE)
    assert lines(world / "calls") == list("abcdbcd")
    assert lines(project.path / "app.txt")[:4] == list("abcd")
    check_main(project, world)


@pytest.mark.slow
def test_the_fault_of_a_run_ahead_costs_no_attempt_call_or_approval(project, world):
    fails = 'if test -e a.bad && test -e main.bad; then touch "$WORLD/$GIT_FOUNDRY_RUN"; fi'
    project.profile(AGENT, check(f"{A_WAITS_FOR_B}; {fails}; {TESTED}"), CARRY, LAND)
    start(project, "a", "touch a.bad; sed -i 1s/.*/same/ app.txt")
    b = start(project, "b", "touch b; sed -i 1s/.*/same/ app.txt")
    project.commit({"main.bad": ""})
    assert land(project) == {"a": "STEP_FAILED", "b": DONE}
    assert lines(world / "calls") == ["a", "b"] and len(b.events("checkpoint.requested")) == 1
    assert b.changes() == ["app.txt", "b"]  # the hunk that the prediction had absorbed
    check_main(project, world)


@pytest.mark.slow
def test_a_test_on_a_prediction_that_has_failed_is_stopped(project, world):
    stuck = 'test "$GIT_FOUNDRY_RUN" = a || test ! -e a.bad || { touch "$WORLD/b"; sleep 600; }'
    project.profile(AGENT, check(f"{stuck}; {A_WAITS_FOR_B}; {TESTED}"), CARRY, LAND)
    start(project, "a", "touch a.bad")
    b = start(project, "b")
    project.commit({"main.bad": ""})
    assert land(project) == {"a": "STEP_FAILED", "b": DONE}
    assert len(b.events("step.interrupted")) == 1


@pytest.mark.slow
def test_a_run_whose_approval_cannot_carry_is_not_tested_ahead(project, world):
    project.profile(AGENT, TEST, REVIEW, LAND)
    start(project, "a")
    b = start(project, "b")
    done = project.foundry("land", status=3)
    assert "1 of 2 runs landed" in done.stdout and "next: git foundry approve b" in done.stdout
    assert b.events("base.predicted") == b.events("format.raised") == []


@pytest.mark.slow
def test_a_push_to_main_in_the_middle_has_everything_tested_again(project, world):
    project.profile(AGENT, HOLDS, CARRY, LAND)
    for name in "abc":
        start(project, name)
    project.commit({"first": ""})
    hold(world, "a")
    with project.start("land", "--jobs", 3) as queue:
        wait_for(lambda: len(lines(world / "tested")) == 5)
        project.commit({"second": ""})
        (world / "hold-a").unlink()
        assert queue.wait() == 0, queue.communicate()
    assert landed(project) == list("abc")
    check_main(project, world)


@pytest.mark.slow
def test_signing_gives_other_ids_and_costs_no_test(project, world):
    project.profile(AGENT, TEST, CARRY, LAND | {"signoff": True})
    for name in "abc":
        start(project, name)
    assert land(project) == dict.fromkeys("abc", DONE) and len(lines(world / "tested")) == 3 + 2
    check_main(project, world)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("then", ["land", "amend", "resume"])
def test_a_queue_that_is_stopped_leaves_each_run_its_own_change(project, world, number, then):
    project.profile(AGENT, HOLDS, CARRY, LAND)
    a, b = start(project, "a"), start(project, "b")
    project.commit({"moved": ""})
    hold(world, "a", "b")
    with project.start("land", "--jobs", 2) as queue:
        reached(world, "a", "b")
        queue.send_signal(number)
        assert queue.wait() == (130 if number == signal.SIGINT else -number)
    for name in "ab":
        (world / f"hold-{name}").unlink()
    if then == "land":
        assert land(project) == {"a": DONE, "b": DONE}
    elif then == "amend":
        folder = b.call("checkout")
        (folder / "edit").touch()
        b.call("amend")
        assert not (folder / "a").exists() and b.changes() == ["b", "edit"]
    else:
        a.cancel()
        b.resume(rebase=True)
        assert b.changes() == ["b"] and not (project.path / "a").exists()
    check_main(project, world)


@pytest.mark.slow
def test_a_dry_run_shows_the_line_and_records_nothing(project):
    project.profile(AGENT, TEST, CARRY, LAND)
    runs = [
        start(project, n, f"sed -i {at}s/.*/{n}/ app.txt")
        for n, at in {"a": 1, "b": 1, "c": 9}.items()
    ]
    before = [run.events() for run in runs]
    assert project.foundry("land", "--dry-run").stdout.splitlines() == [
        "a  lands on main",
        "b  steps out: it has a conflict in app.txt",
        "c  lands after a, once it is tested there",
    ]
    fates = [(one["id"], one["wouldLand"]) for one in project.json("land", "--dry-run")]
    assert fates == [("a", True), ("b", False), ("c", True)]
    assert [run.events() for run in runs] == before


@pytest.mark.slow
def test_an_empty_queue_names_the_runner_that_a_run_waits_for(project):
    project.profile(AGENT, CARRY, LAND | {"runner": "ci"})
    start(project, "a")
    assert "is left alone: waiting; next: " in project.foundry("land", "--dry-run", "a").stdout
    hint = project.foundry("land").stdout.partition("next: git foundry ")[2]
    project.foundry(*hint.split())
    assert landed(project) == ["a"]


@pytest.mark.slow
def test_named_runs_are_the_only_ones_and_each_says_what_it_needs(project):
    project.profile(AGENT, TEST, CARRY, LAND)
    for name in "abcd":
        run = start(project, name, approve=name != "c")
    run.cancel()
    assert land(project, "b", "c", "d") == {"b": DONE, "c": "waiting", "d": "RUN_CANCELLED"}
    assert land(project, "b") == {"b": DONE} and landed(project) == ["b"]
    assert project.error("land", "nobody")["code"] == "NOT_FOUND"
    assert project.error("land", "--jobs", 0)["code"] == "USAGE"
    assert project.foundry("land", "--json", "c", status=3).stdout.startswith('[{"id":"c"')


@pytest.mark.slow
def test_builds_are_done_again_on_the_tree_that_lands(project, world):
    build = work('ls > "$GIT_FOUNDRY_OUT/files"', "build")
    ship = effect('cp "$GIT_FOUNDRY_IN/build/files" "$WORLD/$GIT_FOUNDRY_RUN"')
    project.profile(AGENT, TEST, CARRY, build, LAND | {"runner": "queue"}, ship)
    for name in "abc":
        start(project, name).resume()
    assert land(project, runners=["default", "queue"]) == dict.fromkeys("abc", DONE)
    assert lines(world / "c") == ["a", "app.txt", "b", "c"] and lines(world / "calls") == list(
        "abc"
    )
    check_main(project, world)


@pytest.mark.slow
def test_nothing_is_tested_with_secrets_on_an_edit_that_nobody_approved(
    project, world, monkeypatch
):
    monkeypatch.setenv("TOKEN", "s3cret")
    saw = 'test "$GIT_FOUNDRY_RUN" = a || test ! -e edit || touch "$WORLD/leaked"'
    project.profile(AGENT, check(f"{saw}; sleep 0.3; {TESTED}", secrets=["TOKEN"]), CARRY, LAND)
    a, b = start(project, "a"), start(project, "b")
    (a.call("checkout") / "edit").touch()
    a.call("amend")
    assert land(project) == {"a": "waiting", "b": DONE}
    assert not (world / "leaked").exists() and b.events("base.predicted") == []


def test_a_dry_run_knows_of_an_edit_after_the_approval(project):
    project.profile(AGENT, CARRY, LAND)
    run = start(project, "a")
    (run.call("checkout", project.path.parent / "edit") / "more").touch()
    run.call("amend")
    assert "steps out: it has changed since" in project.foundry("land", "--dry-run").stdout
