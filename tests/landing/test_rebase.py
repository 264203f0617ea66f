import pytest

from foundry_git.git.objects import Objects
from tests.engine.support import LAND, REVIEW, Driver, check, effect, lines, statuses, work
from tests.helpers import TIMEOUT_S, step


@pytest.mark.slow
def test_a_moved_target_keeps_the_work_and_rebase_tests_and_asks_again(project, driver, world):
    notify = effect('echo x >> "$WORLD/acts"', "notify")
    first = driver.run(work(), check(), notify, REVIEW, LAND)
    driver.approve()
    tip = project.commit({"other.txt": "theirs\n"})
    error = driver.refused("REF_CONFLICT", driver.resume)

    assert "git foundry rebase r" in error.hint
    assert (driver.status().status, project.git("rev-parse", "main")) == ("blocked", tip)
    rebased = driver.rebase()
    assert (rebased.base, rebased.sealed_base) == (tip, first.base)
    second = driver.resume()
    assert [one.attempts for one in second.steps][:4] == [1, 2, 1, 2]
    driver.refused("CHECKPOINT_MISMATCH", driver.approve, first.request.digest)
    driver.approve()
    driver.resume()
    assert project.git("rev-parse", "main", "main~").split() == [second.candidate, tip]
    assert lines(world / "acts") == ["x"]
    driver.refused("USAGE", driver.rebase)


def test_the_rebase_flag_does_not_ask_about_a_candidate_that_cannot_land(project, driver):
    driver.run(work(), check(runner="ci"), REVIEW, LAND)
    tip = project.commit({"other.txt": ""})
    run = driver.resume(rebase=True, runners=("default", "ci"))

    assert (run.base, statuses(run)["review"]) == (tip, ("waiting", 1))
    assert driver.resume(rebase=True).request == run.request


@pytest.mark.parametrize("when", ["before its sync", "before its pin"])
def test_a_merged_tree_that_gc_prunes_is_made_again(project, driver, monkeypatch, when):
    driver.run(work("touch new"), REVIEW, LAND)
    tip, sync_new = project.commit({"other.txt": ""}), Objects.sync_new

    def with_one_prune(*args):
        monkeypatch.setattr(Objects, "sync_new", sync_new)
        synced = when == "before its pin" and sync_new(*args)
        project.git("prune")
        return synced or sync_new(*args)

    monkeypatch.setattr(Objects, "sync_new", with_one_prune)
    rebased = driver.rebase()

    assert Objects.sync_new is sync_new
    assert project.git("diff", "--name-only", tip, rebased.candidate) == "new"


def test_the_rebase_flag_is_harmless_with_no_branch_to_follow(project, driver):
    project.profile(work(), REVIEW, step("land", "land", branch="foundry/{run}"))
    project.git("switch", "-q", "--detach")
    driver.seal()
    driver.resume(rebase=True)
    driver.approve()

    assert driver.resume(rebase=True).candidate == project.git("rev-parse", "foundry/r")


def test_rebasing_gives_up_on_a_target_that_never_rests(project, driver, monkeypatch):
    monkeypatch.setattr("foundry_git.engine.driver.MOST_REBASES", 2)
    move_main = f"cd '{project.path}'; echo x >> app.txt; git commit -qam x"
    project.profile(work("touch new"), check(move_main), LAND)
    driver.seal()

    driver.refused("REF_CONFLICT", driver.resume, rebase=True)
    assert len(driver.events("run.rebased")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("rewrite", ["commit -q --amend -m Rewritten", "reset -q --hard HEAD~"])
@pytest.mark.parametrize("how", ["rebase", "resume --rebase"])
def test_a_run_follows_a_rewritten_target_and_verifies(project, driver, rewrite, how):
    project.profile(work(), check(), LAND)
    project.commit({"typo.txt": "x\n"})
    driver.seal()
    project.git(*rewrite.split())
    tip = project.git("rev-parse", "main")
    assert "git foundry rebase r" in driver.refused("REF_CONFLICT", driver.resume).hint
    if how == "rebase":
        driver.rebase()
    driver.resume(rebase=how != "rebase")

    assert project.git("rev-parse", "main~") == tip and driver.changes() == ["app.txt"]
    project.git("reflog", "expire", "--expire=now", "--all")
    project.git("gc", "-q", "--prune=now")
    assert driver.verdict() == "verified"


def test_a_target_that_is_gone_is_named_with_the_command_that_restores_it(project, driver):
    project.profile(work(), REVIEW, LAND)
    project.git("switch", "-qc", "topic")
    run = driver.run()
    project.git("switch", "-q", "main")
    project.git("branch", "-qD", "topic")
    assert f"git branch topic {run.base}" in driver.refused("REF_CONFLICT", driver.rebase).hint


def test_rebase_refuses_while_an_effect_is_in_doubt(project, driver):
    driver.stops("EFFECT_IN_DOUBT", work(), effect("false"), LAND)
    project.commit({"other.txt": ""})
    driver.refused("EFFECT_IN_DOUBT", driver.rebase)


def test_a_failed_run_can_be_rebased_onto_its_fix(project, driver):
    driver.stops("STEP_FAILED", work(), check("test -e fix"), LAND)
    project.commit({"fix": ""})
    driver.rebase()

    assert statuses(driver.resume())["work"] == ("succeeded", 1)


@pytest.mark.slow
def test_five_stories_at_once_all_land(project, world):
    meet = """test ! -s "$GIT_FOUNDRY_FEEDBACK" || exec sed -i -E '/^[<=>]{7}/d' app.txt
        touch "$WORLD/$GIT_FOUNDRY_RUN" $GIT_FOUNDRY_RUN.txt; echo $GIT_FOUNDRY_RUN >> app.txt
        until test $(ls "$WORLD" | wc -l) = 5; do sleep 0.1; done"""
    base = project.profile(work(meet), check("grep -q $GIT_FOUNDRY_RUN app.txt"), LAND)
    names = ["a", "b", "c", "d", "e"]
    started = [project.start("run", f"Story {name}", "--id", name, "--rebase") for name in names]
    ends = [(process.communicate(timeout=3 * TIMEOUT_S)[1], process.wait()) for process in started]

    assert [status for _, status in ends] == [0] * 5, ends
    landed = project.git("rev-list", f"{base}..main").split()
    assert sorted(landed) == sorted(Driver(project, name).status().candidate for name in names)
    assert sorted(lines(project.path / "app.txt")) == [*names, "one"]
    assert project.git("status", "--porcelain") == ""
    project.git("fsck", "--strict")
