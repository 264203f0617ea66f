"""What approval sets off, from the sealed plan."""

import shlex

import msgspec

from foundry_git.model.ids import short
from foundry_git.model.plan import DEFAULT_RUNNER, Step
from foundry_git.model.state import State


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
    if head.outcome not in (None, "failed"):
        return []
    found = []
    for step in plan.after(head.request.step) if head.request else plan.steps:
        if head.steps[step.name].status != "succeeded":
            found.append(_describe(state, step))
            if head.request and step.kind == "checkpoint":
                break
    if plan.setup and any(item.command for item in found):
        found.append(Upcoming("setup", "setup", "runs before each command", plan.setup))
    return found


def has_work_left(state: State) -> bool:
    work = (step for step in state.plan.steps if step.kind == "work")
    return any(state.head.steps[step.name].status != "succeeded" for step in work)


def _describe(state: State, step: Step) -> Upcoming:
    action = _action(state, step)
    if step.runner != DEFAULT_RUNNER:
        action += f", on runner {step.runner}"
    if step.secrets:
        action += f", with secret{'s' * (len(step.secrets) > 1)} {', '.join(step.secrets)}"
    run, probe = step.run or None, step.probe
    return Upcoming(step.name, step.kind, action, run, probe, step.runner, step.secrets, step.env)


def _action(state: State, step: Step) -> str:
    head = state.head
    there = " on the remote" * bool(head.remote)
    if step.kind == "land":
        ref = f"refs/heads/{step.branch_for(head.id)}{there}"
        if head.landed:
            return f"waits until {ref} is merged into {step.merged_into}"
        to = "the candidate" if has_work_left(state) else short(head.candidate)
        then = f", then waits until it is merged into {step.merged_into}" * bool(step.merged_into)
        if step.owns_branch:
            return f"creates {ref} at {to}{then}"
        return f"moves {ref} from {short(head.base)} to {to}{then}"
    if step.kind == "publish":
        before = head.predecessors.get(step.artifact or "")
        after = f", after revision {short(before)}" if before else ""
        return f"publishes {step.source} as artifact {step.artifact}{there}{after}"
    return {
        "work": "changes the candidate",
        "test": "tests the candidate",
        "checkpoint": "stops for " + ("a signed approval" if step.signed else "approval"),
        "effect": "does outside work" + ", and may be repeated" * step.idempotent,
    }[step.kind]
