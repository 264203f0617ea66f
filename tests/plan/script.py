"""Histories written by hand, with no store under them."""

import copy
from datetime import UTC, datetime, timedelta

import msgspec

from foundry_git.base import codec
from foundry_git.base.ids import digest_of
from foundry_git.plan import events as ev
from foundry_git.plan.fold import FOLD, step_request_digest
from foundry_git.plan.kinds import KINDS
from foundry_git.plan.kinds.checkpoint import CheckpointApproved, CheckpointRequested, request_for
from foundry_git.plan.kinds.land import RunMerged
from foundry_git.plan.kinds.test import TestFinished
from foundry_git.plan.kinds.work import WorkFinished
from foundry_git.plan.plan import Plan
from foundry_git.plan.state import next_action
from foundry_git.store.events import (
    FORMAT,
    BaseSet,
    EffectCompleted,
    EffectReserved,
    LeaseAcquired,
    RunFinished,
    RunSealed,
)
from foundry_git.store.state import Problem
from tests.helpers import make_event

TIME = datetime(2030, 1, 1, tzinfo=UTC)
DIGEST = digest_of(b"")
PROBLEM = Problem("STEP_FAILED", "it failed", "")


def oid(number):
    return f"{number:040x}"


BASE, TREE = oid(1), oid(2)

WORK = KINDS["work"]("work", "work", run="work")
TEST = KINDS["test"]("test", "test", run="test", repair="work", attempts=3)
REVIEW = KINDS["checkpoint"]("review", "checkpoint", repair="work")
LAND = KINDS["land"]("land", "land", branch="main")
PULL_REQUEST = KINDS["land"]("land", "land", branch="pr/{run}", merged_into="main")
PUBLISH = KINDS["publish"]("publish", "publish", artifact="wheel", source="test/wheel")
RELEASE = KINDS["effect"]("release", "effect")
STORY = (WORK, TEST, REVIEW, LAND, PUBLISH, RELEASE)


def lease(token=1, **changes):
    fields = {"holder": "someone", "nonce": f"{token:032x}", "ttl_s": 60.0, "locked": False}
    fields |= {"expires_at": TIME + timedelta(seconds=60), "batching": False}
    return LeaseAcquired(**fields | changes)


def completed(key, result="", **keys):
    return EffectCompleted(key, result, digest_of(result.encode()), "controller", **keys)


class Script:
    """A sealed run under its first lease. With no steps, it has no profile."""

    def __init__(self, *steps, format=FORMAT, run_id="run"):
        plan = codec.encode(Plan(DIGEST, BASE, profile="default" if steps else None, steps=steps))
        files = {"plan.json": oid(3), "story.md": oid(4)}
        raw = msgspec.Raw(plan)
        self.state, self.lines = None, []
        self.add(RunSealed(format, run_id, "0" * 32, "Title", raw, digest_of(plan), files, None))
        self.add(BaseSet(BASE, TREE))
        self.add(lease())

    @property
    def head(self):
        return self.state.as_predicted().head

    def add(self, *facts, token=None, time=TIME):
        """Apply each fact as a reader would. A refused one leaves the script as it was."""
        for fact in facts:
            head = self.state and self.head
            usual = (head.token if head else 0) + isinstance(fact, LeaseAcquired)
            number = usual if token is None else token
            made = make_event(len(self.lines) + 1, time, number, head and head.digest, fact)
            self.state = FOLD.apply(self._copy(), FOLD.parse(made.line, "the event"))
            self.lines.append(made.line)
        return self

    def fork(self):
        other = copy.copy(self)
        other.lines = list(self.lines)
        return other

    def honest_facts(self):
        """What a controller, and the people around it, would record next if all went well."""
        head, (verb, steps) = self.head, next_action(self.state.plan, self.head)
        if head.lease is None:
            return [lease(head.token + 1)]
        if head.outcome == "failed":
            return [ev.RunReopened()]
        if verb in ("fail", "succeed"):
            return [RunFinished("failed" if verb == "fail" else "succeeded")]
        step = steps[0]
        name, attempt = step.name, head.steps[step.name].attempts + 1
        if verb == "await-approval":
            return [CheckpointApproved(head.request.digest, "someone", "signature")]
        if verb == "await-merge":
            return [RunMerged(head.base, oid(50), head.tree)]
        if step.kind == "work":
            number = attempt + 1000 * self.state.plan.steps.index(step)
            change = oid(100 + number), oid(200 + number)
            return [
                ev.StepStarted(name, attempt),
                WorkFinished(name, attempt, *change, None, None),
            ]
        if step.kind == "test":
            return [ev.StepStarted(name, attempt), self.result(name, attempt)]
        if step.kind == "checkpoint":
            return [self.request(step)]
        return [*([] if name in head.reserved else [self.reservation(step)]), completed(name)]

    def until(self, name, verb="run"):
        """Carry on honestly until that step is next; with None, until the run has ended."""
        for _ in range(100):
            next_verb, steps = next_action(self.state.plan, self.head)
            arrived = next_verb == verb and steps and steps[0].name == name
            if arrived or (name is None and self.head.outcome not in (None, "failed")):
                return self
            self.add(*self.honest_facts())
        raise AssertionError("the run goes round in circles")

    def up_next(self):
        verb, steps = next_action(self.state.plan, self.head)
        return verb, *(step.name for step in steps)

    def attempts(self):
        return {name: done.attempts for name, done in self.head.steps.items()}

    def fail_test(self, name):
        attempt = self.head.steps[name].attempts + 1
        return self.add(ev.StepStarted(name, attempt), self.result(name, attempt, "exit 1"))

    def result(self, name, attempt, failure=None):
        return TestFinished(name, attempt, self.head.tree, failure, oid(5), DIGEST, None, None)

    def request(self, step):
        request = request_for(self.state.as_predicted(), step)
        return CheckpointRequested(request, request.digest)

    def reservation(self, step):
        return EffectReserved(step.name, step_request_digest(self.head, step))

    def _copy(self):
        if self.state is None:
            return None
        head = msgspec.json.decode(msgspec.json.encode(self.state.head), type=type(self.head))
        assert head == self.state.head, "the projection must survive being stored"
        return type(self.state)(
            plan=self.state.plan, head=head, completed=dict(self.state.completed)
        )
