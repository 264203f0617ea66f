import os
import sys
import time

from foundry_git import Store

AT_ONCE = 32
mode, count = sys.argv[1], int(sys.argv[2])


def nothing():
    assert mode != "recover", "a replay must not repeat an effect"


def work(store, run_id, effects):
    with store.control(store.create_run("Benchmark", run_id=run_id).id) as controller:
        for number in range(effects):
            controller.effect(f"effect-{number}", nothing, idempotent=mode == "idempotent")
        if mode == "crash":
            os._exit(9)
        controller.finish()


async def work_at_once(store):
    async def nothing():
        pass

    async with store.control(store.create_run("Benchmark", run_id="bench").id) as controller:
        for first in range(0, count, AT_ONCE):
            numbers = range(first, min(first + AT_ONCE, count))
            await asyncio.gather(
                *(controller.effect_async(f"effect-{n}", nothing) for n in numbers)
            )
        await asyncio.to_thread(controller.finish)


if mode == "async":
    import asyncio

with Store.open(".") as store:
    if mode == "fill":
        for number in range(count):
            work(store, f"run-{number}", 1)
    else:
        if mode in ("effects", "idempotent", "async"):
            store.create_run("Make the ledger, as the peers' set-up does")
        start = time.perf_counter()
        if mode == "async":
            asyncio.run(work_at_once(store))
        else:
            work(store, "bench", count)
        print(time.perf_counter() - start)
