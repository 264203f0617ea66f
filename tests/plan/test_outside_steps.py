"""Steps that act outside: what is fixed while one is in doubt, and what is never done twice."""

import pytest
from msgspec.structs import replace

from foundry_git.base import errors
from foundry_git.plan import events as ev
from foundry_git.plan.candidate import (
    CandidateSet,
    MessageSet,
    RunRebased,
    edit_refusal,
    for_other_trees,
    rebase_refusal,
    reopening,
    takes_a_change,
)
from foundry_git.plan.kinds.publish import PredecessorSet
from foundry_git.plan.kinds.work import WorkReturned
from foundry_git.plan.queue import BasePredicted
from foundry_git.store.events import EffectAbandoned, EffectRetried, RunStopped
from tests.plan.script import (
    DIGEST,
    LAND,
    PROBLEM,
    PUBLISH,
    PULL_REQUEST,
    RELEASE,
    STORY,
    TEST,
    WORK,
    Script,
    lease,
    oid,
)

REBASED = RunRebased(oid(10), oid(11), oid(12), None)
EDITED = CandidateSet(oid(11), oid(12), oid(13), "someone")


def in_doubt(step=RELEASE):
    script = Script(WORK, step, LAND).until("release")
    return script.add(script.reservation(step))


@pytest.mark.parametrize(
    "fact",
    [
        REBASED,
        EDITED,
        MessageSet("Another"),
        WorkReturned(("work",), "reply", "Again"),
        BasePredicted("ahead", oid(10), oid(11), oid(12)),
        ev.StepInterrupted("release", 1),
    ],
    ids=lambda fact: fact.type,
)
def test_an_effect_in_doubt_fixes_the_candidate_and_is_not_taken_for_interrupted(fact):
    with pytest.raises(errors.Integrity):
        in_doubt().add(fact)


@pytest.mark.parametrize("refusal", [edit_refusal, rebase_refusal])
def test_a_person_is_told_of_the_doubt_first(refusal):
    assert isinstance(refusal(in_doubt().state), errors.EffectInDoubt)


def test_a_doubt_outlives_its_controller():
    script = in_doubt().add(lease(2))
    with pytest.raises(errors.EffectInDoubt):
        script.add(script.reservation(RELEASE))


def test_an_effect_found_not_done_is_due_again_and_frees_the_candidate():
    script = in_doubt().add(EffectAbandoned("release", "not done", "probe"))
    assert script.up_next() == ("run", "release")
    assert edit_refusal(script.state) is None


def test_each_start_counts_as_a_try_until_the_run_is_blocked():
    script = in_doubt(replace(RELEASE, idempotent=True, retries=3)).add(EffectRetried("release"))
    assert script.head.steps["release"].retries == 2
    assert script.add(RunStopped("blocked", PROBLEM)).head.steps["release"].retries == 0


def test_an_effect_is_not_repeated_for_a_new_tree_and_is_named_as_anothers():
    script = Script(WORK, RELEASE, LAND).until("land")
    assert for_other_trees(script.state) == []
    assert script.add(REBASED).up_next() == ("run", "land")
    assert for_other_trees(script.state) == [RELEASE]


def test_a_publication_in_doubt_keeps_the_predecessor_that_it_expects():
    script = Script(*STORY).until("publish").add(PredecessorSet("wheel", DIGEST))
    assert script.head.steps["publish"].predecessor == DIGEST
    with pytest.raises(errors.Integrity, match="in doubt"):
        script.add(script.reservation(PUBLISH), PredecessorSet("wheel", None))


def test_a_test_that_fails_after_landing_asks_for_no_repair():
    script = Script(WORK, TEST, PULL_REQUEST).until("land", "await-merge")
    (merged,) = script.honest_facts()
    assert script.add(replace(merged, tree=oid(42))).fail_test("test").up_next() == ("fail",)


def test_an_open_pull_request_lands_again_over_its_own_commit():
    script = Script(WORK, PULL_REQUEST).until("land", "await-merge")
    pushed = script.head.candidate
    assert script.add(*reopening(script.state), REBASED).up_next() == ("run", "land")
    assert script.head.landing.pushed == (pushed,)
    assert script.until(None).head.outcome == "succeeded"


@pytest.mark.parametrize(
    ("steps", "takes"),
    [((WORK, RELEASE), True), ((LAND, RELEASE), True), ((RELEASE, LAND), False), ((), False)],
)
def test_a_person_sets_the_candidate_only_where_there_is_work_or_it_lands_first(steps, takes):
    assert takes_a_change(Script(*steps).state.plan) == takes
