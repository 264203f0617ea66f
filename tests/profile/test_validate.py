import pytest

from foundry_git.base.errors import LimitExceeded
from tests.profile.sources import PUBLISH, TEST, WORK, plan_of, profiles, refusal


def test_an_error_names_the_file_the_step_the_key_and_the_fix():
    assert refusal(profiles(WORK, TEST | {"timeout": 90})) == (
        ".foundry/profiles.toml at 1aaaaaaaaaaa, profile 'default', step 'test', key 'timeout': "
        'expected text in quotes, found a whole number\nwrite it like timeout = "30m"'
    )


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (WORK | {"timout": "1s"}, "did you mean 'timeout'"),
        (WORK | {"allow_empty": True}, "did you mean 'allowEmpty'"),
        (WORK | {"command": "x"}, "did you mean 'run'"),
        (WORK | {"probe": "x"}, "move it to a step of kind effect"),
        (WORK | {"keep": []}, "move it to [profiles.NAME]"),
        (WORK | {"kind": "wrok"}, "did you mean 'work'"),
        (WORK | {"kind": ["work"]}, "key 'kind': this value is not allowed"),
        (WORK | {"log": True}, 'write "full" or "none" or "tail"'),
        (WORK | {"run": ["a", "b"]}, "found a list"),
        (WORK | {"allowEmpty": "true"}, "expected true or false"),
        (WORK | {"env": {"CI": 1}}, "key 'env.CI': expected text"),
        (WORK | {"secrets": "TOKEN"}, 'secrets = ["NPM_TOKEN"]'),
        (TEST | {"attempts": True}, "expected a whole number, found true or false"),
        (TEST | {"attempts": 0}, "must be from 1 to 1000"),
        (PUBLISH | {"source": "x"}, "unknown key 'source'"),
        ({"name": "a", "type": "work"}, "did you mean 'kind'"),
        ({"name": "a", "run": "x"}, "'kind' is missing"),
        ({"name": "a", "kind": "work"}, "'run' is missing"),
        ({"kind": "land"}, "step 1: the key 'name' is missing"),
    ],
)
def test_a_wrong_step_is_explained(step, words):
    assert words in refusal(profiles(step))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "there is no profile"),
        ("generation = 3\nnewKey = 1", "upgrade foundry-git"),
        ("generation = 1", "write 2"),
        ("generation = '2'", "without quotes"),
        ("generation = 2.0", "write 2"),
        ("[profile.default]", "did you mean 'profiles'"),
        ("[profiles.default]\nsteps = []", "is empty"),
        ("[profiles.default]\nrun = 'x'", "move it into a step"),
        ("[profiles.default.steps]\nname = 'a'", "in double brackets"),
        ("[profiles.Default]", "'Default' is not a valid name"),
        (profiles(WORK) + "[verify]\nrequired = 'all'", "did you mean 'require'"),
        ("[profiles.default]\nstep = []", "profile 'default': unknown key"),
    ],
)
def test_a_wrong_file_is_explained(text, words):
    assert words in refusal(text)


def test_steps_are_limited():
    def many(count):
        return "".join(
            f"[[profiles.default.steps]]\nname = 's{n}'\nkind = 'test'\nrun = 'x'\n"
            for n in range(count)
        )

    assert len(plan_of(many(500)).steps) == 500
    assert "500 steps" in refusal(many(501), error=LimitExceeded)
    added = {"tests": [{"name": "one-more", "run": "x"}]}
    assert "mine.toml" in refusal(many(500), added, LimitExceeded)
