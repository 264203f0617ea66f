"""Text that people type: files, durations and near misses."""

import io
import re
from collections.abc import Iterable, Sequence

from foundry_git.base import limits
from foundry_git.base.errors import FoundryError, Usage

_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?(ms|[smhdw]) ?"
DURATION_RULE = 'write a number and a unit (s, m, h, d), such as "90s", "30m" or "2h"'

# C0 and C1 controls and the bidirectional overrides: each can make a terminal lie.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def decode(data: bytes, source: str, error: type[FoundryError] = Usage) -> str:
    """Decode a text file, whatever its byte order mark and line endings."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as cause:
        line = cause.object.count(b"\n", 0, cause.start) + 1
        raise error(f"{source}, line {line}: not UTF-8 text", "save the file as UTF-8") from None


def encode(text: str, what: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise Usage(f"{what} is not valid Unicode text", "pass it as UTF-8") from None


def printable(text: str) -> str:
    """Spell out every character that could steer a terminal. Tabs and newlines stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", " ")


def title_of(story: str) -> str:
    """Return the story's first line, fit for a commit subject."""
    first = story.strip().partition("\n")[0][:1000]
    title = printable(" ".join(re.sub(r"^#+\s", "", first).split()))
    return title if len(title) <= 72 else title[:69].rstrip() + "..."


def typed_text(text: str, what: str, limit_bytes: int) -> str:
    """Check a story or a message, and spell it the same whether it was typed or saved."""
    hint = "shorten it; long material can be a committed file that it names"
    limits.check_size(what, len(text), limit_bytes, hint)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").strip()
    if not text or "\0" in text:
        why = "holds NUL characters (is it UTF-16?)" if text else "is empty"
        raise Usage(f"{what} {why}", "give it as UTF-8 text")
    limits.check_size(what, len(encode(text, what)), limit_bytes, hint)
    return text


def parse_duration(text: str) -> float:
    """Return the seconds in "90s", "30m" or "1h30m"."""
    spelled = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART}){{1,6}}", spelled):
        raise Usage(f"{text[:40]!r} is not a duration", DURATION_RULE)
    total_s = sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(_PART, spelled))
    if total_s > limits.DURATION_S:
        raise Usage(f"{text!r} is longer than a year", "choose a shorter duration")
    return float(total_s)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a suggestion to put before a hint, or nothing."""
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower()[:200], by_lower, n=1)
    return f"did you mean {by_lower[near[0]]!r}? " if near else ""


def storable(text: str) -> str:
    """Make text that may quote file names valid Unicode of a bounded length."""
    return text[:16_000].encode(errors="backslashreplace").decode()


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def some_of(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


# Colours, and the cursor movements of progress bars.
_STYLING = re.compile(r"\x1b\[[0-9;:?]*[A-Za-z]")


def without_colours(text: str) -> str:
    """Remove colours and cursor movements.

    Other control characters stay, so it is not safe to show.
    """
    return _STYLING.sub("", text).replace("\r\n", "\n").removesuffix("\r").replace("\r", "\n")


def age_text(seconds: float) -> str:
    """Write a length of time in its largest whole unit, such as "3 min"."""
    for unit_s, name in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= unit_s:
            return f"{int(seconds // unit_s)} {name}"
    return f"{max(int(seconds), 0)} s"
