"""A log in parts that begin and end between lines, wherever a line is shorter than a part."""

import os
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from starlette.responses import Response

from foundry_git.base import files, limits
from foundry_git.base.errors import Hint, NotFound
from foundry_git.base.ids import Oid
from foundry_git.base.text import without_colours
from foundry_git.git.repo import Repo
from foundry_git.review.history import attempt_logs
from foundry_git.web.site import Visit

PART_BYTES = 64 * limits.KIB
SMALL_BYTES = limits.MIB  # a blob of up to this size is read again for each part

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


def log_part(visit: Visit) -> Response:
    read, after, near = _reader(visit), visit.number("after"), visit.number("near")
    if after is not None or near is not None:
        part = part_from(read, after or near or 0, is_line_start=after is not None)
    else:
        part = part_before(read, visit.number("before"))
    return visit.page("log_part.html", part=part)


def _reader(visit: Visit) -> Read:
    repo, run_id, wanted = (
        visit.runs.repo,
        visit.path["run"],
        (visit.path["step"], visit.path["attempt"]),
    )
    log = attempt_logs(visit.runs, visit.runs.get(run_id)).get(wanted)
    if log is None:
        raise NotFound(
            f"run {run_id} has no log here for attempt {wanted[1]} of {wanted[0][:100]!r}",
            Hint(command=f"git foundry logs {run_id}"),
        )
    if isinstance(log.place, Path):
        return partial(read_file, log.place)
    if log.size_bytes > SMALL_BYTES:
        return visit.site.cached("unpacked log", log.place, partial(_unpacked, repo, log.place))
    data = repo.objects.read(log.place)
    return lambda start, size_bytes: (data[start:][:size_bytes], len(data))


def read_file(path: Path, start: int, size_bytes: int) -> tuple[bytes, int]:
    with path.open("rb") as file:
        return _read_range(file, start, size_bytes)


def _unpacked(repo: Repo, blob: Oid) -> Read:
    """Copy a large log out of Git, into a file with no name that goes when its reader does."""
    # Foundry Home is on a disk, while the usual temporary folder may be in memory.
    folder = repo.home if repo.home.is_dir() and files.can_write(repo.home) else None
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by `finalize`)
    weakref.finalize(read := partial(_read_range, file), file.close)
    file.writelines(repo.objects.stream(blob))
    file.flush()
    return read


def _read_range(file: IO[bytes], start: int, size_bytes: int) -> tuple[bytes, int]:
    total = os.fstat(file.fileno()).st_size
    start = slice(start, None).indices(total)[0]
    return os.pread(file.fileno(), min(size_bytes, total - start), start), total
