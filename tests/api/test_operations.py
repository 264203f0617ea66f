"""Whatever a command does to a run, `Store` does too, with the same result."""

import json
from contextlib import suppress

import msgspec
import pytest

from foundry_git import FoundryError, Store
from tests.engine.support import LAND, REVIEW, check, effect, work


@pytest.fixture
def store(project):
    with Store.open(project.path) as store:
        yield store


def as_json(value):
    return json.loads(msgspec.json.encode(value))


@pytest.mark.slow
def test_a_story_from_python_alone(project, store):
    review = REVIEW | {"repair": "work"}
    project.profile(work(), check("echo 3 passed"), review, LAND, effect("exit 1"))
    store.seal("Do it", run_id="r")
    first = store.resume("r").request.digest
    assert store.reject("r", request=first, message="Again").needs == "resume"
    project.commit({"other.txt": "x\n"})
    assert store.rebase("r").base == project.git("rev-parse", "main")
    run = store.resume("r")
    assert (run.needs, store.gate("r")) == ("approval", run)

    seen = store.review("r")
    assert [file.path for file in seen.files] == [
        "app.txt"
    ] and seen.since_last_request.request == first
    fields = as_json(seen)
    assert fields.pop("run") | fields == project.json("review", "r")
    assert as_json(store.plan("r")) == project.json("plan", "r")
    assert [chunk.data for chunk in store.logs("r", step="test")] == [b"3 passed\n"] * 2
    assert (
        store.report("r", format="markdown")
        == project.foundry("report", "--format", "markdown").stdout
    )

    with pytest.raises(FoundryError, match="not the request that is open"):
        store.approve("r", request=first)
    store.approve("r", request=run.request.digest)
    assert store.resume_all()["r"].code == "EFFECT_IN_DOUBT"
    assert store.get_run("r").needs == "decision"
    store.resolve("r", "release", done=True, result={"id": 7})
    assert store.resume("r").needs is None

    verified = store.verify("main")
    assert verified and as_json(verified.commits) == project.json("verify", "main")["commits"]
    assert store.attest("r") == project.json("attest", "r")
    assert store.fsck().problems == [] and store.prune(dry_run=True).logs


def test_a_refused_commit_makes_a_false_verification(project, store):
    refused = store.verify("main", require="all")
    assert not refused and refused.problem.code == "LINEAGE_BROKEN"
    assert [commit.verdict for commit in refused.commits] == ["unclaimed"]


@pytest.mark.parametrize(
    ("steps", "needs"),
    [
        ([work(), REVIEW], "approval"),
        ([work(runner="ci")], "runner"),
        ([work(), LAND | {"branch": "pr/{run}", "mergedInto": "main"}], "merge"),
        ([work("false")], "attention"),
        ([work("echo >> .foundry/profiles.toml"), LAND], "attention"),
        ([effect("false")], "decision"),
        ([work()], None),
    ],
)
def test_a_run_says_what_it_needs(project, store, steps, needs):
    project.profile(*steps)
    assert store.seal("Do it", run_id="r").needs in ("resume", "runner")
    with suppress(FoundryError):
        store.resume("r")
    assert store.get_run("r").needs == needs
    if needs:
        assert store.cancel("r").status == "cancelled"
