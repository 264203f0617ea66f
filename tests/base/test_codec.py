import datetime
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foundry_git.base import codec, errors, ids, limits, text

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.text() | st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.slow
@given(JSON)
def test_plain_json_comes_back_unchanged(value):
    assert json.loads(codec.encode_user_json(value, "it")) == value


def test_the_order_of_keys_does_not_change_the_bytes():
    assert codec.encode_user_json({"b": 1, "a": 2}, "it") == b'{"a":2,"b":1}'


@pytest.mark.parametrize(
    "value",
    [float("nan"), [float("inf")], {1: 2}, {"a"}, b"a", datetime.date.min, "\ud800", object()],
    ids=lambda value: type(value).__name__,
)
def test_what_would_come_back_different_is_refused(value):
    with pytest.raises(errors.Usage, match=r"^the result "):
        codec.encode_user_json(value, "the result")


def test_the_limits_are_exact():
    codec.encode_user_json(nested(limits.NESTING), "it")
    codec.encode_user_json("a" * (limits.DATA_BYTES - 2), "it")
    circular = []
    circular.append(circular)
    for value in (nested(limits.NESTING + 1), "a" * (limits.DATA_BYTES - 1), circular):
        with pytest.raises(errors.LimitExceeded):
            codec.encode_user_json(value, "it")


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ('{"a": 1,\n}', "line 2"),
        ('{"a": 1, "a": 2}', "'a' twice"),
        ("NaN", "nan"),
        ("1e999", "inf"),
        ("", "not JSON"),
        ("[" * 100_000, "nested deeper"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_is_refused_with_its_cause(typed, said):
    with pytest.raises((errors.Usage, errors.LimitExceeded), match=said):
        codec.parse_user_json(typed, "plan.json")


def test_text_is_the_same_however_it_was_saved():
    assert text.decode("\ufeffя\r\nb\r\n".encode(), "f") == "я\nb\n"
    with pytest.raises(errors.Usage, match="f, line 2: not UTF-8"):
        text.decode(b"a\n\xe9", "f")


@pytest.mark.slow
@given(st.text())
def test_any_story_has_a_title_that_the_format_accepts(story):
    title = text.title_of(story)
    assert codec.decode(codec.encode(title), ids.Title, "it") == title


@pytest.mark.parametrize(("typed", "seconds"), [("90s", 90), (" 1H 30m", 5400), ("50ms", 0.05)])
def test_durations(typed, seconds):
    assert text.parse_duration(typed) == seconds


@pytest.mark.parametrize("name", ["", "A", "-a", "a..b", "a.", "a.lock", "a/b", "a\n", "a" * 101])
def test_a_name_that_is_unsafe_in_a_ref_or_a_path_is_refused(name):
    with pytest.raises(errors.Usage):
        ids.check_name("run id", name)


def test_no_two_errors_share_a_code():
    kinds = [*errors.FoundryError.__subclasses__(), *errors.NotAccepted.__subclasses__()]
    assert len(errors.error_types()) == len(kinds)  # NotAccepted stands in for INTERNAL
