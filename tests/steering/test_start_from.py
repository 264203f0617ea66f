"""A person's own branch is tested, reviewed and landed, under the target's profile."""

import re
import subprocess

import pytest
from msgspec.structs import replace

from foundry_git.base.errors import Integrity
from foundry_git.plan.candidate import CandidateSet
from tests.engine.support import LAND, REVIEW, agent, check, effect, lines, statuses, work
from tests.outside_programs import needs, ssh_key
from tests.plan.script import RELEASE, TEST, Script, oid

PROFILES = ".foundry/profiles.toml"
ADA, BOB = "Ada <ada@example.com>", "Bob <bob@example.com>"


def branch(project, *commits, name="topic"):
    """Each commit is its files, its message and its author. The checkout stays on the branch."""
    project.git("switch", "-qc", name)
    for files, message, author in commits:
        project.write(files)
        project.git("add", "-A")
        project.git("commit", "-qm", message, f"--author={author}")
    return project.git("rev-parse", "HEAD")


def mine(project, files=None):
    return branch(project, (files or {"mine.txt": "mine\n"}, "Add mine", ADA))


def test_commits_land_as_one_with_their_authors_and_messages_and_no_agent(project, driver, world):
    project.profile(agent(), check("test -e b"), REVIEW, LAND)
    second = "Add b\n\nFoundry-Run: other\nCloses: #2"
    branch(project, ({"a": "a"}, "Add a\n\nBecause.", ADA), ({"b": "b"}, second, BOB))
    project.git("switch", "-q", "main")
    tip = project.commit({"theirs.txt": "x"})
    project.git("switch", "-q", "topic")
    assert driver.seal(None, source="HEAD").title == "Add a"
    assert statuses(driver.resume())["work"] == ("skipped", 0)
    driver.approve()
    run = driver.resume()

    assert (
        project.git("show", "-s", "--format=%an <%ae>|%cn|%P", "main") == f"{ADA}|Test User|{tip}"
    )
    assert project.git("show", "-s", "--format=%B", "main").split("\n") == [
        *("Add a", "", "Because.", "", "Add b", "", "Closes: #2", f"Co-authored-by: {BOB}"),
        *("Foundry-Run: r", f"Foundry-Plan: {run.plan_digest}"),
    ]
    assert (driver.verdict(), lines(world / "calls")) == ("verified", [])
    assert driver.seal(None, source="topic") == run
    project.commit({"c": "c"})
    assert (
        "another source" in driver.refused("RUN_EXISTS", driver.seal, None, source="topic").message
    )


def test_a_repair_calls_the_agent_and_keeps_the_persons_message(project, driver, world):
    fix = 'touch fix; echo "fix tests" > "$GIT_FOUNDRY_MESSAGE"'
    project.profile(agent(fix), check("test -e fix", repair="work"), LAND)
    mine(project)
    driver.seal(None, source="topic")
    driver.resume()
    assert (driver.changes(), lines(world / "calls")) == (["fix", "mine.txt"], ["x"])
    assert project.git("show", "-s", "--format=%s|%an", "main") == "Add mine|Ada"


@pytest.mark.parametrize(
    "steps", [[check()], [check(), REVIEW, effect("true")], [effect("true"), LAND]]
)
def test_a_profile_that_would_ship_or_verify_any_branch_refuses_it(project, driver, steps):
    project.profile(*steps)
    mine(project)
    assert "takes no change" in driver.refused("USAGE", driver.seal, None, source="topic").message
    assert project.json("list") == []


def test_the_fold_refuses_such_a_candidate_too():
    with pytest.raises(Integrity, match="takes no change"):
        script = Script(replace(TEST, repair=None), RELEASE)
        script.add(CandidateSet(oid(7), oid(8), oid(7), "someone"))


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("nowhere", "NOT_FOUND"),
        ("main", "USAGE"),
        ("main~", "USAGE"),
        ("orphan", "USAGE"),
        ("topic", "GATE_FAILED"),
    ],
)
def test_a_bad_empty_or_protected_change_starts_nothing(project, driver, source, code):
    project.profile(check(), REVIEW, LAND, protect=["mine.txt"])
    project.git("branch", "orphan", project.git("commit-tree", "-m", "Alone", "HEAD^{tree}"))
    mine(project)
    driver.refused(code, driver.seal, None, source=source)
    assert project.json("list") == []


def test_the_target_is_the_land_steps_branch(project, driver):
    project.profile(check(), LAND | {"branch": "stable"})
    project.git("branch", "stable")
    mine(project)
    driver.seal(None, source="topic")
    assert driver.resume().candidate == project.git("rev-parse", "stable")


@pytest.mark.slow
def test_with_no_work_step_a_conflict_waits_for_a_person(project, driver):
    project.profile(check(), LAND)
    mine(project, {"app.txt": "mine\n"})
    project.git("switch", "-q", "main")
    project.commit({"app.txt": "theirs\n"})
    run = project.json("run", "--from", "topic", "--id", "r", status=3)
    assert (run["needs"], run["next"]) == ("conflict", "git foundry checkout r")
    assert project.json("list", "--runner", "default") == []

    path = driver.call("checkout")
    assert "app.txt" in driver.refused("GATE_FAILED", driver.call, "amend").message
    (path / "app.txt").write_text("both\n")
    assert project.json("amend", "r", "--resume")["status"] == "succeeded"
    assert ((project.path / "app.txt").read_text(), driver.verdict()) == ("both\n", "verified")


@pytest.mark.slow
def test_a_profile_with_no_work_step_needs_no_story(project):
    project.profile(check())
    assert project.json("run")["title"] == "Run profile default"


@pytest.mark.parametrize(
    "steps",
    [
        [work(), REVIEW, LAND],
        [check(), LAND],
        [LAND, REVIEW],
        [check(), REVIEW | {"covers": "outputs"}, LAND],
    ],
)
def test_profile_changes_need_a_review_of_the_change_and_no_work(project, driver, steps):
    project.profile(*steps, allowProfileChanges=True)
    assert "allowProfileChanges" in driver.refused("CONFIG_INVALID", driver.seal).message


@pytest.mark.slow
@needs("ssh-keygen")
def test_a_change_to_the_profile_and_signers_is_judged_by_the_old_ones(project, driver, tmp_path):
    for name in ("old", "new"):
        ssh_key(tmp_path / name)
    signers = {
        name: {".foundry/allowed_signers": f"{name} {(tmp_path / f'{name}.pub').read_text()}"}
        for name in ("old", "new")
    }
    project.commit(signers["old"])
    project.profile(
        check(),
        REVIEW | {"signed": True},
        LAND,
        allowProfileChanges=True,
        verify={"require": "all"},
    )
    origin = project.add_origin()
    origin.foundry("hooks", "install", "--server")
    mine(
        project,
        signers["new"] | {PROFILES: '[[profiles.default.steps]]\nname = "l"\nkind = "land"\n'},
    )
    driver.seal(None, source="topic", remote="origin")
    request = driver.resume().request.digest
    assert len(driver.warnings()["profile-changes"]) == 2

    project.git("config", "user.signingkey", tmp_path / "new")
    driver.refused("GATE_FAILED", driver.call, "approve", request=request, sign=True)
    project.git("config", "user.signingkey", tmp_path / "old")
    driver.call("approve", request=request, sign=True)
    assert driver.resume().status == "succeeded"
    assert origin.json("verify", "main")["commits"][0]["chain"]["approvals"][0]["signer"] == "old"


@pytest.mark.slow
def test_under_require_all_the_hooks_hint_lands_the_refused_commit(project):
    project.profile(work(), check(), REVIEW, LAND, verify={"require": "all"})
    origin = project.add_origin()
    origin.foundry("hooks", "install", "--server")
    project.foundry("hooks", "install")
    project.commit({"mine.txt": "mine\n"})
    for flags in (["--no-verify"], []):
        refused = subprocess.run(
            ["git", "push", *flags, "origin", "main"],
            cwd=project.path,
            capture_output=True,
            text=True,
        )
        (command,) = re.findall(r"git foundry (run --from .*\S)", refused.stderr)
    run = project.json(*command.split(), status=3)
    assert project.approve(run["id"], "--resume")["status"] == "succeeded"
    assert origin.git("show", "main:mine.txt") == "mine"


@pytest.mark.parametrize("then", [[], [effect("true")], [effect("true"), REVIEW, LAND]])
def test_a_build_in_a_work_step_is_no_way_in_for_a_branch(project, driver, then):
    project.profile(work('touch "$GIT_FOUNDRY_OUT/built"'), *then)
    project.git("switch", "-qc", "wip")
    project.commit({"unreviewed": ""})
    project.git("switch", "-q", "main")
    driver.refused("USAGE", driver.seal, None, source="wip")
    driver.seal()
    driver.refused("USAGE", driver.call, "checkout")
