import pytest
from msgspec.structs import replace

from foundry_git.base.ids import digest_of
from tests.profile.sources import (
    LAND,
    REVIEW,
    STORY,
    TEST,
    WORK,
    History,
    as_bytes,
    plan_of,
    profiles,
    refusal,
)

TYPES = {"name": "types", "run": "mypy"}
SMOKE = {"name": "smoke", "kind": "test", "run": "curl"}
FULL = profiles(*STORY)


def test_an_overlay_changes_what_it_names_and_nothing_else():
    history = History(profiles(WORK | {"env": {"A": "1", "B": "1"}}, *STORY[1:]), {"p.md": b"Hi"})
    work, test, *middle, effect = history.resolve().plan.steps
    changes = {
        "implement": {"run": "other", "agent": "codex", "prompt": "p.md", "env": {"B": "2"}},
        "test": {"attempts": 5},
        "release": {"timeout": "2h"},
    }
    plan = history.resolve({"steps": changes}).plan
    assert plan.steps == (
        replace(
            work, run="other", agent="codex", prompt="p.md", env={"A": "1", "B": "2"}, overlaid=True
        ),
        replace(test, attempts=5),
        *middle,
        replace(effect, timeout_s=7200),
    )
    assert plan.overlay_digest == digest_of(as_bytes({"steps": changes}))


@pytest.mark.parametrize(
    ("change", "overlaid"),
    [({"run": "x"}, True), ({"prompt": "p"}, True), ({"env": {"A": ""}}, True), ({}, False)],
)
def test_a_step_whose_command_an_overlay_steers_is_marked(change, overlaid):
    overlay = {"steps": {"implement": change | {"timeout": "1s"}}}
    assert History(FULL, {"p": b""}).resolve(overlay).plan.steps[0].overlaid is overlaid


@pytest.mark.parametrize(
    ("steps", "order"),
    [
        ((WORK, TEST, REVIEW, LAND), "implement test types review land"),
        ((WORK, LAND), "implement types land"),
        ((REVIEW, WORK, TEST, LAND, SMOKE), "review implement test types land smoke"),
        ((REVIEW, LAND), "types review land"),
    ],
)
def test_added_tests_follow_the_last_test_or_else_the_work(steps, order):
    plan = plan_of(profiles(*steps), {"tests": [TYPES]})
    assert [step.name for step in plan.steps] == order.split()
    added = plan.step("types")
    assert (added.kind, added.overlaid, added.log, added.attempts) == ("test", True, "tail", 1)


@pytest.mark.parametrize(
    "overlay",
    [
        {"steps": {"test": {"run": "true"}}},
        {"steps": {"test": {"env": {"SKIP": "1"}}}},
        {"steps": {"release": {"run": "true"}}},
        {"steps": {"release": {"env": {"A": "1"}}}},
        {"steps": {"release": {"idempotent": True}}},
        {"steps": {"review": {"signed": False}}},
        {"steps": {"review": {"kind": "test"}}},
        {"steps": {"land": {"branch": "other"}}},
        {"steps": {"implement": {"secrets": ["TOKEN"]}}},
        {"steps": {"implement": {"attempts": 2}}},
        {"tests": [TYPES | {"secrets": ["TOKEN"]}]},
        {"protect": []},
        {"setup": "true"},
    ],
)
def test_an_overlay_cannot_weaken_the_profile(overlay):
    said = refusal(FULL, overlay)
    assert said.startswith("mine.toml") and "an overlay cannot" in said


def test_an_overlay_cannot_retry_a_test_that_has_no_repair():
    text = profiles({"name": "test", "kind": "test", "run": "flaky"})
    assert "an overlay cannot" in refusal(text, {"steps": {"test": {"attempts": 9}}})


@pytest.mark.parametrize(
    ("overlay", "words"),
    [
        ({"steps": {"implemnt": {}}}, "did you mean 'implement'"),
        ({"steps": {"review": {"timeout": "1h"}}}, "no command to time"),
        ({"tests": [TYPES | {"name": "test"}]}, "another step has this name"),
        ({"tests": [TYPES | {"repair": "test"}]}, "not an earlier work step"),
        ({"tests": [TYPES | {"kind": "effect"}]}, "is a test step"),
        ({"tests": TYPES}, "[[tests]]"),
        ("# Nothing yet\n", "the overlay is empty"),
        ({"generation": 3}, "upgrade foundry-git"),
        ({"generation": True}, "write 1 or 2"),
        ({"generation": 1}, "needs the key 'baselineRef'"),
        ({"generation": 1, "baselineRef": "a" * 40}, "needs the key 'baselineDigest'"),
        ({"generation": 1, "baselineRef": "main"}, "not a full commit id"),
        ({"generation": 1, "baselineDigest": "blake3:12"}, "not a digest"),
        ({"baselineRef": "a" * 40}, "only a generation 1 overlay"),
    ],
)
def test_a_wrong_overlay_is_explained(overlay, words):
    said = refusal(FULL, overlay)
    assert said.startswith("mine.toml") and words in said
