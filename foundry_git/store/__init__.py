"""The run store. A *run* is a list of events, and its state is computed from them.

The events are kept twice. The *ledger*, a SQLite file, is the commit point. The *journal*, a chain
of Git commits, is a copy that can travel and outlive the ledger. The store knows nothing of what a
plan means: a layer above says that, by a subclass of `fold.Fold`. The ledger and its lock files are
in *Foundry Home*, by default `.git/foundry`. A run may have an *arbiter*, such as a Git server,
that must accept its journal before outside work starts; the first writer to reach it wins.

Read it in this order:

    state, events       what a run is, and what may happen to it
    fold                the one function that accepts or refuses an event, and a stale token
    ledger, database    the commit point
    journal, locations  the copy in Git, and the names of its refs
    reconcile           flushing to the journal, and mending one copy from the other
    runs                sealing and finding a run
    leases, writer      who may write: tokens, fencing, and proof of death
    effects, witness    outside work that is never repeated on a guess
    revisions           named files, published by compare-and-set
"""
