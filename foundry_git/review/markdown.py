"""A report as Markdown, for a pull request or a job summary.

Other people's text stands in code spans and fences, where a forge makes no link, mention or HTML.
"""

import re
from collections.abc import Iterable, Iterator

from foundry_git.base.ids import short
from foundry_git.base.limits import size_text
from foundry_git.base.text import count
from foundry_git.plan.params import assignments
from foundry_git.review.diffs import Diff
from foundry_git.review.review import RunReview
from foundry_git.review.text import duration, inline, visible, wrap

#: GitHub takes 65,536 characters in a pull request or a comment, and 1 MiB in a job summary.
MOST_BYTES = 60_000
_SECTION_BYTES = 5_000
_PLAIN_WORD = re.compile(r"\(?[+-]?[^\W_]+(?:,\d+|\.\d+s|['-][^\W\d_]+)*[,.;:)]*")
_MARKS = {"good": "\u2705", "bad": "\u274c", "open": "\u23f3", "plain": "\u25ab\ufe0f"}


def render(review: RunReview) -> str:
    head = review.head
    rest = f"git foundry review {head.id}"
    sections = (
        ("Warnings", _warnings(review), f"{rest} --json"),
        ("Story", _story(review), f"git foundry plan {head.id}"),
        ("Parameters", _params(review), rest),
        (
            "To read",
            (f"{words(title)}\n\n{fence(text.rstrip())}" for title, text in review.texts),
            rest,
        ),
        ("Tests", _tests(review), rest),
        ("Outputs", _outputs(review), f"git foundry outputs {head.id}"),
        ("Approval sets off" if review.checkpoint else "Still to do", _upcoming(review), rest),
    )
    facts = f"plan `{short(head.plan_digest)}`, base `{short(head.base)}`"
    if head.candidate != head.base:
        facts += f", candidate `{short(head.candidate)}`, tree `{short(head.tree)}`"
    text = f"## Run {code(head.id)}: {words(review.headline)}\n\n{facts.capitalize()}.\n\n"
    if review.isolation_text:
        text += f"Isolation: {words(review.isolation_text, 1000)}\n\n"
    if review.signers_text:
        text += f"Signatures: {words(review.signers_text, 1000)}\n\n"
    if review.checkpoint and review.checkpoint.message.strip():
        text += f"The checkpoint says: {words(review.checkpoint.message, 500)}\n\n"
    for title, blocks, command in sections:
        if body := _fit(blocks, _SECTION_BYTES, command):
            text += f"### {title}\n\n{body}"
    if review.commands:
        text += fence("\n".join(map(inline, review.commands.values())), "sh")
    timeline = _fit(_timeline(review), _SECTION_BYTES, f"git foundry events {head.id}")
    text += _folded("Timeline", timeline)
    if review.diff.files:
        listed = _fit(_files(review.diff), _SECTION_BYTES, rest)
        text += f"### Changes: {review.diff.summary}\n\n{listed}"
    if since := review.since:
        title = f"Since request {short(since.asked.request.digest)} ({since.asked.entry.outcome})"
        body = f"{words(since.note, 500)}\n\n" if since.note else ""
        if since.diff:
            body += _patch(since.diff, 2 * _SECTION_BYTES, rest) or "No change.\n\n"
        text += _folded(title, body)
    if review.diff.files:
        text += _folded("Diff", _patch(review.diff, MOST_BYTES - len(text.encode()) - 500, rest))
    return text.rstrip() + "\n"


def code(text: str, most: int = 300) -> str:
    shown = inline(text, most)
    ticks = "`" * (_longest_ticks(shown) + 1)
    pad = " " if not shown or shown != shown.strip("` ") else ""
    return f"{ticks}{pad}{shown}{pad}{ticks}"


def words(text: str, most: int = 300) -> str:
    """Return prose in which each word that could mean something to a forge is in a code span."""
    found = inline(text, most).split()
    return " ".join(word if _PLAIN_WORD.fullmatch(word) else code(word, most) for word in found)


def fence(text: str, language: str = "text", indent: str = "") -> str:
    ticks = "`" * max(3, _longest_ticks(text) + 1)
    lines = (ticks + language, *visible(text).split("\n"), ticks)
    return "".join(f"{indent}{line}\n" for line in lines) + "\n"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _fit(blocks: Iterable[str], most_bytes: int, command: str) -> str:
    """Join as many whole blocks as fit, so that no cut ever leaves a fence open."""
    kept = []
    for block in blocks:
        most_bytes -= len(block.encode())
        if most_bytes < 0:
            kept.append(f"\n**Cut here.** For the rest: `{command}`")
            break
        kept.append(block)
    return "".join(kept).strip("\n") + "\n\n" if kept else ""


def _folded(title: str, body: str) -> str:
    return f"<details>\n<summary>{title}</summary>\n\n{body}</details>\n\n"


def _warnings(review: RunReview) -> Iterator[str]:
    # Every warning gets its line; only the lists under them are shortened.
    share_bytes = _SECTION_BYTES // max(len(review.warnings), 1) - 40
    for warning in review.warnings:
        block = f"- \u26a0\ufe0f **{words(warning.message, 160)}**"
        block += f": {code(warning.hint)}\n" if warning.hint else "\n"
        for number, item in enumerate(warning.items):
            line = f"  - {code(item)}\n"
            if number == 10 or len((block + line).encode()) > share_bytes:
                block += f"  - and {len(warning.items) - number:,} more\n"
                break
            block += line
        yield block


def _story(review: RunReview) -> Iterator[str]:
    story = review.story.encode()
    rows = visible(story[:3000].decode(errors="ignore")).split("\n")
    yield fence("\n".join(line for row in rows for line in wrap(row, 100)))
    if story[3000:]:
        yield f"**Cut here.** For the rest: `git foundry plan {review.head.id}`\n"


def _params(review: RunReview) -> Iterator[str]:
    yield from (f"- {code(text, 1000)}\n" for text in assignments(review.params))
    yield from (f"- Left out: {words(str(step), 1000)}\n" for step in review.left_out)


def _tests(review: RunReview) -> Iterator[str]:
    for test in review.tests:
        mark = _MARKS[{"passed": "good", "failed": "bad"}.get(test.outcome, "open")]
        where = f"tree `{short(test.tree)}`" if test.tree else "this tree"
        yield f"- {mark} {code(test.step)} {test.outcome} on {where}\n\n"
        said = [inline(line, 200) for line in test.last_lines]
        yield fence("\n".join([f"$ {test.command.strip()}", *said]), "console", "  ")


def _outputs(review: RunReview) -> Iterator[str]:
    for one in sorted(review.outputs, key=lambda one: not one.artifacts):  # so that none is cut
        to = f", for artifact {' and '.join(map(code, one.artifacts))}" if one.artifacts else ""
        yield f"- {code(one.name)} ({size_text(one.size_bytes)}){to}, `sha256:{one.sha256}`\n"


def _upcoming(review: RunReview) -> Iterator[str]:
    if review.checkpoint and not review.upcoming:
        yield "Nothing: the run ends, and no branch moves.\n"
    for item in review.upcoming:
        yield f"- {code(item.step)} {words(item.action, 2000)}\n\n"
        for label, text in item.literals:
            heading = "" if label == "run" else f"  {label}:\n\n"
            yield heading + fence(text.strip("\n"), "sh", "  ")


def _timeline(review: RunReview) -> Iterator[str]:
    entries = review.timeline.entries
    if earlier := entries[:-40]:
        yield f"{count(len(earlier), 'earlier line')}: `git foundry events {review.head.id}`\n\n"
    for entry in entries[-40:]:
        name = f"{code(entry.step, 100)} " if entry.step else ""
        took = "" if entry.elapsed_s is None else f" ({duration(entry.elapsed_s)})"
        detail = f" {words(entry.detail)}".rstrip()
        yield f"- {_MARKS[entry.tone]} {name}**{entry.outcome}**{detail}{took}\n"


def _files(diff: Diff) -> Iterator[str]:
    for file in diff.files:
        counts = [] if file.omitted else [f"+{file.added} -{file.removed}"]
        facts = ", ".join(counts + file.remarks)
        yield f"- {code(file.name)} {facts}\n"


def _patch(diff: Diff, most_bytes: int, command: str) -> str:
    """Render the diff. Each file gets a share, so that a large one cannot push the others out."""

    def blocks() -> Iterator[str]:
        left_bytes = most_bytes
        for number, (file, lines) in enumerate(diff.patches()):
            share_bytes = max(left_bytes // (len(diff.files) - number) - 600, 600)
            block, rows = f"{code(file.name)} {', '.join(file.remarks)}".rstrip() + "\n\n", []
            for line in lines:
                row = visible(line.sign + line.text[:share_bytes])
                share_bytes -= len(row.encode()) + 1 + 2 * max(_longest_ticks(row) - 2, 0)
                if share_bytes < 0:
                    break
                rows.append(row)
            block += fence("\n".join(rows), "diff") if rows else ""
            if share_bytes < 0:
                block += f"**Cut here.** For the rest: `{command}`\n\n"
            left_bytes -= len(block.encode())
            yield block

    return _fit(blocks(), most_bytes, command)
