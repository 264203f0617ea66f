"""The names of the ledger's flags that features set. The store has its own."""

from foundry_git.base.ids import Digest, Oid

#: "<seq> <oid>" of the last journal commit that the deciding remote is known to have.
ACCEPTED = "accepted"
#: Set once no remote is to be asked for the run's id: it was made up, is --local, or was free.
OWN_ID = "own-id"
#: The folder that `checkout` last made for the run.
CHECKOUT = "checkout"
#: A pinned commit, on the candidate of that time, of what a failed work step had written.
UNFINISHED = "unfinished"


def trusted_base(plan_digest: Digest, base: Oid) -> str:
    """Set once this clone has chosen that base itself, or has found it on a trusted branch."""
    return f"trusted-base {plan_digest} {base}"
