from foundry_git.base import codec
from foundry_git.cli import display, options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.plan.params import assignments
from foundry_git.plan.step import Step
from foundry_git.review.record import keys_set, plan_json
from foundry_git.review.status import read_run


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
