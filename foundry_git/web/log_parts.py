"""A log in parts that begin and end between lines, wherever a line is shorter than a part."""

import tempfile
import weakref
from collections.abc import Callable
from typing import NamedTuple

from foundry_git.base import files, limits
from foundry_git.base.ids import Oid
from foundry_git.base.text import without_colours
from foundry_git.git.repo import Repo
from foundry_git.review.history import read_file_range

PART_BYTES = 64 * limits.KIB

#: From an offset (below zero: from the end) and a size, to the bytes and the log's whole size.
Read = Callable[[int, int], tuple[bytes, int]]


class LogPart(NamedTuple):
    start: int
    end: int
    size_bytes: int  # of the whole log
    text: str
    #: The log's last line, if it has no newline yet. It lies after `end`, and is sent again.
    unfinished: str


def part_from(read: Read, start: int, *, is_line_start: bool) -> LogPart:
    data, size_bytes = read(start, PART_BYTES)
    return _trimmed(data, min(start, size_bytes), size_bytes, is_line_start, is_line_end=False)


def part_before(read: Read, end: int | None) -> LogPart:
    """Read the part that ends at `end`; with None, the log's last part."""
    if end is None:
        data, size_bytes = read(-PART_BYTES, PART_BYTES)
        start = size_bytes - len(data)
    else:
        start = max(0, end - PART_BYTES)
        data, size_bytes = read(start, end - start)
    return _trimmed(data, start, size_bytes, False, is_line_end=end is not None)


def _trimmed(
    data: bytes, start: int, size_bytes: int, is_line_start: bool, *, is_line_end: bool
) -> LogPart:
    is_last = start + len(data) >= size_bytes and not is_line_end
    first, end = 0, len(data)
    if start and not is_line_start:
        first = data.find(b"\n", 0, -1) + 1 or _character_start(data, 0, 1)
    if is_last:
        end = max(first, data.rfind(b"\n") + 1)
    elif data and not is_line_end:
        end = data.rfind(b"\n", first) + 1 or _character_start(data, end - 1, -1)
    text = without_colours(data[first:end].decode(errors="replace"))
    unfinished = without_colours(data[end:].decode(errors="replace")) if is_last else ""
    return LogPart(start + first, start + end, size_bytes, text, unfinished)


def _character_start(data: bytes, at: int, step: int) -> int:
    places = (n for n in range(at, at + 4 * step, step) if 0 <= n < len(data))
    return next((n for n in places if data[n] & 0xC0 != 0x80), at)


#: A blob of up to this size is read again for each part.
SMALL_BYTES = limits.MIB


class UnpackedLog:
    """A large log, copied out of Git into a file with no name, which goes when the server does."""

    def __init__(self, repo: Repo, blob: Oid) -> None:
        # Foundry Home is on a disk, while the usual temporary folder may be in memory.
        folder = repo.home if repo.home.is_dir() and files.can_write(repo.home) else None
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by the next line)
        weakref.finalize(self, self._file.close)
        self._file.writelines(repo.objects.stream(blob))
        self._file.flush()

    def read(self, start: int, size_bytes: int) -> tuple[bytes, int]:
        return read_file_range(self._file, start, size_bytes)
