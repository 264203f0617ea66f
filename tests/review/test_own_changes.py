"""Who started a run, who rejected it, and that a person's own change stays theirs."""

import pytest
from msgspec.structs import replace

from foundry_git import Store
from foundry_git.plan import events as ev
from foundry_git.plan.candidate import CandidateSet, RunRebased
from foundry_git.plan.kinds.checkpoint import CheckpointRejected
from foundry_git.plan.kinds.work import WorkReturned, WorkSkipped
from foundry_git.review.situation import situation_of
from foundry_git.store.events import LeaseReleased
from tests.engine.support import LAND, REVIEW, Driver, agent, check, lines
from tests.plan.script import STORY, Script, lease, oid
from tests.release.freeze import FIXTURES, thaw
from tests.review.notify_support import listen, notices
from tests.review.support import propose
from tests.review.test_situation import LOCAL, NOBODY

ANN = "Ann <ann@example.com>"


def rejected(*then, is_own=True, steps=STORY):
    script = Script(*steps).until("review", "await-approval")
    script.head.start = replace(script.head.start, is_own=is_own, source=oid(7))
    script.add(CheckpointRejected(script.head.request.digest, ANN, "Add a test\nand docs"))
    return situation_of(script.add(*then, LeaseReleased()).state, NOBODY)


def test_a_rejection_says_who_gave_it_and_why_whatever_follows():
    final = (STORY[0], replace(STORY[2], repair=None))
    for now in (rejected(), rejected(is_own=False), rejected(steps=final)):
        assert now.why == "rejected by Ann: Add a test"
    assert rejected(steps=final).needs is None


AMENDED = CandidateSet(oid(8), oid(9), oid(7), ANN), WorkSkipped("work", None, oid(9))


@pytest.mark.parametrize(
    ("then", "needs"),
    [
        ((), "edit"),
        ((RunRebased(oid(10), oid(11), oid(12), None),), "edit"),
        ((WorkReturned(("work",), "conflict", "Settle it"),), "edit"),
        ((WorkReturned(("work",), "reply", "Go on"),), "resume"),
        ((ev.StepStarted("work", 2), ev.StepInterrupted("work", 2)), "resume"),
        (AMENDED, "resume"),
    ],
)
def test_an_own_change_waits_until_it_is_amended_or_given_to_the_agent(then, needs):
    now = rejected(*then)
    assert (now.needs, now.turn) == (needs, "person")
    assert now.is_ready(LOCAL) == now.is_ready(LOCAL, rebase=True) == (needs == "resume")
    assert not now.is_ready_to_land(LOCAL)
    assert (now.state.head.work.rejection is None) == (then is AMENDED)


def test_an_agents_change_goes_back_to_the_agent():
    assert rejected(is_own=False).is_ready(LOCAL)


def test_an_older_run_is_by_whoever_first_held_it():
    script = Script(*STORY, format=2).add(LeaseReleased(), lease(2, holder="CI on x (pid 2)"))
    assert script.head.start.author == "someone"


@pytest.mark.parametrize("fixture", ["format-1-schema-1", "format-2-schema-1"])
def test_the_runs_of_a_released_store_have_authors(fixture, tmp_path):
    with Store.open(thaw(FIXTURES / fixture, tmp_path).path) as store:
        assert store.get_run("waiting").author == "Test User"
        assert "waiting" in [run.id for run in store.inbox(mine=True)]


def test_mine_goes_by_the_address_in_any_case_and_by_the_mailmap(project):
    project.profile(check())
    people = {"a": "Ann@Example.com", "b": "bob@example.com", "c": "ann@old.example", "d": ""}
    for run_id, address in people.items():
        project.git("config", "user.email", address)
        project.git("config", "user.name", "Ann" if address else "Dee")
        Driver(project, run_id).seal()

    def mine(name, address):
        project.git("config", "user.name", name)
        project.git("config", "user.email", address)
        with Store.open(project.path) as store:
            return [run.id for run in store.inbox(mine=True)]

    assert mine("Ann Lee", "ann@example.com") == ["a"]
    assert mine("Dee", "") == ["d"]
    project.write({".mailmap": "<ann@example.com> <ann@old.example>\n"})
    assert mine("Ann Lee", "ann@example.com") == ["a", "c"]
    assert [run["author"] for run in project.json("inbox", "--mine")] == [
        "Ann <Ann@Example.com>",
        "Ann <ann@old.example>",
    ]


@pytest.fixture
def own(project, driver, world):
    """The run `r`, from the branch `proposal`, which waits for approval."""
    project.profile(agent(), REVIEW | {"repair": "work"}, LAND)
    propose(project, {"mine.txt": "mine\n"})
    driver.seal(None, source="proposal")
    driver.resume()
    return driver


def test_its_author_is_told_and_amends_it_with_the_printed_command(own, project, world):
    listen(project)
    own.call("reject", request=own.status().request.digest, message="Add docs")
    assert notices(project, world) == [("r", "edit")]
    with Store.open(project.path) as store:
        assert (
            not store.resume_all() and not store.land() and store.land(["r"])["r"].needs == "edit"
        )
        (run,) = store.inbox()
    assert (run.rejection.by, run.rejection.message) == (run.author, "Add docs")
    assert run.next == "git foundry amend r --from proposal --resume"
    propose(project, {"docs.txt": "docs\n"}, start="proposal")
    assert project.shell(run.next).returncode == 3
    assert (own.status().needs, own.status().rejection) == ("approval", None)
    assert lines(world / "calls") == []


def test_a_new_message_answers_the_rejection_too(own, world):
    own.reject("Say why")
    assert own.call("amend", message="Propose, because").needs == "resume"
    assert own.resume().needs == "approval" and lines(world / "calls") == []


@pytest.mark.slow
def test_no_repeated_start_no_fork_and_no_child_sets_the_agent_on_it(own, project, world):
    own.reject("Add docs")
    assert project.json("run", "--from", "proposal", "--id", "r", status=3)["needs"] == "edit"
    assert project.json("run", "More", "--after", "r", "--id", "c", status=3)["needs"] == "parent"
    fork = project.json("fork", "r", "--replace", "--id", "f", status=3)
    assert (fork["needs"], fork["rejection"]["message"]) == ("edit", "Add docs")
    project.foundry("resume", "--all", "--waiting-ok")
    assert lines(world / "calls") == []

    fork = Driver(project, "f")
    assert fork.resume().needs == "approval" and "Add docs" in (world / "stdin").read_text()
    fork.reject("Still no")
    assert fork.status().needs == "edit"


@pytest.mark.slow
def test_a_command_that_names_it_gives_it_to_the_agent(own, project, world):
    request = own.status().request.digest
    project.foundry("reject", "r", "--request", request, "-m", "One", "--resume", status=3)
    own.reject("Two")
    own.call("reply", message="Do as they say")
    project.foundry("resume", "--all", "--waiting-ok")
    assert len(lines(world / "calls")) == 2 and own.status().needs == "approval"
