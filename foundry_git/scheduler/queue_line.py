"""The order of the runs that are in one line, and what each is to be tested on.

Each run has a thread. This is all that they share.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from foundry_git.base.errors import Interrupted
from foundry_git.base.ids import Oid
from foundry_git.plan.head import Head


class Offer(NamedTuple):
    """A candidate for the next run in the line to build on."""

    run: str
    commit: Oid
    tree: Oid


@dataclass(eq=False)
class Position:
    run_id: str
    doing: str = "waiting"
    #: Ends the commands that the run's thread is running.
    interrupt: Callable[[], None] = lambda: None
    #: What it is to build on, once the runs ahead have decided.
    ahead: Offer | None = None
    #: Whether it has said what it adds to `on`, the tree that it took to be ahead of it.
    is_decided: bool = False
    on: Oid | None = None  # None: the target's real tip
    offer: Offer | None = None  # None: it adds nothing, and those behind go round it
    is_over: bool = False


class QueueLine:
    def __init__(self, run_ids: Sequence[str], on_change: Callable[[], None]) -> None:
        self.positions = [Position(run_id) for run_id in run_ids]
        self._to_land = list(self.positions)
        self._landed: list[Position] = []
        self._last: Offer | None = None  # that has landed
        self._changed, self._on_change = threading.Condition(), on_change
        self.is_stopped = False
        #: For `Session.join_queue`.
        self.ended: list[Head] = []
        self.is_tentative = False

    def next_base(self, position: Position) -> Offer | None:
        """Wait for something new to build on. None: the run is at the front."""
        with self._changed:
            self._wait(
                lambda: self._is_first(position) or (position.ahead and not position.is_decided)
            )
            return None if self._is_first(position) else position.ahead

    def wait_for_the_front(self, position: Position) -> None:
        with self._changed:
            self._wait(lambda: self._is_first(position))

    def wait_for_earlier_ends(self, position: Position) -> None:
        with self._changed:
            earlier = self._landed[: self._landed.index(position)]
            self._wait(lambda: all(other.is_over for other in earlier))

    def decide(self, position: Position, on: Oid | None, offer: Offer | None, doing: str) -> None:
        with self._changing():
            position.is_decided, position.doing = True, doing
            position.on, position.offer = on, offer

    def holds(self, run_id: str, position: Position) -> bool:
        """Return whether that run has landed, or is in what `position` is to build on."""
        with self._changed:
            ahead = self._to_land[: self._to_land.index(position)]
            offering = (other for other in ahead if other.offer)
            return any(other.run_id == run_id for other in (*self._landed, *offering))

    def landed(self, position: Position, offer: Offer | None) -> None:
        with self._changing():
            self._to_land.remove(position)
            self._landed.append(position)
            self._last, position.doing = offer, "landed"

    def landed_ids(self) -> list[str]:
        return [position.run_id for position in self._landed]

    def leave(self, position: Position) -> None:
        """Take the run out of this line. Nothing happens if it has landed or left already."""
        with self._changing():
            if position in self._to_land:
                self._to_land.remove(position)
                position.doing = "stepped out"

    def end(self, position: Position) -> None:
        self.leave(position)
        with self._changing():
            position.is_over = True

    def stop(self) -> None:
        with self._changing():
            self.is_stopped = True
            for position in self.positions:
                position.interrupt()

    def check_going(self) -> None:
        if self.is_stopped:
            raise Interrupted("stopped; what was recorded is kept", "run the command again")

    def _is_first(self, position: Position) -> bool:
        return self._to_land[0] is position

    def _wait(self, condition: Callable[[], object]) -> None:
        self._changed.wait_for(lambda: self.is_stopped or condition())
        self.check_going()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Lock the line; afterwards, undo each decision that rests on a tree no longer ahead."""
        with self._changed:
            yield
            top = self._last
            for position in self._to_land:
                position.ahead = top
                if position.is_decided and position.on and position.on != (top and top.tree):
                    position.is_decided, position.doing = False, "waiting"
                    position.interrupt()
                top = (position.offer or top) if position.is_decided else None
            self._changed.notify_all()
            self._on_change()
