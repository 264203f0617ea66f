"""A process may fork with a store open. No write is lost, and the lease stays with the parent."""

import pytest

from tests.store.support import RUN

pytestmark = pytest.mark.slow

WORKER = """
    parent = Store.open()
    parent.list_runs()
    (opened, is_open), (closed, is_closed) = os.pipe(), os.pipe()
    if os.fork() == 0:
        store = {store}
        store.list_runs()
        os.write(is_open, b".")
        os.read(closed, 1)
        with store.control("job") as controller:
            controller.effect("charge", lambda: "receipt")
            os._exit(9)
    os.read(opened, 1)
    parent.close()
    os.write(is_closed, b".")
    say(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize("which", ["parent", "Store.open()"])
def test_a_workers_write_outlives_its_parents_close(runs, store, spawn, which):
    runs.close()
    assert spawn(WORKER.format(store=which)).hear() == 9
    with store.control(RUN) as controller:
        assert controller.effect("charge", lambda: "again") == "receipt"


def test_a_pool_shares_a_store_that_a_thread_is_using(kind, project, spawn):
    program = """
        import multiprocessing, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        store, stop = Store.open(), threading.Event()
        store.create_run("Busy", run_id="busy")
        def busy():
            with store.control("busy", batch=False) as controller:
                while not stop.is_set():
                    controller.effect(os.urandom(8).hex(), lambda: 1)
        def job(number):
            return store.once(f"key {number}", lambda: number)
        thread = threading.Thread(target=busy, daemon=True)
        thread.start()
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            done = pool.map_async(job, range(4), 1).get(100)
        stop.set()
        thread.join()
        say([done, [store.once(f"key {n}", lambda: -1) for n in range(4)], store.fsck().problems])
    """
    assert spawn(program).hear() == [[0, 1, 2, 3], [0, 1, 2, 3], []]


def test_a_fork_can_neither_use_nor_release_its_parents_lease(runs, spawn):
    program = """
        with Store.open() as store, store.control("job") as controller:
            if os.fork() == 0:
                try:
                    controller.effect("charge", lambda: say("ran"))
                except FoundryError as error:
                    say(error.code)
                sys.exit()
            os.wait()
            say(controller.effect("charge", lambda: "receipt"))
    """
    child = spawn(program)
    assert child.hear() == "USAGE"
    assert child.hear() == "receipt"
