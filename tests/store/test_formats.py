"""Machines are upgraded one at a time, so what a newer one writes stops only its own run."""

import json
import re
from contextlib import closing
from datetime import UTC, datetime

import msgspec
import pytest

from foundry_git import Store
from foundry_git.base import errors
from foundry_git.git.repo import Repo
from foundry_git.plan import events as ev
from foundry_git.plan.events import RunArrived, RunMoved, RunShared
from foundry_git.runs.runs import Runs
from foundry_git.store.events import FORMAT, Custom, FormatRaised, LeaseReleased
from tests.engine.support import LAND, REVIEW, check, work
from tests.helpers import Project
from tests.plan.script import WORK, Script, lease

NEWER = FORMAT + 1


def raise_format(repository, run):
    """Add a batch to the run's journal, as a newer release would."""
    ref = f"refs/foundry/runs/{run}"
    message = repository.git("show", "-s", "--format=%B", ref)
    message = re.sub(r"Foundry-Format: \d+", f"Foundry-Format: {NEWER}", message)
    newer = repository.git("commit-tree", f"{ref}^{{tree}}", "-p", ref, input=message)
    repository.git("update-ref", ref, newer)


def formats(project, run):
    trailer = "--format=%(trailers:key=Foundry-Format,valueonly)"
    return set(project.git("log", "--first-parent", trailer, f"refs/foundry/runs/{run}").split())


def edit_head(project, run, **changes):
    with closing(Runs(Repo(project.path))) as runs:
        rows = runs.ledger.database.rows
        head = json.loads(rows("SELECT head FROM runs WHERE id = ?", run)[0][0]) | changes
        rows("UPDATE runs SET head = ? WHERE id = ?", json.dumps(head), run)


def listed(project, *flags):
    runs = project.json("list", *flags)
    return {run["id"]: (run["problem"] or {}).get("code", run["status"]) for run in runs}


@pytest.fixture
def origin(project, tmp_path):
    project.profile(work(), check(), REVIEW, LAND)
    project.git("clone", "-q", "--bare", ".", tmp_path / "origin.git")
    project.git("remote", "add", "origin", tmp_path / "origin.git")
    return Project(tmp_path / "origin.git")


def test_every_batch_is_in_the_current_format(project, driver):
    driver.run(work(), LAND)
    assert formats(project, "r") == {str(FORMAT)}


@pytest.mark.slow
def test_a_too_new_run_on_the_remote_stops_nothing_else(project, origin, tmp_path):
    with Store.open(project.path) as store:
        for run in ("new", "old"):
            store.seal("Do it", run_id=run, remote="origin")
        store.approve("new", request=store.resume("new").request.digest)
        store.resume("new")
    raise_format(origin, "new")
    project.git("clone", "-q", origin.path, tmp_path / "fresh")
    for clone in (Project(tmp_path / "fresh"), project):
        assert listed(clone, "--remote", "origin")["new"] == "SCHEMA_TOO_NEW"
        assert [run["id"] for run in clone.json("fetch")] == ["old"]
        assert (
            listed(clone)["new"] == "SCHEMA_TOO_NEW"
            and "SCHEMA_TOO_NEW" in clone.foundry("list").stdout
        )
        assert clone.error("resume", "new")["code"] == "SCHEMA_TOO_NEW"
        assert clone.error("status", "new")["code"] == "SCHEMA_TOO_NEW"
        clone.foundry("resume", "--all", "--remote", "origin", "--waiting-ok")
        assert clone.json("status", "old")["needs"] == "approval"
    verified = Project(tmp_path / "fresh").json("verify", "main", "--remote", "origin", status=4)
    assert verified["commits"][0]["verdict"] == "unknown"


@pytest.mark.slow
@pytest.mark.parametrize("ledger", ["kept", "lost", "newer too"])
def test_a_too_new_journal_in_this_clone_is_left_alone(project, origin, ledger):
    project.foundry("hooks", "install")
    with Store.open(project.path) as store:
        for run in ("new", "old"):
            store.seal("Do it", run_id=run)
    raise_format(project, "new")
    tip = project.git("rev-parse", "refs/foundry/runs/new")
    if ledger == "lost":
        (project.path / ".git/foundry/ledger.sqlite3").unlink()
    elif ledger == "newer too":
        edit_head(project, "new", format=NEWER, layout=99, steps="in another shape")
    for command in ("rebuild", "rebuild --from-refs", "fsck", "prune"):
        project.foundry(*command.split())
    assert project.json("doctor")["ok"]
    assert listed(project) == {"old": "sealed", "new": "SCHEMA_TOO_NEW"}
    assert project.error("resume", "new")["code"] == "SCHEMA_TOO_NEW"
    project.foundry("resume", "old", status=3)
    project.approve("old", "--resume")
    project.git("push", "-q", "origin", "main", "refs/foundry/runs/*:refs/foundry/runs/*")
    assert project.git("rev-parse", "refs/foundry/runs/new") == tip


@pytest.mark.slow
@pytest.mark.parametrize("layout", [1, 99])
def test_a_projection_in_another_layout_is_computed_again(project, driver, layout):
    before = driver.run(work(), check(), REVIEW, LAND)
    edit_head(project, "r", layout=layout, steps="in another shape")
    project.foundry("fsck")
    assert driver.status() == before
    driver.approve()
    assert driver.resume().status == "succeeded"


@pytest.mark.slow
def test_an_unknown_key_stops_only_the_profile_that_has_it(project):
    project.profile(work(), LAND)
    path = ".foundry/profiles.toml"
    newer = (
        '\n[profiles.next]\nwarpDrive = true\n[[profiles.next.steps]]\nname = "x"\nkind = "land"\n'
    )
    project.commit({path: (project.path / path).read_text() + newer})
    assert re.search("warning: .*'next'.*warpDrive", project.foundry("run", "Do it").stderr)
    assert project.json("verify")["commits"][0]["verdict"] == "verified"
    error = project.error("run", "Do it", "--profile", "next")
    assert error["code"] == "CONFIG_INVALID" and "warpDrive" in error["message"]


def test_a_servers_refusal_is_reported_in_its_own_words(project, origin):
    hook = origin.path / "hooks/pre-receive"
    hook.write_text("#!/bin/sh\necho read-only for maintenance >&2; exit 1\n")
    hook.chmod(0o755)
    error = project.error("seal", "Do it", "--remote", "origin")
    assert error["code"] == "REMOTE_DECLINED"
    assert "read-only for maintenance" in error["message"]
    assert "format" not in error["hint"]


def test_a_format_only_rises_and_only_to_one_that_is_known():
    script = Script(WORK, format=1)
    assert script.add(FormatRaised(FORMAT)).head.format == FORMAT
    with pytest.raises(errors.Integrity):
        script.add(FormatRaised(2))
    with pytest.raises(errors.SchemaTooNew):
        script.add(FormatRaised(NEWER))


@pytest.mark.parametrize("format", [1, 2, FORMAT])
def test_only_older_formats_hide_facts_in_other_events(format):
    script = Script(WORK, format=format)
    script.add(Custom("x.foundry.rebase", msgspec.Raw(b"{}")))
    script.add(lease(2, expires_at=datetime(9998, 1, 1, tzinfo=UTC)))
    assert script.head.landing.rebases == script.head.is_closed == (format < 3)
    assert not script.add(LeaseReleased()).head.is_closed


def test_nothing_happens_to_a_run_between_two_hosts():
    script = Script(WORK).add(RunShared("old"), RunMoved("new"))
    with pytest.raises(errors.Integrity):
        script.add(ev.StepStarted("work", 1))
    assert script.add(RunArrived(), ev.StepStarted("work", 1)).head.remote == "new"
