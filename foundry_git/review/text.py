"""Other people's text, made safe to show: invisible and control characters are spelled out."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence

from foundry_git.base.text import without_colours

# Joiners and variation selectors are ordinary after a letter of another script, or in an emoji.
_JOINERS = "\u200c\u200d\ufe00-\ufe0f\U000e0100-\U000e01ef"
_NEVER = (
    "\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b\u200e"
    "\u200f\u2028-\u202e\u2060-\u206f\u3164\ufeff\uffa0\ufff0-\ufffb\ufffe\uffff"
    "\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e00ff"
)
HIDDEN = re.compile(
    f"[{_NEVER}]|(?:(?<![^\x00-\x7f])[{_JOINERS}]|[{_JOINERS}](?=[{_JOINERS}]{{2}}))[{_JOINERS}]*"
)
_SPELLED = re.compile(f"((?:{HIDDEN.pattern}|[\ud800-\udfff])+)")


def pieces(text: str) -> list[str]:
    """Split `text` into pieces that alternate: plain text, then hidden characters spelled out."""
    if text.isascii() and text.isprintable():  # most lines of most diffs
        return [text]
    parts = _SPELLED.split(text)
    parts[1::2] = (ascii(part)[1:-1].replace("\\udc", "\\x") for part in parts[1::2])
    return parts


def visible(text: str) -> str:
    """Spell out hidden characters. Tabs and newlines stay."""
    return "".join(pieces(text))


def inline(text: str, most: int | None = None) -> str:
    """Return `text` on one line of at most `most` characters, with hidden ones spelled out."""
    shown = visible(text[: most and most + 1]).replace("\n", "\\n").replace("\t", "\\t")
    return shown if most is None or len(shown) <= most else shown[: most - 3] + "..."


def with_remarks(text: str, remarks: Sequence[str], separator: str = ", ") -> str:
    return f"{text} ({separator.join(remarks)})" if remarks else text


def log_text(data: bytes, *, is_cut: bool = False) -> str:
    """Return a log as text. With `is_cut`, leave out the first line, which the cut has broken."""
    whole_lines = data.partition(b"\n")[2].strip(b"\n") if is_cut else b""
    return visible(without_colours((whole_lines or data).decode(errors="replace"))).rstrip()


def wrap(text: str, width: int) -> list[str]:
    """Wrap one line of prose. A word, which may be a path, is broken only if it cannot fit."""
    if not text.isascii():
        cells = sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
        width = width if cells <= width or cells == len(text) else width // 2
    return textwrap.wrap(text, max(width, 8), break_on_hyphens=False, tabsize=4) or [""]


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}h {minutes}m" if hours else f"{minutes}m {rest}s" if minutes else f"{rest}s"
