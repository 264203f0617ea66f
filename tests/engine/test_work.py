import pytest

from tests.engine.support import LAND, REVIEW, check, lines, statuses, work
from tests.helpers import step

REMEMBER = 'cat > "$WORLD/stdin.$GIT_FOUNDRY_ATTEMPT"; cp "$GIT_FOUNDRY_FEEDBACK" "$WORLD/feedback"'
COUNT = "echo $GIT_FOUNDRY_ATTEMPT > app.txt"


def test_the_candidate_is_one_commit_whether_or_not_the_step_commits(project, driver):
    commits = "echo a > a; git add a; git commit -qm one; git switch -qc side; echo b > b"
    run = driver.run(work(commits), work("git rm -q app.txt", "second"), LAND, isolation="none")

    assert project.git("rev-parse", "main", "main~").split() == [run.candidate, run.base]
    assert driver.changes() == ["a", "app.txt", "b"]
    assert project.git("log", "-1", "--format=%an%n%B").splitlines() == [
        "Test User",
        "one",
        "",
        "Foundry-Run: r",
        f"Foundry-Plan: {run.plan_digest}",
    ]
    assert project.git("rev-parse", "side") != run.candidate
    assert not driver.linked_workspaces()


def test_prompt_and_story_arrive_on_stdin_and_never_meet_a_shell(project, driver, world):
    story = "Fix $(touch \"$WORLD/ran\") `id` 'it'; 日本語\n\nFoundry-Run: other"
    project.commit({"prompt.md": "\ufeffBe brief.\r\n"})
    copy = 'cp "$GIT_FOUNDRY_STORY" story.txt'
    project.profile(work(f"{REMEMBER}; {copy}", prompt="prompt.md"), check('test -z "$(cat)"'))
    driver.seal(story)
    run = driver.resume()

    assert (world / "stdin.1").read_text() == f"Be brief.\n\n{story}\n"
    assert (driver.show("story.txt"), (world / "feedback").read_text()) == (story, "")
    assert not (world / "ran").exists()
    assert "other" not in project.git("log", "-1", "--format=%(trailers)", run.candidate)


def test_a_command_gets_the_documented_variables(driver, world, monkeypatch):
    monkeypatch.setenv("GIT_FOUNDRY_EFFECT_KEY", "of an outer run")
    run = driver.run(work(), check('env > "$WORLD/env"', env={"LITERAL": "$HOME *"}))

    env = dict(line.partition("=")[::2] for line in lines(world / "env"))
    ours = {name[12:]: value for name, value in env.items() if name.startswith("GIT_FOUNDRY_")}
    named = {"RUN": "r", "STEP": "test", "ATTEMPT": "1", "BASE": run.base, "COMMIT": run.candidate}
    named |= {"BRANCH": "main", "CHECKOUT": str(driver.cwd), "ISOLATION": "private"}
    assert ours.items() >= named.items()
    assert ours.keys() - named.keys() == {
        "STORY",
        "FEEDBACK",
        "INSIDE",
        "PORT",
        "OUT",
        "IN",
    }
    assert env["LITERAL"] == "$HOME *"


def test_a_failed_test_goes_back_to_the_work_step_with_its_output(driver, world):
    test = check('echo "saw $(cat app.txt)" >&2; grep -q 3 app.txt', repair="work")
    run = driver.run(work(f"{REMEMBER}; {COUNT}"), test)

    assert statuses(run) == {"work": ("succeeded", 3), "test": ("succeeded", 3)}
    assert (world / "feedback").read_text() == "saw 2\n"
    assert lines(world / "stdin.1") == ["Do it"]
    assert lines(world / "stdin.2")[::4] == ["Do it", "saw 1"]


def test_repair_stops_when_attempts_run_out_and_resume_tries_again(project, driver):
    test = check("grep -q 3 app.txt", repair="work", attempts=2)
    driver.stops("STEP_FAILED", work(COUNT), test, LAND)

    failed = driver.status()
    assert (failed.status, failed.lease, failed.next) == ("failed", None, "git foundry resume r")
    assert project.git("rev-parse", "main") == failed.base
    assert statuses(driver.resume())["work"] == ("succeeded", 3)


@pytest.mark.slow
def test_a_rejection_is_feedback_and_its_request_can_never_be_approved(project, driver, world):
    review = step("review", "checkpoint", repair="work")
    first = driver.run(work(f"{REMEMBER}; {COUNT}"), check(), review, LAND)
    driver.reject("Use 'two', not $1")
    driver.refused("CHECKPOINT_MISMATCH", driver.approve, first.request.digest)
    second = driver.resume()

    assert (world / "feedback").read_text() == "Use 'two', not $1\n"
    assert statuses(second)["test"] == ("succeeded", 2)
    driver.refused("CHECKPOINT_MISMATCH", driver.approve, first.request.digest)
    assert driver.resume().status == "waiting"
    driver.approve()
    assert driver.resume().status == "succeeded"
    assert (project.path / "app.txt").read_text() == "2\n"


def test_without_repair_a_rejection_ends_the_run(project, driver):
    run = driver.run(work(), REVIEW, LAND)
    driver.reject("No")

    assert driver.refused("RUN_REJECTED", driver.resume).exit_status == 1
    assert (driver.status().status, project.git("rev-parse", "main")) == ("rejected", run.base)


def test_a_step_that_exits_0_having_done_nothing_fails(driver):
    driver.project.commit({".gitignore": "*.log\n"})
    driver.stops("NO_CHANGE", work("touch app.txt agent.log"))


@pytest.mark.parametrize(
    "idle", [work("true", allowEmpty=True), work('echo plan > "$GIT_FOUNDRY_OUT/plan"')]
)
def test_an_output_or_allow_empty_excuses_an_unchanged_tree(driver, idle):
    run = driver.run(idle, LAND)
    assert (run.status, run.candidate) == ("succeeded", run.base)


def test_a_failed_attempt_is_saved_and_none_of_it_is_reused(driver):
    once = 'echo x > "try$GIT_FOUNDRY_ATTEMPT"; test $GIT_FOUNDRY_ATTEMPT = 2'
    driver.stops("STEP_FAILED", work("touch first", "first"), work(once))
    driver.resume()

    assert driver.changes() == ["first", "try2"]
    assert (driver.saved() / "try1").exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ('rm -rf "$PWD"', "removed its own workspace"),
        ("git init -q inner; touch inner/x", "cannot hold"),
        ("git init -q inner; git -C inner commit -qm x --allow-empty", "repository at inner"),
        ("mkdir .GIT; touch .GIT/x", "invalid path"),
        ("kill -9 $$", "killed by signal 9"),
    ],
)
def test_work_that_no_commit_can_hold_fails_the_step(driver, command, cause):
    assert cause in driver.stops("STEP_FAILED", work(command)).message


def test_a_step_may_replace_its_git_link(driver):
    driver.run(
        work("rm .git; git init -q; echo x > new"),
        check("test -f new && rm .git"),
        check("git diff --quiet HEAD", "again"),
        isolation="none",
    )
    assert driver.changes() == ["new"]


def test_what_setup_makes_stays_out_of_the_candidate(project, driver):
    project.commit({".gitignore": "deps/\nforced\n"})
    setup = "mkdir -p deps made; touch deps/lib made/lib :odd forced"
    careless = "test -f deps/lib && git add -f forced && : > .gitignore && git add -A && touch new"
    driver.run(work(careless), check("test -f made/lib"), setup=setup)

    assert driver.changes() == [".gitignore", "new"]


def test_a_setup_that_changes_tracked_files_fails(driver):
    error = driver.stops("STEP_FAILED", work(), setup="echo x >> app.txt")
    assert "setup changed tracked files (app.txt)" in error.message


def test_work_that_broke_the_setup_can_still_be_repaired_after_a_resume(driver, world):
    mend = f"{REMEMBER}; if test -e broken; then mv broken fine; else touch broken; fi"
    driver.project.profile(
        work(mend), check(repair="work", runner="ci"), setup="echo installing; test ! -e broken"
    )
    driver.run()
    driver.resume(runners=("ci",))
    run = driver.resume(runners=("ci", "default"))

    assert (run.status, driver.changes()) == ("succeeded", ["fine"])
    assert "setup failed: exit code 1" in (world / "feedback").read_text()
    assert "installing" in (world / "feedback").read_text()
    assert "goes on without it" in driver.heard.warnings[0]


def test_a_work_step_that_a_repair_only_passes_through_need_not_change_anything(driver):
    stamp = work("echo fixed > stamp", "stamp")
    run = driver.run(work(), stamp, check("test $GIT_FOUNDRY_ATTEMPT = 2", repair="work"))

    assert (run.status, statuses(run)["stamp"]) == ("succeeded", ("succeeded", 2))


@pytest.mark.parametrize("by_chance", [True, False])
def test_resuming_a_repair_that_changes_nothing_lets_the_test_decide(driver, by_chance):
    test = check("test $GIT_FOUNDRY_ATTEMPT = 2" if by_chance else "false", repair="work")
    driver.stops("NO_CHANGE", work("echo right > app.txt"), test)

    if by_chance:
        assert driver.resume().status == "succeeded"
    else:
        driver.refused("NO_CHANGE", driver.resume)
    assert statuses(driver.status())["test"][1] == 2


def test_a_rejection_is_never_met_by_changing_nothing(driver):
    driver.run(work("echo right > app.txt"), {**REVIEW, "repair": "work"})
    driver.reject("No")

    driver.refused("NO_CHANGE", driver.resume)
    driver.refused("NO_CHANGE", driver.resume)
