from datetime import UTC, datetime, timedelta, timezone

import msgspec
import pytest
from msgspec.structs import replace

from foundry_git.base import errors, limits
from foundry_git.plan import events as ev
from foundry_git.plan.candidate import RunRebased
from foundry_git.plan.fold import FOLD
from foundry_git.plan.kinds import KINDS
from foundry_git.plan.kinds.checkpoint import CheckpointApproved, CheckpointRejected
from foundry_git.plan.kinds.land import RunMerged
from foundry_git.store.events import (
    Custom,
    EffectReserved,
    EffectRetried,
    LeaseReleased,
    LeaseRenewed,
    RevisionLink,
    RunFinished,
)
from tests.plan.script import (
    BASE,
    DIGEST,
    LAND,
    PROBLEM,
    PULL_REQUEST,
    RELEASE,
    REVIEW,
    STORY,
    TEST,
    TIME,
    WORK,
    Script,
    completed,
    lease,
    oid,
)


def custom(data, name="x.note"):
    return Custom(name, msgspec.Raw(data))


def test_a_replay_gives_the_state_that_writing_gave():
    script = Script(*STORY).until(None)
    assert script.head.outcome == "succeeded"
    assert FOLD.replay("run", script.lines) == script.state


def test_a_changed_dropped_or_moved_event_is_found():
    lines = Script(*STORY).until(None).lines
    for at in range(len(lines) - 1):
        before, (this, following, *rest) = lines[:at], lines[at:]
        for middle in ([this + b" ", following], [following], [following, this]):
            with pytest.raises(errors.Integrity, match=f"event ({at + 1}|{at + 2}) "):
                FOLD.replay("run", [*before, *middle, *rest])


def test_a_history_cannot_be_passed_off_as_another_runs():
    with pytest.raises(errors.Integrity, match="belongs to run run"):
        FOLD.replay("other", Script().lines)


def test_only_a_newer_lease_or_a_release_fences_a_token():
    script = Script().add(custom(b"1"), time=TIME + timedelta(days=1))  # long expired
    for ending in (lease(2), LeaseReleased()):
        with pytest.raises(errors.Fenced):
            script.fork().add(ending).add(custom(b"2"), token=1)


@pytest.mark.parametrize("token", [0, 1, 3])
def test_tokens_rise_by_one(token):
    with pytest.raises(errors.Integrity, match="rise by one"):
        Script().add(lease(2), token=token)


def test_a_failed_test_goes_back_to_work_until_its_attempts_are_spent():
    script = Script(WORK, TEST)
    for attempt in (1, 2, 3):
        assert script.up_next() == ("run", "work")
        script.until("test").add(ev.StepStarted("test", attempt))
        script.add(script.result("test", attempt, "exit 1"))
    assert script.up_next() == ("fail",)


def test_a_new_tree_repeats_tests_and_checkpoints_but_not_work():
    script = Script(*STORY).until("land")
    old = script.head.steps["review"].approval.request.digest
    script.add(RunRebased(oid(10), oid(11), oid(12), None))
    assert script.up_next() == ("run", "test")
    with pytest.raises(errors.CheckpointMismatch):
        script.until("review", "await-approval").add(CheckpointApproved(old, "someone", None))


def test_a_parallel_test_may_start_after_its_neighbour_has_failed():
    script = Script(
        WORK, replace(TEST, parallel=True), KINDS["test"]("lint", "test", parallel=True)
    )
    script.until("test").add(ev.StepStarted("test", 1), script.result("test", 1, "exit 1"))
    script.add(ev.StepStarted("lint", 1), script.result("lint", 1))
    assert script.up_next() == ("run", "work")


def test_a_rejection_does_not_ask_for_work_while_a_landing_is_in_doubt():
    script = Script(*STORY).until("land")
    script.add(script.reservation(LAND), script.request(REVIEW))  # as after a revoked signature
    script.add(CheckpointRejected(script.head.request.digest, "someone", "no"))
    assert script.head.outcome == "rejected"
    assert script.add(completed("land")).head.landed


def test_a_run_cannot_succeed_with_an_effect_in_doubt_which_outlives_its_failure():
    script = Script().add(EffectReserved("charge", DIGEST))
    with pytest.raises(errors.EffectInDoubt):
        script.add(RunFinished("succeeded"))
    assert not script.add(RunFinished("failed"), completed("charge")).head.reserved
    with pytest.raises(errors.Usage, match="has ended"):
        script.add(EffectReserved("refund", DIGEST))


def test_open_reservations_are_limited(monkeypatch):
    monkeypatch.setattr(limits, "OPEN_EFFECTS", 2)
    script = Script().add(EffectReserved("a", DIGEST), EffectReserved("b", DIGEST))
    with pytest.raises(errors.LimitExceeded):
        script.add(EffectReserved("c", DIGEST))


SIGNED = replace(REVIEW, signed=True, repair=None)
OTHER_ARTIFACT = RevisionLink("artifact", "other", DIGEST, oid(9))

# name: (steps, how far the run has honestly come, the forged facts, the refusal)
FORGERIES = {
    "landing untested": (STORY, "test", lambda s: [s.reservation(LAND)], "has no pass"),
    "landing unapproved": (STORY, "review", lambda s: [s.reservation(LAND)], "not approved"),
    "asking untested": (STORY, "test", lambda s: [s.request(REVIEW)], "has no pass"),
    "succeeding early": (STORY, "release", lambda s: [RunFinished("succeeded")], "release"),
    "failing for nothing": (STORY, "test", lambda s: [RunFinished("failed")], "no step"),
    "rejecting unasked": (STORY, "test", lambda s: [RunFinished("rejected")], "damaged"),
    "completing unreserved": (STORY, "land", lambda s: [completed("land")], "no open"),
    "reserving twice": (STORY, "land", lambda s: [s.reservation(LAND)] * 2, "may or may not"),
    "reserving for another tree": (
        STORY,
        "land",
        lambda s: [EffectReserved("land", DIGEST)],
        "another tree",
    ),
    "retrying what is not idempotent": (
        STORY,
        "release",
        lambda s: [s.reservation(RELEASE), EffectRetried("release")],
        "not idempotent",
    ),
    "a result that is not its digest's": (
        STORY,
        "land",
        lambda s: [s.reservation(LAND), replace(completed("land"), result="other")],
        "differ",
    ),
    "claiming another's artifact": (
        STORY,
        "land",
        lambda s: [s.reservation(LAND), completed("land", revision=OTHER_ARTIFACT)],
        "does not publish",
    ),
    "a pass for another tree": (
        STORY,
        "test",
        lambda s: [ev.StepStarted("test", 1), replace(s.result("test", 1), tree=oid(9))],
        "another tree",
    ),
    "an unsigned approval": (
        (SIGNED,),
        "review",
        lambda s: [asked := s.request(SIGNED), CheckpointApproved(asked.digest, "x", None)],
        "only signed",
    ),
    "code under a profile with no work": (
        (RELEASE,),
        "release",
        lambda s: [RunRebased(BASE, oid(66), oid(67), None)],
        "only work",
    ),
    "work ahead of an effect": (
        (RELEASE, WORK),
        "release",
        lambda s: [ev.StepStarted("work", 1)],
        "turn",
    ),
    "a test ahead of its work": (STORY, "work", lambda s: [ev.StepStarted("test", 1)], "turn"),
    "rebasing after landing": (
        STORY,
        "publish",
        lambda s: [RunRebased(oid(7), oid(8), oid(9), None)],
        "fixed",
    ),
    "merging what has not landed": (
        (WORK, PULL_REQUEST),
        "land",
        lambda s: [RunMerged(oid(7), oid(8), oid(9))],
        "no landing",
    ),
    "failing a landing that has happened": (
        (WORK, PULL_REQUEST),
        "land",
        lambda s: [s.reservation(LAND), completed("land"), ev.StepFailure("land", PROBLEM)],
        "done its part",
    ),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_well_chained_forgery_is_refused(name):
    steps, reached, forge, refusal = FORGERIES[name]
    script = Script(*steps).until(reached)
    *lead_up, last = forge(script)
    script.add(*lead_up)
    with pytest.raises(errors.FoundryError, match=refusal):
        script.add(last)


@pytest.mark.parametrize(
    "fact",
    [
        EffectReserved("", DIGEST),  # `resolve` could never name these
        EffectReserved("a\nb", DIGEST),
        EffectReserved("k" * 513, DIGEST),
        lease(2, ttl_s=1e300),
        lease(2, ttl_s=0.0),
        lease(2, nonce="../../config"),
        LeaseRenewed(datetime(9999, 12, 31, tzinfo=UTC)),
        LeaseRenewed(TIME.astimezone(timezone(timedelta(hours=5)))),
        RunRebased(BASE, BASE, oid(9), None),
        custom(b'"\xff"'),
        custom(b"1e999"),
        custom(b"[" * 65 + b"]" * 65),
        custom(b"[" * 100_000 + b"]" * 100_000),
        custom(b'"%s"' % (b"a" * limits.DATA_BYTES)),
        custom(b"1", "x.\x1b[2J"),
    ],
    ids=lambda fact: type(fact).__name__,
)
def test_a_value_that_would_trip_a_later_reader_is_refused(fact):
    with pytest.raises(errors.Integrity):
        Script().add(fact)


@pytest.mark.parametrize(
    "steps",
    [
        (WORK, WORK),
        (TEST,),
        (LAND, WORK),
        (LAND, replace(LAND, name="again")),
        (WORK, RELEASE, TEST),
        (KINDS["publish"]("publish", "publish"),),
        (KINDS["land"]("release", "effect", merged_into="main"),),
        (KINDS["checkpoint"]("release", "effect", signed=True),),
        (KINDS["effect"]("release", "deploy"),),
    ],
)
def test_a_plan_that_could_never_finish_is_refused(steps):
    with pytest.raises((errors.Integrity, errors.ConfigInvalid)):
        Script(*steps)


def test_a_title_cannot_carry_a_trailer_into_a_commit():
    line = Script().lines[0].replace(b'"Title"', rb'"Title\n\nFoundry-Run: other"')
    with pytest.raises(errors.Integrity, match="title"):
        FOLD.parse(line, "the event")


def test_a_newer_format_is_not_taken_for_damage():
    line = Script().lines[0].replace(b'"format":3', b'"format":99,"colour":"blue"')
    with pytest.raises(errors.SchemaTooNew):
        FOLD.replay("run", [line])
