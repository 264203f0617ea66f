import pytest

from foundry_git.engine.outputs import _SETUP_ENDED, ON_THE_BASE, own_output
from tests.engine.support import check, work

INSTALL = "printf 'fetched %s' packages"


def test_an_install_that_succeeds_is_only_in_the_log(project, world):
    agent = work('cp "$GIT_FOUNDRY_FEEDBACK" "$WORLD/feedback"; echo $GIT_FOUNDRY_ATTEMPT > n')
    project.profile(agent, check("echo tested; grep -q 2 n", repair="work"), setup=INSTALL)
    shown = project.foundry("run", "Change it", "--id", "r").stderr
    assert "fetched packages" not in shown
    assert (world / "feedback").read_text() == "tested\n"
    assert "fetched packages" in project.foundry("logs", "r").stdout


@pytest.mark.parametrize("setup", [INSTALL, f"test -e n || {INSTALL}"])
def test_what_ran_again_on_the_base_is_no_feedback(driver, world, setup):
    agent = work('cp "$GIT_FOUNDRY_FEEDBACK" "$WORLD/feedback"; echo $GIT_FOUNDRY_ATTEMPT > n')
    test = check("if grep -qs 1 n; then echo gone; exit 127; fi; echo fine", repair="work")
    driver.run(agent, test, setup=setup)
    assert (world / "feedback").read_text() == "gone\n"


def test_an_install_that_fails_shows_its_output(project):
    project.profile(work(), setup=f"{INSTALL}; false")
    assert "work | fetched packages" in project.foundry("run", "Change it", status=1).stderr


def test_the_end_of_setup_is_found_wherever_the_log_is_cut_into_chunks():
    log = b"installed" + _SETUP_ENDED + b"tested" + ON_THE_BASE + b"again" + _SETUP_ENDED
    for at in range(len(log)):
        assert b"".join(own_output([log[:at], log[at:]].copy)) == b"tested"
