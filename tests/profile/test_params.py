"""Parameters, `when` and `matrix`, from a profile's bytes to a plan."""

import pytest
from jsonschema import Draft7Validator

from foundry_git.base.codec import encode
from foundry_git.base.errors import ConfigInvalid, LimitExceeded, Usage
from foundry_git.profile.file_keys import json_schema
from foundry_git.profile.params import Given
from foundry_git.profile.resolve import resolve_again
from tests.helpers import step
from tests.profile.sources import (
    EFFECT,
    LAND,
    PUBLISH,
    REVIEW,
    STORY,
    TEST,
    WORK,
    History,
    overlay_file,
    pin,
    plan_of,
    profiles,
    refusal,
)

VERSION = {"description": "The version to release", "pattern": r"\d+\.\d+"}
CHANNEL = {"choices": ["beta", "stable"], "default": "beta"}
BOTH = {"version": VERSION, "channel": CHANNEL}
BUILD = step("test", "test", run="build")
STABLE = {"when": {"channel": "stable"}}


def plan_with(*steps, declared=BOTH, overlay=None, **values):
    return plan_of(profiles(*steps, params=declared), overlay, params=Given(values))


def test_a_profile_without_parameters_gives_the_plan_that_it_always_gave():
    plan = plan_of(profiles(*STORY[:-1], EFFECT | {"env": {"FORMAT": "{version}"}}))
    assert plan.steps[-1].env == {"FORMAT": "{version}"}
    assert not any(word in encode(plan) for word in (b"params", b"leftOut", b"matrix", b"when"))


def test_values_and_defaults_are_sealed_and_come_out_the_same_again():
    history = History(profiles(BUILD, EFFECT | STABLE, params=BOTH))
    plan = history.resolve(params=Given({"version": "2.1"})).plan
    assert plan.params == {"version": "2.1", "channel": "beta"}
    assert resolve_again(history, plan, history.tip, None) == plan


def test_one_error_names_every_wrong_value_and_says_what_is_wanted():
    text = profiles(BUILD, params=BOTH)
    said = refusal(text, error=Usage, params=Given({"verison": "2.1", "channel": "nightly"}))
    for part in (
        "no parameter 'verison'",
        "did you mean 'version'?",
        "'version' is missing",
        r"--param version=VALUE (The version to release; it must match \d+\.\d+)",
        "'nightly', which is not one of its choices",
        "one of 'beta', 'stable'",
    ):
        assert part in said
    assert "declare it" in refusal(profiles(BUILD), error=Usage, params=Given({"a": "1"}))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("2.1; rm", "pattern"),
        ("2.1\n", "pattern"),
        ("２.１", "pattern"),
        ("2.1\r", "carriage return"),
        ("\ufeff2.1", "byte order mark"),
        ("2\0", "NUL"),
        ("\udcff", "Unicode"),
        (2.1, "must be text"),
    ],
)
def test_an_ill_formed_value_is_refused_with_its_cause(value, cause):
    given = Given({"version": value})
    assert cause in refusal(profiles(BUILD, params=BOTH), error=Usage, params=given)


def test_an_empty_value_must_be_allowed_by_the_declaration():
    with pytest.raises(Usage, match="its value is empty"):
        plan_with(BUILD, declared={"a": {}}, a="")
    assert plan_with(BUILD, declared={"a": {"pattern": ".*"}}, a="").params == {"a": ""}
    with pytest.raises(Usage, match="not a valid branch"):
        plan_with(LAND | {"branch": "{a}"}, declared={"a": {"default": ""}})


def test_a_value_expands_once_in_its_keys_and_never_in_a_command():
    steps = (
        step("test", "test", run="make {a}", env={"A": "{a}/{b}/{c}"}, runner="on-{b}"),
        REVIEW | {"message": "Ship {a}?"},
        LAND | {"branch": "{b}/{run}"},
        PUBLISH | {"artifact": "app-{b}", "from": "test/{a}-*.whl"},
    )
    history = History(profiles(*steps, params={"a": {}, "b": {}}))
    plan, _, warnings = history.resolve(params=Given({"a": "{b}*", "b": "x"}))
    test, review, land, publish = plan.steps
    assert (test.run, test.env, test.runner) == ("make {a}", {"A": "{b}*/x/{c}"}, "on-x")
    assert (review.message, land.branch) == ("Ship {b}*?", "x/{run}")
    assert (publish.artifact, publish.source) == ("app-x", "test/{b}[*]-*.whl")
    assert len(warnings) == 1 and "$GIT_FOUNDRY_PARAM_A" in warnings[0]


@pytest.mark.parametrize(
    ("last", "value"),
    [
        (LAND | {"branch": "{a}"}, "x/{run}"),
        (LAND | {"branch": "{a}"}, "--force"),
        (EFFECT | {"runner": "{a}"}, "Not A Name"),
        (PUBLISH | {"artifact": "{a}"}, "../runs"),
        (PUBLISH | {"from": "test/{a}"}, "../../x"),
    ],
)
def test_a_value_must_fit_the_key_that_it_goes_into(last, value):
    text = profiles(BUILD, last, params={"a": {}})
    assert "with a=" in refusal(text, error=Usage, params=Given({"a": value}))


@pytest.mark.parametrize(
    ("steps", "declared", "cause"),
    [
        ([BUILD], {"a": {"pattern": "("}}, "is not a pattern"),
        ([BUILD], {"a": {"pattern": "[[:digit:]]"}}, "not supported"),
        ([BUILD], {"a": {"choices": ["x"], "default": "y"}}, "not one of its choices"),
        ([BUILD], {"a": {"choices": []}}, "is empty"),
        ([BUILD], {"a": {"default": 1}}, "expected text"),
        ([BUILD], {"a": "1"}, "[profiles.NAME.params.PARAMETER]"),
        ([BUILD], {"run": {}}, "the run's id"),
        ([BUILD], {"a-b": {}, "a_b": {}}, "GIT_FOUNDRY_PARAM_A_B"),
        ([BUILD | {"runner": "{chanel}"}], BOTH, "did you mean 'channel'?"),
        ([BUILD | {"when": {"chanel": "beta"}}], BOTH, "did you mean 'channel'?"),
        ([BUILD | {"when": {"channel": ["stabel"]}}], BOTH, "did you mean 'stable'?"),
        ([BUILD | {"when": {"channel": True}}], BOTH, "expected text"),
        ([BUILD | STABLE, PUBLISH], BOTH, "may leave out"),
        ([WORK | STABLE, TEST], BOTH, "may leave out"),
        ([BUILD | {"matrix": {"channel": ["x"]}}], BOTH, "would both be"),
        ([BUILD | {"matrix": {"python": [3.1]}}], {}, "expected text"),
        ([BUILD | {"matrix": {"os": ["a b", "a/b"]}}], {}, "the same name as 'a b'"),
        ([BUILD | {"matrix": {"n": ["1"]}}, BUILD | {"name": "test-1"}], {}, "has this name"),
        ([EFFECT | {"matrix": {"n": ["1"]}}], {}, "move it to a step of kind test"),
    ],
)
def test_a_mistake_in_the_profile_is_named(steps, declared, cause):
    assert cause in refusal(profiles(*steps, params=declared), params=Given(is_trial=True))


def test_a_step_that_does_not_match_is_left_out_and_its_secrets_are_remembered():
    steps = (BUILD, REVIEW | {"when": {"channel": ["stable"], "version": "2.1"}}, EFFECT | STABLE)
    beta = plan_with(*steps, version="2.1")
    assert [one.name for one in beta.steps] == ["test"]
    assert [one.name for one in beta.left_out] == ["review", "release"]
    assert beta.secrets == {"TOKEN"}
    assert len(plan_with(*steps, version="2.2", channel="stable").steps) == 2
    assert not plan_with(*steps, version="2.1", channel="stable").left_out
    with pytest.raises(Usage, match="every step is left out"):
        plan_with(EFFECT | STABLE, version="2.1")


@pytest.mark.parametrize(
    "steps",
    [
        (WORK, TEST | STABLE, LAND),
        (WORK, REVIEW | STABLE, EFFECT),
        (BUILD, REVIEW | STABLE, LAND),
        (WORK, LAND | STABLE, REVIEW | STABLE, EFFECT),
        (EFFECT | STABLE, BUILD | STABLE, LAND),  # without the effect, it takes a change
        (LAND | STABLE, BUILD | STABLE, LAND | {"name": "other", "when": {"channel": "beta"}}),
    ],
)
def test_no_parameter_can_switch_off_the_tests_or_review_of_a_change(steps):
    assert "may not switch off" in refusal(profiles(*steps, params={"channel": CHANNEL}))


def test_after_landing_any_step_may_be_left_out():
    later = (BUILD | STABLE | {"name": "smoke"}, REVIEW | STABLE | {"name": "go"}, EFFECT | STABLE)
    assert len(plan_with(WORK, TEST, REVIEW, LAND, *later, version="1.0").steps) == 4


def test_a_matrix_becomes_parallel_tests_that_have_their_own_values():
    matrix = {"python": ["3.11", "PyPy 3"], "os": ["linux", "mac"]}
    test = BUILD | {"matrix": matrix, "runner": "{os}", "env": {"WHAT": "{python} {version}"}}
    plan = plan_with(test, PUBLISH | {"from": "test-3.11-mac/*.whl"}, version="2.1")
    names = ["test-3.11-linux", "test-3.11-mac", "test-pypy-3-linux", "test-pypy-3-mac"]
    assert [one.name for one in plan.steps[:-1]] == names
    last = plan.steps[-2]
    assert (last.parallel, last.runner, last.env) == (True, "mac", {"WHAT": "PyPy 3 2.1"})
    assert plan.variables_for(last)["GIT_FOUNDRY_PARAM_PYTHON"] == "PyPy 3"


@pytest.mark.parametrize(
    "steps",
    [
        [BUILD | {"matrix": {f"k{n}": ["a", "b"] for n in range(100)}}],
        [BUILD | {"name": name, "matrix": {"n": [*map(str, range(200))]}} for name in "abc"],
        [BUILD | {"run": "x" * 60_000, "matrix": {"n": [*map(str, range(200))]}}],
        [BUILD | {"env": {"A": "{n}" * 20_000}, "matrix": {"n": ["x" * 90]}}],
    ],
)
def test_expansion_is_bounded(steps):
    assert "limit" in refusal(profiles(*steps), error=LimitExceeded)


def test_an_overlay_follows_the_expansion():
    steps = (WORK, TEST | {"matrix": {"n": ["1", "2"]}}, LAND, EFFECT | STABLE)
    overlay = {
        "steps": {
            "implement": {"env": {"V": "{version}"}},
            "test-2": {"timeout": "2m"},
            "test": {"timeout": "1m"},
            "release": {"timeout": "1m"},
        },
        "tests": [{"name": "more", "run": "x", "runner": "{channel}"}],
    }
    work, one, two, more, _ = plan_with(*steps, overlay=overlay, version="2.1").steps
    assert (work.env, one.timeout_s, two.timeout_s, more.runner) == ({"V": "2.1"}, 60, 120, "beta")
    history = History(profiles(*steps, params=BOTH))
    assert b"baselineRef" in pin(history, overlay_file(overlay), history.tip)
    with pytest.raises(ConfigInvalid, match="an overlay cannot set 'when'"):
        plan_with(*steps, overlay={"steps": {"test": STABLE}}, version="2.1")


def test_the_schema_takes_the_new_keys():
    test = BUILD | {"matrix": {"os": ["a"]}, "runner": "{os}", "when": {"channel": ["beta"]}}
    document = {"profiles": {"default": {"params": BOTH, "steps": [test, EFFECT | STABLE]}}}
    Draft7Validator(json_schema("profiles")).validate(document)
