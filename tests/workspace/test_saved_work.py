"""Whatever a step made and no candidate holds is saved outside the cache, and stays here."""

import json
import shutil
import subprocess

import pytest

from foundry_git import Store
from tests.engine.support import LAND, REVIEW, Driver, check, work
from tests.helpers import Project
from tests.workspace.isolation_support import linked_and_private, needs_sandbox

slow = pytest.mark.slow
COMMIT = "echo precious > new; git add new; git commit -qm Aside"
BACK = "git switch -qd $GIT_FOUNDRY_COMMIT"
DEEP = f"mkdir -p {'d/' * 1200}"


def saved_refs(project):
    return project.git("for-each-ref", "--format=%(refname)", "refs/foundry/saved").split()


def prune(project, **flags):
    with Store.open(project.path) as store:
        return store.prune(**flags)


@pytest.mark.parametrize(
    ("isolation", "command"),
    [
        ("private", f"git switch -qc aside; {COMMIT}; {BACK}"),
        pytest.param("private", f"{COMMIT}; {BACK}", marks=slow),
        pytest.param("none", f"{COMMIT}; {BACK}", marks=slow),
        pytest.param("private", f"git switch -qc aside; {COMMIT}; {BACK}; git gc -q", marks=slow),
        pytest.param("private", "echo precious > new; git add new; git stash -q", marks=slow),
        pytest.param("sandbox", f"{COMMIT}; {BACK}", marks=[slow, needs_sandbox]),
    ],
)
def test_commits_that_a_step_left_behind_are_saved_and_named(project, isolation, command):
    project.profile(work(f"{command}; touch other"), LAND, isolation=isolation)
    said = project.foundry("run", "Do it", "--id", "r").stderr
    shutil.rmtree(Driver(project).workspaces)
    project.git("gc", "-q", "--prune=now")

    (ref,) = saved_refs(project)
    assert ref in said and project.git("show", f"{ref}:new") == "precious"
    assert not (project.path / "new").exists()
    project.git("fsck")
    project.foundry("fsck")


@slow
def test_each_of_several_stashes_is_saved(project, driver):
    driver.run(work("for n in 1 2; do echo $n > app.txt; git stash -q; done; touch other"))
    assert {project.git("show", f"{ref}:app.txt") for ref in saved_refs(project)} == {"1", "2"}


@linked_and_private
def test_what_the_candidate_holds_is_not_saved_and_nor_are_caches(project, driver, isolation):
    project.commit({".gitignore": "__pycache__/\ntarget/\ndeps/\n"})
    caches = "mkdir __pycache__ target deps; touch __pycache__/a target/CACHEDIR.TAG deps/b"
    step = work(f"git switch -qc mine; {COMMIT}; {caches}")
    driver.run(step, check("touch litter"), LAND, keep=["deps"], isolation=isolation)
    assert saved_refs(project) == [] and not driver.saved().parent.exists()


@slow
def test_fetched_commits_are_no_work(project, driver):
    project.profile(work("git fetch -q; git branch theirs origin/main; touch new"))
    other = project.add_origin().clone("other")
    other.commit({"theirs": ""})
    other.git("push", "-q")
    driver.run()
    assert saved_refs(project) == []


@linked_and_private
def test_new_files_that_stay_out_of_the_candidate_are_saved(project, driver, isolation):
    project.commit({".gitignore": "lib/\n"})
    step = work("mkdir -p src/lib ../aside; touch new src/lib/a made/b ../aside/c")
    driver.run(step, setup="mkdir made; touch made/old", isolation=isolation)
    top = driver.saved().parent
    found = {str(path.relative_to(top)) for path in top.rglob("*") if path.is_file()}
    assert found == {"work-1/src/lib/a", "work-1/made/b", "work-1.beside/aside/c"}


@linked_and_private
def test_a_failed_runs_work_outlives_the_cache_and_prune_until_it_is_cancelled(
    project, driver, isolation
):
    step = work(f"{COMMIT}; {BACK}; echo only > w; git init -q sub; touch sub/x")
    driver.stops("STEP_FAILED", step, isolation=isolation)
    shutil.rmtree(driver.workspaces)
    places = [str(driver.saved()), *saved_refs(project)]
    assert prune(project).kept == places and len(places) == 2
    assert (driver.saved() / "w").read_text() == "only\n"
    assert driver.log("work") is not None
    assert Project(driver.saved() / "sub").git("status", "-s") == "?? x"
    assert len(project.git("worktree", "list").splitlines()) == 1

    driver.cancel()
    assert prune(project, dry_run=True).saved == prune(project).saved == places
    assert not driver.saved().exists() and saved_refs(project) == []


@slow
@pytest.mark.parametrize("command", [("forget", "r", "--yes"), ("archive", "r")])
def test_saved_work_is_never_pushed_and_goes_with_its_run(project, driver, command):
    project.commit({".gitignore": "*.log\n"})
    words = "echo PRE$((6*7))"
    aside = f"{words} > new; git add new; git stash -q; {words} > a.log; touch other"
    project.profile(work(aside), REVIEW)
    origin = project.add_origin()
    project.foundry("run", "Do it", "--id", "r", "--remote", "origin", status=3)
    assert saved_refs(project) and (driver.saved() / "a.log").exists()
    blob = project.git("hash-object", driver.saved() / "a.log")
    project.foundry("cancel", "r")
    project.foundry(*command)

    assert blob not in origin.git("cat-file", "--batch-all-objects", "--batch-check")
    assert saved_refs(project) == [] and not driver.saved().parent.exists()


@slow
def test_an_object_under_a_false_name_never_enters_the_repository(project, driver):
    name = "objects/$(echo $1 | sed 's,..,&/,')"
    forge = f"""path() {{ echo .git/{name}; }}; real=$(git rev-parse HEAD:new)
        cp -f $(path $(echo forged | git hash-object -w --stdin)) $(path $real)"""
    driver.run(work(f"{COMMIT}; {forge}; git update-ref --no-deref HEAD HEAD~; rm new; touch a"))
    assert saved_refs(project) == [] and any(driver.saved().glob(".git/objects/*/*"))
    project.git("fsck")


@slow
def test_saving_follows_no_link_and_keeps_no_steps_hooks_or_programs(project, driver, world):
    project.commit({"d/key": "tracked\n"})
    (world / "key").write_text("private")
    nested = "git init -q in; git -C in config core.fsmonitor trap; touch in/.git/hooks/pre-commit"
    driver.stops("STEP_FAILED", work(f'rm -r d; ln -s "$WORLD" d; touch d/key; {nested}; false'))
    assert (driver.saved() / "d").is_symlink() and not (driver.saved() / "in/.git/hooks").exists()
    assert "trap" not in (driver.saved() / "in/.git/config").read_text()


@slow
def test_a_kill_while_saving_loses_nothing(project, driver):
    once = f"test $GIT_FOUNDRY_ATTEMPT = 2 || {{ {COMMIT}; {BACK}; touch half; exit 1; }}; touch b"
    project.profile(work(once))
    env = {"GIT_FOUNDRY_FAILPOINT": "workspace.saved:1:kill"}
    project.foundry("run", "Do it", "--id", "r", env=env, status=-9)
    prune(project)
    driver.refused("STEP_FAILED", driver.resume)  # it records the end that the kill cut short
    assert driver.resume().status == "succeeded" and driver.changes() == ["b"]
    assert (driver.saved() / "half").exists() and len(saved_refs(project)) == 1


@pytest.fixture
def removed_afterwards(tmp_path, isolated):
    """pytest cannot remove folders that deep, should the test leave any."""
    yield
    subprocess.run(["rm", "-rf", tmp_path / "project", isolated / ".cache"], check=True)


@slow
@pytest.mark.usefixtures("removed_afterwards")
@linked_and_private
@pytest.mark.parametrize(
    "step",
    [
        work(f'cd "$GIT_FOUNDRY_OUT"; {DEEP}; touch {"d/" * 1200}f'),
        work(f"{DEEP}; touch {'d/' * 1200}f; false"),
        work(f"{DEEP}; cd -P {'d/' * 1200}; {DEEP}; touch {'d/' * 1200}f"),
        check(f'{DEEP}; cd -P {"d/" * 1200}; {DEEP}; cd "$GIT_FOUNDRY_OUT"; {DEEP}'),
    ],
    ids=["outputs", "files", "past the longest path", "a test"],
)
def test_folders_nested_far_too_deep_hold_up_no_later_run_nor_prune(project, step, isolation):
    project.profile(step, isolation=isolation)
    for words in (("run", "Do it", "--id", "r"), ("resume", "r")):
        done = project.foundry(*words, "--json", status=None)
        code = json.loads(done.stdout)["error"]["code"]
        assert code in ("STEP_FAILED", "LIMIT_EXCEEDED", "NO_CHANGE"), done.stderr
    Driver(project).cancel()
    assert Driver(project, "next").run(work(), check(), isolation=isolation).status == "succeeded"
    assert prune(project).kept == [] and not Driver(project).workspaces.exists()


@slow
def test_a_new_checkout_leaves_alone_one_that_was_moved_from_its_folder(project, tmp_path):
    project.profile(work(), REVIEW)
    for name in ("one", "two"):
        Driver(project, name).run()
    project.foundry("checkout", "one", folder := tmp_path / "edit")
    mine = Project(folder).commit({"mine": ""})
    project.git("worktree", "move", folder, tmp_path / "moved")
    project.foundry("checkout", "two", folder)
    assert Project(tmp_path / "moved").git("rev-parse", "HEAD") == mine
    project.foundry("amend", "one", "--from", tmp_path / "moved")
    assert "mine" in Driver(project, "one").changes()
