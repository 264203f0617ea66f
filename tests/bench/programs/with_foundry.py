import os
import sys
import time

from foundry_git import Store

mode, count = sys.argv[1], int(sys.argv[2])


def nothing():
    assert mode != "recover", "a replay must not repeat an effect"


def work(store, run_id, effects):
    with store.control(store.create_run("Benchmark", run_id=run_id).id) as controller:
        for number in range(effects):
            controller.effect(f"effect-{number}", nothing)
        if mode == "crash":
            os._exit(9)
        controller.finish()


with Store.open(".") as store:
    if mode == "fill":
        for number in range(count):
            work(store, f"run-{number}", 1)
    else:
        if mode == "effects":
            store.create_run("Make the ledger, as the peers' set-up does")
        start = time.perf_counter()
        work(store, "bench", count)
        print(time.perf_counter() - start)
