"""What approval sets off, from the sealed plan."""

import shlex
from typing import Any

import msgspec

from foundry_git.plan.keys import DEFAULT_RUNNER
from foundry_git.plan.state import State
from foundry_git.plan.step import CommandStep, Step


class Upcoming(msgspec.Struct, frozen=True):
    step: str
    kind: str
    action: str
    command: str | None = None
    probe: str | None = None
    runner: str = DEFAULT_RUNNER
    secrets: tuple[str, ...] = ()
    env: dict[str, str] = {}

    @property
    def literals(self) -> list[tuple[str, str]]:
        """Labelled text that must be shown exactly as it is."""
        env = [("env", f"{name}={shlex.quote(value)}") for name, value in self.env.items()]
        rows = [("run", self.command), ("probe", self.probe), *env]
        return [(label, text) for label, text in rows if text]


def upcoming_steps(state: State) -> list[Upcoming]:
    """From the open request up to the next checkpoint; with no request, all that is left."""
    head, plan = state.head, state.plan
    if not head.can_go_on:
        return []
    found = []
    for step in plan.after(head.request.step) if head.request else plan.steps:
        if not head.has_succeeded(step.name):
            found.append(_describe(state, step))
            if head.request and step.awaits == "await-approval":
                break
    if plan.setup and any(item.command for item in found):
        found.append(Upcoming("setup", "setup", "runs before each command", plan.setup))
    return found


def _describe(state: State, step: Step) -> Upcoming:
    action = step.action(state.head, state.plan.before(step.name))
    if step.runner != DEFAULT_RUNNER:
        action += f", on runner {step.runner}"
    secrets, env = (step.secrets, step.env) if isinstance(step, CommandStep) else ((), {})
    if secrets:
        action += f", with secret{'s' * (len(secrets) > 1)} {', '.join(secrets)}"
    run, probe = map(step.commands().get, ("run", "probe"))
    return Upcoming(step.name, step.kind, action, run, probe, step.runner, secrets, env)


_RENAMED = {"timeoutS": "timeout", "backoffS": "backoff", "source": "from"}


def profile_keys(step: Step) -> dict[str, Any]:
    """Every key that a step of this kind can have, whether or not this one sets it."""
    fields = msgspec.structs.fields(step)
    keys = {_RENAMED.get(f.encode_name, f.encode_name): getattr(step, f.name) for f in fields}
    return keys | {name: _duration(keys[name]) for name in keys.keys() & {"timeout", "backoff"}}


def keys_set(step: Step) -> dict[str, Any]:
    """A command's timeout, and whatever else is not the default, apart from name and kind."""
    unset = profile_keys(type(step)(step.name, step.kind)) | {"timeout": None}
    return {key: value for key, value in profile_keys(step).items() if value != unset[key]}


def _duration(seconds: float) -> str:
    for unit, size_s in (("h", 3600), ("m", 60)):
        if seconds >= size_s and seconds % size_s == 0:
            return f"{seconds / size_s:.0f}{unit}"
    return f"{seconds:.10g}s"
