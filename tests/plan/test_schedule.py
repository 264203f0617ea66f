"""What a run does next: work, repair, retries, questions and conflicts."""

import pytest
from msgspec.structs import replace

from foundry_git.base import errors
from foundry_git.landing.rebase import likely_builds, steps_to_tell
from foundry_git.plan import events as ev
from foundry_git.plan.candidate import CandidateSet, ConflictMarked, ConflictSettled, RunRebased
from foundry_git.plan.kinds.test import TestSkipped as Skipped
from foundry_git.plan.kinds.work import WorkAsked, WorkFinished, WorkReturned
from foundry_git.plan.state import gate_gap, resume_command
from foundry_git.store.events import RunFinished
from tests.plan.script import LAND, RELEASE, REVIEW, STORY, TEST, WORK, Script, oid

PLAIN = replace(TEST, repair=None, attempts=1)
LINT = replace(TEST, name="lint", parallel=True)
FORMAT = replace(WORK, name="format")
REBASED = RunRebased(oid(10), oid(11), oid(12), None)
MARKED = ConflictMarked(("a.txt",), (oid(20), oid(21)))


def test_a_run_that_a_program_drives_has_nothing_scheduled():
    assert Script().up_next() == ("nothing",)


def test_an_interrupted_step_is_next_with_a_new_attempt():
    script = Script(WORK).add(ev.StepStarted("work", 1), ev.StepInterrupted("work", 1))
    assert script.up_next() == ("run", "work")
    with pytest.raises(errors.Integrity, match="rise by one"):
        script.add(ev.StepStarted("work", 1))


@pytest.mark.parametrize(
    ("neighbour", "together"),
    [
        (LINT, ("test", "lint")),
        (replace(LINT, parallel=False), ("test",)),
        (replace(LINT, runner="ci"), ("test",)),
    ],
)
def test_only_parallel_neighbours_of_one_runner_run_together(neighbour, together):
    script = Script(WORK, replace(TEST, parallel=True), neighbour).until("test")
    assert script.up_next() == ("run", *together)


def test_the_failures_of_parallel_tests_reach_one_repair():
    script = Script(WORK, replace(TEST, parallel=True), LINT).until("test")
    script.fail_test("test").fail_test("lint")
    assert [one.step for one in script.head.steps["work"].feedback] == ["test", "lint"]


def test_a_repair_repeats_the_work_between_its_step_and_the_test():
    script = Script(WORK, FORMAT, TEST).until("test").fail_test("test").until("test")
    assert script.attempts() == {"work": 2, "format": 2, "test": 1}


def test_without_repair_attempts_are_on_the_same_tree():
    script = Script(WORK, replace(PLAIN, attempts=2)).until("test").fail_test("test")
    assert script.up_next() == ("run", "test")
    assert script.fail_test("test").up_next() == ("fail",)


def test_retries_come_before_a_repair_and_each_repair_has_its_own():
    script = Script(WORK, replace(TEST, retries=1))
    for _ in range(2):
        assert script.until("test").fail_test("test").up_next() == ("run", "test")
        assert script.fail_test("test").up_next() == ("run", "work")


def test_the_pause_before_a_retry_doubles():
    step = replace(PLAIN, retries=3, backoff_s=5.0)
    script = Script(step)
    assert script.head.steps["test"].due_at is None
    due = [script.fail_test("test").head.steps["test"].due_at for _ in range(3)]
    assert [(time - script.head.updated_at).seconds for time in due] == [5, 10, 20]


def test_reopening_a_failed_run_gives_a_test_its_attempts_again():
    script = Script(replace(PLAIN, attempts=2)).fail_test("test").fail_test("test")
    script.add(RunFinished("failed"), ev.RunReopened())
    assert script.fail_test("test").up_next() == ("run", "test")


@pytest.mark.parametrize("fact", [REBASED, CandidateSet(oid(11), oid(12), oid(13), "someone")])
def test_a_new_base_or_a_persons_edit_forgives_failures(fact):
    script = Script(WORK, TEST).until("test").fail_test("test")
    assert script.add(fact).head.steps["test"].failures == 0


def test_later_work_makes_earlier_tests_and_approvals_stale():
    script = Script(WORK, TEST, REVIEW, FORMAT, LAND).until("land")
    assert script.attempts() == {"work": 1, "test": 2, "review": 2, "format": 1, "land": 0}


def test_later_work_that_changes_nothing_keeps_earlier_results():
    script = Script(WORK, TEST, FORMAT, LAND).until("format")
    same = WorkFinished("format", 1, script.head.candidate, script.head.tree, None, None)
    assert script.add(ev.StepStarted("format", 1), same).up_next() == ("run", "land")


def test_a_question_waits_for_a_reply_which_becomes_feedback():
    asked = WorkAsked("work", 1, oid(10), oid(11), "Which?", None)
    script = Script(*STORY).add(ev.StepStarted("work", 1), asked)
    assert script.up_next() == ("await-answer", "work")
    script.add(WorkReturned(("work",), "reply", "That one"))
    assert (script.up_next(), script.head.work.question) == (("run", "work"), None)
    (feedback,) = script.head.steps["work"].feedback
    assert "Which?" in feedback.text and "That one" in feedback.text


def test_the_work_that_settles_a_conflict_goes_before_earlier_tests():
    script = Script(WORK, TEST, FORMAT, LAND).until("land")
    script.add(REBASED, MARKED, WorkReturned(("format",), "conflict", "Settle it"))
    assert script.up_next() == ("run", "format")


def test_a_conflict_shuts_the_gate_until_it_is_settled():
    script = Script(LAND).add(MARKED)
    assert script.up_next() == ("await-edit",)
    assert gate_gap(script.state, "land")
    assert gate_gap(script.add(ConflictSettled()).state, "land") is None


def test_a_skip_holds_for_one_tree():
    script = Script(WORK, replace(TEST, paths=("api/",)), LAND).until("test")
    assert script.add(Skipped("test", script.head.tree)).up_next() == ("run", "land")
    assert script.add(REBASED).up_next() == ("run", "test")
    assert not script.head.steps["test"].is_skipped


def test_a_test_without_paths_is_never_skipped():
    script = Script(WORK, TEST).until("test")
    with pytest.raises(errors.Integrity, match="always runs"):
        script.add(Skipped("test", script.head.tree))


def test_the_command_to_resume_names_the_runner_of_the_next_step():
    script = Script(WORK, replace(RELEASE, runner="ci"))
    assert resume_command(script.state) == "git foundry resume run"
    assert resume_command(script.until("release").state) == "git foundry resume run --runner ci"


@pytest.mark.parametrize(
    ("steps", "changed", "told"),
    [
        ((WORK, FORMAT), {"work": {"b"}, "format": {"a"}}, ["format"]),
        ((WORK, FORMAT), {"work": {"a"}, "format": {"a"}}, ["work", "format"]),
        ((WORK, FORMAT, TEST), {"format": {"b"}}, ["format"]),
        ((WORK, FORMAT, TEST), {}, ["work"]),
        ((WORK, FORMAT), {}, ["format"]),
        ((WORK, FORMAT, RELEASE), {}, ["work"]),
        ((LAND,), {}, []),
    ],
)
def test_work_goes_back_to_the_steps_that_changed_a_path_or_else_to_the_agent(steps, changed, told):
    assert steps_to_tell(Script(*steps).state.plan, changed, ["a"]) == told


def test_later_work_is_taken_for_a_build_only_if_something_is_shipped():
    assert likely_builds(Script(WORK, FORMAT, LAND).state.plan) == set()
    assert likely_builds(Script(WORK, FORMAT, LAND, RELEASE).state.plan) == {"format"}


def test_changing_a_copy_of_a_head_leaves_the_head_as_it_was():
    script = Script(*STORY).until("test").fail_test("test")
    before, copy = repr(script.head), script.head.copy()
    copy.steps["work"].feedback.clear()
    copy.forgive_failures()
    assert repr(script.head) == before
    for part in (copy.start, copy.work, copy.landing, copy.waits):
        assert part.__struct_config__.frozen
