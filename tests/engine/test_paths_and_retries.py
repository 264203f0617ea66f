"""A test is skipped only where its paths are untouched, and a flaky one is tried again first."""

import pytest

from foundry_git.engine import supervisor_client
from foundry_git.engine.steps import test as test_step
from foundry_git.lineage import evidence
from tests.engine.support import LAND, REVIEW, agent, check, lines, statuses, work
from tests.helpers import step


@pytest.fixture(autouse=True)
def packages(project):
    project.commit({"api/a": "", "web/a": "", "lock": ""})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "paths", "status"),
    [
        ("touch web/b", ["api"], "skipped"),
        ("touch api/b.md", ["api", ":!*.md"], "skipped"),
        ("touch api/b", ["api"], "succeeded"),
        ("mv api/a web/b; touch api/c", ["api/"], "succeeded"),
        ("chmod +x api/a", ["api"], "succeeded"),
        ("echo x > lock", ["api", ":!lock"], "succeeded"),
        ("touch web/b", ["api", "aip"], "succeeded"),
        ("true", ["api"], "succeeded"),
    ],
)
def test_a_test_is_skipped_only_if_nothing_that_it_needs_has_changed(
    project, driver, change, paths, status
):
    run = driver.run(
        work(change, allowEmpty=True), check(paths=paths), LAND, setupFiles=["lock", "*.new"]
    )
    assert statuses(run)["test"] == (status, int(status != "skipped")) and run.status == "succeeded"
    if change != "true":
        said = project.foundry("verify", "main").stdout
        assert "verified" in said and ("was skipped" in said) == (status == "skipped")


def test_a_skipped_test_needs_no_runner_and_runs_once_an_edit_touches_it(driver):
    driver.run(work("touch web/b"), check(paths=["api"], runner="mac"), REVIEW, LAND)
    assert driver.call("review").tests[0].outcome == "skipped"
    (driver.call("checkout") / "api/b").touch()
    driver.call("amend")
    assert driver.resume().needs == "runner"


def test_a_forged_skip_is_refused_and_does_not_verify(driver, monkeypatch):
    monkeypatch.setattr(test_step, "may_skip", lambda *_: True)
    driver.stops("GATE_FAILED", work("touch api/b"), check("false", paths=["api"]), LAND)
    with monkeypatch.context() as patch:
        patch.setattr(evidence, "may_skip", lambda *_: True)
        driver.resume()
    assert driver.verdict() == "broken"


def test_a_publish_step_cannot_take_from_a_test_that_may_be_skipped(driver):
    publish = step("publish", "publish", artifact="x", **{"from": "test/x"})
    assert "has paths" in driver.stops("CONFIG_INVALID", check(paths=["api"]), publish).message


def test_a_retry_comes_before_any_repair_and_review_calls_it_flaky(driver, world, monkeypatch):
    pauses = []
    monkeypatch.setattr(supervisor_client.Supervisors, "pause", lambda _, s: pauses.append(s))
    flaky = check("test $GIT_FOUNDRY_ATTEMPT = 3", retries=2, backoff="5s", repair="work")
    assert driver.run(agent(), flaky, REVIEW).request
    assert len(pauses) == 2 and 0 < pauses[0] <= 5 and pauses[0] < pauses[1] <= 10
    assert len(lines(world / "calls")) == 1 and driver.warnings() == {"flaky": ["test"]}
