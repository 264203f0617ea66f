import os
import pickle
import subprocess
import sys

import pytest

import foundry_git
from foundry_git import FoundryError, Store
from tests.helpers import step
from tests.store.support import RUN, refused


def test_creating_a_run_again_carries_on_only_with_the_same_inputs(store, project):
    run = store.create_run("Import", run_id="import", plan={"a": 1, "b": [2]})
    project.commit({"app.txt": "later"})
    assert store.create_run("Import\r\n", run_id="import", plan={"b": [2], "a": 1}) == run
    for story, plan in (("Export", {"a": 1, "b": [2]}), ("Import", {"a": True, "b": [2]})):
        with refused("RUN_EXISTS"):
            store.create_run(story, run_id="import", plan=plan)
    assert [found.id for found in store.list_runs()] == ["import", RUN]


def test_a_profile_is_sealed_and_resumed_but_never_controlled(store, project):
    project.profile(step("test", "test", run="true"))
    run = store.seal("Check")
    with refused("USAGE", "only resume"), store.control(run.id):
        pass
    assert store.resume(run.id).status == "succeeded"
    with refused("USAGE"):
        store.resume(RUN)


def test_wrong_input_is_a_foundry_error_with_a_hint(store, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for code, call in (
        ("USAGE", lambda: Store.open(tmp_path)),
        ("NOT_FOUND", lambda: Store.open(tmp_path / "nowhere")),
        ("USAGE", lambda: store.create_run("")),
        ("USAGE", lambda: store.create_run("\ud800")),
        ("USAGE", lambda: store.create_run("A job", run_id=42)),
        ("NOT_FOUND", lambda: store.control("jab")),
        ("NOT_FOUND", lambda: store.events("jab")),
        ("USAGE", lambda: store.control(RUN, ttl_s=float("nan"))),
        ("USAGE", lambda: store.publish_artifact("../x", tmp_path, expected=None)),
        ("USAGE", lambda: store.publish_artifact("x", tmp_path / "pipe", expected=None)),
        ("USAGE", lambda: store.publish_artifact("x", tmp_path / "pipe", expected="abc")),
        ("USAGE", lambda: store.publish_artifact("x", "a\0b", expected=None)),
        ("NOT_FOUND", lambda: store.get_artifact("x", tmp_path / "out")),
    ):
        with pytest.raises(FoundryError) as caught:
            call()
        error = pickle.loads(pickle.dumps(caught.value))  # as a worker process would return it
        assert (error.code, bool(error.hint)) == (code, True)


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, foundry_git; print({'pygit2', 'apsw', 'click'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"
    assert all(getattr(foundry_git, name).__name__ == name for name in dir(foundry_git))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")
def test_limits_hold_under_a_memory_cap(runs, project, spawn):
    for name, size_bytes in (("large", 160 << 20), ("too-large", 2 << 30)):
        with (project.path / name).open("wb") as file:
            file.truncate(size_bytes)
    child = spawn("""
        import resource
        resource.setrlimit(resource.RLIMIT_DATA, (128 << 20, 128 << 20))
        wide = [0] * 1000
        for _ in range(10):
            wide = [wide] * 1000
        deep = []
        for _ in range(100_000):
            deep = [deep]
        with Store.open() as store, store.control("job") as controller:
            for call in (
                lambda: controller.record("x.wide", wide),
                lambda: controller.record("x.deep", deep),
                lambda: controller.record("x.long", ["a" * 500_000] * 500_000),
                lambda: store.create_run("A job", plan=wide),
                lambda: controller.publish("big", "too-large", expected=None),
            ):
                try:
                    say(call())
                except FoundryError as error:
                    say(error.code)
            controller.record("x.largest", "a" * (2**20 - 2))
            controller.publish("big", "large", expected=None)
            say(store.get_artifact("big", os.devnull).size_bytes)
    """)
    assert [child.hear() for _ in range(6)] == ["LIMIT_EXCEEDED"] * 5 + [160 << 20]
    assert child.wait() == 0


@pytest.mark.parametrize("bad", ["a\0b", "\ud800"])
def test_a_name_that_no_command_line_could_hold_is_a_wrong_call(store, project, bad):
    project.profile(step("test", "test", run="true"))
    for call in (
        lambda: Store.open(bad),
        lambda: store.seal("Check", base=bad),
        lambda: store.seal("Check", overlay=project.path / bad),
        lambda: store.seal("Check", source=bad),
        lambda: store.seal(bad),
        lambda: store.verify(bad),
        lambda: store.get_run(RUN, remote=bad),
        lambda: store.resume(RUN, trust=[bad]),
        lambda: store.get_artifact("a", path=bad),
        lambda: store.publish_artifact("a", bad, expected=None),
    ):
        with refused("USAGE"):
            call()


def test_a_keyword_of_another_method_is_a_type_error(store):
    for call in (
        lambda: store.seal("Check", parent=RUN),
        lambda: store.resume_all(takeover=True),
        lambda: store.get_run(RUN, archived_too=False),
    ):
        with pytest.raises(TypeError, match="unexpected keyword"):
            call()
