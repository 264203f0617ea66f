"""What is left of a run that was archived or forgotten."""

from foundry_git.model.errors import Hint, NotFound
from foundry_git.model.state import State


class ArchivedState(State):
    """A run as its archived events give it. No ledger holds it, and nothing can be added to it."""


class RunArchived(NotFound):
    """The run has left the store, and its id stays taken."""

    def __init__(self, run_id: str, *, forgotten: bool) -> None:
        if forgotten:
            super().__init__(
                f"run {run_id} was forgotten; nothing is left of it, and its id stays taken",
                "for new work, choose another id",
            )
        else:
            super().__init__(
                f"run {run_id} is archived: only its evidence is left, and it cannot go on",
                Hint("to see it", f"git foundry status {run_id}"),
                "for new work, choose another id",
            )
        self.is_forgotten = forgotten
