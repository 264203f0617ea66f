import asyncio
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

from dbos import DBOS, SetWorkflowID

AT_ONCE = 32
mode, count = sys.argv[1], int(sys.argv[2])

with closing(sqlite3.connect("dbos.sqlite")) as connection:
    connection.execute("PRAGMA journal_mode = WAL")  # twice as fast as its default, and as durable
DBOS(
    config={
        "name": "bench",
        "system_database_url": "sqlite:///dbos.sqlite",
        "log_level": "ERROR",
        "enable_otlp": False,
    }
)


@DBOS.step()
def step(number):
    assert mode != "recover", "a replay must not repeat a step"
    if mode == "shell":
        subprocess.run(f"echo {number} > f{number}", shell=True, check=True)


@DBOS.workflow()
def work(steps):
    for number in range(steps):
        step(number)
    if mode == "crash":
        os._exit(9)


@DBOS.step()
async def async_step(number):
    pass


@DBOS.workflow()
async def work_at_once(steps):
    for first in range(0, steps, AT_ONCE):
        await asyncio.gather(*map(async_step, range(first, min(first + AT_ONCE, steps))))


async def time_at_once():
    start = time.perf_counter()
    await work_at_once(count)
    print(time.perf_counter() - start, flush=True)
    os._exit(0)


DBOS.launch()
if mode == "fill":
    for _ in range(count):
        work(1)
elif mode == "async":
    asyncio.run(time_at_once())
elif mode == "recover":
    DBOS.retrieve_workflow("bench").get_result(polling_interval_sec=0.01)
else:
    start = time.perf_counter()
    with SetWorkflowID("bench"):
        work(count)
    print(time.perf_counter() - start, flush=True)
os._exit(0)  # its shutdown waits for background threads, which is not what is measured
