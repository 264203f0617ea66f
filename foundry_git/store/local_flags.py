"""The names of flags: what only this clone knows about a run. Losing one means checking again."""

#: The run was imported from a journal that ends inside a batching lease, so effects may be missing.
#: The value names that lease's holder.
SUSPECT = "suspect"
#: Set for the plan that was sealed here, or that the user named with --trust-plan.
TRUSTED_PLAN = "trusted-plan"
#: Set as the run leaves the ledger for good, so that nothing puts its id back.
REMOVED = "archived"
#: On the run "": every journal in the repository has been offered to this ledger.
IMPORTED = "imported"
#: On the run "", followed by a run's id: the format in which that run was found, if too new.
TOO_NEW = "too-new "
