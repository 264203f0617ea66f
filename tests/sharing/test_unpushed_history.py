"""Sharing uploads no commit of the user's that the remote lacks, other than through --from."""

import pytest

from foundry_git import Store
from tests.engine.support import LAND, refusal
from tests.helpers import step
from tests.sharing.support import REVIEW, WORK

pytestmark = pytest.mark.slow


@pytest.fixture
def private(world):
    """A commit on the laptop's main that was never pushed."""
    world.profile(WORK, REVIEW, LAND)
    return world.laptop.commit({"key": "private\n"})


def is_there(world, oid):
    return bool(world.server.git("cat-file", "-t", oid, check=False))


@pytest.mark.parametrize("command", ["run", "seal", "create"])
def test_a_new_run_is_refused_and_the_hint_mends_that(world, private, command):
    words = (command, "Fix it", "--remote", "origin", *["--base", "HEAD"] * (command != "create"))
    error = world.laptop.error(*words)
    assert error["code"] == "USAGE"
    assert not is_there(world, private)
    assert world.laptop.call("list_runs") == []
    world.laptop.git(*error["hint"].splitlines()[0].partition(": git ")[2].split())
    assert world.laptop.json(*words, status=None)["sharedThrough"]


@pytest.mark.parametrize("command", ["share", "resume", "land", "rebased", "archived"])
def test_a_run_that_exists_is_refused(world, private, command):
    laptop = world.laptop
    laptop.foundry("run", "Fix it", "--id", "fix", status=3)
    laptop.approve("fix")
    if command == "rebased":  # its journal still names the first base
        laptop.git("reset", "-q", "--hard", "origin/main")
        laptop.call("rebase", "fix")
    if command == "archived":
        laptop.call("resume", "fix")
        laptop.call("archive", ["fix"])
    verb = command if command in ("resume", "land") else "share"
    done = laptop.foundry(verb, "fix", "--remote", "origin", status=None)
    assert "USAGE" in done.stdout + done.stderr
    assert not is_there(world, private)


def test_once_an_artifact_a_fork_and_from_upload_none_of_it(world, private):
    laptop = world.laptop
    laptop.foundry("run", "Fix it", "--id", "fix", status=3)
    laptop.call("fork", "fix", remote="origin")
    laptop.call("once", "key", lambda: 1, remote="origin")
    laptop.call("publish_artifact", "app", laptop.path / "app.txt", expected=None, remote="origin")
    laptop.call("seal", None, source="main", remote="origin")
    assert not is_there(world, private)


def test_a_forks_conflict_does_not_carry_its_parents_base(world, private):
    world.laptop.foundry("run", "Fix it", "--id", "fix", status=3)
    world.push_to_main({"app.txt": "one\nother\n"})
    refusal("USAGE", world.laptop.call, "fork", "fix", remote="origin")
    assert not is_there(world, private)


def test_a_stack_is_shared_with_its_parents_candidates(world):
    world.profile(step("work", "work", run="echo x > $GIT_FOUNDRY_RUN"), REVIEW, LAND)
    with Store.open(world.laptop.path) as store:
        for name, after in ("a", None), ("b", "a"), ("c", "b"):
            store.resume(store.seal("Do it", run_id=name, after=after).id)
        assert all(store.share(name).shared_through for name in "abc")


def test_an_empty_remote_is_refused(world):
    error = refusal("USAGE", world.laptop.call, "create_run", "Job", remote="origin")
    assert [hint.command.split()[:3] for hint in error.hints] == [["git", "push", "origin"]]
    assert not is_there(world, world.laptop.git("rev-parse", "HEAD"))


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_shallow_build_of_a_pull_request_can_share(world, private, has_moved):
    ref = "refs/pull/1/merge"
    world.laptop.git("push", "-q", "origin", f"{private}:{ref}")
    job = world.ci()
    job.git("fetch", "-q", "--depth=1", "origin", ref)
    job.git("checkout", "-q", "--detach", "FETCH_HEAD")
    if has_moved:
        world.laptop.git("push", "-q", "origin", f"{world.laptop.commit({'a': 'b'})}:{ref}")
    assert job.call("create_run", "Job", remote="origin").shared_through


def test_tracking_refs_answer_with_no_connection(world, network):
    world.profile(WORK, REVIEW, LAND)
    with network.failing("ls-remote", 1):
        world.laptop.call("seal", "Fix it", remote="origin")
        assert network.fired() == []


@pytest.mark.parametrize("rewrite", ["rebased", "reworded", "edited"])
def test_a_run_whose_base_was_rewritten_and_pushed_can_be_shared(world, private, rewrite):
    laptop = world.laptop
    laptop.foundry("run", "Fix it", "--id", "fix", status=3)
    world.push_to_main({"other": "1\n"})
    laptop.git("pull", "-q", "--rebase", "origin", "main")
    if rewrite == "reworded":
        laptop.git("commit", "-q", "--amend", "-m", "Other words")
    if rewrite == "edited":
        laptop.write({"key": "public\n"})
        laptop.git("commit", "-qa", "--amend", "--no-edit")
    laptop.git("push", "-q", "origin", "main")
    laptop.call("rebase", "fix")
    words = ["share", "fix", "--remote", "origin"]
    if rewrite != "rebased":
        words = laptop.error(*words)["hint"].rpartition("git foundry ")[2].split()
        assert not is_there(world, private)
    assert laptop.json(*words, status=None)["sharedThrough"]
