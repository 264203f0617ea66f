"""Holding a run to the signatures that its profile needs now, and not only when it was sealed."""

from collections.abc import Iterator

from foundry_git.base.errors import Hint, ProfileChanged
from foundry_git.base.ids import Oid
from foundry_git.base.text import count, some_of
from foundry_git.git.repo import Repo
from foundry_git.lineage.signatures import people_in, read_signers
from foundry_git.plan.head import fork_command
from foundry_git.plan.kinds.checkpoint import Checkpoint
from foundry_git.plan.plan import SIGNERS_PATH, Plan
from foundry_git.plan.state import State
from foundry_git.profile.policy import same_profile
from foundry_git.profile.resolve import committed_profile, steps_of


def check_still_enough(repo: Repo, state: State, before: str, trusted: Oid | None) -> None:
    """Refuse to ship on fewer signatures than the profile at commit `trusted` asks for.

    Whoever seals a run may choose any older commit of the branch, or pin an overlay to one.
    """
    plan, name = state.plan, state.plan.profile
    if not (name and trusted) or read_signers(repo, trusted) is None:
        return
    if same_profile(repo, name, plan.baseline_ref or state.plan_base, trusted):
        return
    if (profile := committed_profile(repo, name, trusted)) is None:
        raise _refusal(state, before, f"lists signers, and no longer has a sound profile {name!r}")
    # Whatever their `when` says: the parameters may have had other meanings.
    steps, own = steps_of(profile), plan.steps_of(Checkpoint, before=before)
    outside = [at for at, step in enumerate(steps) if step.acts_outside]
    end = next((at for at in outside if steps[at].name == before), max(outside, default=len(steps)))
    for step in (one for one in steps[:end] if isinstance(one, Checkpoint) and one.signed):
        if not any(one.asks_no_less_than(step) for one in own):
            why = f"now has a profile {name!r} that needs more or other signatures at {step.name!r}"
            raise _refusal(state, before, why)


def _refusal(state: State, before: str, why: str) -> ProfileChanged:
    return ProfileChanged(
        f"step {before!r} of run {state.head.id} was not run: the trusted branch {why}",
        Hint("to start again under today's profile", fork_command(state.head)),
    )


def shortfalls(repo: Repo, plan: Plan, commit: Oid) -> Iterator[str]:
    """Yield each reason why the signers at `commit` could not pass the plan's checkpoints."""
    steps = [step for step in plan.steps_of(Checkpoint) if step.approvals > 1 or step.signers]
    people = people_in(read_signers(repo, commit) or "") if steps else None
    if people is None:
        return
    for step in steps:
        wanted = {name.casefold() for name in step.signers}
        unlisted = [name for name in step.signers if not any(name.casefold() in p for p in people)]
        if unlisted:
            yield f"checkpoint {step.name!r}: {SIGNERS_PATH} has no key for {some_of(unlisted)}"
        if (able := sum(bool(not wanted or wanted & one) for one in people)) < step.approvals:
            yield (
                f"checkpoint {step.name!r} needs {count(step.approvals, 'signer')}, "
                f"and {SIGNERS_PATH} has {able} who may sign it"
            )
