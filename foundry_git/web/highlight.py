"""Lines of a diff as HTML: the colours of their language, and the words that changed."""

import re
import time
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile

from markupsafe import Markup, escape
from pygments.lexer import Lexer
from pygments.lexers import find_lexer_class_for_filename
from pygments.token import Token

from foundry_git.review.text import pieces

#: A lexer's time can grow with the square of a line, so longer ones stay plain.
_LINE_CHARS = 1000
_BUDGET_S = 1.0
#: The first that holds a token gives its class.
_CLASSES = (
    (Token.Comment.Preproc, "k"),
    (Token.Comment, "c"),
    (Token.Keyword.Constant, "n"),
    (Token.Keyword, "k"),
    (Token.Operator.Word, "k"),
    (Token.String, "s"),
    (Token.Number, "n"),
    (Token.Name.Builtin, "n"),
    (Token.Name.Constant, "n"),
    (Token.Name.Attribute, "n"),
    (Token.Name.Variable, "n"),
    (Token.Name.Function, "f"),
    (Token.Name.Class, "f"),
    (Token.Name.Decorator, "f"),
    (Token.Name.Tag, "f"),
    (Token.Generic.Heading, "f"),
    (Token.Generic.Subheading, "f"),
)
_WORDS = re.compile(r"\w+|.", re.DOTALL)

Tokens = list[tuple[str, str]]  # a class, and its text
Span = tuple[int, int]


@lru_cache(256)
def lexer_for(file_name: str) -> Lexer | None:
    kind = find_lexer_class_for_filename(file_name)
    return kind() if kind else None


def tokens_by_line(lexer: Lexer, lines: Sequence[str]) -> list[Tokens]:
    """Return each line's tokens. A line that is too long, or not reached in time, has none."""
    source = "".join(f"{line if len(line) <= _LINE_CHARS else ''}\n" for line in lines)
    found: list[Tokens] = [[]]
    deadline = time.thread_time() + _BUDGET_S
    for number, (_, kind, text) in enumerate(lexer.get_tokens_unprocessed(source)):
        for is_later, piece in enumerate(text.split("\n")):
            if is_later:
                found.append([])
            if piece:
                found[-1].append((_class_of(kind), piece))
        if number % 64 == 0 and time.thread_time() > deadline:
            break
    return found[: len(lines)] + [[]] * (len(lines) - len(found))


@lru_cache(512)
def _class_of(kind: tuple[str, ...]) -> str:
    return next((name for wider, name in _CLASSES if kind[: len(wider)] == wider), "")


def changed_spans(old: str, new: str) -> tuple[Span, Span] | None:
    """Find where two versions of a line differ, if they have enough in common for that to help."""
    if max(len(old), len(new)) > _LINE_CHARS:
        return None
    before, after = _WORDS.findall(old), _WORDS.findall(new)
    start = _common_start(before, after)
    end = _common_start(before[len(start) :][::-1], after[len(start) :][::-1])
    head, tail = "".join(start), "".join(end)
    if len((head + tail).strip()) * 3 < max(len(old.strip()), len(new.strip())):
        return None
    return (len(head), len(old) - len(tail)), (len(head), len(new) - len(tail))


def _common_start(one: list[str], other: list[str]) -> list[str]:
    return [word for word, _ in takewhile(lambda p: p[0] == p[1], zip(one, other, strict=False))]


def line_html(text: str, tokens: Tokens, changed: Span | None) -> Markup:
    """Render exactly `text`, whatever a lexer made of it, with hidden characters spelled out."""
    plain, *hidden = pieces(text)
    if "".join(piece for _, piece in tokens) != plain:
        tokens = [("", plain)]
    start, end = changed or (0, 0)
    parts, at = list[str](), 0
    for name, piece in tokens:
        left, right = max(start - at, 0), max(end - at, 0)
        for part, mark in ((piece[:left], ""), (piece[left:right], "w"), (piece[right:], "")):
            classes = f"{name} {mark}".strip()
            if part:
                parts.append(
                    f'<i class="{classes}">{escape(part)}</i>' if classes else escape(part)
                )
        at += len(piece)
    parts += (
        escape(one) if n % 2 else f"<mark>{escape(one)}</mark>" for n, one in enumerate(hidden)
    )
    return Markup("".join(parts))
