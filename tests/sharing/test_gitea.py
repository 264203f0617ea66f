"""The pull-request flow and the queue against a real forge, over HTTP with a token."""

import shutil

import pytest
import tomlkit

from tests.helpers import step, wait_for
from tests.outside_programs import needs
from tests.sharing import gitea
from tests.sharing.support import CI, LAND, PUBLISH, RELEASE, REVIEW, TEST, WORK

pytestmark = needs("gitea")

#: Each call adds a line to a file that is named for the run.
ADD = step("work", "work", run='echo line >> "$GIT_FOUNDRY_RUN"')
CHECK = step("test", "test", run='test -s "$GIT_FOUNDRY_RUN"', repair="work")
CARRY = REVIEW | {"carry": True, "repair": "work"}
PROPOSE = step("land", "land", branch="foundry/{run}", mergedInto="main")


@pytest.fixture
def forge(world, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with gitea.running(shutil.which("gitea")) as started:
        started.post("/user/repos", name="app", private=True, default_branch="main")
        world.url = started.url("app")
        world.laptop.git("remote", "set-url", "origin", world.url)
        yield started


@pytest.mark.slow
def test_a_change_reaches_a_protected_main_by_squash_and_ci_releases_it_once(
    world, forge, background
):
    laptop = world.laptop
    profiles = {
        "default": {"steps": [WORK, TEST, REVIEW, PROPOSE, PUBLISH, RELEASE]},
        "direct": {"steps": [WORK, step("land", "land")]},
    }
    laptop.commit(
        {".foundry/profiles.toml": tomlkit.dumps({"generation": 2, "profiles": profiles})}
    )
    laptop.git("push", "-q", "origin", "main")
    forge.wait_for_first_push("/repos/dev/app")
    forge.post("/repos/dev/app/branch_protections", rule_name="main", enable_push=False)

    laptop.foundry("run", "Fix it", "--id", "fix", "--remote", "origin", status=3)
    laptop.approve("fix")
    run = laptop.json("resume", "fix", status=3)
    assert run["sharedThrough"] == "127.0.0.1/dev/app"
    pull = forge.post("/repos/dev/app/pulls", title="Fix it", head="foundry/fix", base="main")
    merge = f"/repos/dev/app/pulls/{pull['number']}/merge"
    wait_for(  # it refuses until it has checked the pull request for conflicts
        lambda: forge.request("POST", merge, Do="squash", delete_branch_after_merge=True)[0] == 200,
        "the merge",
    )
    clones = [world.ci(), world.ci()]
    merged = clones[0].git("rev-parse", "HEAD")
    assert merged not in (run["base"], run["candidate"])
    assert [ready["id"] for ready in clones[0].json("list", *CI)] == ["fix"]

    jobs = [background(clone, "resume", "fix", *CI, "--wait", "2m") for clone in clones]
    said = [text for job in jobs for text in job.communicate(timeout=240)]

    assert [job.returncode for job in jobs] == [0, 0], said
    assert laptop.json("resume", "fix", *CI)["status"] == "succeeded"
    assert world.effects() == [f"fix {merged}"]
    assert world.ci().foundry("artifact", "get", "app", "--remote", "origin").stdout == "one\ntwo\n"

    laptop.git("pull", "-q", "origin", "main")
    declined = laptop.error("run", "Land directly", "--remote", "origin", "--profile", "direct")
    assert declined["code"] == "REMOTE_DECLINED" and "protected branch" in declined["message"]

    for clone in (laptop, *clones):
        said.append(clone.git("cat-file", "--batch-all-objects", "--batch"))
        home = (clone.path / ".git/foundry").rglob("*")
        said += [path.read_text("latin-1") for path in home if path.is_file()]
    assert not any(forge.token in text for text in (*said, declined["message"]))


def verdicts(world, commits):
    found = world.clone().json("verify", commits, "--remote", "origin")["commits"]
    return [commit["verdict"] for commit in found]


@pytest.mark.slow
@pytest.mark.parametrize("style", ["squash", "merge"])
def test_one_pull_request_follows_a_rebase_and_repairs_and_keeps_a_stranger_s_commit(
    world, forge, style
):
    laptop, pull = world.laptop, "/repos/dev/app/pulls/1"
    run = world.approved(ADD, CHECK, CARRY, PROPOSE)
    shown = []

    def resume_and_see_it_in_the_pull_request():
        run = laptop.json("resume", "fix", status=3)
        assert run["needs"] == "merge" and run["candidate"] not in shown
        shown.append(run["candidate"])
        wait_for(lambda: forge.get(pull)["head"]["sha"] == shown[-1], "the pull request")
        return run

    laptop.foundry("resume", "fix", status=3)
    forge.wait_for_first_push("/repos/dev/app")
    forge.post("/repos/dev/app/pulls", title="Fix it", head="foundry/fix", base="main")
    shown.append(run.candidate)

    moved = world.push_to_main({"moved": ""})
    laptop.foundry("rebase", "fix")
    assert resume_and_see_it_in_the_pull_request()["base"] == moved

    laptop.foundry("reply", "fix", "-m", "One more line", "--resume", status=3)
    assert forge.get(pull)["head"]["sha"] == shown[-1]  # nobody has approved the repair yet
    laptop.approve("fix")
    resume_and_see_it_in_the_pull_request()

    other = world.clone("--branch=foundry/fix")
    theirs = other.commit({"theirs": ""})
    other.git("push", "-q")
    laptop.foundry("reply", "fix", "-m", "And another", "--resume", status=3)
    laptop.approve("fix")
    refused = laptop.error("resume", "fix")
    assert refused["code"] == "REF_CONFLICT"
    assert other.git("ls-remote", "origin", "foundry/fix").split()[0] == theirs
    laptop.git("fetch", "-q")
    laptop.follow(refused["hint"].splitlines()[0], status=3)
    laptop.approve("fix")
    resume_and_see_it_in_the_pull_request()

    merge = {"Do": style, "head_commit_id": shown[-1], "delete_branch_after_merge": True}
    wait_for(lambda: forge.request("POST", f"{pull}/merge", **merge)[0] == 200, "the merge")
    assert laptop.json("resume", "fix")["status"] == "succeeded"
    assert [one["merged"] for one in forge.get("/repos/dev/app/pulls?state=all")] == [True]
    assert set(verdicts(world, f"{moved}..main")) == {"verified"}
    merged = world.clone()
    assert merged.git("diff", "--name-only", moved).split() == ["fix", "theirs"]
    assert (merged.path / "fix").read_text() == "line\n" * 3


@pytest.mark.slow
def test_a_shallow_clone_lands_three_runs_in_order(world, forge):
    base = world.profile(ADD, CHECK | {"runner": "ci"}, CARRY, LAND, RELEASE)
    for name in "cab":
        world.laptop.call("seal", "Fix it", run_id=name, remote="origin")
        world.laptop.call("resume", name, runners=["default", "ci"])
        world.laptop.accept(name)

    runs = world.ci().json("land", *CI, "--jobs", 3)

    assert [(run["id"], run["status"]) for run in runs] == [(n, "succeeded") for n in "cab"]
    commits = world.clone().git("rev-list", "--reverse", f"{base}..main").split()
    assert world.effects() == [f"{name} {oid}" for name, oid in zip("cab", commits, strict=True)]
    assert verdicts(world, f"{base}..main") == ["verified"] * 3
