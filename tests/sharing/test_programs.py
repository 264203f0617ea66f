"""Shared runs that a program drives, and revisions on a remote."""

import pytest

from foundry_git import Store
from foundry_git.base import errors
from tests.sharing.support import PUBLISH, RELEASE, TEST, WORK

ORIGIN = ("--remote", "origin")


@pytest.fixture(autouse=True)
def pushed(world):
    world.laptop.git("push", "-q", "origin", "main")


@pytest.mark.slow
def test_a_python_program_is_run_again_in_a_fresh_clone_and_repeats_nothing(world):
    calls, report = [], world.path / "report.csv"
    report.write_text("rows\n")

    def charge():
        calls.append(world.events("import")[-1]["type"])
        return {"receipt": 7}

    def program(clone, crash=False):
        with Store.open(clone.path) as store:
            store.create_run("Import", run_id="import", remote="origin")
            with store.control("import") as controller:
                assert controller.effect("charge", charge) == {"receipt": 7}
                assert world.events("import")[-1]["type"] != "effect.reserved"
                controller.publish("report", report, expected=None)
                if crash:
                    raise KeyError
                controller.update_ref("refs/tags/imported", "HEAD", expected=None)
                controller.finish()

    with pytest.raises(KeyError):
        program(world.laptop, crash=True)
    for clone in (world.ci(), world.ci(), world.laptop):
        program(clone)
    assert calls == ["effect.reserved"]
    assert world.tip("imported") == world.tip("main")
    assert len(world.ci().call("artifact_history", "report", remote="origin")) == 1


def test_a_python_controller_that_was_taken_over_calls_nothing(world):
    world.laptop.call("create_run", "Import", run_id="import", remote="origin")
    with (
        Store.open(world.laptop.path) as ours,
        Store.open(world.ci().path) as theirs,
        pytest.raises(errors.Fenced),
        ours.control("import") as stale,
    ):
        with theirs.control("import", takeover=True) as controller:
            controller.record("x.here")
        stale.effect("charge", lambda: pytest.fail("it was called"))
    assert "effect.reserved" not in [event["type"] for event in world.events("import")]


@pytest.mark.slow
def test_plumbing_commands_push_each_write_and_are_fenced_across_clones(world):
    laptop, ci = world.laptop, world.ci()
    laptop.foundry("create", "Import", "--id", "fix", *ORIGIN)
    old = ("--token", laptop.json("lease", "acquire", "fix")["token"])
    assert laptop.json("effect", "reserve", "fix", "charge", *old)["state"] == "reserved"
    assert ci.error("lease", "acquire", "fix")["code"] == "LEASE_HELD"
    new = ("--token", ci.json("lease", "acquire", "fix", "--takeover")["token"])
    assert laptop.error("record", "fix", "x.late", *old)["code"] == "FENCED"
    assert ci.error("effect", "reserve", "fix", "charge", *new)["code"] == "EFFECT_IN_DOUBT"
    ci.write({"receipt": "7"})
    ci.foundry("effect", "complete", "fix", "charge", *new, "--result-file", "receipt")
    assert world.events()[-1]["data"]["result"] == "7"
    ci.foundry("finish", "fix", *new)
    assert laptop.json("status", "fix", *ORIGIN)["status"] == "succeeded"


@pytest.mark.slow
def test_a_shallow_clone_reads_every_revision_and_publishes_the_next(world):
    file, digests = world.path / "report", [None]
    for number in range(18):
        file.write_text(f"{number}\n")
        made = world.laptop.call(
            "publish_artifact", "report", file, expected=digests[-1], remote="origin"
        )
        digests.append(made.digest)
    assert world.ci().foundry("artifact", "get", "report", *ORIGIN).stdout == "17\n"
    oldest = ("artifact", "get", "report", "--revision", digests[1], *ORIGIN)
    assert world.ci().foundry(*oldest).stdout == "0\n"
    ci, publish = world.ci(), ("artifact", "publish", "report", file, *ORIGIN, "--expect")
    assert ci.error(*publish, digests[1])["code"] == "ARTIFACT_CONFLICT"
    digests.append(ci.json(*publish, digests[-1])["digest"])
    history = ci.json("artifact", "history", "report", *ORIGIN)
    assert [revision["digest"] for revision in history] == digests[:0:-1]


def test_of_two_publishers_of_the_same_bytes_one_wins(world, network):
    (file := world.path / "report").write_text("same\n")
    publish = f"git-foundry artifact publish report {file} --expect none --remote origin"
    with (
        network.before_push(1, f"cd {world.ci().path} && {publish}"),
        pytest.raises(errors.ArtifactConflict),
    ):
        world.ci().call("publish_artifact", "report", file, expected=None, remote="origin")
    assert world.server.git("rev-list", "--count", "refs/foundry/artifacts/report") == "1"


@pytest.mark.slow
def test_a_publish_step_meets_the_remotes_conflict_and_is_resolved_from_anywhere(world):
    world.shared(WORK, TEST, PUBLISH, RELEASE)
    file = world.laptop.path / "app.txt"
    world.ci().call("publish_artifact", "app", file, expected=None, remote="origin")
    with pytest.raises(errors.ArtifactConflict):
        world.ci().resume_ci()
    world.ci().foundry("resolve", "fix", "publish", "--retry")
    assert world.ci().resume_ci().status == "succeeded"
    world.laptop.call("fetch")
    assert [made.run for made in world.laptop.call("artifact_history", "app")] == ["fix", None]


@pytest.mark.slow
def test_an_overlay_saved_on_the_remote_is_used_from_a_shallow_clone(world):
    world.profile(WORK)
    text = "generation = 2\n[steps.work]\nrun = 'echo overlaid > app.txt'\n"
    (file := world.path / "mine.toml").write_text(text)
    save = ("overlay", "save", "mine", file, "--expect", "none", *ORIGIN)
    saved = world.ci().json(*save)
    ci = world.ci()
    assert ci.error(*save)["code"] == "OVERLAY_CONFLICT"
    assert ci.foundry("overlay", "show", "mine", *ORIGIN).stdout == text
    assert ci.json("overlay", "history", "mine", *ORIGIN) == [saved]
    run = ci.json("run", "Fix it", "--overlay", "mine", *ORIGIN)
    assert world.server.git("show", f"{run['candidate']}:app.txt") == "overlaid"
