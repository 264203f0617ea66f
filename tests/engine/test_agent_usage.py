"""With `agent`, a step's log is in words, and every clone knows what its attempts used."""

import json
import os
import shlex
import signal

import pytest

from foundry_git.plan.head import AgentUsage
from tests.engine.support import LAND, REVIEW, Driver, check, statuses, work
from tests.helpers import Project
from tests.workspace.isolation_support import NO_SANDBOX


def prints(**line):
    return f"printf '%s\\n' {shlex.quote(json.dumps(line))}"


SAYS = prints(type="assistant", message={"content": [{"type": "text", "text": "<b>Hello</b>"}]})
USES = prints(type="result", total_cost_usd=0.25, usage={"input_tokens": 1000, "output_tokens": 7})
GIVES_UP = prints(type="result", is_error=True, result="rate limit", total_cost_usd=0.5)
REFUSED = prints(type="assistant", error="authentication_failed", message={"content": []})


def claude(run, **keys):
    return work(run, agent="claude", **keys)


def test_an_error_in_the_stream_fails_a_command_that_exits_0_and_its_cost_counts(driver):
    error = driver.stops("STEP_FAILED", claude(f"touch new; {GIVES_UP}", retries=1))
    assert error.message.endswith("its agent reported an error: rate limit")
    assert driver.status().usage == AgentUsage(cost_usd=1.0)


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("claude", REFUSED),
        ("codex", prints(type="turn.failed", error={"message": "status 401 Unauthorized: no"})),
        ("gemini", "exit 41"),
        ("opencode", prints(type="error", error={"name": "ProviderAuthError"})),
        ("opencode", prints(type="error", error={"data": {"statusCode": 401}})),
    ],
)
def test_an_agent_that_is_not_signed_in_is_not_retried(driver, name, run):
    error = driver.stops("STEP_FAILED", work(f"{run}; exit 1", agent=name, retries=1))
    assert f"sign in to {name}" in error.message and not driver.events("work.retried")


def test_a_refused_sign_in_that_the_agent_got_past_is_forgotten(driver):
    driver.stops("STEP_FAILED", claude(f"{REFUSED}; {SAYS}; {GIVES_UP}", retries=1))
    assert driver.events("work.retried")


def test_figures_that_add_up_to_too_much_fail_nothing(driver):
    uses = prints(type="result", usage={"input_tokens": 10**10})
    run = driver.run(claude(f"touch new; for _ in $(seq 300); do {uses}; done"))
    assert run.status == "succeeded"


def test_without_the_key_nothing_is_read(driver):
    assert driver.run(work(f"touch new; {GIVES_UP}")).usage == AgentUsage()
    assert json.loads(driver.log("work"))["is_error"]


def test_a_secret_is_masked_in_the_words_and_in_the_failure(driver, monkeypatch):
    monkeypatch.setenv("KEY", "a-long-secret-value-1234")
    line = '{"type": "result", "is_error": true, "result": "bad key \\\\u0061%s"}'
    run = f"printf '{line}' \"${{KEY#a}}\"; exit 1"
    driver.stops("STEP_FAILED", claude(run, secrets=["KEY"], retries=1))
    assert driver.log("work") == b"error: bad key ***\n"
    assert "secret-value" not in json.dumps(driver.events())


@pytest.mark.slow
def test_every_view_and_clone_has_the_usage_after_a_landing_prune_and_archive(project, driver):
    origin = project.add_origin()
    run = f"{SAYS}; {USES}; echo x >> app.txt; test $GIT_FOUNDRY_ATTEMPT != 1"
    project.profile(claude(run, retries=1), check(), REVIEW, LAND)
    project.git("push", "-q", "origin", "main")
    started = project.foundry("run", "Do it", "--id", "r", "--remote", "origin", status=3)
    assert "work | <b>Hello</b>\n" in started.stderr and '{"' not in started.stderr
    assert project.foundry("logs", "r").stdout.count("<b>Hello</b>\n") == 2
    text, page = "0.50, 2,000 tokens in, 14 out", project.path.parent / "review.html"
    for view in (
        ["status", "r"],
        ["list"],
        ["review", "r"],
        ["report", "r", "--format", "markdown"],
    ):
        assert text in project.foundry(*view).stdout, view
    project.foundry("report", "r", "-o", page)
    assert text in page.read_text() and "<b>Hello" not in page.read_text()
    assert project.json("fork", "r", "--id", "f", status=3)["usage"]["costUsd"] is None
    project.foundry("cancel", "f")
    project.approve("r", "--resume")
    project.foundry("prune")
    project.foundry("archive", "r")
    other = origin.clone("other")
    other.foundry("fetch")
    for clone in (project, other):
        found = clone.json("status", "r", "--remote", "origin")
        assert found["archived"] and Driver(clone).verdict("origin/main") == "verified"
        assert found["usage"] == {"inputTokens": 2000, "outputTokens": 14, "costUsd": 0.5}


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "cost_usd"), [(signal.SIGINT, 0.5), (signal.SIGKILL, 0.25)])
def test_an_interrupted_attempt_counts(project, driver, world, stop, cost_usd):
    waits = 'until test -e "$WORLD/go"; do sleep 0.02; done'
    project.profile(claude(f"{USES}; {SAYS}; {waits}; {USES}; {SAYS}; sleep 600"))
    with project.start("run", "Do it", "--id", "r") as controller:
        said = (line for line in controller.stderr if "Hello" in line)
        next(said)
        (world / "go").touch()
        next(said)
        controller.send_signal(stop)
        controller.communicate(timeout=60)
    assert driver.status().usage.cost_usd == cost_usd


@pytest.mark.skipif(bool(NO_SANDBOX), reason="no sandbox can be made here")
@pytest.mark.parametrize(
    ("name", "file", "variable"),
    [
        ("claude", ".claude/.credentials.json", "CLAUDE_CODE_OAUTH_TOKEN"),
        ("gemini", ".gemini/settings.json", "GEMINI_API_KEY"),
    ],
)
def test_a_sign_in_that_the_sandbox_spoils_is_refused_before_the_agent_starts(
    driver, isolated, monkeypatch, name, file, variable
):
    for other in [
        one for one in os.environ if one.startswith(("ANTHROPIC_", "CLAUDE_", "GEMINI_"))
    ]:
        monkeypatch.delenv(other)
    Project(isolated).write({file: '{"selectedType": "gemini-api-key"}'})
    error = driver.stops("SANDBOX_UNAVAILABLE", work(agent=name), isolation="sandbox")
    assert variable in error.hint and statuses(driver.status())["work"] == ("pending", 0)
    monkeypatch.setenv(variable, "made-up")
    assert driver.resume().status == "succeeded"
