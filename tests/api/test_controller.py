import errno
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from foundry_git import Done, NotDone, Store
from foundry_git.api import controller as controller_module
from foundry_git.base import failpoints
from foundry_git.sharing.open_run import open_run
from tests.helpers import TIMEOUT_S, Project
from tests.store.support import RUN, ledger_lines, refused

# One interpreter forks for each try, which spares its start-up.
FORKING = """
    from pathlib import Path
    from foundry_git.base import failpoints

    def charge_card():
        failpoints.reach("card.before")
        with open("charges", "a") as file:
            file.write("x")
        failpoints.reach("card.charged")
        return {"receipt": 7}

    def program():
        with Store.open(".") as store:
            run = store.create_run("Nightly import", run_id="import-42")
            with store.control(run.id) as controller:
                assert controller.effect("charge", charge_card) == {"receipt": 7}
                controller.publish("report", Path("app.txt"), expected=None)
                controller.update_ref("refs/tags/imported", "HEAD", expected=None)
                controller.finish()

    while True:
        folder, count = hear()
        if os.fork() == 0:
            os.chdir(folder)
            failpoints._setting = ["*", str(count), "kill"]
            try:
                program()
            except FoundryError as error:
                os._exit(error.exit_status)
            os._exit(0)
        say(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def never():
    raise AssertionError("it was called")


def fail():
    raise ConnectionError("password=hunter2")


@pytest.mark.slow
def test_a_program_can_be_run_again_after_a_kill_at_any_write(project, spawn, tmp_path):
    runner, doubts = spawn(FORKING), 0

    def run(copy, kill_at=0):
        runner.tell([str(copy.path), kill_at])
        return runner.hear()

    for count in range(1, 200):
        copy = Project(shutil.copytree(project.path, tmp_path / str(count)))
        if (status := run(copy, count)) == 0:
            break
        assert status == -signal.SIGKILL
        if (status := run(copy)) == 4:
            doubts += 1
            assert copy.json("status")["inDoubt"] == ["charge"]
            copy.write({"receipt": '{"receipt": 7}'})
            charged = (copy.path / "charges").exists()
            how = ["--done", "--result-file", "receipt"] if charged else ["--retry"]
            copy.foundry("resolve", "import-42", "charge", *how)
            status = run(copy)
        assert status == 0, count
        assert (copy.path / "charges").read_text() == "x"
        with Store.open(copy.path) as store:
            assert store.get_run("import-42").status == "succeeded"
            assert [revision.run for revision in store.artifact_history("report")] == ["import-42"]
        copy.git("fsck", "--strict", "imported")
    assert 30 < count < 199
    assert 2 <= doubts <= 4  # only between the reservation and the completion


def test_a_finished_run_only_replays(store, runs, project):
    def program(controller, function):
        found = controller.effect("charge", function, request={"cents": 5})
        controller.record("x.note", [1])
        revision = controller.publish("report", project.path / "app.txt", expected=None)
        controller.update_ref("refs/tags/v1", "HEAD", expected=None)
        controller.complete("charge", found)
        controller.finish()
        return found, revision

    with store.control(RUN) as controller:
        first = program(controller, lambda: ("a", 1))
    before = ledger_lines(runs)
    with store.control(RUN) as controller:
        assert program(controller, never) == first == (["a", 1], first[1])
        project.write({"app.txt": "changed"})
        for code, call in (
            ("USAGE", lambda: controller.effect("new", never)),
            ("USAGE", lambda: controller.record("x.note", [2])),
            ("USAGE", lambda: controller.finish(failed=True)),
            ("EFFECT_REQUEST_CONFLICT", lambda: controller.effect("charge", never)),
            ("EFFECT_COMPLETION_CONFLICT", lambda: controller.complete("charge", 2)),
            ("ARTIFACT_CONFLICT", lambda: program(controller, never)),
        ):
            with refused(code):
                call()
    assert ledger_lines(runs) == before


def test_a_run_that_ends_while_the_lease_is_being_taken_only_replays(store, runs):
    stale = open_run(runs, RUN, None)
    with store.control(RUN) as controller:
        controller.record("x.note")
        controller.finish()
    with controller_module.Control(
        lambda: stale, takeover=False, ttl_s=None, batch=True
    ) as controller:
        controller.record("x.note")
        assert store.get_run(RUN).lease is None


def test_an_exception_passes_through_and_leaves_the_run_interrupted(store, runs):
    with pytest.raises(ConnectionError), store.control(RUN) as controller:
        controller.effect("charge", fail)
    run = store.get_run(RUN)
    assert (run.status, run.lease, run.in_doubt) == ("interrupted", None, ("charge",))
    assert b"hunter2" not in b"".join(ledger_lines(runs))
    with refused("EFFECT_IN_DOUBT", "raised ConnectionError"), store.control(RUN) as controller:
        controller.effect("charge", never)
    assert store.get_run(RUN).status == "blocked"


def test_probes_and_idempotence_settle_a_doubt(store):
    with store.control(RUN) as controller:
        for key in ("done", "not done", "idempotent"):
            with pytest.raises(ConnectionError):
                controller.effect(key, fail)
        with refused("EFFECT_IN_DOUBT", "could not tell"):
            controller.effect("done", never, probe=lambda: None)
        with refused("USAGE", "returned a bool"):
            controller.effect("done", never, probe=lambda: True)
        with pytest.raises(ConnectionError):
            controller.effect("done", never, probe=fail)
        with refused("EFFECT_IN_DOUBT"):
            controller.finish()
        assert controller.effect("done", never, probe=lambda: Done(1)) == 1
        assert controller.effect("not done", lambda: 2, probe=NotDone) == 2
        assert controller.effect("idempotent", lambda: 3, idempotent=True) == 3
        assert controller.effect("found at once", never, probe=Done) is None
        controller.finish()


def test_reserve_and_complete_work_apart(store):
    with store.control(RUN) as controller:
        assert controller.reserve("charge") is None
        controller.complete("charge")
        assert controller.reserve("charge") == Done(None)
    with refused("FENCED"):
        controller.reserve("after the block")


def test_a_slip_in_the_call_reserves_nothing(store):
    async def coroutine():
        pass

    with store.control(RUN) as controller:
        for key, function in (("k", "a result"), ("k", coroutine), ("", never), (7, never)):
            with refused("USAGE"):
                controller.effect(key, function)
        with refused("USAGE"):
            controller.effect("k", never, request=object())
        controller.finish()


def test_a_result_that_cannot_be_stored_is_not_made_again(store):
    with store.control(RUN) as controller:
        with refused("USAGE", "not JSON"):
            controller.effect("charge", object)
        with refused("EFFECT_IN_DOUBT", "could not be stored"):
            controller.effect("charge", never)


def test_threads_share_a_controller_and_each_key_acts_once(store, runs):
    acted = []
    with store.control(RUN) as controller, ThreadPoolExecutor(8) as pool:

        def work(key):
            return controller.effect(key, lambda: acted.append(key) or key, probe=NotDone)

        keys = [str(number // 4) for number in range(600)]
        assert list(pool.map(work, keys)) == keys
    assert sorted(acted) == sorted(set(keys))
    assert not runs.verified(RUN).head.reserved


def test_a_thread_that_outlives_the_block_is_not_taken_for_gone(store):
    started, go_on = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with store.control(RUN) as first:
            slow = pool.submit(first.effect, "charge", lambda: started.set() or go_on.wait())
            assert started.wait(TIMEOUT_S)
        try:
            with store.control(RUN) as second, refused("EFFECT_IN_DOUBT", "still be running"):
                second.effect("charge", never, probe=NotDone)
        finally:
            go_on.set()
        assert slow.exception().code == "FENCED"


def test_a_publication_cut_short_is_settled_when_the_file_comes_out_differently(
    store, project, spawn
):
    program = """
        with Store.open() as store, store.control("job") as controller:
            controller.publish("report", "app.txt", expected=None)
    """
    assert spawn(program, env={failpoints.VARIABLE: "ref.before:2:kill"}).wait() == -9
    assert len(store.get_run(RUN).in_doubt) == 1
    project.write({"app.txt": "different"})
    with store.control(RUN) as controller:
        revision = controller.publish("report", project.path / "app.txt", expected=None)
        controller.finish()
    assert store.artifact_history("report") == [revision]


@pytest.mark.slow
def test_a_full_disk_at_any_write_is_a_foundry_error(store, project, monkeypatch):
    def reach(name):
        points.append(name)
        if len(points) == count:
            raise OSError(errno.ENOSPC, "No space left on device")

    def program(run_id):
        with store.control(store.create_run("Full", run_id=run_id).id, batch=False) as controller:
            controller.effect("charge", lambda: 1, idempotent=True)
            controller.record("x.note")
            controller.publish(run_id, project.path / "app.txt", expected=None)
            controller.finish()

    monkeypatch.setattr(failpoints, "reach", reach)
    points, count = [], 0
    program("whole")
    for count in range(1, len(points), 3):
        points.clear()
        with refused("STORE_IO", "No space"):
            program(f"run-{count}")
        program(f"run-{count}")


def test_finishing_after_the_block_is_refused_and_not_ignored(project, runs):
    with Store.open(project.path) as store:
        with store.control(RUN) as controller:
            pass
        with refused("FENCED"):
            controller.finish()
