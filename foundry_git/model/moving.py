"""A run's move to another host: it is closed on the old one, and then opened on the new one."""

from foundry_git.model.errors import Hint, RemoteMismatch, require
from foundry_git.model.fact import Event, Fact
from foundry_git.model.head import Head
from foundry_git.model.state import State


class RunMoved(Fact, frozen=True):
    """That remote decides for the run from now on. Nothing happens until it has arrived there."""

    type = "run.moved"
    is_bookkeeping = True

    remote: str

    def apply(self, state: State, event: Event) -> None:
        require(state.head.remote, "only a shared run moves")
        state.head.remote, state.head.is_closed = self.remote, True


class RunArrived(Fact, frozen=True):
    """Only the new host has this event, so the old host's copy stays closed."""

    type = "run.arrived"
    is_bookkeeping = True

    def apply(self, state: State, event: Event) -> None:
        state.head.is_closed = False


def is_closed(head: Head) -> bool:
    return head.is_closed


def check_not_closed(head: Head) -> None:
    if head.is_closed:
        raise RemoteMismatch(
            f"run {head.id} is on its way to {head.remote}; nothing was written",
            Hint("to finish that move", "git foundry share --moved-from OLD --remote NEW"),
        )
