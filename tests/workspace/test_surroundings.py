"""What a step finds around it: the user's settings and hooks, outside paths, and the teardown."""

import pytest

from tests.engine.support import LAND, Driver, check, effect, lines, work
from tests.helpers import Project, wait_for
from tests.outside_programs import script
from tests.workspace.isolation_support import needs_sandbox

slow = pytest.mark.slow
every_level = pytest.mark.parametrize(
    "isolation",
    [
        "none",
        pytest.param("private", marks=slow),
        pytest.param("sandbox", marks=[needs_sandbox, slow]),
    ],
)
TEARDOWN = 'echo $GIT_FOUNDRY_STEP $GIT_FOUNDRY_PORT >> "$WORLD/down"; touch litter'


def torn_down(world):
    return [line.split()[0] for line in lines(world / "down")]


def test_an_effect_meets_the_users_relative_hooks_and_settings_from_the_environment(
    project, driver, monkeypatch
):
    script(project.path / ".husky/_/pre-commit", "git config from.env")
    project.write({".husky/_/.gitignore": "*\n"})
    project.profile(effect("git commit -q --allow-empty -m x"))
    project.git("config", "core.hooksPath", ".husky/_")
    for name, value in {"COUNT": "1", "KEY_0": "from.env", "VALUE_0": "hooked"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    driver.run()
    assert driver.log("release") == b"hooked\n"


def test_two_repositories_have_no_folder_name_in_common(project, tmp_path):
    runs = Driver(project), Driver(Project.create(tmp_path / "other/project"))
    for run in runs:
        run.run(check('basename "$PWD"'))
    assert runs[0].log("test") != runs[1].log("test")


@every_level
def test_a_path_out_of_the_checkout_is_named_and_the_advice_works(isolated, isolation):
    project = Project.create(isolated / "project")
    project.write({isolated / "dep/lib": "found\n"})
    (project.path / "vendor").symlink_to("../dep")
    project.git("add", "vendor")
    run = Driver(project)
    run.stops("STEP_FAILED", check("cat vendor/lib"), isolation=isolation)
    (warning,) = run.heard.warnings
    assert "../dep leads out of your checkout" in warning
    again = Driver(project, "again")
    again.run(check("cat vendor/lib"), isolation=isolation, setup=warning.split("`")[1])
    assert again.log("test") == b"found\n" and again.status().status == "succeeded"


@every_level
def test_included_links_lead_where_the_users_do(project, driver, world, isolation):
    project.commit({".gitignore": "link*\nlocal\n", ".worktreeinclude": "link*\n"})
    project.write({world / "file": "far\n", "local": "near\n"})
    for number, end in enumerate(("../world/file", "local", project.path / "local", "app.txt")):
        (project.path / f"link{number}").symlink_to(end)
    driver.run(work(), check("cat link*"), isolation=isolation)
    assert driver.log("test").split() == [b"far", b"near", b"near", b"one", b"more"]


@pytest.mark.slow
@every_level
def test_teardown_follows_each_step_and_its_failure_is_a_warning(driver, world, isolation):
    test = check("test $GIT_FOUNDRY_ATTEMPT = 2", repair="work")
    keys = {"teardown": f"{TEARDOWN}; echo Oh; exit 7", "writable": [str(world)]}
    driver.run(work(), test, LAND, effect("true"), isolation=isolation, **keys)
    assert torn_down(world) == ["work", "test", "work", "test", "release"]
    assert driver.changes() == ["app.txt"] and driver.verdict() == "verified"
    assert driver.heard.warnings[0] == "the teardown after 'work' failed: exit code 7 (Oh)"


@slow
@pytest.mark.parametrize("isolation", ["none", "private"])
@pytest.mark.parametrize("end", ["timeout", "terminate", "cancel", "kill"])
def test_teardown_follows_a_step_that_is_cut_short(project, driver, world, isolation, end):
    hold = 'test -e "$WORLD/up" || { touch "$WORLD/up"; sleep 100; }; touch new'
    step = work(hold, timeout="1s" if end == "timeout" else "1h")
    project.profile(step, isolation=isolation, teardown=TEARDOWN)
    with project.start("run", "Do it", "--id", "r") as process:
        wait_for((world / "up").exists)
        if end == "cancel":
            driver.cancel()
        elif end != "timeout":
            getattr(process, end)()
        process.communicate()
    assert torn_down(world) == ["work"] * (end != "kill")
    if end == "kill":
        Driver(project, "other").run()  # it must leave that workspace alone
        driver.resume()
        assert torn_down(world) == ["work"] * 3 and driver.changes() == ["new"]
