"""`events` and `plan`: a run's record, as it is stored."""

from collections.abc import Iterator
from typing import Any

import msgspec

from foundry_git.plan.fold import FOLD
from foundry_git.plan.kinds import KINDS
from foundry_git.plan.state import State
from foundry_git.plan.step import Step
from foundry_git.runs.runs import Runs
from foundry_git.store.events import Event


def read_events(runs: Runs, state: State) -> Iterator[Event]:
    """Yield the events in order, each checked against the chain and the rules as it is read."""
    return (event for event, _ in FOLD.history(state.head.id, runs.lines(state)))


def event_json(event: Event) -> bytes:
    """Return the stored line, with its own digest added."""
    return event.line.rstrip()[:-1] + b',"digest":"%s"}' % event.digest.encode()


def plan_json(runs: Runs, state: State) -> dict[str, Any]:
    from foundry_git.lineage.plan_snapshot import read_story

    plan = state.plan
    # The stored plan leaves defaults out; here every step has the keys of every kind.
    fields = msgspec.structs.fields
    blanks = [kind("", "") for kind in KINDS.values()]
    steps = [
        {f.encode_name: getattr(one, f.name) for one in (*blanks, step) for f in fields(one)}
        for step in plan.steps
    ]
    for keys in steps:
        keys["from"] = keys.pop("source")  # as a profile spells it
        keys["artifact"] = keys["artifact"] or None
    shown: dict[str, Any] = {"id": state.head.id, "planDigest": state.head.plan_digest}
    shown |= msgspec.to_builtins(plan)
    return shown | {"story": read_story(runs.repo, state), "steps": steps}


_RENAMED = {"timeoutS": "timeout", "backoffS": "backoff", "source": "from"}


def profile_keys(step: Step) -> dict[str, Any]:
    """Return every key that a step of this kind can have, whether or not this one sets it."""
    fields = msgspec.structs.fields(step)
    keys = {_RENAMED.get(f.encode_name, f.encode_name): getattr(step, f.name) for f in fields}
    return keys | {name: _duration(keys[name]) for name in keys.keys() & {"timeout", "backoff"}}


def keys_set(step: Step) -> dict[str, Any]:
    """Return the keys that differ from their defaults, and always a command's timeout."""
    unset = profile_keys(type(step)(step.name, step.kind)) | {"timeout": None}
    return {key: value for key, value in profile_keys(step).items() if value != unset[key]}


def _duration(seconds: float) -> str:
    for unit, size_s in (("h", 3600), ("m", 60)):
        if seconds >= size_s and seconds % size_s == 0:
            return f"{seconds / size_s:.0f}{unit}"
    return f"{seconds:.10g}s"
