"""Whole stories, in every kind of repository that `git init` makes."""

import pytest

from foundry_git import Store
from tests import repository_kinds
from tests.cli import test_docs
from tests.helpers import step
from tests.lineage.support import World
from tests.outside_programs import needs

STEPS = (
    step("implement", "work", run='echo "$GIT_FOUNDRY_RUN" > "$GIT_FOUNDRY_RUN.txt"'),
    step("test", "test", run='test -s "$GIT_FOUNDRY_RUN.txt"'),
    step("review", "checkpoint", carry=True),
    step("land", "land", runner="ci"),
    step("release", "effect", runner="ci", run='echo "$GIT_FOUNDRY_RUN" >> "$WORLD/released"'),
)


@pytest.mark.slow
@pytest.mark.parametrize("kind", repository_kinds.KINDS[1:], indirect=True)
def test_a_laptop_a_hooked_server_and_a_shallow_ci_clone_land_a_queue(kind, tmp_path, world):
    laptop = World.create(tmp_path / "laptop")
    laptop.profile(*STEPS, isolation="private", verify={"require": "all"})
    laptop.git("init", "-q", "--bare", laptop.server.path)
    laptop.git("remote", "add", "origin", laptop.server.path)
    laptop.accepted("main")
    laptop.foundry("hooks", "install")
    laptop.server.git("--git-dir=.", "foundry", "hooks", "install", "--server")
    for run in ("one", "two"):
        laptop.ask(run, "--remote", "origin")
        laptop.approve(run)
    laptop.git("gc", "-q", "--prune=now")

    ci = laptop.clone("ci", "--depth=1")
    ci.git("checkout", "-q", "--detach")
    ci.foundry("land", "--remote", "origin", "--runner", "ci", "--runner", "default")
    assert (world / "released").read_text() == "one\ntwo\n"
    laptop.server.git("gc", "-q", "--prune=now")

    laptop.git("pull", "-q", "--ff-only", "origin", "main")
    with Store.open(laptop.clone("auditor").path) as store:
        verdicts = store.verify("main~2..main", remote="origin").commits
        assert [one.verdict for one in verdicts] == ["verified"] * 2
        subject = store.attest("two", remote="origin")["subject"][0]
        assert subject["digest"] == {"gitCommit": laptop.oid("main")}
        assert store.fsck().problems == []
    laptop.commit({"app.txt": "no run made this\n"})
    laptop.refused("main", saying="no run")
    for repository in (laptop, laptop.server):
        repository.git("fsck", "--strict", "--no-dangling")


@pytest.mark.slow
@needs("make")
@pytest.mark.parametrize("kind", ["reftable-sha256"], indirect=True)
def test_the_first_story_runs_as_it_is_written(kind, project, tmp_path, monkeypatch):
    formats = project.git("rev-parse", "--show-ref-format", "--show-object-format")
    assert formats.split() == ["reftable", "sha256"]
    test_docs.test_run_a_story(project, tmp_path, monkeypatch)
