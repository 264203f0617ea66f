import sys
import unicodedata

import pytest

from foundry_git.review import text


def test_every_control_and_direction_character_is_spelled_out():
    steering = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI", "BN", "B"}
    for char in map(chr, range(sys.maxunicode + 1)):
        category = unicodedata.category(char)
        hides = category in ("Cc", "Cs") or unicodedata.bidirectional(char) in steering
        if hides and char not in "\t\n" and category != "Cn":
            assert text.visible(f"a{char}b").isascii(), ascii(char)
            assert text.visible(f"a{char}b").isprintable(), ascii(char)


@pytest.mark.parametrize(
    "written", ["می\u200cخواهم", "👩\u200d💻", "❤\ufe0f\u200d🔥", "日本語", "שלום", "a\tb\n"]
)
def test_other_scripts_and_emoji_are_left_alone(written):
    assert text.visible(written) == written


def test_joiners_that_join_nothing_are_spelled_out():
    assert text.visible("is\u200dadmin") == "is\\u200dadmin"
    assert "\\ufe01\\ufe02\\ufe03" in text.visible("é\ufe01\ufe02\ufe03")


def test_bytes_that_are_not_utf8_are_shown_as_bytes():
    assert text.visible(b"caf\xe9".decode(errors="surrogateescape")) == "caf\\xe9"


def test_a_log_loses_its_colours_and_cannot_overwrite_a_line():
    assert text.log_text(b"\x1b[31mfailed\x1b[0m\rpassed\r\n") == "failed\npassed"


def test_wide_characters_take_two_columns():
    assert max(map(len, text.wrap("語" * 50, 40))) == 20


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [(0.24, "0.2s"), (59.6, "1m 0s"), (3725, "1h 2m"), (3 * 86400 + 3600, "3d 1h")],
)
def test_durations_are_short(seconds, shown):
    assert text.duration(seconds) == shown
