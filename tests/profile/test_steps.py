import pytest

from tests.profile.sources import (
    EFFECT,
    LAND,
    PUBLISH,
    REVIEW,
    TEST,
    WORK,
    plan_of,
    profiles,
    refusal,
)

LATE = TEST | {"name": "late"}


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ((WORK, WORK), "another step has this name"),
        ((LAND, LAND | {"name": "again"}), "'land' already lands"),
        ((LAND, WORK), "work cannot follow"),
        ((TEST, WORK), "not an earlier work step"),
        ((WORK, TEST, LATE | {"repair": "test"}), "not an earlier work step"),
        ((WORK, TEST | {"repair": "implemnt"}), "did you mean 'implement'"),
        ((WORK, LAND, TEST), "cross the land step"),
        ((WORK, TEST, PUBLISH, LATE), "cross the publish step"),
        ((WORK, EFFECT, REVIEW | {"repair": "implement"}), "cross the effect step"),
        ((WORK, PUBLISH, TEST), "not an earlier work, test or effect step"),
        ((REVIEW, PUBLISH | {"from": "review/x"}), "not an earlier work, test or effect step"),
        ((WORK, TEST, PUBLISH, PUBLISH | {"name": "again"}), "already publishes 'wheel'"),
        ((LAND | {"branch": "dev", "mergedInto": "dev"},), "key 'mergedInto'"),
        ((LAND | {"mergedInto": "main"},), "key 'mergedInto'"),
        ((EFFECT | {"env": {"TOKEN": "x"}},), "TOKEN is also one of the step's secrets"),
    ],
)
def test_steps_that_do_not_fit_together_are_refused(steps, words):
    assert words in refusal(profiles(*steps))


@pytest.mark.parametrize(
    "steps",
    [
        (EFFECT, WORK, TEST),
        (WORK, REVIEW, TEST),
        (LAND, {"name": "smoke", "kind": "test", "run": "x", "attempts": 2}),
        (EFFECT, PUBLISH | {"from": "release/a/b.txt"}),
        (WORK | {"env": {"TOKEN": "dummy"}}, EFFECT),
        (LAND | {"branch": "foundry/{run}", "mergedInto": "main"},),
    ],
)
def test_unusual_but_sound_orders_are_accepted(steps):
    assert [step.name for step in plan_of(profiles(*steps)).steps] == [s["name"] for s in steps]
