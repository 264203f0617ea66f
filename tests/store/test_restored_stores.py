"""A copied or restored store starts a guarded effect only on a probe's or a person's word."""

import asyncio
import shutil
import sys
from contextlib import suppress

import pytest

from foundry_git import Done, FoundryError, NotDone, Store
from tests.engine.support import REVIEW, effect, lines, work
from tests.helpers import Project
from tests.store.support import RUN, lose_ledger, refused
from tests.store.test_copies import shell

DEPLOY = effect('echo deploy >> "$WORLD/log"', name="deploy")
ANNOUNCE = effect('echo announce >> "$WORLD/log"', name="announce")
RESTORES = {
    "anew": "rm -rf project && cp -a backup project",
    "over the files": "chmod -R u+w project && cp -a backup/. project/",
    "refs alone": "rm -rf project && git clone -q --mirror backup project",
}


def do(path, key, **options):
    with Store.open(path) as store, store.control(RUN) as controller:
        return controller.effect(key, lambda: "ran", **options)


@pytest.fixture
def copy(runs, tmp_path):
    runs.close()
    shell("cp -a project copy", tmp_path)
    return tmp_path / "copy"


@pytest.mark.parametrize("how", RESTORES)
def test_a_restored_store_asks_once_for_the_run(runs, project, tmp_path, how):
    runs.close()
    shell("cp -a project backup", tmp_path)
    do(project.path, "first")
    shell(RESTORES[how], tmp_path)
    with Store.open(project.path) as store:
        for key in ("first", "second"):
            with refused("EFFECT_IN_DOUBT"):
                do(project.path, key)
            assert store.get_run(RUN).needs == "decision"
            store.resolve(RUN, key, done=key == "first")
        assert [do(project.path, key) for key in ("first", "second", "third")] == [
            None,
            "ran",
            "ran",
        ]
        assert store.fsck().problems == []


def test_a_move_a_lost_ledger_and_a_new_run_in_a_copy_ask_nothing(runs, project, copy, tmp_path):
    lose_ledger(runs)
    assert do(project.path.rename(tmp_path / "moved"), "charge") == "ran"
    with Store.open(copy) as store:
        assert store.once("new", lambda: "ran") == "ran"


def test_a_probes_answer_is_enough_for_its_own_effect(copy):
    assert do(copy, "found", probe=lambda: Done("earlier")) == "earlier"
    assert do(copy, "missing", probe=NotDone) == "ran"
    assert do(copy, "harmless", idempotent=True) == "ran"
    with refused("EFFECT_IN_DOUBT"):
        do(copy, "unknown", probe=lambda: None)


def test_one_word_frees_every_async_effect_that_was_held_back(copy):
    async def charge_all(store):
        async with store.control(RUN) as controller:
            calls = (controller.effect_async(key, lambda: "ran") for key in "abc")
            return await asyncio.gather(*calls, return_exceptions=True)

    with Store.open(copy) as store:
        assert [one.code for one in asyncio.run(charge_all(store))] == ["EFFECT_IN_DOUBT"] * 3
        store.resolve(RUN, "b", done=True, result="earlier")
        store.resolve(RUN, "a", done=False)
        assert asyncio.run(charge_all(store)) == ["ran", "earlier", "ran"]


def test_a_word_on_a_programs_own_doubt_is_no_word_on_the_copy(runs, store, tmp_path):
    with suppress(ZeroDivisionError), store.control(RUN) as controller:
        controller.effect("charge", lambda: 1 / 0)
    runs.close()
    shell("cp -a project copy", tmp_path)
    Project(tmp_path / "copy").foundry("resolve", RUN, "charge", "--retry")
    with refused("EFFECT_IN_DOUBT"):
        do(tmp_path / "copy", "other")


def test_a_ledger_that_went_back_inside_a_batch_is_noticed(runs, project, spawn):
    program = """
        with Store.open() as store, store.control("job") as controller:
            controller.effect("first", lambda: 1)
            store._runs.ledger.database.back_up("../backup")
            controller.effect("second", lambda: 2)
            os._exit(0)
    """
    runs.close()
    spawn(program).wait()
    for suffix in ("-wal", "-shm"):
        runs.ledger_path.with_name(runs.ledger_path.name + suffix).unlink()
    shutil.copyfile(project.path.parent / "backup", runs.ledger_path)
    assert do(project.path, "first") == 1
    with refused("EFFECT_IN_DOUBT"):
        do(project.path, "second")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a folder's age is not known")
def test_a_run_from_before_witnesses_is_a_copy_only_in_a_copy(runs, project, tmp_path):
    runs.close()
    shutil.rmtree(runs.repo.home / "witnesses")
    shell("cp -a project copy", tmp_path)
    assert do(project.path, "charge") == "ran"
    with refused("EFFECT_IN_DOUBT"):
        do(tmp_path / "copy", "charge")


def test_a_token_from_before_the_copy_reserves_nothing(runs, project, tmp_path):
    project.foundry("lease", "acquire", RUN)
    shell("cp -a project copy", tmp_path)
    copy, reserve = Project(tmp_path / "copy"), ("effect", "reserve", RUN, "charge", "--token", 1)
    assert copy.error(*reserve)["code"] == "EFFECT_IN_DOUBT"
    copy.foundry("resolve", RUN, "charge", "--retry", "--token", 1)
    assert copy.json(*reserve)["state"] == "reserved"


def test_a_key_of_once_that_was_open_is_asked_about(store, tmp_path):
    with suppress(ZeroDivisionError):
        store.once("mail", lambda: 1 / 0)
    run = store.list_runs()[0].id
    store.resolve(run, "once", done=False)
    store.close()
    shell("cp -a project copy", tmp_path)
    with Store.open(tmp_path / "copy") as copy:
        with pytest.raises(FoundryError) as raised:
            copy.once("mail", lambda: "ran")
        assert raised.value.code == "EFFECT_IN_DOUBT"
        copy.resolve(run, "once", done=False)
        assert copy.once("mail", lambda: "ran") == "ran"


@pytest.fixture
def waiting(project, world, tmp_path):
    """A copy of a project whose run `r` waits at its checkpoint."""
    project.profile(work(), REVIEW, DEPLOY, ANNOUNCE)
    project.add_origin()
    project.foundry("run", "Ship", "--id", "r", status=3)
    shell("cp -a project copy", tmp_path)
    return Project(tmp_path / "copy")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["as it is", "forked", "cancelled and forked", "shared"])
def test_a_plan_takes_its_doubt_along(waiting, world, tmp_path, way):
    project, run = waiting, "f" if "forked" in way else "r"
    if "cancelled" in way:
        project.foundry("cancel", "r")
    if "forked" in way:
        project.foundry("fork", "r", "--replace", "--id", run, status=3)
    project.approve(run)
    if way == "shared":
        project.foundry("share", run)
        project = Project(tmp_path / "origin.git").clone("ci")
    assert project.error("resume", run)["code"] == "EFFECT_IN_DOUBT"
    assert lines(world / "log") == []
    project.foundry("resolve", run, "deploy", "--retry")
    assert project.json("resume", run)["status"] == "succeeded"
    assert lines(world / "log") == ["deploy", "announce"]
    project.foundry("report", run, "--format", "markdown")
