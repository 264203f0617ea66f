"""What users stored with any release opens, whole, and carries on."""

import json
from contextlib import closing

import pytest

from foundry_git import Store
from foundry_git.git.repo import Repo
from foundry_git.runs.runs import Runs
from foundry_git.store.events import FORMAT
from tests.helpers import Project
from tests.release import format_2
from tests.release.freeze import FIXTURES, describe, thaw


@pytest.fixture(params=sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def frozen(request, tmp_path, monkeypatch):
    monkeypatch.setenv("RELEASES", str(tmp_path / "releases"))
    return thaw(request.param, tmp_path), json.loads((request.param / "expected.json").read_text())


def cut_to(found, expected):
    """`found`, less the keys that later releases have added."""
    if isinstance(expected, dict):
        return {key: cut_to(found[key], value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [cut_to(*pair) for pair in zip(found, expected, strict=True)]
    return found


def test_every_earlier_format_has_a_frozen_store():
    assert all(any(FIXTURES.glob(f"format-{n}-*/store.tar.gz")) for n in range(1, FORMAT))


@pytest.mark.parametrize("ledger", ["kept", "lost"])
def test_a_frozen_store_reads_the_same_and_is_sound(frozen, ledger):
    project, expected = frozen
    if ledger == "lost":
        for path in (project.path / ".git/foundry").glob("ledger.sqlite3*"):
            path.unlink()
    assert cut_to(describe(project), expected) == expected
    project.foundry("fsck")
    project.git("fsck", "--strict")
    assert project.foundry("artifact", "get", "report").stdout == "two\n"
    verdicts = project.json("verify", "main~2..main")["commits"]
    assert {commit["run"]: commit["verdict"] for commit in verdicts} == {
        "finished": "verified",
        "in-doubt": "verified",
    }


def test_its_local_runs_carry_on_and_repeat_nothing(frozen, tmp_path):
    project, _ = frozen
    assert project.json("resume", "finished")["status"] == "succeeded"
    assert project.error("resume", "in-doubt")["code"] == "EFFECT_IN_DOUBT"
    project.foundry("resolve", "in-doubt", "release", "--done")
    assert project.json("resume", "in-doubt")["status"] == "succeeded"
    project.approve("waiting")
    assert project.error("resume", "waiting")["code"] == "EFFECT_IN_DOUBT"
    project.foundry("resolve", "waiting", "release", "--retry")
    assert project.json("resume", "waiting")["status"] == "succeeded"
    assert (project.path / "waiting.txt").read_text() == "2\n"
    assert (tmp_path / "releases").read_text() == "waiting\n"
    assert project.json("verify")["commits"][0]["verdict"] == "verified"
    raised = [event for event in project.events("waiting") if event["type"] == "format.raised"]
    assert raised[-1]["data"] == {"format": FORMAT}
    with Store.open(project.path) as store, store.control("program") as controller:
        assert controller.effect("charge", pytest.fail, request={"cents": 100}) == {"receipt": 7}
        controller.finish()
    project.foundry("fsck")


@pytest.mark.slow
def test_its_shared_run_carries_on_in_a_fresh_clone(frozen, tmp_path):
    project, _ = frozen
    project.git("clone", "-q", "../origin.git", "../clone")
    clone = Project(tmp_path / "clone")
    clone.git("config", "remote.origin.foundryIdentity", "example.com/team/project")
    clone.foundry("fetch", "shared")
    assert clone.approve("shared", "--resume")["status"] == "succeeded"
    assert (tmp_path / "releases").read_text() == "shared\n"


@pytest.fixture
def team(tmp_path, world):
    thaw(FIXTURES / "format-2-schema-1", tmp_path)
    return Project(tmp_path / "team")


def test_archive_removes_the_stubs_of_format_2_and_their_ids_stay_taken(team):
    server = Project(team.path.with_suffix(".git"))

    def stubs():
        return server.git("for-each-ref", "--format=%(subject)").count("This run is archived")

    before = stubs()
    done = team.json("archive", "--older-than", "366d", "--remote", "origin")
    assert done["stubsRemoved"] == before > 0
    assert stubs() == 0
    again = ("run", "Again", "--id", "forgotten", "--remote", "origin")
    assert team.error(*again)["code"] == "RUN_EXISTS"


@pytest.mark.slow
@pytest.mark.parametrize("ledger", ["kept", "lost"])
def test_the_store_of_format_2_reads_the_same_and_carries_on(team, world, ledger):
    if ledger == "lost":
        for path in (team.path / ".git/foundry").glob("ledger.sqlite3*"):
            path.unlink()
    expected = json.loads((FIXTURES / "format-2-schema-1/team.json").read_text())
    assert cut_to(format_2.describe(team), expected) == expected
    team.foundry("fsck")

    team.foundry(*format_2.ONCE)
    again = ("run", "Again", "--id", "forgotten", "--remote", "origin")
    assert team.error(*again)["code"] == "RUN_EXISTS"
    team.approve("forked")
    team.foundry("land", "forked", status=4)
    team.foundry("resolve", "forked", "release", "--retry")
    team.foundry("resume", "forked")
    assert team.json("verify", "main")["commits"][0]["verdict"] == "verified"
    assert (world / "deployed").read_text().split() == ["forked"] and not (world / "told").exists()


def test_forks_are_found_before_their_projections_are_computed_again(team):
    with closing(Runs(Repo(team.path))) as runs:
        assert "forked" in [head.id for head in runs.forks()]
