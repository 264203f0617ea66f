import pytest

from foundry_git.base.errors import ConfigInvalid
from foundry_git.profile.resolve import Policy, read_policy, same_profile
from tests.profile.sources import TEST, WORK, History, profiles


def policy_of(content):
    history = History(content)
    return read_policy(history, history.tip)


def test_without_a_commit_a_file_or_a_table_the_defaults_hold():
    default = Policy(("main", "master"), "foundry", None, False)
    assert read_policy(History(), None) == policy_of(None) == policy_of(profiles(WORK)) == default


def test_the_policy_is_read_despite_a_mistake_in_a_profile():
    table = {"branches": ["a/b"], "require": "all", "profiles": ["x"], "pinnedOverlays": True}
    content = {"profiles": {"default": {"stpes": 1}}, "verify": table}
    assert policy_of(content) == Policy(("a/b",), "all", ("x",), True, names_branches=True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[verify]\nrequire = 'al'", "key 'verify.require'"),
        ("[verify]\nbranch = ['main']", "unknown key 'branch'"),
        ("[verify]\nbranches = 'main'", "expected a list"),
        ("[verify]\nbranches = ['release/*']", "not a valid branch name"),
        ("verify = true", "expected a table"),
        ("[verify", "not valid TOML"),
    ],
)
def test_a_wrong_policy_never_falls_back_to_the_defaults(text, words):
    with pytest.raises(ConfigInvalid, match=words):
        policy_of(text)


@pytest.mark.parametrize(
    ("later", "same"),
    [
        ("# A note\n" + profiles(WORK, TEST).replace('"', "'") + "[profiles.other]\n", True),
        (profiles(WORK, TEST | {"run": "true"}), False),
        (profiles(TEST, WORK), False),
        (profiles(WORK, TEST, setup="x"), False),
        ("profiles = 1", False),
        ("broken [", False),
        (None, False),
    ],
)
def test_only_a_profiles_own_content_makes_it_differ(later, same):
    history = History(profiles(WORK, TEST))
    first, second = history.tip, history.commit(later)
    assert same_profile(history, "default", first, second) is same
    assert not same_profile(history, "missing", first, second)
