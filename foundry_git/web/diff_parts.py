"""A diff for the page: cut into parts that can each be read alone, and laid out in colour."""

import os
import pickle
import re
import tempfile
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, islice, takewhile
from typing import Literal, NamedTuple

from markupsafe import Markup, escape
from pygments.lexer import Lexer
from pygments.lexers import find_lexer_class_for_filename
from pygments.token import Token

from foundry_git.base import limits
from foundry_git.base.errors import NotFound
from foundry_git.base.ids import Oid
from foundry_git.git.repo import Repo
from foundry_git.review.diffs import Diff, File, Line
from foundry_git.review.text import pieces

#: A lexer's time can grow with the square of a line, so longer ones stay plain.
_COLOURED_CHARS = 1000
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
    source = "".join(f"{line if len(line) <= _COLOURED_CHARS else ''}\n" for line in lines)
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
    if max(len(old), len(new)) > _COLOURED_CHARS:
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


FILES = 3000  # past these, the page says how to see the rest
PART_LINES, PART_CHARS = 250, 128 * limits.KIB
_CONTEXT = 3  # lines that Git gives around a change


LINE_CHARS = 2000  # the rest of a longer line is shown when it is asked for
EXPANDED_LINES = 40
_LOOK_AHEAD = 6  # added lines among which the new version of a removed one is looked for
#: Up to here a file is coloured from its top, since a hunk may begin inside a string or a comment.
FROM_TOP_LINES, _FROM_TOP_BYTES = 2000, 512 * limits.KIB

Side = Literal["old", "new"]


class Gap(NamedTuple):
    """Unchanged lines that the diff leaves out, and the heading of the hunk that follows them."""

    old: int  # the number of the first, on each side
    new: int
    size: int | None  # None: up to the end of the file
    heading: str


class Part(NamedTuple):
    offset: int
    size_bytes: int
    rows: int
    last_line: int


class PagedDiff:
    """A diff whose parts are stored once, in a file that has no name."""

    def __init__(self, diff: Diff) -> None:
        self.diff = diff
        self.files: list[tuple[File, list[Part]]] = []
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the next line)
        weakref.finalize(self, self._spool.close)
        for file, lines in islice(diff.patches(), FILES):
            self.files.append((file, [*map(self._put, _parts(_with_gaps(file, lines)))]))
        self._spool.flush()

    def file(self, number: int) -> File:
        if not 0 <= number < len(self.files):
            raise NotFound(f"this diff has no file {number}", "load the page again")
        return self.files[number][0]

    def rows(self, file_number: int, number: int) -> list[Line | Gap]:
        self.file(file_number)
        parts = self.files[file_number][1]
        if not 0 <= number < len(parts):
            raise NotFound(f"this file's diff has no part {number}", "load the page again")
        data = os.pread(self._spool.fileno(), parts[number].size_bytes, parts[number].offset)
        return list(pickle.loads(data))

    def _put(self, rows: list[Line | Gap]) -> Part:
        last_line = max(max(row.old or 0, row.new or 0) for row in rows)
        return Part(self._spool.tell(), self._spool.write(pickle.dumps(rows)), len(rows), last_line)


def _with_gaps(file: File, lines: Iterable[Line]) -> Iterator[Line | Gap]:
    old = new = 1
    unchanged, heading = 0, None
    for line in lines:
        if line.sign == "@":
            heading = "@" + line.text
            continue
        if heading is not None:
            # A hunk starts with context, unless it starts at the top.
            yield Gap(old, new, line.new - new if line.old and line.new else 0, heading)
            heading = None
        old, new = line.old + 1 if line.old else old, line.new + 1 if line.new else new
        unchanged = unchanged + 1 if line.sign == " " else 0
        yield line
    if file.blob and unchanged == _CONTEXT:
        yield Gap(old, new, None, "")


def _parts(rows: Iterable[Line | Gap]) -> Iterator[list[Line | Gap]]:
    """Cut rows into parts, outside a change where possible so that its two sides stay together."""
    part, chars, has_removal = list[Line | Gap](), 0, False
    for row in rows:
        sign = row.sign if isinstance(row, Line) else " "
        has_removal = has_removal and sign != " "
        if len(part) >= PART_LINES * (4 if has_removal else 1) or chars >= PART_CHARS:
            yield part
            part, chars = [], 0
        has_removal = has_removal or sign == "-"
        chars += len(row.text if isinstance(row, Line) else row.heading)
        part.append(row)
    if part:
        yield part


class DiffRow(NamedTuple):
    line: Line
    html: Markup
    cut_chars: int


class Block(NamedTuple):
    """A gap, or else lines that are all changed or all unchanged."""

    gap: Gap | None
    rows: list[DiffRow]


def blocks_of(repo: Repo, file: File, part: Sequence[Line | Gap], *, whole: bool) -> list[Block]:
    lines = [line for line in part if isinstance(line, Line)]
    new = _tokens(repo, file.path, file.blob, lines, "new")
    has_removal = any(line.sign == "-" for line in lines)
    old = _tokens(repo, file.paths[0], file.old_blob, lines if has_removal else [], "old")
    blocks = []
    for _, items in groupby(part, lambda item: isinstance(item, Line) and (item.sign == " ",)):
        run = list(items)
        blocks += [Block(item, []) for item in run if isinstance(item, Gap)]
        lines = [item for item in run if isinstance(item, Line)]
        spans, rows = _changed_spans(lines), []
        for line in lines:
            text = line.text if whole else line.text[:LINE_CHARS]
            tokens = new.get(line.new, []) if line.new else old.get(line.old or 0, [])
            html = line_html(text, tokens, spans.get(line))
            rows.append(DiffRow(line, html, len(line.text) - len(text)))
        blocks += [Block(None, rows)] if rows else []
    return blocks


def expanded(repo: Repo, file: File, gap: Gap, *, from_below: bool) -> list[Line | Gap]:
    """Return some lines of a gap, with what is left of it."""
    source = _lines_of(repo, file.blob) if file.blob else []
    left = max(0, len(source) - gap.new + 1)
    size = left if gap.size is None else min(gap.size, left)
    shown = min(size, EXPANDED_LINES)
    first = size - shown if from_below else 0
    lines: list[Line | Gap] = [
        Line(" ", source[gap.new - 1 + n], gap.old + n, gap.new + n)
        for n in range(first, first + shown)
    ]
    if shown == size:
        return lines
    if from_below:
        return [gap._replace(size=size - shown), *lines]
    return [*lines, Gap(gap.old + shown, gap.new + shown, gap.size and size - shown, gap.heading)]


def _lines_of(repo: Repo, blob: Oid) -> list[str]:
    text = repo.objects.read(blob).decode(errors="surrogateescape")
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n")


def _tokens(
    repo: Repo, path: str, blob: Oid | None, lines: Sequence[Line], side: Side
) -> dict[int, Tokens]:
    """Return the tokens of one side's lines, by line number."""
    texts = {n: line.text.removesuffix("\r") for line in lines if (n := getattr(line, side))}
    lexer = lexer_for(path.rpartition("/")[2]) if texts else None
    if lexer is None or blob is None:
        return {}
    last = max(texts)
    if len(texts) < last <= FROM_TOP_LINES and repo.objects.header(blob)[1] <= _FROM_TOP_BYTES:
        # Some lexers know a string only by its end, which may be below the last line shown.
        texts = dict(enumerate(_lines_of(repo, blob)[: last + 100], 1))
    return dict(zip(texts, tokens_by_line(lexer, [*texts.values()]), strict=True))


def _changed_spans(lines: Sequence[Line]) -> dict[Line, Span]:
    removed, added = ([line for line in lines if line.sign == sign] for sign in "-+")
    found, first = {}, 0
    for old in removed:
        for number, new in enumerate(added[first : first + _LOOK_AHEAD], first):
            if spans := changed_spans(old.text, new.text):
                (found[old], found[new]), first = spans, number + 1
                break
    return found
