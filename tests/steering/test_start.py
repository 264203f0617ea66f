"""Starting a run, and what the commands that drive one print and return."""

import json

import pytest

from foundry_git.base.ids import digest_of
from tests.engine.support import LAND, REVIEW, Driver, check, effect, work
from tests.helpers import Project

OVERLAY = '[steps.work]\nrun = "cat > story.txt"\n\n[[tests]]\nname = "extra"\nrun = "true"\n'
RUN_KEYS = {"id", "status", "planDigest", "sealedBase", "base", "candidate", "tree", "steps"}
RUN_KEYS |= {"request", "inDoubt", "lease", "next"}


def listing(*folders):
    return {p: p.is_file() and p.read_bytes() for folder in folders for p in folder.rglob("*")}


def test_resume_uses_only_the_snapshot(project, driver, world):
    project.commit({"prompt.md": "Sealed prompt\n"})
    project.profile(work(prompt="prompt.md"), check())
    (world / "story.md").write_text("Sealed story\n")
    (world / "overlay.toml").write_text(OVERLAY)
    files = "--story-file", world / "story.md", "--overlay", world / "overlay.toml"
    assert project.json("seal", "--id", "r", *files)["status"] == "sealed"

    (world / "story.md").write_text("Another story")
    (world / "overlay.toml").unlink()
    project.commit({".foundry/profiles.toml": "not TOML", "prompt.md": "Another prompt"})
    run = driver.resume()

    assert (run.status, [one.name for one in run.steps]) == ("succeeded", ["work", "test", "extra"])
    assert driver.show("story.txt") == "Sealed prompt\n\nSealed story"


def test_the_working_copy_of_the_profile_is_not_used_and_the_run_says_so(project):
    project.profile(check())
    project.write({".foundry/profiles.toml": "not TOML", "draft.txt": ""})
    stderr = project.foundry("run", "Do it").stderr

    assert "profiles.toml differs from the committed one" in stderr
    assert "left out of this run: draft.txt" in stderr


def test_a_generation_1_overlay_runs_the_profile_that_it_pins(project, driver, world):
    pinned = project.profile(work(), check("test -e story.txt", "old"), LAND)
    digest = digest_of((project.path / ".foundry/profiles.toml").read_bytes())
    project.profile(work(), check("false", "new"), LAND)
    overlay = world / "overlay.toml"

    def pin(ref, digest):
        header = f'generation = 1\nbaselineRef = "{ref}"\nbaselineDigest = "{digest}"\n'
        overlay.write_text(header + OVERLAY)

    pin(pinned, digest_of(b"other"))
    driver.refused("BASELINE_MISMATCH", driver.seal, overlay=overlay)
    pin(project.git("commit-tree", "-m", "Unrelated", f"{pinned}^{{tree}}"), digest)
    driver.refused("BASELINE_MISMATCH", driver.seal, overlay=overlay)
    assert project.git("for-each-ref", "refs/foundry") == ""
    pin(pinned, digest)
    driver.seal(overlay=overlay)

    assert [one.name for one in driver.resume().steps] == ["work", "old", "extra", "land"]
    assert (project.path / "story.txt").read_text() == "Do it\n"


def test_the_same_id_carries_on_only_with_the_same_inputs(project, driver, world):
    first = driver.run(work(), REVIEW)
    (world / "overlay.toml").write_text(OVERLAY)

    assert driver.seal("\ufeffDo it\r\n") == first
    assert "another story" in driver.refused("RUN_EXISTS", driver.seal, "Other").message
    error = driver.refused("RUN_EXISTS", driver.seal, overlay=world / "overlay.toml")
    assert "another overlay" in error.message
    project.commit({"other.txt": ""})
    assert "another base" in driver.refused("RUN_EXISTS", driver.seal, base="HEAD").message
    assert driver.seal() == driver.seal(base=first.base) == first


def test_base_names_the_branch_to_land_on(project, driver):
    main = project.profile(work(), LAND)
    project.git("branch", "stable")
    driver.seal(base="stable")

    assert driver.resume().candidate == project.git("rev-parse", "stable")
    assert project.git("rev-parse", "main") == main


@pytest.mark.parametrize(
    ("options", "code", "named"),
    [
        ({"story": " \n"}, "USAGE", "empty"),
        ({"story": "D\0o\0"}, "USAGE", "UTF-16"),
        ({"story": "\udcff"}, "USAGE", "Unicode"),
        ({"profile": "defualt"}, "NOT_FOUND", "defualt"),
        ({"overlay": "missing/overlay.toml"}, "NOT_FOUND", "missing/overlay.toml"),
        ({"overlay": "unsaved"}, "NOT_FOUND", "unsaved"),
        ({"overlay": "/"}, "USAGE", "directory"),
        ({"base": "nowhere"}, "NOT_FOUND", "nowhere"),
        ({"base": "--all"}, "NOT_FOUND", "--all"),
        ({"base": "HEAD~"}, "CONFIG_INVALID|NOT_FOUND", "profiles.toml"),
        *(({"id": bad}, "USAGE", "run id") for bad in ["", "Up", "../x", "a/b", "x.lock", "a\n"]),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(project, isolated, options, code, named):
    project.profile(work())
    options, before = dict(options), listing(project.path, isolated)
    driver = Driver(project, options.pop("id", "r"))

    with pytest.raises(Exception, match=named) as raised:
        driver.seal(**options)

    assert raised.value.code in code and raised.value.hint
    assert listing(project.path, isolated) == before


@pytest.mark.slow
def test_outside_a_repository_or_before_its_first_commit_the_message_says_so(tmp_path):
    folder = Project(tmp_path)
    env = {"GIT_CEILING_DIRECTORIES": str(tmp_path.parent)}
    assert "not in a Git repository" in folder.error("run", "x", env=env, status=2)["message"]
    assert listing(tmp_path) == {}

    folder.git("init", "-q")
    before = listing(tmp_path)
    assert "no commit yet" in folder.error("run", "x", status=2)["message"]
    assert listing(tmp_path) == before


@pytest.mark.slow
def test_exit_codes_and_json_through_a_whole_run(project, world):
    project.profile(
        work(), check('echo noise; test -e "$WORLD/fixed"'), REVIEW, LAND, effect("false")
    )
    failed = project.json("run", "Do it", "--id", "r", status=1)
    assert failed.keys() >= RUN_KEYS
    assert (failed["status"], failed["error"]["code"]) == ("failed", "STEP_FAILED")

    (world / "fixed").touch()
    waiting = project.json("run", "Do it", "--id", "r", status=3)
    request, result = waiting["request"]["digest"], waiting["steps"][1]["testResultDigest"]
    assert waiting["next"] == f"git foundry approve r --request {request[7:19]}"
    assert project.json("resume", "r", "--waiting-ok") == waiting
    assert project.json("gate", "r", "--test-result-digest", result) == waiting
    assert project.error("gate", "r", "--test-result-digest", request, status=4)["code"] == (
        "GATE_FAILED"
    )
    assert project.error("approve", "r", "--request", request[7:14], status=2)["code"] == "USAGE"

    stopped = project.foundry("approve", "r", "--request", request[7:15], "--resume", status=4)
    assert "error[EFFECT_IN_DOUBT]: " in stopped.stderr and "\nhint: " in stopped.stderr
    assert project.error("resolve", "r", "release", status=2)["code"] == "USAGE"
    (world / "result").write_text("v1")
    project.json("resolve", "r", "release", "--done", "--result-file", world / "result")
    done = project.json("resume", "r")
    assert (done["status"], done["next"], done["lease"]) == ("succeeded", None, None)
    assert '"result": "v1"' in json.dumps(Driver(project).events("effect.completed"))


@pytest.mark.slow
def test_the_reject_and_rebase_commands_record_and_run_nothing(project, driver):
    driver.run(work(), {**REVIEW, "repair": "work"}, LAND)
    request = driver.status().request.digest
    driver.refused("USAGE", driver.reject, " ")

    assert project.json("reject", "r", "--request", request, "-m", "Again")["request"] is None
    tip = project.commit({"other.txt": ""})
    rebased = project.json("rebase", "r")
    assert (rebased["base"], rebased["steps"][0]["attempts"]) == (tip, 1)
