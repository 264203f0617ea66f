"""A run written up in one of the forms that `report` offers."""

import base64
import hashlib
from datetime import UTC
from typing import Literal, NamedTuple

from markupsafe import Markup

from foundry_git.base import limits
from foundry_git.base.errors import Usage
from foundry_git.plan.step import CommandStep
from foundry_git.review import diagram, html, markdown
from foundry_git.review.diffs import Diff, File, Line
from foundry_git.review.review import RunReview
from foundry_git.review.timeline import Entry


def render_report(review: RunReview, form: Literal["html", "markdown"]) -> str:
    if form not in ("html", "markdown"):
        raise Usage(f"there is no report format {form!r}", "choose html or markdown")
    return _as_html(review) if form == "html" else markdown.render(review)


# What a browser lays out at once. Past each of these, the page says how to see the rest.
FILES, FILE_LINES, DIFF_LINES, LINE_CHARS = 500, 2_000, 15_000, 2_000
DIFF_CHARS = LOGS_BYTES = 2 * limits.MIB


class Patch(NamedTuple):
    file: File
    lines: list[Line]
    is_cut: bool


class Log(NamedTuple):
    number: int  # of its entry
    entry: Entry
    text: str
    is_cut: bool


def _as_html(review: RunReview) -> str:
    style = html.stylesheet("sections.css") + html.stylesheet("report.css")
    head, since, logs = review.head, review.since, _logs(review, review.timeline.latest)
    template = html.environment(UTC).get_template("report.html")
    return template.render(
        review=review,
        head=head,
        style=Markup(style),
        style_hash=Markup(base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()),
        picture=diagram.draw(review),
        elapsed_s=max(0.0, (head.updated_at - head.created_at).total_seconds()),
        patches=_patches(review.diff),
        since_patches=_patches(since.diff) if since and since.diff else [],
        logs=logs,
        log_ids={log.number: f"log-{log.number}" for log in logs},
        private=[s.name for s in review.plan.steps_of(CommandStep) if s.log == "none"],
    )


def _patches(diff: Diff) -> list[Patch]:
    """Each file gets a share, so that one large file cannot push the others out."""
    found: list[Patch] = []
    total, lines_left, chars_left = min(len(diff.files), FILES), DIFF_LINES, DIFF_CHARS
    for (file, lines), to_come in zip(diff.patches(), range(total, 0, -1), strict=False):
        most_lines = min(FILE_LINES, lines_left - (to_come - 1) * (DIFF_LINES // FILES))
        floor_chars = (to_come - 1) * (DIFF_CHARS // FILES)
        kept: list[Line] = []
        is_cut = False
        for line in lines:
            if len(kept) >= most_lines or chars_left <= floor_chars:
                is_cut = True
                break
            if line.text[LINE_CHARS:]:
                is_cut, line = True, line._replace(text=line.text[:LINE_CHARS] + " [cut]")
            kept.append(line)
            chars_left -= len(line.text)
        lines_left -= len(kept)
        found.append(Patch(file, kept, is_cut))
    return found


def _logs(review: RunReview, entries: list[Entry]) -> list[Log]:
    """The latest attempts are served first."""
    found, left_bytes = [], LOGS_BYTES
    for number, entry in reversed(list(enumerate(entries))):
        if entry.log:
            shown, is_cut = "", True
            if left_bytes > 0:
                # One byte less than a stored tail, so that a tail is known for what it is.
                shown, is_cut = review.log_of(entry, limits.LOG_TAIL_BYTES - 1)
            left_bytes -= len(shown)
            found.append(Log(number, entry, shown, is_cut))
    return found[::-1]
