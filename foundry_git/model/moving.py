"""A run's move to another host, in the events of format 1.

The old host's journal ends with a lease that never expires, under which the run changes its
remote. Every release that reads it therefore stops, and names the new host. On the new host, one
more event releases that lease.
"""

from datetime import UTC, datetime

from foundry_git.model import events as ev
from foundry_git.model import limits
from foundry_git.model.fact import Fact
from foundry_git.model.head import Head

_NEVER = datetime(9998, 1, 1, tzinfo=UTC)


def closing(new_host: str, nonce: str) -> list[Fact]:
    holder = f"its move to {new_host}"
    lease = ev.LeaseAcquired(holder, nonce, limits.DURATION_S, _NEVER, locked=False, batching=False)
    return [lease, ev.RunShared(None), ev.RunShared(new_host)]


def is_closed(head: Head) -> bool:
    """Whether this is the copy that a move left on the old host. `head.remote` is the new one."""
    return head.lease is not None and head.lease.expires_at == _NEVER
