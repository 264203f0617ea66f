"""The plumbing, `artifact` and `overlay` commands: their JSON and their exit statuses."""

import json

import pytest

from foundry_git.base.ids import digest_of
from tests.helpers import step
from tests.steering.test_start import RUN_KEYS
from tests.store.support import RUN, acquire, journal_lines, ledger_lines

TOKEN = "--token", 1
REVISION_KEYS = {"name", "digest", "contentDigest", "predecessor", "oid", "run"}
OVERLAY = '# mine\ngeneration = 2\n[steps.work]\nrun = "false"\n'


def refusal(project, *args):
    done = project.foundry(*args, "--json", status=None)
    error = json.loads(done.stdout)["error"]
    assert error["message"] and error["hint"]
    return error["code"], done.returncode


@pytest.mark.slow
def test_create_takes_a_plan_however_it_was_saved(project):
    project.write({"a.json": '{"to": "Zürich"}', "b.json": '\ufeff{\r\n"to": "Z\\u00fcrich"}\r\n'})
    project.write(
        {"c.json": '{"to": "Bern"}', "d.json": "{'to': 1}", "e.json": "[" * 99 + "]" * 99}
    )
    create = "create", "A job", "--id", RUN, "--plan"
    run = project.json(*create, "a.json")
    assert run.keys() >= RUN_KEYS and run["status"] == "sealed"
    assert project.json(*create, "b.json") == run
    assert project.json("plan")["custom"] == {"to": "Zürich"}
    assert refusal(project, *create, "c.json") == ("RUN_EXISTS", 2)
    assert refusal(project, *create, "d.json") == ("USAGE", 2)
    assert refusal(project, *create, "e.json") == ("LIMIT_EXCEEDED", 2)


@pytest.mark.slow
def test_lease(project, runs):
    lease = project.json("lease", "acquire", RUN, "--ttl", "1h")
    assert lease.keys() == {"token", "expiresAt"}
    assert refusal(project, "lease", "acquire", RUN) == ("LEASE_HELD", 4)
    renewed = project.json("lease", "renew", RUN, *TOKEN, "--ttl", "2h")
    assert renewed["token"] == 1 and renewed["expiresAt"] > lease["expiresAt"]
    assert journal_lines(runs) == ledger_lines(runs)
    assert project.foundry("lease", "acquire", RUN, "--takeover").stdout == "2\n"
    assert refusal(project, "lease", "release", RUN, *TOKEN) == ("FENCED", 4)
    assert project.json("lease", "release", RUN, "--token", 2)["lease"] is None
    assert refusal(project, "lease", "acquire", RUN, "--ttl", "0s") == ("USAGE", 2)


@pytest.mark.slow
def test_effect(project, runs):
    acquire(runs)
    project.write({"unix": "ok ✓\n", "windows": "\ufeffok ✓\r\n", "other": "no", "binary": b"\xff"})
    reserve = "effect", "reserve", RUN, "charge", *TOKEN
    complete = "effect", "complete", RUN, "charge", *TOKEN, "--result-file"
    assert refusal(project, *complete, "unix") == ("NOT_FOUND", 2)
    answer = {"key": "charge", "state": "reserved", "resultDigest": None, "result": None}
    assert project.json(*reserve) == answer
    assert refusal(project, *reserve) == ("EFFECT_IN_DOUBT", 4)
    assert refusal(project, "finish", RUN, *TOKEN) == ("EFFECT_IN_DOUBT", 4)
    assert refusal(project, *complete, "binary") == ("USAGE", 2)
    assert refusal(project, *complete, "/dev/zero") == ("LIMIT_EXCEEDED", 2)
    answer |= {"state": "completed", "result": "ok ✓\n"}
    answer["resultDigest"] = digest_of("ok ✓\n".encode())
    assert project.json(*complete, "unix") == answer
    assert journal_lines(runs) == ledger_lines(runs)
    assert project.json(*complete, "windows") == project.json(*reserve) == answer
    assert refusal(project, *complete, "other") == ("EFFECT_COMPLETION_CONFLICT", 4)
    assert refusal(project, *reserve, "--request", "other") == ("EFFECT_REQUEST_CONFLICT", 4)


@pytest.mark.slow
def test_record_ref_publish_and_finish_may_be_repeated_after_the_end(project, runs):
    acquire(runs)
    head = project.git("rev-parse", "HEAD")
    calls = [
        ["record", RUN, "x.rows", "--data", '{"count": 2}'],
        ["ref", "update", RUN, "refs/tags/v1", "HEAD", "--expect", "none"],
        ["artifact", "publish", "report", "app.txt", "--expect", "none", "--run", RUN],
    ]
    event, moved, revision = answers = [project.json(*call, *TOKEN) for call in calls]
    assert event == {"seq": 4, "type": "x.rows", "digest": runs.ledger.event(RUN, 4).digest}
    assert moved == {"ref": "refs/tags/v1", "oid": head, "expected": None}
    assert revision["run"] == RUN
    assert refusal(project, "record", RUN, "run.finished", *TOKEN) == ("USAGE", 2)
    taken = "ref", "update", RUN, "refs/heads/main", head, "--expect", "none"
    assert refusal(project, *taken, *TOKEN) == ("REF_CONFLICT", 4)
    finished = project.json("finish", RUN, *TOKEN)
    assert (finished["status"], finished["lease"]) == ("succeeded", None)
    assert project.json("finish", RUN, *TOKEN) == finished
    assert refusal(project, "finish", RUN, *TOKEN, "--failed") == ("USAGE", 2)
    acquire(runs)
    assert [project.json(*call, "--token", 2) for call in calls] == answers


def test_a_token_cannot_complete_a_profiles_steps(project, store):
    project.profile(step("release", "effect", run="true"))
    store.seal("Release", run_id="release")
    project.foundry("lease", "acquire", "release")
    assert refusal(project, "effect", "reserve", "release", "release", *TOKEN) == ("USAGE", 2)
    assert refusal(project, "finish", "release", *TOKEN) == ("USAGE", 2)


@pytest.mark.slow
def test_artifact(project):
    project.write({"one": b"\0\xff\r\n", "two": "two"})
    publish = "artifact", "publish", "report"
    first = project.json(*publish, "one", "--expect", "none")
    assert first.keys() >= REVISION_KEYS and (first["predecessor"], first["run"]) == (None, None)
    assert refusal(project, *publish, "two", "--expect", "none") == ("ARTIFACT_CONFLICT", 4)
    assert refusal(project, *publish, "two", "--expect", "none", *TOKEN) == ("USAGE", 2)
    second = project.json(*publish, "two", "--expect", first["digest"])
    assert project.json("artifact", "history", "report") == [second, first]
    assert project.foundry("artifact", "get", "report").stdout == "two"
    old = "--revision", first["digest"][7:15]
    assert project.json("artifact", "get", "report", *old, "-o", "out") == first
    assert (project.path / "out").read_bytes() == b"\0\xff\r\n"
    assert refusal(project, "artifact", "history", "other") == ("NOT_FOUND", 2)


@pytest.mark.slow
def test_overlay(project):
    head = project.profile(step("work", "work", run="true"))
    project.write({"o.toml": OVERLAY, "bad.toml": "generation = 2\ncolour = 1\n"})
    save = "overlay", "save", "mine"
    assert refusal(project, *save, "bad.toml", "--expect", "none") == ("CONFIG_INVALID", 2)
    saved = project.json(*save, "o.toml", "--expect", "none")
    assert refusal(project, *save, "o.toml", "--expect", "none") == ("OVERLAY_CONFLICT", 4)
    assert project.json("overlay", "history", "mine") == [saved]
    assert project.json("overlay", "show", "mine") == saved | {"text": OVERLAY}
    pinned = project.json("overlay", "pin", "o.toml")
    assert pinned == {"file": "o.toml", "generation": 1, "baselineRef": head}
    assert head in (project.path / "o.toml").read_text()
    assert project.json("overlay", "upgrade", "o.toml")["generation"] == 2
    assert (project.path / "o.toml").read_text() == OVERLAY


@pytest.mark.slow
def test_the_resolve_command_in_a_hint_works_while_the_lease_is_held(project, runs):
    token = "--token", project.json("lease", "acquire", RUN, "--ttl", "1h")["token"]
    reserve = "effect", "reserve", RUN, "charge", *token
    project.foundry(*reserve)
    retry = project.error(*reserve)["hint"].rpartition("git foundry ")[2]

    assert project.json(*retry.split())["inDoubt"] == []
