"""A diff in parts of a bounded size, any of which can be had without reading the others."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from foundry_git.base import limits
from foundry_git.base.errors import NotFound
from foundry_git.review.diffs import Diff, File, Line

FILES = 3000  # past these, the page says how to see the rest
PART_LINES, PART_CHARS = 250, 128 * limits.KIB
_CONTEXT = 3  # lines that Git gives around a change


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
    """The patch is read once, into a file that has no name."""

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
    """Where it can, a part ends outside a change, so that the two sides stay side by side."""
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
