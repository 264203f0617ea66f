"""The names of flags: what only this clone knows about a run. Losing one means checking again."""

from foundry_git.model.ids import Digest, Oid

#: "<seq> <oid>" of the last journal commit that the deciding remote is known to have.
ACCEPTED = "accepted"
#: The holder of a batching lease inside which an import ended, so that effects may be missing.
SUSPECT = "suspect"
#: Set for the plan that was sealed here, or that the user named with --trust-plan.
TRUSTED_PLAN = "trusted-plan"
#: Set once no remote is to be asked for the run's id: it was made up, is --local, or was free.
OWN_ID = "own-id"
#: The folder that `checkout` last made for the run.
CHECKOUT = "checkout"
#: A pinned commit, on the candidate of that time, of what a failed work step had written.
UNFINISHED = "unfinished"
#: Set as the run leaves the ledger for an archive, so that nothing puts its id back.
ARCHIVED = "archived"
#: On the run "": every journal in the repository has been offered to this ledger.
IMPORTED = "imported"
#: On the run "", followed by a run's id: the format in which that run was found, if too new.
TOO_NEW = "too-new "


def trusted_base(plan_digest: Digest, base: Oid) -> str:
    """Set once this clone has chosen that base itself, or has found it on a trusted branch."""
    return f"trusted-base {plan_digest} {base}"
