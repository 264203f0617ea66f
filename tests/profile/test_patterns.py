"""A parameter's pattern means what it means to Python, and cannot take for ever."""

import pytest

from foundry_git.base.errors import Usage
from foundry_git.profile.params import Given, matching
from tests.profile.sources import TEST, plan_of, profiles


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"\d+\.\d+\.\d+", "1.20.3", "１.20.3"),
        (r"(?!0)\d+(-rc\d+)?", "1-rc2", "１"),
        (r"(é|b)-\1", "é-é", "é-é\n"),
    ],
)
def test_a_value_must_match_as_a_whole(pattern, good, bad):
    assert matching(pattern, (good, bad)) == {good}


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["(a+)+b", "a*" * 20 + "b"])
def test_a_pattern_that_would_take_years_refuses_the_value(pattern):
    profile = profiles(TEST, params={"name": {"pattern": pattern}})
    with pytest.raises(Usage, match="takes its pattern more than"):
        plan_of(profile, params=Given({"name": "a" * 100}))
