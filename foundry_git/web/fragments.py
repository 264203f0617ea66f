"""What a run's page loads later: parts of its diff and of its logs, and files to download."""

import re
from collections.abc import Iterator
from functools import partial

from starlette.responses import Response, StreamingResponse

from foundry_git.base.errors import NotFound
from foundry_git.base.ids import Oid
from foundry_git.review.diffs import Diff
from foundry_git.review.history import attempt_logs, read_log_range
from foundry_git.web.diff_parts import Gap, PagedDiff, blocks_of, expanded
from foundry_git.web.log_parts import SMALL_BYTES, Read, UnpackedLog, part_before, part_from
from foundry_git.web.site import Visit


def diff_part(visit: Visit) -> Response:
    paged, number, part = _diff(visit), visit.path["file"], visit.path["part"]
    rows, whole = paged.rows(number, part), "whole" in visit.query
    blocks = blocks_of(visit.runs.repo, paged.file(number), rows, whole=whole)
    return visit.page("diff_part.html", diff=paged.diff, number=number, part=part, blocks=blocks)


def unchanged_lines(visit: Visit) -> Response:
    paged, number, repo = _diff(visit), visit.path["file"], visit.runs.repo
    file = paged.file(number)
    gap = Gap(visit.number("old") or 1, visit.number("new") or 1, visit.number("size"), "")
    rows = expanded(repo, file, gap, from_below="below" in visit.query)
    blocks = blocks_of(repo, file, rows, whole=True)
    return visit.page("diff_part.html", diff=paged.diff, number=number, part=None, blocks=blocks)


def log_part(visit: Visit) -> Response:
    read = _log(visit)
    if (start := visit.number("after")) is not None:
        part = part_from(read, start, is_line_start=True)
    elif (start := visit.number("near")) is not None:
        part = part_from(read, start, is_line_start=False)
    else:
        part = part_before(read, visit.number("before"))
    return visit.page("log_part.html", part=part)


def download(visit: Visit) -> Response:
    """Send a blob as bytes to save, so that no HTML or SVG is ever rendered."""
    blob = _existing(visit, _oid(visit.path["blob"]), "blob")
    size_bytes = visit.runs.repo.objects.header(blob)[1]

    def chunks() -> Iterator[bytes]:
        with visit.site.open_runs() as runs:
            yield from runs.repo.objects.stream(blob)

    headers = {"Content-Disposition": "attachment", "Content-Length": str(size_bytes)}
    return StreamingResponse(chunks(), headers=headers, media_type="application/octet-stream")


def _log(visit: Visit) -> Read:
    runs, wanted = visit.runs, (visit.path["step"], visit.path["attempt"])
    state = runs.get(visit.path["run"])
    for log in attempt_logs(runs, state):
        is_packed = not log.is_whole and log.size_bytes > SMALL_BYTES
        if (log.step, log.attempt) == wanted and log.blob and is_packed:
            unpack = partial(UnpackedLog, runs.repo, log.blob)
            return visit.site.unpacked_logs.get(log.blob, unpack).read
    return partial(read_log_range, runs, state, *wanted)


def _diff(visit: Visit) -> PagedDiff:
    """Return the diff between the two named sides, which stays the same if the run moves on."""
    old, new = _oid(visit.path["old"]), _oid(visit.path["new"])

    def read() -> PagedDiff:
        sides = (_existing(visit, side, "tree") for side in (old, new))
        return PagedDiff(Diff(visit.runs.repo, *sides))

    return visit.site.diffs.get((old, new), read)


def _existing(visit: Visit, oid: Oid, kind: str) -> Oid:
    repo = visit.runs.repo
    if len(oid) != len(repo.formats.no_oid) or repo.find(oid, kind) is None:
        raise NotFound(f"this repository has no {kind} {oid[:80]}", "load the page again")
    return oid


def _oid(given: str) -> Oid:
    if not re.fullmatch("[0-9a-f]+", given):
        raise NotFound(f"{given[:80]!r} is not the id of an object", "load the page again")
    return Oid(given)
