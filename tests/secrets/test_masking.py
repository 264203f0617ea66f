"""Masking a stream: every form of a value, wherever the stream is cut."""

import base64
import json
import tracemalloc
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foundry_git.secrets.masking import Finder, Masker

VALUE = 'made/up+"value" <é>&0123456789?>>~abcdefghij'


def masked(values, *chunks):
    masker = Masker(values)
    return b"".join(map(masker.feed, chunks)) + masker.finish()


def bytewise(data):
    return [data[at : at + 1] for at in range(len(data))]


def pieces(max_size):
    return st.text("abc", min_size=1, max_size=max_size).map(str.encode)


@pytest.mark.slow
@given(st.lists(pieces(20), min_size=1, max_size=3), st.data())
def test_no_value_survives_wherever_the_stream_is_cut(values, data):
    whole = b"".join(data.draw(st.lists(pieces(6) | st.sampled_from(values), max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)))))
    result = masked(values, *(whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)))

    assert not any(value in result for value in values)
    assert result == whole or any(one[:12] in whole or one[-12:] in whole for one in values)


@pytest.mark.parametrize(
    "form",
    [
        VALUE,
        quote(VALUE),
        quote(VALUE, safe=""),
        quote_plus(VALUE),
        json.dumps(VALUE)[1:-1],
        json.dumps(VALUE, ensure_ascii=False)[1:-1],
        json.dumps(VALUE)[1:-1].replace("/", "\\/"),
    ],
)
def test_a_value_is_masked_and_found_as_it_is_in_a_url_and_in_json(form):
    data, values = f"a {form} b\n".encode(), [VALUE.encode()]

    assert masked(values, data) == masked(values, *bytewise(data)) == b"a *** b\n"
    assert set(Finder(values).forms_in(bytewise(data)).values()) == set(values)


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
def test_base64_is_masked_and_found_at_any_alignment_and_across_its_lines(encode):
    values = [VALUE.encode()]
    for before in range(60):
        data = encode(bytes(before) + values[0] + bytes(70))
        result = masked(values, data)

        assert result == masked(values, *bytewise(data))
        start, end = (part.strip(b"A=\n") for part in result.split(b"***"))
        assert len(start) <= 1 and len(end) <= 1  # what it shares with its neighbours
        assert Finder(values).forms_in(bytewise(data))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:pw@host/a@b", "https://me:***@host/a@b"),
        ("redis://:p@ss@host:1", "redis://:***@host:1"),
        (r'"https:\/\/me:pw@host"', r'"https:\/\/me:***@host"'),
        ("https://0123456789abcdefghij@host", "https://***@host"),
        ("ssh://git@host:22/a", None),
        ('{"url":"http://host:80","by":"me@host"}', None),
        ("http://host:80?by=me@host", None),
    ],
)
def test_a_password_in_a_url_is_masked(text, shown):
    data = text.encode()
    assert masked([], data) == masked([], *bytewise(data)) == (shown or text).encode()


def test_each_line_of_a_long_value_is_masked():
    key = b'{\n  "key": "0123456789"\n}\n'
    assert masked([key, b""], b'> {\r\n> "key": "0123456789"\r\n') == b"> {\r\n> ***\r\n"


@pytest.mark.parametrize(
    ("value", "text", "shown"),
    [
        (b"0a1b2c3d4e5f60718293a4b5c6d7e8f9", b"'0a1b2c3d4e5f...3a4b5c6d7e8f9'", b"'***...***'"),
        (b"0a1b2c3d4e5f60718293a4b5c6d7e8f9", b"0a1b2c3d4e5f60718293a4b5 0a1b", b"*** 0a1b"),
        (
            b"correct-horse-battery-staple",
            b"correct-horse[2 chars]attery-staple",
            b"***[2 chars]***",
        ),
        (b"postgres://app:X1y2@db/app_production", b"postgres://db in production", None),
    ],
)
def test_what_is_left_of_a_shortened_value_is_masked(value, text, shown):
    assert masked([value], text) == masked([value], *bytewise(text)) == (shown or text)


def test_values_that_overlap_leave_nothing_of_either():
    assert masked([b"abcdef", b"defghi"], *bytewise(b"-abcdefghi-")) == b"-***-"


def test_a_whole_line_is_shown_at_once():
    line = b"made ready at http://host:80\n"
    assert Masker([VALUE.encode()]).feed(line) == line


@pytest.mark.parametrize("unit", [b"a", b"ab", b"://", b"://a:", b"a:@", b"A" * 60 + b"\n"])
def test_memory_does_not_grow_with_a_stream_of_near_misses(unit):
    masker, chunk = Masker([b"a" * 5000 + b"c", b"ab" * 20]), unit * (16_384 // len(unit))
    tracemalloc.start()
    try:
        for _ in range(100):
            masker.feed(chunk)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak_bytes < 500_000
