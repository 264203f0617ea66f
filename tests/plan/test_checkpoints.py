"""What an approval stands for, when it is withdrawn, and when it may be carried."""

import pytest
from msgspec.structs import replace

from foundry_git.base import errors
from foundry_git.plan import events as ev
from foundry_git.plan.candidate import BaseReplaced, CandidateReworded, RunRebased
from foundry_git.plan.kinds.checkpoint import (
    CheckpointApproved,
    CheckpointCarried,
    CheckpointRejected,
    CheckpointSigned,
)
from foundry_git.plan.kinds.land import RunMerged
from foundry_git.plan.kinds.work import WorkAsked
from foundry_git.plan.queue import BasePredicted, is_queued, stage_of
from foundry_git.store.events import EffectAbandoned
from tests.plan.script import DIGEST, LAND, PULL_REQUEST, RELEASE, REVIEW, TEST, WORK, Script, oid

CARRYING = replace(REVIEW, carry=True)
TWO_SIGN = replace(REVIEW, signed=True, approvals=2)
REBASED = RunRebased(oid(10), oid(11), oid(12), None)


def asked(*steps):
    return Script(*steps).until("review", "await-approval")


def carried(script):
    return CheckpointCarried("review", script.head.steps["review"].earlier_approval.request.digest)


def signed(script, signer, *discounted):
    return CheckpointSigned(script.head.request.digest, signer, signer, "signature", discounted)


def approval(script):
    return CheckpointApproved(script.head.request.digest, "someone", "signature")


def rejection(script):
    return CheckpointRejected(script.head.request.digest, "someone", "no")


def test_a_rejection_is_feedback_and_its_request_can_never_be_approved():
    script = asked(WORK, REVIEW)
    late = approval(script)
    script.add(rejection(script))
    assert [one.text for one in script.head.steps["work"].feedback] == ["no"]
    for later in (script.fork(), script.until("review", "await-approval")):
        with pytest.raises(errors.CheckpointMismatch):
            later.add(late)


def test_without_repair_a_rejection_ends_the_run_for_good():
    script = asked(WORK, replace(REVIEW, repair=None))
    assert script.add(rejection(script)).head.outcome == "rejected"
    with pytest.raises(errors.Integrity, match="only a failed run"):
        script.add(ev.RunReopened())


def test_a_new_tree_withdraws_the_open_request():
    assert asked(WORK, REVIEW).add(REBASED).head.request is None


@pytest.mark.parametrize(
    "fact", [BaseReplaced(oid(10), oid(11)), CandidateReworded(oid(11), for_landing=False)]
)
def test_another_commit_of_the_same_trees_keeps_all_evidence(fact):
    assert Script(WORK, TEST, REVIEW, LAND).until("land").add(fact).up_next() == ("run", "land")


def test_an_approval_of_outputs_outlasts_a_rebase():
    script = Script(WORK, replace(REVIEW, covers="outputs"), LAND).until("land")
    assert script.add(REBASED).up_next() == ("run", "land")


def test_an_approval_is_carried_only_after_the_new_tree_has_passed():
    script = Script(WORK, TEST, CARRYING, LAND).until("land").add(REBASED)
    with pytest.raises(errors.GateFailed):
        script.add(carried(script))
    script.until("review").add(carried(script))
    assert script.up_next() == ("run", "land")
    assert script.head.steps["review"].is_carried


def test_a_checkpoint_without_carry_is_asked_again():
    script = Script(WORK, REVIEW, LAND).until("land").add(REBASED)
    with pytest.raises(errors.Integrity, match="takes no carried"):
        script.add(carried(script))


def test_only_the_last_approval_is_carried():
    script = Script(WORK, CARRYING, LAND).until("land").add(REBASED)
    with pytest.raises(errors.Integrity, match="not its last"):
        script.add(CheckpointCarried("review", DIGEST))


def test_a_rejection_ends_the_carrying_of_an_earlier_approval():
    script = Script(WORK, CARRYING, LAND).until("land").add(REBASED)
    late = carried(script)
    script.until("review", "await-approval").add(rejection(script)).until("review")
    with pytest.raises(errors.Integrity, match="not its last"):
        script.add(late)


def test_an_approval_is_not_carried_to_other_outputs_that_will_be_shipped():
    script = Script(WORK, TEST, CARRYING, LAND, RELEASE).until("land").add(REBASED)
    script.add(ev.StepStarted("test", 2), replace(script.result("test", 2), outputs=oid(30)))
    with pytest.raises(errors.Integrity, match="outputs differ"):
        script.add(carried(script))


def test_a_merge_onto_another_base_withdraws_a_carried_approval():
    script = Script(WORK, CARRYING, PULL_REQUEST).until("land").add(REBASED)
    script.add(carried(script)).until("land", "await-merge")
    assert script.add(RunMerged(oid(40), oid(41), script.head.tree)).up_next() == ("run", "review")


def test_a_merge_with_another_tree_repeats_the_tests():
    script = Script(WORK, TEST, REVIEW, PULL_REQUEST).until("land", "await-merge")
    assert script.add(RunMerged(oid(40), oid(41), oid(42))).up_next() == ("run", "test")


def test_two_approvals_take_two_different_signers():
    script = asked(WORK, TWO_SIGN)
    script.add(signed(script, "ann"))
    with pytest.raises(errors.Integrity, match="too few"):
        script.add(approval(script))
    with pytest.raises(errors.Integrity, match="signed already"):
        script.add(signed(script, "ann"))
    script.add(signed(script, "bob"), approval(script))
    assert script.head.steps["review"].approval.approvers == ["ann", "bob"]


def test_a_discounted_signature_does_not_count():
    script = asked(WORK, TWO_SIGN)
    script.add(signed(script, "ann"), signed(script, "bob", "ann"))
    with pytest.raises(errors.Integrity, match="too few"):
        script.add(approval(script))


def test_signatures_do_not_outlast_their_request():
    script = asked(WORK, TWO_SIGN)
    assert script.add(signed(script, "ann"), REBASED).head.steps["review"].signatures == ()


def withdrawal(script, name="review"):
    done = script.head.steps[name]
    digest = (done.approval or done.earlier_approval).request.digest
    return CheckpointRejected(digest, "someone", "no")


def test_a_withdrawal_is_a_rejection_and_takes_the_run_out_of_the_queue():
    script = Script(WORK, CARRYING, TEST, LAND).until("land")
    script.add(withdrawal(script))
    assert script.up_next() == ("run", "work")
    assert script.head.work.rejection.message == "no"
    assert not is_queued(script.state)
    assert stage_of(script.state) == "working"
    with pytest.raises(errors.GateFailed):
        script.add(script.reservation(LAND))


def test_without_repair_a_withdrawal_ends_the_run():
    script = Script(WORK, replace(REVIEW, repair=None), LAND).until("land")
    assert script.add(withdrawal(script)).head.outcome == "rejected"


@pytest.mark.parametrize("moved", [REBASED, BasePredicted("ahead", oid(10), oid(11), oid(12))])
@pytest.mark.parametrize("is_carried", [False, True])
def test_a_withdrawn_approval_is_never_carried(moved, is_carried):
    script = Script(WORK, CARRYING, LAND).until("land")
    withdrawn = withdrawal(script)
    again = carried(script.add(moved))
    script.add(*([again] if is_carried else []), withdrawn).until("review")
    with pytest.raises(errors.Integrity, match="not its last"):
        script.add(again)


def test_once_a_checkpoint_has_asked_again_only_an_approval_that_may_carry_is_withdrawn():
    def asked_again(step):
        script = Script(WORK, step, LAND).until("land").add(REBASED)
        return script.until("review", "await-approval")

    script = asked_again(CARRYING)
    assert script.add(withdrawal(script)).head.request is None
    script = asked_again(REVIEW)
    with pytest.raises(errors.CheckpointMismatch):
        script.add(withdrawal(script))


def test_a_withdrawal_closes_a_later_request():
    script = Script(WORK, REVIEW, replace(TWO_SIGN, name="again"), LAND)
    script.until("again", "await-approval").add(signed(script, "ann"), withdrawal(script))
    assert (script.head.request, script.head.steps["again"].signatures) == (None, ())
    script.until("review", "await-approval")


def test_withdrawing_the_approval_of_a_plan_drops_the_question_of_the_work_on_it():
    script = Script(WORK, replace(REVIEW, covers="outputs"), replace(WORK, name="more"), LAND)
    script.until("more").add(
        ev.StepStarted("more", 1), WorkAsked("more", 1, oid(8), oid(9), "?", None)
    )
    assert script.add(withdrawal(script)).up_next() == ("run", "work")
    assert script.until(None).head.outcome == "succeeded"


def test_after_a_withdrawal_everyone_signs_again():
    script = asked(WORK, TWO_SIGN, LAND)
    script.add(signed(script, "ann"), signed(script, "bob"), approval(script))
    script.add(withdrawal(script)).until("review", "await-approval").add(signed(script, "ann"))
    with pytest.raises(errors.Integrity, match="too few"):
        script.add(approval(script))


def test_an_approval_stands_while_its_step_is_reserved_and_not_once_that_is_given_up():
    script = Script(WORK, REVIEW, LAND).until("land")
    script.add(script.reservation(LAND))
    with pytest.raises(errors.CheckpointMismatch, match="'land' of run run has begun"):
        script.add(withdrawal(script))
    script.add(EffectAbandoned("land", "the target moved", "controller"), withdrawal(script))
    assert script.up_next() == ("run", "work")


@pytest.mark.parametrize(
    ("steps", "until", "said"),
    [
        ((LAND, RELEASE), ("release",), "has landed"),
        ((PULL_REQUEST,), ("land", "await-merge"), "has pushed"),
        ((RELEASE, LAND), ("land",), "'release' of run run is done"),
    ],
)
def test_an_approval_that_was_used_stands(steps, until, said):
    script = Script(WORK, REVIEW, *steps).until(*until)
    with pytest.raises(errors.CheckpointMismatch, match=said):
        script.add(withdrawal(script))


def test_an_approval_after_landing_is_withdrawn_until_its_effect_begins():
    ship = replace(REVIEW, name="ship", repair=None)
    script = Script(WORK, REVIEW, LAND, ship, RELEASE).until("release")
    assert script.add(withdrawal(script, "ship")).head.outcome == "rejected"


def test_a_new_approval_is_not_used_by_an_effect_that_was_done_before_it():
    script = Script(WORK, REVIEW, RELEASE, LAND).until("land").add(REBASED).until("land")
    assert script.add(withdrawal(script)).up_next() == ("run", "work")


def test_an_older_format_has_no_withdrawals():
    script = Script(WORK, REVIEW, LAND, format=2).until("land")
    with pytest.raises(errors.CheckpointMismatch):
        script.add(withdrawal(script))
