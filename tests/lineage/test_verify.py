import re
from pathlib import Path

import pytest
import yaml

from tests.lineage.support import RUNS, STEPS, World
from tests.outside_programs import needs


def documented_workflow():
    page = (Path(__file__).parents[2] / "docs/lineage.md").read_text()
    return page.rpartition("```yaml\n")[2].partition("```")[0]


@pytest.fixture
def pushed(world):
    world.accepted("main", RUNS)
    return world


@pytest.mark.slow
def test_the_chain_is_shown_in_a_fresh_clone_with_no_ledger(pushed):
    clone = pushed.clone("fresh")
    failed = clone.json("verify", status=4)
    assert failed["error"]["code"] == "LINEAGE_BROKEN" and "--remote" in failed["error"]["hint"]
    assert [(c["oid"], c["verdict"], c["run"]) for c in failed["commits"]] == [
        (pushed.oid("fixed"), "unknown", "fix")
    ]
    shown = clone.foundry("verify", "--remote", "origin").stdout
    assert re.sub(r"\b[0-9a-f]{12}\b", "ID", shown) == (
        "ID verified  Story of fix\n"
        "  run       fix\n"
        "  story     Story of fix\n"
        "  plan      ID, profile default\n"
        "  base      ID\n"
        "  test      test passed on tree ID, result ID\n"
        "  isolation private for implement, test\n"
        "  approval  review by Test User <test@example.com> (not authenticated), request ID\n"
        "  artifact  build ID\n"
    )
    assert not list(clone.path.glob(".git/foundry/ledger*"))
    assert clone.verdict("HEAD").verdict == "verified"  # now with no network


@pytest.mark.slow
def test_missing_history_is_unknown_until_it_is_fetched(each_git, world):
    squash = world.craft("fixed", "base")
    world.accepted(f"{squash}:main", RUNS)
    clone = world.clone("shallow", "--depth=1")
    assert clone.json("verify", status=4)["commits"][0]["verdict"] == "unknown"
    assert clone.json("verify", "--remote", "origin")["commits"][0]["verdict"] == "verified"


@pytest.mark.slow
def test_a_range_that_a_shallow_clone_cuts_short_does_not_pass(world):
    world.commit({"evil.txt": "x"}, world.message("fixed"))
    for number in range(3):
        world.commit({"notes.txt": str(number)})
    world.accepted("main:pull", RUNS)
    clone = world.clone("shallow", "--depth=1", "--branch=pull")
    clone.git("fetch", "-q", "--depth=1", "origin", "main:base")
    assert [f.verdict for f in clone.verdicts("base..HEAD") if f.refused] == ["unknown"]
    found = clone.json("verify", "origin/main..HEAD", "--remote", "origin", status=4)["commits"]
    assert [c["verdict"] for c in found] == [*["unclaimed"] * 3, "broken", "verified"]


@pytest.mark.slow
def test_a_pull_requests_merge_is_checked_from_a_depth_one_checkout(each_git, world):
    world.accepted(f"{world.craft('fixed', 'base', 'fixed')}:refs/pull/1/merge", RUNS)
    ci = world.clone("ci", "--depth=1", "--no-tags")
    ci.git("fetch", "-q", "--depth=1", "origin", "refs/pull/1/merge")
    ci.git("switch", "-q", "--detach", "FETCH_HEAD")
    command = yaml.safe_load(documented_workflow())["jobs"]["verify"]["steps"][-1]["run"]
    done = ci.execute("sh", "-c", f"{command.strip()} --require all")
    assert (done.returncode, done.stdout.count(" verified ")) == (0, 2), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "ahead", "status"),
    [("merge", "plain", 0), ("merge", "tampered", 4), ("squash", "plain", 4)],
)
def test_a_merge_queue_is_checked_from_its_target_with_no_variable(world, method, ahead, status):
    """The run's pull request is second in the queue."""
    workflow = yaml.safe_load(documented_workflow())
    assert "merge_group" in workflow[True] and "vars." not in documented_workflow()
    world.git("switch", "-q", "--detach", "base")
    world.commit({"other.txt": "x"}, world.message("fixed") if ahead == "tampered" else "Other")
    if method == "merge":
        world.git("merge", "-q", "--no-edit", "fixed")
    else:
        world.git("cherry-pick", "fixed")
    world.accepted("HEAD:refs/heads/gh-readonly-queue/main/pr-2", RUNS)
    ci = world.clone("ci", "--branch=gh-readonly-queue/main/pr-2")
    command = workflow["jobs"]["verify"]["steps"][-1]["run"]
    done = ci.execute("sh", "-c", f"QUEUED_FOR=refs/heads/main; {command}")
    assert done.returncode == status, done.stdout + done.stderr


@pytest.mark.slow
@needs("actionlint")
def test_the_documented_workflow_is_valid(project):
    project.write({"lineage.yml": documented_workflow()})
    done = World(project.path).execute("actionlint", "lineage.yml")
    assert done.returncode == 0, done.stdout


def test_a_ranges_policy_is_that_of_its_start(world):
    strict = world.profile(*STEPS, verify={"require": "all"})
    world.profile(*STEPS)
    assert [finding.refused for finding in world.verdicts(f"{strict}..")] == [True]
    assert [finding.refused for finding in world.verdicts("base..")] == [False] * 3
    assert [finding.refused for finding in world.verdicts("base..", "all")] == [True, True, False]


def test_all_refuses_a_range_whose_start_is_only_a_second_parent(world):
    later = world.commit({"later.txt": "x"})
    revert = world.craft("fixed", "base", later)
    error = world.error("verify", f"{later}..{revert}", "--require", "all")
    assert "may only grow" in error["message"]


def test_a_commit_stays_verified_when_the_profile_changes_later(world):
    world.git("reset", "-q", "--hard", world.craft("fixed", "base", "fixed"))
    world.profile(*STEPS[:-1])
    world.administer()
    assert [world.verdict(commit).verdict for commit in ("fixed", "main^")] == ["verified"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("branch", "verdict"), [("release", "verified"), ("wip", "broken"), ("master", "broken")]
)
def test_a_commit_answers_to_the_protected_branch_that_holds_it(world, branch, verdict):
    world.git("reset", "-q", "--hard", "base")
    world.profile(*STEPS[:-1], verify={"branches": ["main", "master", "release"]})
    world.accepted("main", f"fixed:refs/heads/{branch}", RUNS)
    assert world.verdict("fixed").verdict == verdict
    clone = world.clone("ci", "--depth=1", f"--branch={branch}")
    assert (
        clone.json("verify", "--remote", "origin", status=None)["commits"][0]["verdict"] == verdict
    )


def test_a_squash_whose_run_is_not_fetched_is_told_to_fetch_it(world):
    world.accepted(f"{world.craft('fixed', 'base')}:main", RUNS)
    hint = world.clone("fresh").error("verify", "--require", "all")["hint"]
    assert "git foundry verify HEAD --remote origin --require all" in hint


def test_a_subject_cannot_steer_the_terminal(world):
    commit = world.craft("fixed", "fixed", message="Hello\x1b[2J")
    assert world.foundry("verify", commit).stdout == f"{commit[:12]} unclaimed  Hello\\x1b[2J\n"


@pytest.mark.parametrize(
    ("revisions", "code"), [("nope", "NOT_FOUND"), ("base...main", "USAGE"), ("--all", "NOT_FOUND")]
)
def test_a_wrong_revision_is_a_wrong_call(world, revisions, code):
    assert f"error[{code}]" in world.foundry("verify", "--", revisions, status=2).stderr
