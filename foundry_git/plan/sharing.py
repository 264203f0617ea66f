"""The events that say which remote decides for a run, and that move it to another."""

from foundry_git.base.errors import Hint, RemoteMismatch, require
from foundry_git.plan.head import Head
from foundry_git.plan.state import PlanFact, State
from foundry_git.store.events import Event


class RunMoved(PlanFact, frozen=True):
    """That remote decides for the run from now on. Nothing happens until it has arrived there."""

    type = "run.moved"
    is_bookkeeping = True

    remote: str

    def apply(self, state: State, event: Event) -> None:
        require(state.head.remote, "only a shared run moves")
        state.head.remote, state.head.is_closed = self.remote, True


class RunArrived(PlanFact, frozen=True):
    """Only the new host has this event, so the old host's copy stays closed."""

    type = "run.arrived"
    is_bookkeeping = True

    def apply(self, state: State, event: Event) -> None:
        state.head.is_closed = False


def check_not_closed(head: Head) -> None:
    if head.is_closed:
        raise RemoteMismatch(
            f"run {head.id} is on its way to {head.remote}; nothing was written",
            Hint("to finish that move", "git foundry share --moved-from OLD --remote NEW"),
        )


class RunShared(PlanFact, frozen=True):
    type = "run.shared"
    is_bookkeeping = True
    #: Host and path, without scheme, user, port or credential. None withdraws a declined share.
    remote: str | None

    def apply(self, state: State, event: Event) -> None:
        require(
            (state.head.remote is None) != (self.remote is None), "one remote decides for a run"
        )
        state.head.remote = self.remote
