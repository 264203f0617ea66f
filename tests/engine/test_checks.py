"""Test steps, and the gate that reads their results."""

import zlib

import pytest

from tests.engine.support import LAND, REVIEW, check, effect, lines, statuses, work

MEET = (
    'touch "$WORLD/$GIT_FOUNDRY_STEP" mine.$GIT_FOUNDRY_STEP; '
    'until test -e "$WORLD/a" -a -e "$WORLD/b" -a -e "$WORLD/c"; do sleep 0.05; done; '
    'echo same; test "$(ls mine.*)" = mine.$GIT_FOUNDRY_STEP'
)


def test_a_test_sees_only_the_candidate(project, driver):
    project.commit({".gitignore": "*.cache\n"})
    project.write({"mine.cache": "", "untracked": "", "app.txt": "edited"})
    clean = 'test -z "$(git status --porcelain --ignored)" && grep -q more app.txt'
    litter = "mkdir -p ro/x; touch left.cache left ro/x/y; chmod -R a-w ro"
    run = driver.run(
        work("echo more >> app.txt; touch agent.cache"),
        check(f"{clean} && {litter}"),
        check(f'{clean} && test "$(git rev-parse HEAD)" = $GIT_FOUNDRY_COMMIT', "second"),
    )
    assert (run.status, driver.changes()) == ("succeeded", ["app.txt"])


def test_an_edit_hidden_from_git_does_not_reach_the_next_test(driver):
    hide = "git update-index --skip-worktree app.txt; echo hidden > app.txt"
    once = f"if test $GIT_FOUNDRY_ATTEMPT = 1; then {hide}; false; else grep -q one app.txt; fi"
    driver.stops("STEP_FAILED", check(once))
    assert driver.resume().status == "succeeded"


@pytest.mark.parametrize(
    "command",
    ["echo x > app.txt; git commit -qam x", "rm app.txt", "chmod +x app.txt", 'rm -rf "$PWD"'],
)
def test_a_test_that_changes_a_tracked_file_fails(driver, command):
    message = driver.stops("STEP_FAILED", check(command)).message
    assert "changed tracked files (app.txt)" in message or "its own workspace" in message


def test_a_file_committed_against_its_attributes_is_not_blamed_on_the_test(project, driver):
    project.commit({"dos.txt": "a\r\nb\r\n"})
    project.commit({".gitattributes": "*.txt text eol=lf\n"})
    assert driver.run(check("touch -t 200001010000 dos.txt")).status == "succeeded"


def test_only_kept_paths_survive_between_checkouts(driver, world):
    setup = (
        "mkdir -p deps other pkg/a/mods; for d in deps other pkg/a/mods; do echo x >> $d/n; done; "
        'echo $(wc -l < deps/n) $(wc -l < other/n) $(wc -l < pkg/a/mods/n) >> "$WORLD/n"'
    )
    driver.run(check(), check(name="second"), setup=setup, keep=["deps", "pkg/*/mods"])
    assert lines(world / "n") == ["1 1 1", "2 1 2"]


def test_kept_paths_that_work_makes_stay_out_of_the_candidate(driver):
    make = "mkdir -p deps pkg/a/mods; touch deps/x pkg/a/mods/x pkg/a/source pkg/a/x.db"
    driver.run(work(make), keep=["deps/", "pkg/*/mods", "pkg/a/*.db"])
    assert driver.changes() == ["pkg/a/source"]


def test_parallel_tests_run_at_once_each_in_its_own_checkout(driver, world):
    together = [check(MEET, name, parallel=True, timeout="100s") for name in "abc"]
    assert driver.run(*together).status == "succeeded"


def test_more_parallel_tests_than_slots_take_turns(driver, world, monkeypatch):
    monkeypatch.setattr("foundry_git.engine.steps.test.MOST_AT_ONCE", 2)
    driver.run(*(check('pwd >> "$WORLD/where"', name, parallel=True) for name in "abcde"))

    assert len(lines(world / "where")) == 5
    assert len(set(lines(world / "where"))) <= 2


def test_parallel_failures_reach_one_repair_together(driver, world):
    tests = [
        check(f"echo {name} says no; grep -q 2 app.txt", name, parallel=True, repair="work")
        for name in "ab"
    ]
    mend = 'cp "$GIT_FOUNDRY_FEEDBACK" "$WORLD/seen"; echo $GIT_FOUNDRY_ATTEMPT > app.txt'
    run = driver.run(work(mend), *tests, check(name="c", parallel=True))

    assert set(statuses(run).values()) == {("succeeded", 2)}
    for name in "ab":
        assert f"==> {name} <==\n{name} says no\n" in (world / "seen").read_text()


def test_a_controller_does_only_its_own_runners_steps(driver):
    run = driver.run(work(), check(runner="mac"), check(name="last"))
    assert (run.status, run.next) == ("waiting", "git foundry resume r --runner mac")

    run = driver.resume(runners=("mac",))
    assert [one.status for one in run.steps] == ["succeeded", "succeeded", "pending"]
    assert driver.resume().status == "succeeded"


@pytest.mark.parametrize(
    "command",
    [
        "echo '#' >> .foundry/profiles.toml",
        "mkdir -p .Foundry; touch .Foundry/allowed_signers",
        "git mv -k scripts/release.sh elsewhere.sh",
        "chmod +x scripts/release.sh",
    ],
)
def test_a_change_to_a_protected_path_goes_no_further(project, driver, world, command):
    project.commit({"scripts/release.sh": "true\n"})
    steps = work(command), effect('touch "$WORLD/released"'), LAND
    error = driver.stops("GATE_FAILED", *steps, protect=["scripts/", ":!*.toml"])

    assert "protected" in error.message
    assert (driver.status().status, lines(world / "released")) == ("blocked", [])
    assert project.git("rev-parse", "main") == driver.status().base


def test_the_gate_runs_even_when_no_step_follows_the_work(driver):
    driver.stops("GATE_FAILED", work("rm -rf .foundry"))


def test_the_gate_names_only_results_for_the_current_tree(driver):
    test = check("grep -q 2 app.txt", repair="work")
    run = driver.run(work("echo $GIT_FOUNDRY_ATTEMPT > app.txt"), test, REVIEW)
    failed, passed = (e["data"]["testResultDigest"] for e in driver.events("test.finished"))
    count = len(driver.events())

    assert passed == run.steps[1].test_result_digest
    driver.gate()
    driver.gate(passed)
    driver.refused("GATE_FAILED", driver.gate, failed)
    driver.refused("USAGE", driver.gate, "")
    assert len(driver.events()) == count


def test_the_gate_fails_before_the_tests_have_passed(driver):
    driver.run(work(), check(runner="ci"), LAND)
    assert "no pass" in driver.refused("GATE_FAILED", driver.gate).message


def test_a_stored_result_that_was_edited_stops_the_landing(project, driver):
    run = driver.run(work(), check(), REVIEW, LAND)
    driver.approve()
    oid = driver.events("test.finished")[0]["data"]["testResult"]
    loose = project.path / ".git/objects" / oid[:2] / oid[2:]
    edited = zlib.decompress(loose.read_bytes()).replace(b'"true"', b'"echo"')
    loose.unlink()
    loose.write_bytes(zlib.compress(edited))

    driver.refused("GATE_FAILED", driver.gate, run.steps[1].test_result_digest)
    driver.refused("GATE_FAILED", driver.resume)
    assert project.git("rev-parse", "main") == run.base
