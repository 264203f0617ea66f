import pytest

from tests.engine.support import LAND, check, work
from tests.helpers import Project
from tests.workspace import unprivileged
from tests.workspace.isolation_support import linked_and_private

OUT = 'cd "$GIT_FOUNDRY_OUT"'
slow = pytest.mark.slow


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("mkdir new; touch new/f; chmod 0 new", "(new/)"),
        (f"{OUT}; mkdir new; touch new/f; chmod 0 new", "output new cannot be read"),
        pytest.param("echo n > lib/old; chmod 444 lib", "lib/old", marks=slow),
        pytest.param("mkdir new; touch new/f; chmod 444 new", "new/f", marks=slow),
        pytest.param("echo n > lib/old; chmod 0 lib/old", "lib/old", marks=slow),
        pytest.param("chmod 0 .", "workspace unreadable", marks=slow),
        pytest.param(f"{OUT}; touch f; chmod 0 f", "output f cannot be read", marks=slow),
        pytest.param(f"{OUT}; touch f; chmod 0 .", "outputs cannot be read", marks=slow),
    ],
)
def test_what_cannot_be_read_fails_the_step_and_is_kept(project, driver, command, named):
    project.commit({"lib/old": "old\n"})
    isolation = "none" if command.endswith(" 0 .") else "private"  # which opens those again
    base = project.profile(work(f"echo more >> app.txt; {command}"), LAND, isolation=isolation)
    done = unprivileged.foundry(project, "run", "Do it", "--id", "r", status=1)

    assert named in done.stderr and project.git("rev-parse", "main") == base
    assert (driver.saved() / "app.txt").read_text() == "one\nmore\n"
    assert driver.saved("work-1.out").exists() == (OUT in command)


@slow
def test_an_unreadable_folder_that_is_ignored_or_from_setup_is_no_fault(project):
    project.commit({".gitignore": "cache/\n"})
    setup = "mkdir -p made/db; touch made/f; chmod 0 made/db"
    project.profile(work("mkdir -m 0 cache; touch new"), LAND, setup=setup)
    unprivileged.foundry(project, "run", "Do it")


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
@linked_and_private
def test_a_mark_in_the_index_hides_no_change(project, driver, flag, isolation):
    project.commit({"gone": "x\n"})
    hide = f"git update-index {flag} app.txt"
    steps = work(f"{hide} gone; echo two > app.txt; rm gone"), check(f"{hide}; echo 3 > app.txt")

    assert (
        "changed tracked files (app.txt)"
        in driver.stops("STEP_FAILED", *steps, isolation=isolation).message
    )
    assert driver.changes() == ["app.txt", "gone"]


@linked_and_private
def test_a_steps_sparse_checkout_deletes_nothing(project, driver, isolation):
    project.commit({"far/file": "x\n"})
    driver.run(
        work("git sparse-checkout set near && test ! -e far && echo two > app.txt"),
        isolation=isolation,
    )
    assert driver.changes() == ["app.txt"]


@pytest.fixture
def library(project, tmp_path):
    project.git("config", "--global", "protocol.file.allow", "always")
    library = Project.create(tmp_path / "library")
    project.git("submodule", "-q", "add", library.path, "lib")
    project.git("commit", "-qm", "Add a submodule")
    return library


@pytest.mark.parametrize(
    "then",
    [
        "git tag v1",
        pytest.param("git branch side; git checkout -q @^", marks=slow),
        pytest.param("git reset -q @^; git stash -q", marks=slow),
    ],
)
@linked_and_private
def test_a_commit_that_only_the_workspaces_submodule_has_is_refused_and_kept(
    driver, library, then, isolation
):
    step = work(f"touch new; cd lib; echo precious > app.txt; git commit -qam Bump; {then}")
    assert (
        "exists nowhere else"
        in driver.stops("STEP_FAILED", step, LAND, isolation=isolation).message
    )
    saved = Project(driver.saved() / "lib")
    assert "+precious" in saved.git("log", "--all", "-m", "-p")


def test_a_tag_that_the_submodules_remote_has_is_published(driver, library):
    library.git("switch", "-q", "--detach")
    release = library.commit({"app.txt": "released\n"})
    library.git("tag", "-am", "Release", "v1")
    driver.run(work("cd lib; git fetch -q --tags; git checkout -q v1"))
    assert driver.project.git("rev-parse", f"{driver.status().candidate}:lib") == release


@slow
@pytest.mark.parametrize(
    "command",
    [
        "git config status.showUntrackedFiles no; touch new",
        "git update-index --assume-unchanged app.txt; echo x > app.txt",
        "rm .git; echo x > app.txt",
    ],
)
def test_an_edit_in_a_submodule_cannot_be_hidden(driver, library, command):
    error = driver.stops("STEP_FAILED", work(f"touch new; cd lib; {command}"))
    assert "submodule lib" in error.message


@pytest.mark.slow
def test_what_setup_made_stays_out_however_much_it_is_and_whatever_the_step_adds(project, driver):
    project.commit({".gitignore": "*.o\n", "src/gone": "1\n", "src/thing": "1\n"})
    setup = "mkdir made; touch made/a src/a.o; cd src; touch $(seq 300)"
    step = """git add -f made src/1 src/a.o; touch made/b src/301 'src/:*'
        rm src/gone src/thing; mkdir src/thing; touch src/thing/new"""
    driver.run(work(step), setup=setup)
    assert driver.changes() == ["src/301", "src/:*", "src/gone", "src/thing", "src/thing/new"]


def test_a_mark_set_by_a_later_step_hides_no_change(driver):
    hides = "git update-index --assume-unchanged app.txt; echo two > app.txt"
    driver.run(work("touch new"), work(hides, "later"))
    assert driver.changes() == ["app.txt", "new"]
