"""A run's page: its review, its logs and its diff, with what a person can do about it."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from starlette.responses import RedirectResponse, Response

from foundry_git.base import limits
from foundry_git.base.errors import NotFound
from foundry_git.git.repo import Repo
from foundry_git.plan.state import State
from foundry_git.review.logs import (
    AttemptLog,
    attempt_logs,
    controller_output,
    is_detached,
    read_log_range,
)
from foundry_git.review.review import RunReview
from foundry_git.review.situation import situation
from foundry_git.review.status import read_run
from foundry_git.review.text import log_tail_text, log_text
from foundry_git.review.timeline import Asked, TimelineEntry
from foundry_git.runs.runs import Runs
from foundry_git.web import actions
from foundry_git.web.diff_parts import FROM_TOP_LINES, Block, PagedDiff, blocks_of
from foundry_git.web.log_parts import SMALL_BYTES
from foundry_git.web.site import Notice, Site, Visit

_LOGS = 100
#: The diff comes with the page until this many lines have been coloured, or this much is shown.
_FIRST_LINES, _FIRST_BYTES, _FIRST_PARTS = 400, 100_000, 15


class ListedLog(NamedTuple):
    step: str
    attempt: int
    outcome: str
    size_bytes: int
    is_only_the_end: bool

    @property
    def id(self) -> str:
        return f"log-{self.step}.{self.attempt}"


class _CachedReview(RunReview):
    """A review that reads large logs and outputs only once, though each event makes a new one."""

    def __init__(self, site: Site, runs: Runs, state: State, logs: list[AttemptLog]) -> None:
        super().__init__(runs, state, fetch=False)
        self._large_logs = {
            (log.step, log.attempt): partial(read_log_range, runs, state, log.step, log.attempt)
            for log in logs
            if log.is_whole and log.size_bytes > SMALL_BYTES
        }
        self._packed_logs = {log.blob for log in logs if log.blob and log.size_bytes > SMALL_BYTES}
        self._site, head = site, self.head
        key = (head.origin, self.checkpoint, *(done.outputs for done in head.steps.values()))
        self.outputs = site.outputs.get(repr(key), lambda: self.outputs)

    def log_of(self, entry: TimelineEntry, most_bytes: int) -> tuple[str, bool]:
        # A blob can be read only from its start. This page stays on the machine that has the file.
        if entry.log and (here := self._large_logs.get((entry.step or "", entry.attempt or 0))):
            tail = here(-most_bytes, most_bytes)[0]
            return log_tail_text(tail), True
        if entry.log in self._packed_logs:
            return "(open its log to see what it printed)", True
        read = partial(super().log_of, entry, most_bytes)
        return self._site.log_ends.get((entry.log, most_bytes), read)


def show(visit: Visit, notice: Notice | None = None) -> Response:
    runs, site, run_id = visit.runs, visit.site, visit.path["run"]
    theirs = site.shared.ahead(runs, run_id)
    if theirs and runs.find(run_id) is None:
        return visit.page("not_fetched.html", head=theirs.head)
    state = read_run(runs, run_id, None)
    now, logs = situation(runs, state), attempt_logs(runs, state)[-_LOGS:]
    is_driven = now.status == "running" or is_detached(runs.repo.home, state.head)
    said = controller_output(runs.repo.home, state.head.id)
    version = f"{state.head.digest} {is_driven} {now.needs} {len(logs)} {len(said)}"
    version += f" {bool(theirs)}"
    if visit.query.get("unless") == version:
        return Response(status_code=204)
    review = _CachedReview(site, runs, state, logs)
    earlier, was_answered = _last_reviewed(review)
    since = review.since_request(_request(review, d)) if (d := visit.query.get("since")) else None
    diff = (since and since.diff) or review.diff
    paged = site.diffs.get((diff.old, diff.new), lambda: PagedDiff(diff))
    outcomes = {(e.step, e.attempt): e.outcome for e in review.timeline.entries if e.attempt}
    shown_logs = {
        (log.step, log.attempt): ListedLog(
            log.step,
            log.attempt,
            outcomes.get((log.step, log.attempt), "running" if review.run.lease else "not run"),
            log.size_bytes,
            not log.is_whole and log.size_bytes == limits.LOG_TAIL_BYTES,
        )
        for log in logs
    }
    return visit.page(
        "run.html",
        version=version,
        notice=notice,
        is_behind=bool(theirs),
        review=review,
        head=review.head,
        run=review.run,
        asking=actions.asking(state) if review.run.needs or state.head.request else "",
        controller_said=log_text(said.encode()),
        message=dict(review.texts).get("Commit message"),
        offers=review.situation.offers,
        earlier=earlier,
        was_answered=was_answered,
        since=since,
        paged=paged,
        first_parts=dict(_first_parts(runs.repo, paged)),
        logs=list(shown_logs.values()),
        log_ids={
            number: log.id
            for number, one in enumerate(review.timeline.latest)
            if (log := shown_logs.get((one.step or "", one.attempt or 0)))
        },
    )


def act(visit: Visit) -> Response:
    runs, run_id = visit.runs, visit.path["run"]
    if visit.form.get("action") == "fetch":
        visit.site.shared.fetch(runs, run_id)
        return RedirectResponse(visit.site.url("runs", run_id), 303)
    return show(visit, actions.act_on_run(runs, run_id, visit.form))


def _last_reviewed(review: RunReview) -> tuple[Asked | None, bool]:
    """Return the earlier request to compare with, and whether this user answered it."""
    head, me = review.head, str(review.repo.identity)
    earlier = review.timeline.requests[:-1] if head.request else review.timeline.requests
    mine = [asked for asked in earlier if me in asked.answered_by]
    for asked in (mine or earlier)[-1:]:
        if head.request or asked.request.tree != head.tree:
            return asked, bool(mine)
    return None, False


def _request(review: RunReview, digest: str) -> Asked:
    for asked in review.timeline.requests:
        if asked.request.digest == digest:
            return asked
    raise NotFound(f"run {review.head.id} never had that request", "open the run from the inbox")


def _first_parts(repo: Repo, paged: PagedDiff) -> Iterator[tuple[tuple[int, int], list[Block]]]:
    lines = size_bytes = taken = 0
    for number, (file, parts) in enumerate(paged.files):
        for index, part in enumerate(parts):
            if lines > _FIRST_LINES or size_bytes > _FIRST_BYTES or taken == _FIRST_PARTS:
                return
            lines += part.last_line if part.last_line <= FROM_TOP_LINES else part.rows
            size_bytes, taken = size_bytes + part.size_bytes, taken + 1
            yield (number, index), blocks_of(repo, file, paged.rows(number, index), whole=False)
