"""What a review says, whatever its form."""

import pytest

from foundry_git import Store
from tests.helpers import Project, step
from tests.review.support import (
    CHECKPOINT,
    LAND,
    TEST,
    WORK,
    every_form,
    propose,
    review_of,
    screen,
    start,
    warnings_of,
)


def told(review):
    return [(entry.step, entry.outcome) for entry in review.timeline.entries]


def changed_since(review):
    patches = review.since.diff.patches()
    return [
        (f.path, line.sign + line.text) for f, ls in patches for line in ls if line.sign in "+-"
    ]


def test_approval_sets_off_the_sealed_commands_up_to_the_next_checkpoint(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    release = {"probe": "ask", "runner": "ci", "secrets": ["TOKEN"], "env": {"TO": "a b"}}
    project.profile(
        WORK,
        TEST,
        CHECKPOINT,
        LAND,
        step("release", "effect", run="ship --all\ntell", **release),
        step("again", "checkpoint"),
        step("later", "effect", run="not yet"),
        setup="true",
    )
    run = start(project, {"app.txt": "two\n"})
    project.write({".foundry/profiles.toml": "edited since"})
    review = review_of(project)
    shown = screen(review)
    assert shown[shown.index("Approval sets off") : shown.index("\n\nChanges")] == (
        "Approval sets off\n"
        f"  land       moves refs/heads/main from {run['base'][:12]} to {run['candidate'][:12]}\n"
        "  release    does outside work, on runner ci, with secret TOKEN\n"
        "             $ ship --all\n"
        "             > tell\n"
        "             probe: ask\n"
        "             env: TO='a b'\n"
        "  again      stops for approval\n"
        "  setup      runs before each command\n"
        "             $ true"
    )
    assert all("ship --all" in form and "hunter2" not in form for form in every_form(review))


@pytest.mark.slow
def test_what_changed_since_the_last_request_leaves_out_the_targets_own_changes(waiting):
    first = review_of(waiting)
    assert first.since is None
    waiting.commit({"theirs.txt": "theirs\n"})
    [moved] = review_of(waiting).warnings
    assert (moved.code, moved.hint) == (
        "target-moved",
        "git foundry rebase it && git foundry resume it",
    )

    waiting.foundry("reject", "it", "--request", first.head.request.digest, "-m", "Add more")
    waiting.foundry("rebase", "it")
    propose(waiting, {"app.txt": "two\nthree\n"})
    waiting.foundry("resume", "it", status=3)
    review = review_of(waiting)
    assert review.warnings == []
    assert review.since.asked.request == first.head.request
    assert changed_since(review) == [("app.txt", "+three")]
    assert all("theirs" not in form and "Add more" in form for form in every_form(review))

    waiting.commit({"theirs.txt": "again\n"})
    waiting.foundry("rebase", "it")
    waiting.foundry("resume", "it", status=3)
    review = review_of(waiting)
    assert changed_since(review) == []
    assert "(withdrawn): no change" in screen(review)


@pytest.mark.slow
def test_a_rework_that_changed_nothing_is_called_out(project):
    project.profile({**WORK, "allowEmpty": True}, CHECKPOINT)
    run = start(project, {"app.txt": "two\n"})
    project.foundry("reject", "it", "--request", run["request"]["digest"], "-m", "No")
    project.foundry("resume", "it", status=3)
    assert list(warnings_of(review_of(project))) == ["no-tests", "rejected-before"]


@pytest.mark.slow
def test_a_run_can_be_read_at_every_stop_of_its_life(project, tmp_path):
    def look(status):
        review = review_of(project)
        assert review.run.status == status
        assert all(status in form and "Change it" in form for form in every_form(review))
        return review

    flag = tmp_path / "flag"
    project.profile(
        WORK,
        step("test", "test", run=f"echo 1 failed; test -e {flag} && cp app.txt $GIT_FOUNDRY_OUT"),
        CHECKPOINT,
        LAND,
        step("package", "publish", artifact="app", **{"from": "test/app.txt"}),
        step("release", "effect", run="exit 1"),
    )
    propose(project, {"app.txt": "two\n"})
    project.foundry("seal", "Change it", "--id", "it")
    assert look("sealed").warnings == []

    project.foundry("resume", "it", status=1)
    failed = look("failed")
    assert list(warnings_of(failed)) == ["stopped", "gate"]
    assert "| 1 failed" in screen(failed)

    flag.touch()
    project.foundry("resume", "it", status=3)
    assert warnings_of(look("waiting")) == {"flaky": ["test"]}

    project.approve("it")
    project.foundry("resume", "it", status=4)
    assert warnings_of(look("blocked"))["in-doubt"] == ["release"]

    project.foundry("resolve", "it", "release", "--done")
    project.foundry("resume", "it")
    done = look("succeeded")
    assert (done.upcoming, done.commands) == ([], {})
    assert [pair for pair in told(done) if pair[0]] == [
        ("implement", "done"),
        ("test", "failed"),
        ("test", "passed"),
        ("review", "approved"),
        ("land", "done"),
        ("package", "done"),
        ("release", "in doubt"),
        ("release", "done"),
    ]
    assert f"revision {done.timeline.published[0].digest[7:19]}" in every_form(done)[2]


@pytest.mark.slow
def test_a_killed_controller_shows_as_an_interruption_and_a_takeover(project):
    project.profile({**WORK, "run": "echo started; sleep 100"}, CHECKPOINT)
    with project.start("run", "Change it", "--id", "it") as controller:
        try:
            assert any("started" in line for line in controller.stderr)
            assert told(review_of(project))[-1] == ("implement", "running")
        finally:
            controller.kill()
    assert told(review_of(project))[-1] == ("implement", "interrupted")
    project.foundry("cancel", "it")
    review = review_of(project)
    assert told(review)[-2:] == [(None, "taken over"), (None, "cancelled")]
    assert all("taken over" in form for form in every_form(review))


@pytest.mark.slow
def test_a_run_of_the_callers_own_program_is_told_by_its_effects(project):
    project.foundry("create", "Nightly import", "--id", "it")
    assert all("Nightly import" in form for form in every_form(review_of(project)))
    with Store.open(project.path) as store, store.control("it") as controller:
        for number in range(600):
            controller.effect(f"row {number}", dict)
        controller.publish("rows", project.path / "app.txt", expected=None)
        controller.record("x.note", 1)
        controller.reserve("charge")
    review = review_of(project)
    assert warnings_of(review) == {"in-doubt": ["charge"]}
    text, _, html = every_form(review)
    assert len(text.split("\n")) < 24 and "Artifact rows" in html
    assert all("git foundry events it" in form for form in every_form(review))


@pytest.mark.slow
def test_a_fresh_shallow_clone_gives_the_same_review_and_sees_the_target_move(project, tmp_path):
    remote, clone = tmp_path / "remote.git", Project(tmp_path / "clone")
    project.git("init", "-q", "--bare", remote)
    project.git("remote", "add", "origin", remote)
    project.profile(WORK, TEST, CHECKPOINT, LAND)
    project.git("push", "-q", "origin", "main")
    run = start(project, {"app.txt": "two\n"}, "--remote", "origin")
    project.foundry("reject", "it", "--request", run["request"]["digest"], "-m", "More")
    propose(project, {"app.txt": "three\n"})
    project.foundry("resume", "it", status=3)
    here = project.json("review", "it")
    project.commit({"theirs.txt": "theirs\n"})
    assert review_of(project).warnings == [], "the remote's branch is the one that counts"

    project.git("push", "-q", "origin", "main")
    project.git("clone", "-q", "--depth=1", f"file://{remote}", clone.path)
    there = clone.json("review", "it", "--remote", "origin")
    [warning] = there.pop("warnings")
    assert "main on origin, has moved" in warning["message"] and "rebase" in warning["hint"]
    assert there | {"warnings": []} == here

    remote.rename(tmp_path / "gone")
    assert "as last fetched" in review_of(clone).warnings[0].message

    (tmp_path / "gone").rename(remote)
    clone.git("config", "user.name", "Second User")
    clone.approve("it")
    [handed] = (entry for entry in review_of(clone).timeline.entries if entry.is_hand_over)
    assert handed.detail.startswith("from Test User") and "to Second User" in handed.detail


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["none", "tail"])
def test_only_logs_that_are_in_git_are_shown(project, mode):
    project.profile(step("test", "test", run="echo pri''vate-words", log=mode))
    project.foundry("run", "Check it", "--id", "it")
    assert "private-words" in project.foundry("logs", "it").stdout
    forms = every_form(review_of(project))
    assert ["private-words" in form for form in forms] == [mode == "tail"] * 3
    assert ("is kept out of Git" in forms[2]) == (mode == "none")


@pytest.mark.slow
def test_after_a_conflict_the_review_shows_how_it_was_settled(waiting):
    waiting.commit({"app.txt": "theirs\n", "other.txt": "theirs\n"})
    waiting.foundry("rebase", "it")
    assert all(every_form(review_of(waiting)))
    propose(waiting, {"app.txt": "both\n"})
    waiting.foundry("resume", "it", status=3)
    review = review_of(waiting)
    signs = [line[:8] for _, line in changed_since(review)]
    assert signs[:3] == ["-<<<<<<<", "-theirs", "-======="] and signs[-1] == "+both"
    assert "with their marks" in review.since.note


@pytest.mark.slow
def test_a_pull_request_flow_says_that_it_creates_a_branch_and_waits(project):
    land = step("land", "land", branch="foundry/{run}", mergedInto="main")
    project.profile(WORK, TEST, CHECKPOINT, land, step("sign", "checkpoint", signed=True))
    run = start(project, {"app.txt": "two\n"})
    assert [item.action for item in review_of(project).upcoming] == [
        f"creates refs/heads/foundry/it at {run['candidate'][:12]}, "
        "then waits until it is merged into main",
        "stops for a signed approval",
    ]
    project.approve("it")
    project.foundry("resume", "it", status=3)
    pushed = review_of(project)
    assert pushed.upcoming[0].action == ("waits until refs/heads/foundry/it is merged into main")
    assert "waiting for the merge" in every_form(pushed)[2]

    project.git("merge", "-q", "--ff-only", "foundry/it")
    project.foundry("resume", "it", status=3)
    assert review_of(project).commands["approve"].endswith(" --sign")
