"""The run store: ledger, journal, leases, effects, revisions and sharing."""
