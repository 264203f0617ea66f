"""What a run that waits for another needs, given how that other run stands now.

A run's own events say only that it waits. Nothing is written to it when the other run lands or is
cancelled, so readers look at both.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, Self

from msgspec.structs import replace

from foundry_git.model.errors import FormatTooNew, RefConflict
from foundry_git.model.head import Head
from foundry_git.model.stack import forks_in_its_place, is_on_its_target, parent_ended, stage_of
from foundry_git.model.state import State
from foundry_git.operations.next_command import ready_to_go_on
from foundry_git.operations.values import ProblemSummary, Run
from foundry_git.store.runs import Runs


class Others(NamedTuple):
    """Where other runs are looked up. Nothing is fetched."""

    find: Callable[[str], State | None]
    forks: Callable[[], Iterable[Head]]  # the earliest first

    @classmethod
    def here(cls, runs: Runs) -> Self:
        return cls(runs.find, lambda: runs.ledger.forks() if runs.ledger_path.exists() else [])

    @classmethod
    def among(cls, states: Iterable[State]) -> Self:
        by_id = {s.head.id: s for s in sorted(states, key=lambda one: one.head.created_at)}
        return cls(by_id.get, lambda: [s.head for s in by_id.values() if s.head.parent])


def with_awaited(run: Run, state: State, others: Others) -> Run:
    """The summary `run`, corrected if its wait is over or can never end."""
    if run.needs != "parent":
        return run
    state = state.without_prediction()
    with suppress(FormatTooNew):
        if state.head.landed:
            return _going_on(run, state) if _have_ended(state.head, others) else run
        return _with_parent(run, state, others)
    return run


def has_lost_its_parent(state: State, others: Others) -> bool:
    """Whether it builds on a run that will never land, and that has no one fork in its place."""
    with suppress(FormatTooNew):
        return isinstance(_parent_of(state.without_prediction(), others), RefConflict)
    return False


def _parent_of(state: State, others: Others) -> State | RefConflict | None:
    """The run that it builds on, or that one's fork; or else the error that driving it gives."""
    known = state.head.stacked_on
    parent = others.find(known.run) if known else None
    if parent is None or parent.head.can_go_on or is_on_its_target(parent):
        return parent
    forks = forks_in_its_place(others.forks(), parent.head.id)
    if len(forks) != 1:
        return parent_ended(state, parent.head, forks)
    return others.find(forks[0]) or parent


def _with_parent(run: Run, state: State, others: Others) -> Run:
    known, parent = state.head.stacked_on, _parent_of(state, others)
    if known is None or parent is None:
        return run
    if isinstance(parent, RefConflict):
        problem = ProblemSummary(parent.code, parent.message, parent.hint)
        command = parent.hints[-1].command
        return replace(run, status="blocked", needs="attention", problem=problem, next=command)
    parent = parent.without_prediction()
    has_done_its_work = known.stage == "working" and stage_of(parent) != "working"
    if is_on_its_target(parent) or has_done_its_work:
        return _going_on(run, state)
    return replace(run, after=parent.head.id)


def _have_ended(head: Head, others: Others) -> bool:
    """Whether the runs that landed before this one have."""
    name, seen = head.lands_after, set[str]()
    while name and name not in seen:
        earlier = others.find(name)
        if earlier is None or earlier.head.outcome is None:
            return False
        seen.add(name)
        name = earlier.head.lands_after if earlier.head.is_held else None
    return True


def _going_on(run: Run, state: State) -> Run:
    needs, command = ready_to_go_on(state)
    return replace(run, needs=needs, next=command)
