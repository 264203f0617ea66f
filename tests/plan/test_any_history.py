"""Seeded walks through everything that `apply` accepts, honest or not."""

import random
from collections import Counter
from contextlib import suppress

import pytest
from msgspec.structs import replace

from foundry_git.base.errors import FoundryError
from foundry_git.plan import events as ev
from foundry_git.plan.candidate import RunRebased
from foundry_git.plan.fold import FOLD
from foundry_git.plan.kinds import KINDS
from foundry_git.plan.kinds.checkpoint import CheckpointApproved, CheckpointRejected, withdrawable
from foundry_git.plan.kinds.land import RunMerged
from foundry_git.plan.kinds.publish import PredecessorSet
from foundry_git.plan.kinds.work import WorkFinished
from foundry_git.store.events import (
    EffectAbandoned,
    EffectCompleted,
    EffectExited,
    EffectReserved,
    EffectRetried,
    LeaseReleased,
    RunFinished,
    RunStopped,
)
from tests.plan.script import (
    PROBLEM,
    PUBLISH,
    PULL_REQUEST,
    RELEASE,
    REVIEW,
    STORY,
    TEST,
    WORK,
    Script,
    completed,
    lease,
    oid,
)

PLANS = {
    "story": STORY,
    "pull request": (
        WORK,
        TEST,
        REVIEW,
        PULL_REQUEST,
        KINDS["test"]("smoke", "test"),
        PUBLISH,
        RELEASE,
    ),
    "parallel": (
        WORK,
        replace(TEST, parallel=True),
        KINDS["test"]("lint", "test", parallel=True),
        REVIEW,
    ),
    "work after an effect": (
        WORK,
        TEST,
        REVIEW,
        RELEASE,
        KINDS["work"]("more", "work"),
        PULL_REQUEST,
    ),
    "no work": (KINDS["test"]("test", "test"), replace(REVIEW, repair=None), RELEASE),
    "two checkpoints": (WORK, REVIEW, TEST, replace(REVIEW, name="again"), RELEASE),
}


def any_fact(script, chance):
    head, step = script.head, chance.choice(script.state.plan.steps)
    review = script.state.plan.step("review")
    name, attempt = step.name, head.steps[step.name].attempts
    request = head.request.digest if head.request else head.digest
    approved = chance.choice([*withdrawable(script.state), request])
    base, candidate, tree = (
        chance.choice([now, oid(chance.randrange(10, 13))])
        for now in (head.base, head.candidate, head.tree)
    )
    return chance.choice(
        [
            lease(head.token + 1),
            LeaseReleased(),
            PredecessorSet("wheel", None),
            ev.StepStarted(name, attempt + 1),
            ev.StepInterrupted(name, attempt),
            ev.StepFailure(name, PROBLEM),
            WorkFinished(name, attempt, candidate, tree, None, None),
            script.result(name, attempt, chance.choice([None, "exit 1"])),
            script.request(step),
            script.request(review),
            CheckpointApproved(request, "someone", None),
            CheckpointRejected(request if chance.random() < 0.8 else approved, "someone", "no"),
            script.reservation(step),
            EffectRetried(name),
            EffectExited(name, "exit 1"),
            completed(name),
            EffectAbandoned(name, "not done", "someone"),
            RunRebased(base, candidate, tree, chance.choice([None, "conflict"])),
            RunMerged(base, candidate, tree),
            RunStopped("interrupted"),
            ev.RunReopened(),
            RunFinished(chance.choice(["succeeded", "failed"])),
        ]
    )


def walk(steps, seed):
    chance, script = random.Random(seed), Script(*steps)
    honest = chance.randrange(12)  # so that the later steps get their share of mischief
    for number in range(chance.randrange(10, 150)):
        if script.head.outcome not in (None, "failed"):
            break
        if number < honest or chance.random() < 0.02:
            facts = script.honest_facts()
            script.add(*facts[: chance.randint(1, len(facts))])
        else:
            with suppress(FoundryError):
                script.add(any_fact(script, chance))
    return script


@pytest.mark.slow
@pytest.mark.parametrize("plan", PLANS)
def test_no_accepted_history_is_stuck_or_repeats_outside_work(plan):
    steps, seen = PLANS[plan], set()
    for seed in range(150):
        script = walk(steps, seed).until(None)
        completions = Counter()
        for event, state in FOLD.history("run", script.lines):
            seen.add(event.type)
            if isinstance(event.fact, EffectCompleted):
                completions[event.fact.key] += 1
            if isinstance(event.fact, EffectReserved):
                for step in state.plan.before(event.fact.key):
                    if step.kind in ("test", "checkpoint"):
                        assert state.head.steps[step.name].tree == state.head.tree, seed
        assert max(completions.values(), default=1) == 1, seed
        if script.head.outcome == "succeeded":
            assert set(completions) == {s.name for s in steps if s.acts_outside}, seed
    assert {"run.rebased", "run.reopened", "checkpoint.rejected", "step.interrupted"} <= seen
