"""One part of a diff, laid out: runs of changed and unchanged lines, and the gaps between them."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from markupsafe import Markup

from foundry_git.base import limits
from foundry_git.base.ids import Oid
from foundry_git.git.repo import Repo
from foundry_git.review.diffs import File, Line
from foundry_git.web import highlight
from foundry_git.web.diff_parts import Gap

LINE_CHARS = 2000  # the rest of a longer line is shown when it is asked for
EXPANDED_LINES = 40
_LOOK_AHEAD = 6  # added lines among which the new version of a removed one is looked for
#: Up to here a file is coloured from its top, since a hunk may begin inside a string or a comment.
FROM_TOP_LINES, _FROM_TOP_BYTES = 2000, 512 * limits.KIB

Side = Literal["old", "new"]


class Row(NamedTuple):
    line: Line
    html: Markup
    cut_chars: int


class Block(NamedTuple):
    """A gap, or else lines that are all changed or all unchanged."""

    gap: Gap | None
    rows: list[Row]


def blocks_of(repo: Repo, file: File, part: Sequence[Line | Gap], *, whole: bool) -> list[Block]:
    lines = [line for line in part if isinstance(line, Line)]
    new = _tokens(repo, file.path, file.blob, lines, "new")
    has_removal = any(line.sign == "-" for line in lines)
    old = _tokens(repo, file.paths[0], file.old_blob, lines * has_removal, "old")
    blocks = []
    for _, items in groupby(part, lambda item: isinstance(item, Line) and (item.sign == " ",)):
        run = list(items)
        blocks += [Block(item, []) for item in run if isinstance(item, Gap)]
        lines = [item for item in run if isinstance(item, Line)]
        spans, rows = _changed_spans(lines), []
        for line in lines:
            text = line.text if whole else line.text[:LINE_CHARS]
            tokens = new.get(line.new, []) if line.new else old.get(line.old or 0, [])
            html = highlight.line_html(text, tokens, spans.get(line))
            rows.append(Row(line, html, len(line.text) - len(text)))
        blocks += [Block(None, rows)] if rows else []
    return blocks


def expanded(repo: Repo, file: File, gap: Gap, *, from_below: bool) -> list[Line | Gap]:
    """Some lines of a gap, with what is left of it."""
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
) -> dict[int, highlight.Tokens]:
    """By line number."""
    texts = {n: line.text.removesuffix("\r") for line in lines if (n := getattr(line, side))}
    lexer = highlight.lexer_for(path.rpartition("/")[2]) if texts else None
    if lexer is None or blob is None:
        return {}
    last = max(texts)
    if len(texts) < last <= FROM_TOP_LINES and repo.objects.header(blob)[1] <= _FROM_TOP_BYTES:
        # Some lexers know a string only by its end, which may be below the last line shown.
        texts = dict(enumerate(_lines_of(repo, blob)[: last + 100], 1))
    return dict(zip(texts, highlight.tokens_by_line(lexer, [*texts.values()]), strict=True))


def _changed_spans(lines: Sequence[Line]) -> dict[Line, highlight.Span]:
    removed, added = ([line for line in lines if line.sign == sign] for sign in "-+")
    found, first = {}, 0
    for old in removed:
        for number, new in enumerate(added[first : first + _LOOK_AHEAD], first):
            if spans := highlight.changed_spans(old.text, new.text):
                (found[old], found[new]), first = spans, number + 1
                break
    return found
