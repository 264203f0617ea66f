"""What a run has made and recorded: its review, report, outputs, logs, events and plan."""

import codecs
import json
import re
import sys
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, get_args

import click
import msgspec

from foundry_git.base import codec, files
from foundry_git.base.errors import Usage
from foundry_git.base.ids import short
from foundry_git.base.limits import size_text
from foundry_git.base.text import count, one_line
from foundry_git.cli import display, options
from foundry_git.cli.display import run_text, table
from foundry_git.cli.invocation import Invocation, command, say, write
from foundry_git.cli.options import option
from foundry_git.cli.progress import log_text
from foundry_git.plan.keys import assignments
from foundry_git.plan.plan import Step
from foundry_git.review.attestation import attest
from foundry_git.review.history import (
    controller_output,
    event_json,
    keys_set,
    plan_json,
    read_events,
    read_logs,
    report_file,
)
from foundry_git.review.review import copy_outputs, list_outputs, review_run
from foundry_git.review.situation import situation
from foundry_git.review.status import read_run, to_review
from foundry_git.review.text import inline
from foundry_git.store.events import CUSTOM_PREFIX

_Format = Literal["html", "markdown"]
_ONLY_IN_JSON = {"files", "format", "log", "nonce", "outputs", "plan", "signature", "testResult"}


@command("review", "fix-overflow", "")
@options.optional_run
@options.remote()
def review_command(call: Invocation, run: str | None, **where: Any) -> int:
    """Show a run's change, its tests, and what follows approval.

    With no RUN, on a terminal, it takes each waiting request in turn, and asks. Otherwise RUN
    defaults to the latest.
    """
    from foundry_git.cli.approval_prompt import ask_in_turn, page_review

    if run is None and call.can_ask and (waiting := to_review(call.runs, call.reporter, **where)):
        return ask_in_turn(call, waiting)
    review = review_run(call.runs, run, **where)
    if call.json:
        fields = msgspec.to_builtins(review.summary())
        call.result(fields.pop("run") | fields)
    else:
        page_review(review, asking=False)
    return 0


@command("report", "fix-overflow -o report.html", '--format markdown >> "$GITHUB_STEP_SUMMARY"')
@options.optional_run
@option(
    "--format [html|markdown]",
    "Default: markdown if F ends in .md, or else html.",
    to="form",
    type=click.Choice(get_args(_Format)),
)
@option("-o --output F", "Write to this file, not to stdout.")
@options.remote()
def report_command(
    call: Invocation, run: str | None, form: _Format | None, output: str | None, **where: Any
) -> None:
    """Write up a run as one HTML page, or as Markdown."""
    from foundry_git.review.report import render_report  # only a report needs Jinja

    path = None if output in (None, "-") else Path(str(output))
    is_markdown = path is not None and path.suffix.lower() in (".md", ".markdown")
    form = form or ("markdown" if is_markdown else "html")
    review = review_run(call.runs, run, **where)
    content = render_report(review, form)
    if output is None and form == "html" and sys.stdout.isatty() and not call.json:
        path = report_file(call.repo, review.head.id)  # a page is of no use on a terminal
    fields = {"id": review.head.id, "format": form, "path": None, "content": content}
    if path:
        try:
            path.write_bytes(content.encode())
            if output is None:
                files.inherit_mode(path)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as cause:
            hint = "give -o the name of a file in a folder that exists"
            raise Usage(f"cannot write {path}: {cause.strerror}", hint) from None
        call.result(fields | {"path": str(path), "content": None}, f"wrote {path}")
    elif call.json:
        call.result(fields)
    else:
        write(content.encode())


@command("outputs", "v2.1.0 --step build -o dist")
@options.run
@option("--step S", "Only those of this step.")
@option("-o --output DIR", "Copy them to DIR/STEP/FILE.", to="folder", type=options.PATH)
@options.remote()
def outputs_command(
    call: Invocation, run: str, step: str | None, folder: Path | None, **where: Any
) -> None:
    """List or copy the files that a run's steps have built.

    Each is shown with its SHA-256 digest and its size.
    """
    state = read_run(call.runs, run, **where)
    found = list_outputs(call.repo, state, step)
    fields = call.run_json(state, outputs=found)
    rows = [(one.sha256, size_text(one.size_bytes), inline(one.name)) for one in found]
    lines = [table(rows) or (f"{run}: no outputs of {step}" if step else f"{run}: no outputs")]
    if folder is not None:
        copy_outputs(call.repo, state, step, folder)
        if found:
            lines += [f"copied {count(len(found), 'file')} to {folder}"]
    call.result(fields, *lines, fields["next"] and f"next: {fields['next']}")


@command("attest", "fix-overflow > provenance.json")
@options.run
@options.remote("Fetch the runs and history that it needs from this remote.")
def attest_command(call: Invocation, run: str, **where: Any) -> None:
    """Print SLSA provenance for a run's commit and artifacts."""
    made = attest(call.runs, run, **where)
    call.result(made, json.dumps(made, indent=2))


@command("logs", "fix-overflow --step test")
@options.optional_run
@option("--step S", "Only this step's attempts.")
@option("--follow -f", "Keep printing while the run is running.")
@options.remote()
def logs_command(
    call: Invocation, run: str | None, step: str | None, follow: bool, **where: Any
) -> None:
    """Print the output of a run's commands. In a pipe, stdout has the exact bytes."""
    state = read_run(call.runs, run, **where)
    chunks = read_logs(call.runs, state, step, follow=follow)
    opening, unfinished, is_empty = b"[", "", True
    for (name, attempt), parts in groupby(chunks, key=lambda chunk: chunk[:2]):
        data = (part.data for part in parts)
        texts = codecs.iterdecode(data, "utf-8", "replace")
        if call.json:  # written piece by piece: a log can be larger than memory
            write(opening + b'{"step":"%s","attempt":%d,"text":"' % (name.encode(), attempt))
            sys.stdout.buffer.writelines(msgspec.json.encode(text)[1:-1] for text in texts)
            write(b'"}')
            opening = b","
            continue
        say(f"{unfinished}--- {name}, attempt {attempt}", to=sys.stderr)
        for piece in (log_text(text).encode() for text in texts) if sys.stdout.isatty() else data:
            write(piece)
            sys.stdout.flush()
            unfinished, is_empty = "" if piece.endswith(b"\n") else "\n", False
    if call.json:
        write(b"]\n" if opening == b"," else b"[]\n")
    elif is_empty:
        say(f"no output is stored here for {step or state.head.id}", to=sys.stderr)
    elif unfinished and sys.stdout.isatty():
        write(b"\n")
    sys.stdout.flush()
    if step is None and (said := controller_output(call.repo.home, state.head.id)):
        say(f"--- the detached controller\n{said.rstrip()}", to=sys.stderr)
    if follow:
        state = call.runs.get(state.head.id)
        say(run_text(situation(call.runs, state)), to=sys.stderr)


@command("events", "fix-overflow --json")
@options.optional_run
@options.remote()
def events_command(call: Invocation, run: str | None, **where: Any) -> None:
    """Print a run's events, checking their chain. With --json, one on each line."""
    for event in read_events(call.runs, read_run(call.runs, run, archived_too=True, **where)):
        if call.json:
            write(event_json(event) + b"\n")
            continue
        data = msgspec.json.decode(event.line)["data"]
        items = data.items() if isinstance(data, dict) else [("data", data)]
        hidden = () if event.type.startswith(CUSTOM_PREFIX) else _ONLY_IN_JSON
        shown = ((name, value) for name, value in items if value is not None and name not in hidden)
        brief = " ".join(f"{name}={_brief(value)}" for name, value in shown)
        when = f"{event.time.astimezone():%Y-%m-%d %H:%M:%S}"
        say(one_line(f"{event.seq:>4}  {when}  {event.type:<20}  {brief}").rstrip())


def _brief(value: object) -> str:
    if isinstance(value, dict) and {"origin", "step"} <= value.keys():  # a request
        value = value["step"]
    text = display.value_text(value)
    if re.fullmatch("[0-9a-f]{40}|(blake3:)?[0-9a-f]{64}", text):
        return short(text)
    text = text if len(text) <= 60 else text[:57] + "..."
    return display.value_text([text])[1:-1] if isinstance(value, str) and " " in text else text


@command("plan", "fix-overflow")
@options.optional_run
@options.remote()
def plan_command(call: Invocation, run: str | None, **where: Any) -> None:
    """Show a run's story, and every command that it may run."""
    state = read_run(call.runs, run, archived_too=True, **where)
    plan, shown = state.plan, plan_json(call.runs, state)
    facts = {
        "plan": state.head.plan_digest,
        "sealed base": plan.sealed_base,
        "profile": plan.profile,
        "params": "\n".join(assignments(plan.values)),
        "left out": "\n".join(map(str, plan.left_out or ())),
        "pinned to": plan.baseline_ref,
        "overlay": plan.overlay_digest,
        "setup": plan.setup,
        "keep": ", ".join(plan.keep),
        "protect": ", ".join(plan.protect),
        "custom": None if plan.custom is None else codec.encode(plan.custom).decode(),
    }
    blocks = [display.facts_text([(name, value) for name, value in facts.items() if value])]
    blocks += ["\n".join(f"> {line}".rstrip() for line in shown["story"].splitlines())]
    call.result(shown, "\n\n".join(blocks + [_step_text(step) for step in plan.steps]))


def _step_text(step: Step) -> str:
    facts = [(key, display.value_text(value)) for key, value in keys_set(step).items()]
    return "\n".join(filter(None, (f"{step.name} ({step.kind})", display.facts_text(facts, "  "))))
