"""`fill N` copies the events of the finished run "model" to N new runs, with their journals.

`time` prints the median seconds of `Store.inbox`.
"""

import os
import statistics
import sys
import timeit
from itertools import groupby

import pygit2
from msgspec.structs import replace

from foundry_git import Store
from foundry_git.git.repo import Repo
from foundry_git.plan.fold import FOLD
from foundry_git.runs.runs import Runs
from foundry_git.store.reconcile import flush_journal
from foundry_git.store.runs import new_nonce


def fill(count):
    runs = Runs(Repo())
    runs.verified("model")
    # This store need not survive a power cut. Opening the repository has switched the syncs on.
    pygit2.settings.enable_fsync_gitdir(False)
    os.fsync = lambda _: None
    ledger = runs.ledger
    ledger.database.rows("PRAGMA synchronous = OFF")
    sealed, base, *later = [event for event, _ in FOLD.history("model", ledger.lines("model"))]
    for number in range(count):
        first = replace(sealed.fact, id=f"run-{number}", nonce=new_nonce())
        ledger.create([first, base.fact], flags={})
        for token, events in groupby(later, lambda event: event.token):
            facts = [event.fact for event in events]
            ledger.append(first.id, facts, token=token, guard=lambda _: None)
        flush_journal(runs.repo, ledger, first.id)
    runs.close()


if sys.argv[1] == "fill":
    fill(int(sys.argv[2]))
else:
    with Store.open() as store:
        print(statistics.median(timeit.repeat(store.inbox, number=1, repeat=200)))
