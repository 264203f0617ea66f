"""A review as lines for a terminal or a pipe.

Other people's text is always indented or marked, so it cannot pass for one of Foundry's own lines.
Prose is wrapped; commands and the diff are not, so that they can be copied.
"""

import re
from collections.abc import Iterator
from itertools import cycle

from foundry_git.base.ids import short
from foundry_git.base.limits import size_text
from foundry_git.base.text import count
from foundry_git.plan.params import assignments
from foundry_git.review.diffs import Diff, File
from foundry_git.review.review import RunReview
from foundry_git.review.text import duration, inline, pieces, visible, wrap
from foundry_git.review.timeline import TimelineEntry, tone_of

_CODES = {"bold": 1, "dim": 2, "inverse": 7, "bad": 31, "good": 32, "open": 33, "hunk": 36}
_SIGNS = {"+": "good", "-": "bad", "@": "hunk", "\\": "dim", " ": "plain"}
# The summary is meant to fit on a screen. Nothing that approval sets off is ever cut.
_STORY_LINES, _ITEMS, _ATTEMPTS, _OUTPUTS = 12, 5, 8, 20
_SHORT_DIFF_LINES = _DROPPED_LINES = 20
# Test runners pad their summary with these, which would push its counts off the screen.
_RULE = re.compile(r"([=_-])\1{3,}")
_ROUTINE = (
    "sealed",
    "shared",
    "waiting",
    "recorded",
    "handed over",
    "succeeded",
    "stacked",
    "queued",
)


class Screen:
    def __init__(
        self, review: RunReview, *, width: int, colour: bool, asking: bool = False
    ) -> None:
        """With `asking`, a question follows, and takes the place of the commands."""
        self._asking = asking
        self._review, self._width, self._colour = review, min(width, 100), colour
        names = [step.name for step in review.plan.steps] + ["setup"] * bool(review.plan.setup)
        self._name_width = min(max(map(len, names), default=12), 20)

    def lines(self) -> Iterator[str]:
        review = self._review
        is_long = (
            sum(4 + file.added + file.removed for file in review.diff.files) > _SHORT_DIFF_LINES
        )
        summary = [
            self._header(),
            self._warnings(),
            self._story(),
            self._params(),
            *(self._quoted(*text) for text in review.texts),
            self._tests(),
            self._outputs(),
        ]
        summary += [self._attempts(), self._upcoming(), *([self._commands()] if is_long else [])]
        # Worked out before the first line, so that an error is never lost inside a pager.
        blocks = [list(block) for block in summary]
        first = True
        for block in (*blocks, self._since(), self._changes(), self._commands()):
            for number, line in enumerate(block):
                if number == 0 and not first:
                    yield ""
                first = False
                yield line

    def _header(self) -> Iterator[str]:
        review, head = self._review, self._review.head
        title = f"{head.id}: {review.headline}"
        yield from self._prose(title, style=f"bold {tone_of(review.status)}")
        facts = [f"base {short(head.base)}"]
        facts += [f"candidate {short(head.candidate)}"] * (head.candidate != head.base)
        facts += [f"tree {short(head.tree)}"]
        yield from self._prose(", ".join(facts), style="dim")
        if review.isolation_text:
            yield from self._prose(f"isolation: {review.isolation_text}", style="dim")
        if review.signers_text:
            yield from self._prose(inline(review.signers_text), style="open")
        if review.checkpoint and review.checkpoint.message:
            yield from self._prose(inline(review.checkpoint.message), "  ")

    def _warnings(self) -> Iterator[str]:
        warnings = self._review.warnings
        if not warnings and self._review.diff.files:
            yield self._paint("No warnings", "good")
        if warnings:
            yield self._paint(count(len(warnings), "warning"), "bold open")
        for warning in warnings:
            items = [inline(item) for item in warning.items]
            most = {"overlay": len(items), "dropped-lines": _DROPPED_LINES}.get(
                warning.code, _ITEMS
            )
            if len(items) > most:
                items[most - 1 :] = [f"and {len(items) - most + 1:,} more (all are in --json)"]
            message, joined = inline(warning.message), ", ".join(items)
            if items and len(f"  ! {message}: {joined}") <= self._width:
                yield f"{self._paint(f'  ! {message}:', 'open')} {joined}"
            else:
                yield from self._prose(message + ":" * bool(items), "  ! ", "    ", "open")
                for item in items:
                    yield from self._prose(item, "      ", "        ")
            if warning.hint:
                yield f"      {warning.hint}"

    def _story(self) -> Iterator[str]:
        story, bar = self._review.story, self._paint("  |", "dim")
        rows = visible(story[:8000]).split("\n")
        lines = [part for row in rows for part in wrap(row, self._width - 4)]
        yield self._paint("Story", "bold")
        yield from (f"{bar} {line}".rstrip() for line in lines[:_STORY_LINES])
        if lines[_STORY_LINES:] or story[8000:]:
            yield self._paint(f"  the rest: git foundry plan {self._review.head.id}", "dim")

    def _params(self) -> Iterator[str]:
        review = self._review
        if review.params:
            yield self._paint("Parameters", "bold")
        yield from (f"  {inline(text)}" for text in assignments(review.params))
        for step in review.left_out:
            yield from self._prose(inline(f"left out: {step}"), "  ", "    ", "open")

    def _quoted(self, title: str, text: str) -> Iterator[str]:
        yield self._paint(inline(title), "bold")
        for row in visible(text).rstrip().split("\n"):
            yield from (
                f"{self._paint('  |', 'dim')} {line}".rstrip()
                for line in wrap(row, self._width - 4)
            )

    def _tests(self) -> Iterator[str]:
        if self._review.tests:
            yield self._paint("Tests", "bold")
        for test in self._review.tests:
            where = f"on tree {short(test.tree)}" if test.tree else "on this tree"
            yield from self._row(test.step, test.outcome, where)
            yield from self._literal("run", test.command)
            for line in test.last_lines:
                room = max(self._width - len(self._indent) - 2, 8)
                text = inline(_RULE.sub(r"\1\1\1", line).expandtabs(4), room)
                yield self._paint(f"{self._indent}| {text}", "dim")

    def _outputs(self) -> Iterator[str]:
        every = self._review.outputs
        shown = [one for at, one in enumerate(every) if at < _OUTPUTS or one.artifacts]
        if not every:
            return
        yield self._paint("Outputs", "bold")
        for one in shown:
            to = f", for artifact {' and '.join(one.artifacts)}" * bool(one.artifacts)
            text = f"{inline(one.name)} ({size_text(one.size_bytes)}){to}"
            yield from self._prose(text, "  ", "    ")
            yield self._paint(f"    sha256:{one.sha256}", "dim")
        more = f"{len(every) - len(shown):,} more; " * (len(every) > len(shown))
        yield self._paint(f"  {more}to look inside: {self._review.outputs_command}", "dim")

    def _attempts(self) -> Iterator[str]:
        review = self._review
        entries = [entry for entry in review.timeline.entries if entry.outcome not in _ROUTINE]
        if entries:
            yield self._paint("Attempts", "bold")
        if earlier := entries[:-_ATTEMPTS]:
            note = f"  {len(earlier):,} earlier: git foundry events {review.head.id}"
            yield self._paint(note, "dim")
        for entry in entries[-_ATTEMPTS:]:
            yield from self._row(entry.step or "", entry.outcome, _details(entry))

    def _upcoming(self) -> Iterator[str]:
        review = self._review
        if review.checkpoint or review.upcoming:
            yield self._paint("Approval sets off" if review.checkpoint else "Still to do", "bold")
        if review.checkpoint and not review.upcoming:
            yield from self._prose("nothing: the run ends, and no branch moves", "  ")
        for item in review.upcoming:
            yield from self._row(item.step, "", inline(item.action))
            for label, text in item.literals:
                yield from self._literal(label, text)

    def _commands(self) -> Iterator[str]:
        for label, command in () if self._asking else self._review.commands.items():
            pad = " " * (label == "reject")
            yield f"{self._paint(f'{label}:', 'bold')} {pad}{inline(command)}"

    def _since(self) -> Iterator[str]:
        if not (since := self._review.since):
            return
        title = f"Since request {short(since.asked.request.digest)} ({since.asked.entry.outcome})"
        if since.diff:
            title += f": {since.diff.summary}" if since.diff.files else ": no change"
        yield from self._prose(title, style="bold")
        if since.note:
            yield from self._prose(inline(since.note), "  ", style="dim")
        if since.diff:
            yield from self._patch(since.diff)

    def _changes(self) -> Iterator[str]:
        review, diff = self._review, self._review.diff
        if not diff.files:
            if not review.plan.is_external:
                yield self._paint("No changes", "bold")
            return
        title = "All changes" if review.since else "Changes"
        yield from self._prose(f"{title}: {diff.summary}", style="bold")
        if len(diff.files) > 1:
            added = max(len(str(file.added)) for file in diff.files) + 1
            removed = max(len(str(file.removed)) for file in diff.files) + 1
            for file in diff.files:
                plus = self._paint(f"+{file.added}".rjust(added), "good" if file.added else "dim")
                less = f"-{file.removed}".rjust(removed)
                less = self._paint(less, "bad" if file.removed else "dim")
                yield f"  {plus} {less}  {_name(file)}"
        yield from self._patch(diff)

    def _patch(self, diff: Diff) -> Iterator[str]:
        for file, lines in diff.patches():
            yield ""
            title = f"=== {_name(file)} "
            yield self._paint(title, "bold") + self._paint("=" * (self._width - len(title)), "dim")
            if file.omitted:
                yield self._paint(f"  not shown; see {diff.command}", "dim")
            for line in lines:
                parts = pieces(line.sign + line.text)
                if self._colour:
                    styles = cycle((_SIGNS[line.sign], f"inverse {_SIGNS[line.sign]}"))
                    parts = list(map(self._paint, parts, styles))
                yield "".join(parts)

    @property
    def _indent(self) -> str:
        return " " * (self._name_width + 4 if self._width >= 60 else 4)

    def _row(self, name: str, outcome: str, text: str) -> Iterator[str]:
        name = inline(name, 100)
        lead = f"  {name}  ".ljust(len(self._indent))
        if len(lead) > len(self._indent) and len(f"{lead}{outcome} {text}") > self._width:
            yield from self._prose(name, "  ")
            lead = self._indent
        first, *rest = wrap(f"{outcome} {text}".strip(), self._width - len(lead))
        if first.startswith(outcome):
            first = self._paint(outcome, tone_of(outcome)) + first[len(outcome) :]
        yield lead + first
        yield from (self._indent + line for line in rest)

    def _literal(self, label: str, text: str) -> Iterator[str]:
        mark = "$ " if label == "run" else f"{label}: "
        for line in visible(text).rstrip("\n").split("\n"):
            yield self._indent + self._paint(mark, "dim") + self._paint(line, "hunk")
            mark = "> ".rjust(len(mark))

    def _prose(
        self, text: str, lead: str = "", indent: str | None = None, style: str = "plain"
    ) -> Iterator[str]:
        indent = lead if indent is None else indent
        for line in wrap(text, self._width - len(indent)):
            yield self._paint(lead + line, style)
            lead = indent

    def _paint(self, text: str, style: str) -> str:
        if not self._colour or not text or style == "plain":
            return text
        codes = ";".join(str(_CODES[name]) for name in style.split() if name in _CODES)
        return f"\x1b[{codes}m{text}\x1b[m"


def _details(entry: TimelineEntry) -> str:
    facts = [f"attempt {entry.attempt}"] * ((entry.attempt or 0) > 1)
    facts += [] if entry.elapsed_s is None else [duration(entry.elapsed_s)]
    return (inline(entry.detail, 300) + f" ({', '.join(facts)})" * bool(facts)).strip()


def _name(file: File) -> str:
    return inline(file.name) + (f" ({', '.join(file.remarks)})" if file.remarks else "")
