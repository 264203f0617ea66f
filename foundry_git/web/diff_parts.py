"""A diff for the page: cut into parts that can each be read alone, and laid out in colour."""

import os
import pickle
import re
import tempfile
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, islice
from typing import Literal, NamedTuple

from markupsafe import Markup, escape
from pygments.lexer import Lexer
from pygments.lexers import find_lexer_class_for_filename
from pygments.token import string_to_tokentype
from starlette.responses import Response

from foundry_git.base import limits
from foundry_git.base.errors import NotFound
from foundry_git.base.ids import Oid
from foundry_git.git.repo import Repo
from foundry_git.review.diffs import Diff, File, Line
from foundry_git.review.text import pieces
from foundry_git.web.site import RELOAD, Visit

#: A lexer's time can grow with the square of a line, so longer ones stay plain.
_COLOURED_CHARS = 1000
_BUDGET_S = 1.0
#: The CSS class of each kind of token. A token takes that of the narrowest kind that it is of.
_CLASSES = {
    "c": "Comment",
    "k": "Keyword Comment.Preproc Operator.Word",
    "s": "String",
    "n": "Number Keyword.Constant Name.Builtin Name.Constant Name.Attribute Name.Variable",
    "f": "Name.Function Name.Class Name.Decorator Name.Tag Generic.Heading Generic.Subheading",
}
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
    named = {string_to_tokentype(n): css for css, names in _CLASSES.items() for n in names.split()}
    wider = (kind[:length] for length in range(len(kind), 0, -1))
    return next((named[one] for one in wider if one in named), "")


def changed_spans(old: str, new: str) -> tuple[Span, Span] | None:
    """Find where two versions of a line differ, if they have enough in common for that to help."""
    if max(len(old), len(new)) > _COLOURED_CHARS:
        return None
    both = [_WORDS.findall(old), _WORDS.findall(new)]
    start = os.path.commonprefix(both)  # noqa: RUF071 (these are lists of words, not paths)
    end = os.path.commonprefix([words[len(start) :][::-1] for words in both])  # noqa: RUF071
    head, tail = "".join(start), "".join(end)
    if len((head + tail).strip()) * 3 < max(len(old.strip()), len(new.strip())):
        return None
    return (len(head), len(old) - len(tail)), (len(head), len(new) - len(tail))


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
#: The diff comes with the page until this many lines have been coloured, or this much is shown.
_FIRST_LINES, _FIRST_BYTES, _FIRST_PARTS = 400, 100_000, 15
_CONTEXT = 3  # lines that Git gives around a change
LINE_CHARS = 2000  # the rest of a longer line is shown when it is asked for
EXPANDED_LINES = 40
_LOOK_AHEAD = 6  # added lines among which the new version of a removed one is looked for
#: Up to here a file is coloured from its top, since a hunk may begin inside a string or a comment.
FROM_TOP_LINES, _FROM_TOP_BYTES = 2000, 512 * limits.KIB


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

    def file(self, number: int) -> tuple[File, list[Part]]:
        if number >= len(self.files):
            raise NotFound(f"this diff has no file {number}", RELOAD)
        return self.files[number]

    def blocks(self, repo: Repo, number: int, index: int, *, whole: bool = False) -> list["Block"]:
        """Lay out one part of one file. With `whole`, long lines are not cut."""
        file, parts = self.file(number)
        if index >= len(parts):
            raise NotFound(f"this file's diff has no part {index}", RELOAD)
        data = os.pread(self._spool.fileno(), parts[index].size_bytes, parts[index].offset)
        return _blocks(repo, file, pickle.loads(data), whole=whole)

    def first_blocks(self, repo: Repo) -> dict[tuple[int, int], list["Block"]]:
        """Lay out the parts that come with the page, by the numbers of their file and part."""
        found: dict[tuple[int, int], list[Block]] = {}
        lines = size_bytes = 0
        for number, (_, parts) in enumerate(self.files):
            for index, part in enumerate(parts):
                if lines > _FIRST_LINES or size_bytes > _FIRST_BYTES or len(found) == _FIRST_PARTS:
                    return found
                lines += part.last_line if part.last_line <= FROM_TOP_LINES else part.rows
                size_bytes += part.size_bytes
                found[number, index] = self.blocks(repo, number, index)
        return found

    def _put(self, rows: list[Line | Gap]) -> Part:
        last_line = max(max(row.old or 0, row.new or 0) for row in rows)
        return Part(self._spool.tell(), self._spool.write(pickle.dumps(rows)), len(rows), last_line)


def paged(visit: Visit, old: Oid, new: Oid, diff: Diff | None = None) -> PagedDiff:
    """Return the diff between two commits, which stays the same if the run moves on."""
    repo = visit.runs.repo
    return visit.site.cached("diff", (old, new), lambda: PagedDiff(diff or Diff(repo, old, new)))


def diff_part(visit: Visit) -> Response:
    """Send one part of a file's diff; with no part named, some of the unchanged lines in a gap."""
    found = paged(visit, visit.oid("old", "tree"), visit.oid("new", "tree"))
    repo, number, part = visit.runs.repo, visit.path["file"], visit.path.get("part")
    if part is None:
        file = found.file(number)[0]
        gap = Gap(visit.number("old") or 1, visit.number("new") or 1, visit.number("size"), "")
        rows = _expanded(repo, file, gap, from_below="below" in visit.query)
        blocks = _blocks(repo, file, rows, whole=True)
    else:
        blocks = found.blocks(repo, number, part, whole="whole" in visit.query)
    return visit.page("diff_part.html", diff=found.diff, number=number, part=part, blocks=blocks)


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


def _blocks(repo: Repo, file: File, part: Sequence[Line | Gap], *, whole: bool) -> list[Block]:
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


def _expanded(repo: Repo, file: File, gap: Gap, *, from_below: bool) -> list[Line | Gap]:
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
    repo: Repo, path: str, blob: Oid | None, lines: Sequence[Line], side: Literal["old", "new"]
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
