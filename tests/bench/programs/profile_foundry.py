"""Print, as JSON, how long effects or a run spend in SQLite, in Git and in commands.

A timer around each of a few functions costs little, where `cProfile` would double Python's share.
"""

import json
import os
import sys
import time
from collections import Counter

mode, spent, is_timing = sys.argv[1], Counter(), False
start = time.perf_counter()


def timed(owner, name, part):
    """Count the time in that function, unless another timed one has called it."""
    function = getattr(owner, name)

    def call(*args, **keys):
        global is_timing
        if is_timing:
            return function(*args, **keys)
        is_timing, began = True, time.perf_counter()
        try:
            return function(*args, **keys)
        finally:
            is_timing = False
            spent[part if isinstance(part, str) else part(*args)] += time.perf_counter() - began

    setattr(owner, name, call)


def time_the_store():
    from foundry_git.git.command import Git
    from foundry_git.git.libgit2_back_end import Libgit2BackEnd
    from foundry_git.store.database import Database

    def statement(database, sql, *_):
        return "Synced commits" if sql == "COMMIT" and database._is_syncing else "Other SQL"

    def process(git, args, _):
        return f"`git {args[0]}`" if args[0] in ("add", "write-tree") else "Other `git` processes"

    timed(Database, "rows", statement)
    timed(Git, "_run", process)
    for owner, name in (Libgit2BackEnd, "write"), (Libgit2BackEnd, "move_ref"), (os, "fsync"):
        timed(owner, name, "Synced objects and refs")


def report(*_):
    spent["Python, and unsynced files"] = time.perf_counter() - start - spent.total()
    print(json.dumps(spent), flush=True)
    leave(0)


leave, os._exit = os._exit, report
if mode == "steps":
    import foundry_git.cli.commands.run
    import foundry_git.engine.steps.work  # noqa: F401
    from foundry_git.cli.main import main
    from foundry_git.engine.supervisor_client import Supervisors

    time_the_store()
    timed(Supervisors, "run", "The steps' commands")
    spent["Imports"] = time.perf_counter() - start
    sys.argv[1:] = ["run", "x"]
    main()

from foundry_git import Store  # noqa: E402

time_the_store()
with Store.open(".") as store:
    store.create_run("Make the ledger, as the peers' set-up does")
    spent.clear()
    start = time.perf_counter()
    with store.control(store.create_run("Benchmark").id) as controller:
        for number in range(int(sys.argv[2])):
            controller.effect(f"effect-{number}", lambda: None, idempotent=mode == "idempotent")
        controller.finish()
    report()
