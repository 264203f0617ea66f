"""`logs`, `events` and `plan`: what a run has recorded."""

import codecs
import re
import sys
from itertools import groupby

import click
import msgspec

from foundry_git.base import codec
from foundry_git.base.ids import short
from foundry_git.base.text import one_line
from foundry_git.cli import display, options
from foundry_git.cli.display import run_text
from foundry_git.cli.invocation import Invocation, command, say, write
from foundry_git.cli.progress import log_text
from foundry_git.plan.params import assignments
from foundry_git.plan.step import Step
from foundry_git.review.history import (
    controller_output,
    event_json,
    keys_set,
    plan_json,
    read_events,
    read_logs,
)
from foundry_git.review.situation import situation
from foundry_git.review.status import read_run
from foundry_git.store.events import CUSTOM_PREFIX

_ONLY_IN_JSON = {"files", "format", "log", "nonce", "outputs", "plan", "signature", "testResult"}


@command("logs", example="git foundry logs fix-overflow --step test")
@options.optional_run
@click.option("--step", metavar="S", help="Only this step's attempts.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing while the run is running.")
@options.remote()
def logs_command(
    call: Invocation, run: str | None, step: str | None, follow: bool, remote: str | None
) -> None:
    """Print the output of a run's commands. In a pipe, stdout has the exact bytes."""
    state = read_run(call.runs, run, remote)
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


@command("events", example="git foundry events fix-overflow --json")
@options.optional_run
@options.remote()
def events_command(call: Invocation, run: str | None, remote: str | None) -> None:
    """Print a run's events, checking their chain. With --json, one on each line."""
    for event in read_events(call.runs, read_run(call.runs, run, remote, archived_too=True)):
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


@command("plan", example="git foundry plan fix-overflow")
@options.optional_run
@options.remote()
def plan_command(call: Invocation, run: str | None, remote: str | None) -> None:
    """Show a run's story, and every command that it may run."""
    state = read_run(call.runs, run, remote, archived_too=True)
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
