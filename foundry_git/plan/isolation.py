"""How the commands of a run were isolated. It follows from the plan: a sandbox never falls back."""

from collections.abc import Sequence

from foundry_git.base.codec import Record
from foundry_git.plan.keys import Isolation
from foundry_git.plan.state import State
from foundry_git.plan.step import CommandStep


class Isolated(Record, frozen=True):
    step: str
    isolation: Isolation
    network: bool


def isolated_steps(state: State) -> list[Isolated]:
    """List the steps that ran in this run, and not those that a person or another run did."""
    plan, steps = state.plan, state.head.steps
    return [
        # A plan from before format 3 that names no isolation may have run without any.
        Isolated(
            step.name, plan.isolation_of(step) if plan.isolation else "none", step.has_network()
        )
        for step in plan.steps_of(CommandStep)
        if steps[step.name].attempts
    ]


def isolation_text(steps: Sequence[Isolated]) -> str:
    """Describe them, as in "sandbox for work; none for ship". Empty if none was isolated."""
    names: dict[str, list[str]] = {}
    for one in steps:
        names.setdefault(one.isolation, []).append(
            one.step if one.network else f"{one.step} (no network)"
        )
    if names.keys() <= {"none"}:
        return ""
    return "; ".join(f"{how} for {', '.join(these)}" for how, these in names.items())
