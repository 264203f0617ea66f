import re

import msgspec

from foundry_git.base.ids import short
from foundry_git.base.text import one_line
from foundry_git.cli import display, options
from foundry_git.cli.invocation import Invocation, command, say, write
from foundry_git.review.record import event_json, read_events
from foundry_git.review.status import read_run
from foundry_git.store.events import CUSTOM_PREFIX

_ONLY_IN_JSON = {"files", "format", "log", "nonce", "outputs", "plan", "signature", "testResult"}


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
