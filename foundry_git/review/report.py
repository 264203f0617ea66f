"""`report`: a run written up as one HTML file, with a diagram of its lineage, or as Markdown."""

import base64
import hashlib
from collections.abc import Iterator
from datetime import UTC
from typing import Literal, NamedTuple

from markupsafe import Markup

from foundry_git.base import limits
from foundry_git.base.errors import Usage
from foundry_git.base.ids import short
from foundry_git.base.text import count
from foundry_git.plan.head import Head
from foundry_git.plan.kinds.publish import Publish
from foundry_git.plan.step import CommandStep, Step
from foundry_git.review import html, markdown
from foundry_git.review.diffs import Diff, File, Line
from foundry_git.review.review import RunReview
from foundry_git.review.text import inline
from foundry_git.review.timeline import TimelineEntry, tone_of

# What a browser lays out at once. Past each of these, the page says how to see the rest.
FILES, FILE_LINES, DIFF_LINES, LINE_CHARS = 500, 2_000, 15_000, 2_000
DIFF_CHARS = LOGS_BYTES = 2 * limits.MIB
# The diagram of the run's lineage, in pixels, steps and characters.
WIDTH, _ROW, _BAND_TOP, _BAND_BOTTOM = 320, 50, 30, 4
_MOST_STEPS = 30
_CHARS = 34  # what fits beside the rail


def render_report(review: RunReview, form: Literal["html", "markdown"]) -> str:
    if form not in ("html", "markdown"):
        raise Usage(f"there is no report format {form!r}", "choose html or markdown")
    return _as_html(review) if form == "html" else markdown.render(review)


class Patch(NamedTuple):
    file: File
    lines: list[Line]
    is_cut: bool


class ReportedLog(NamedTuple):
    number: int  # of its entry
    entry: TimelineEntry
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
        picture=_diagram(review),
        elapsed_s=max(0.0, (head.updated_at - head.created_at).total_seconds()),
        patches=_patches(review.diff),
        since_patches=_patches(since.diff) if since and since.diff else [],
        logs=logs,
        log_ids={log.number: f"log-{log.number}" for log in logs},
        private=[s.name for s in review.plan.steps_of(CommandStep) if s.log == "none"],
    )


def _patches(diff: Diff) -> list[Patch]:
    """Cut the diff to size. Each file gets a share, so that a large one cannot push others out."""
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


def _logs(review: RunReview, entries: list[TimelineEntry]) -> list[ReportedLog]:
    """Read the attempts' logs. If they do not all fit, the earliest are left out."""
    found, left_bytes = [], LOGS_BYTES
    for number, entry in reversed(list(enumerate(entries))):
        if entry.log:
            shown, is_cut = "", True
            if left_bytes > 0:
                # One byte less than a stored tail, so that a tail is known for what it is.
                shown, is_cut = review.log_of(entry, limits.LOG_TAIL_BYTES - 1)
            left_bytes -= len(shown)
            found.append(ReportedLog(number, entry, shown, is_cut))
    return found[::-1]


class Node(NamedTuple):
    title: str
    detail: str
    tone: str  # as `tone_of` gives, or "ahead" for what has not happened yet
    step: str | None = None
    y: int = 0


class Diagram(NamedTuple):
    nodes: list[Node]
    #: The top and the height of the band around the nodes that stand for one and the same tree.
    band: tuple[int, int] | None
    #: From a step that wrote a file to the artifact that was made of it.
    arcs: list[tuple[int, int]]
    height: int
    width: int = WIDTH


def _diagram(review: RunReview) -> Diagram:
    """Lay out the run's lineage as a column of nodes, from its plan to what it published."""
    given, made = list(_input_nodes(review)), list(_result_nodes(review))
    if left_out := made[_MOST_STEPS + 1 :]:
        made[_MOST_STEPS:] = [Node(f"and {len(left_out) + 1} more", "see the timeline", "plain")]
    has_band = not review.plan.is_external
    nodes = [
        node._replace(
            title=inline(node.title, _CHARS),
            detail=inline(node.detail, _CHARS),
            y=18 + row * _ROW + (_BAND_TOP if has_band and row >= len(given) else 0),
        )
        for row, node in enumerate(given + made)
    ]
    height = nodes[-1].y + 30 + _BAND_BOTTOM
    top = nodes[len(given) - 1].y + 32
    ys = {node.step: node.y for node in nodes}
    ends = ((step.producer, step.name) for step in review.plan.steps_of(Publish))
    arcs = [(ys[source], ys[name]) for source, name in ends if {source, name} <= ys.keys()]
    return Diagram(nodes, (top, height - top) if has_band else None, arcs, height + 1)


def _input_nodes(review: RunReview) -> Iterator[Node]:
    head, plan = review.head, review.plan
    origin = f"profile {plan.profile}" if plan.profile else "the caller's own"
    if plan.overlay_digest:
        origin += ", overlay"
    yield Node(f"Plan {short(head.plan_digest)}", origin, "plain")
    where = f"on {plan.start_branch}" if plan.start_branch else "as sealed"
    if head.base != plan.sealed_base:
        where = f"moved on from {short(plan.sealed_base)}"
    yield Node(f"Base {short(head.base)}", where, "plain")


def _result_nodes(review: RunReview) -> Iterator[Node]:
    head, plan, timeline = review.head, review.plan, review.timeline
    if plan.is_external:
        if done := len(review.state.completed):
            yield Node("Effects", f"{done:,} completed", "good")
        for link in timeline.published:
            yield Node(f"Artifact {link.name}", f"revision {short(link.digest)}", "good")
        return
    work = {step.name for step in plan.steps if step.changes_candidate}
    if head.candidate != head.base:
        tries = sum(head.steps[name].attempts for name in work)
        yield Node(
            f"Candidate {short(head.candidate)}", f"after {count(tries, 'work attempt')}", "plain"
        )
    elif work:
        yield Node("Candidate", "no change yet", "ahead")
    else:
        yield Node("Candidate", "no change", "plain")
    outcomes = {entry.step: entry.outcome for entry in timeline.entries}
    for step in (step for step in plan.steps if step.name not in work):
        yield _node(head, step, outcomes.get(step.name, "done"))


def _node(head: Head, step: Step, outcome: str) -> Node:
    done, tone = head.steps[step.name], tone_of(outcome)
    if done.status == "pending":
        tone, outcome = "ahead", "not reached" if head.outcome else "not yet"
    elif done.status == "waiting":
        tone = "open"
    title, detail = step.caption(head, outcome)
    if done.made_for not in (None, head.tree):  # outside work is not done again
        detail = f"but for tree {short(done.made_for)}"
    return Node(title, detail, tone, step.name)
