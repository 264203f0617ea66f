"""What a move to another host has still to do, read from the two hosts and from this clone."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from foundry_git.base.errors import FoundryError, Hint, Integrity, RunExists, SchemaTooNew
from foundry_git.base.ids import Oid
from foundry_git.git.bulk import Move
from foundry_git.git.remote import Remote
from foundry_git.plan.fold import FOLD
from foundry_git.plan.head import Head
from foundry_git.plan.state import State
from foundry_git.runs.runs import Runs
from foundry_git.sharing import sync
from foundry_git.sharing.fetch import fetch_tips
from foundry_git.store import locations
from foundry_git.store.flush import flush_journal
from foundry_git.store.journal import Journal


class Copy(NamedTuple):
    """One copy of a run's journal."""

    journal: Journal
    state: State

    @property
    def head(self) -> Head:
        return self.state.head

    @property
    def oid(self) -> Oid:
        return self.journal.tip.oid

    @property
    def ref(self) -> str:
        return locations.RUNS + self.head.id

    def holds(self, other: "Copy | None") -> bool:
        return other is None or self.journal.contains(other.oid)


class Due(NamedTuple):
    """A write to a run's ref that is still to be made."""

    source: Copy
    replaces: Copy | None

    def to(self, new: Oid) -> Move:
        return Move(self.replaces.oid if self.replaces else None, new)


class Survey(NamedTuple):
    to_copy: list[Due]  # to the new host, where they can be read but not yet continued
    to_close: list[Due]
    to_open: list[Due]
    arrived: list[State]
    faults: list[FoundryError]
    warnings: list[str]


class Surveyor:
    def __init__(
        self, runs: Runs, old: tuple[str, ...], new: Remote, *, gone: bool, seen: Mapping[str, Oid]
    ) -> None:
        """`old` are the old host's identities; `seen`, journals that were once fetched from it."""
        self._runs, self._old, self._new, self._gone, self._seen = runs, old, new, gone, seen
        self._read: dict[tuple[str, Oid], Copy] = {}

    def survey(self, on_old: Mapping[str, Oid | None], archived: Collection[str]) -> Survey:
        """The `archived` have left the old host, whatever copies of them are still about."""
        found, on_new, own = Survey([], [], [], [], [], []), fetch_tips(self._new), self._own()
        for run_id in sorted({*on_old, *on_new, *own, *self._seen}.difference(archived)):
            try:
                at_old, at_new, *ours = (
                    self._at(run_id, tips.get(run_id)) for tips in (on_old, on_new, self._seen, own)
                )
                if at_old and at_old.head.is_closed and not self._is_leaving(at_old):
                    self._place_closed(found, at_old, at_new)
                elif leaving := [c for c in (at_old, at_new, *ours) if c and self._is_leaving(c)]:
                    self._place_leaving(found, leaving, at_old, at_new)
                elif at_old and not self._new.is_at(at_old.head.remote):
                    self._place_evidence(found, at_old, at_new)
            except (Integrity, RunExists, SchemaTooNew) as fault:
                if run_id in on_old or run_id in own:
                    fault.message = f"{run_id} was not moved: {fault.message}"
                    found.faults.append(fault)
        return found

    def _place_leaving(
        self, found: Survey, copies: list[Copy], at_old: Copy | None, at_new: Copy | None
    ) -> None:
        source = copies[0]
        for copy in copies:
            source = copy if copy.holds(source) else source
        if at_new and self._has_arrived(at_new, source):  # earlier, on a person's word
            found.arrived.append(at_new.state)
            if at_old and self._is_leaving(at_old):
                found.to_close.append(Due(at_old, at_old))
            elif not at_new.holds(source):
                found.warnings.append(self._lacks_events(source))
        elif source.holds(at_new) and source.holds(at_old):
            found.to_close.append(Due(source, at_old))
            # Not `source`: what the old host has yet to accept may still lose a race there.
            if at_old and not (at_new and at_new.holds(at_old)):
                found.to_copy.append(Due(at_old, at_new))
        else:
            raise self._other_run(source)

    def _place_closed(self, found: Survey, closed: Copy, at_new: Copy | None) -> None:
        new, run_id = self._new, closed.head.id
        if not new.is_at(closed.head.remote):
            found.warnings.append(f"run {run_id} has moved to {closed.head.remote} already")
        elif closed.holds(at_new):
            here = self._runs.find(run_id)
            if here and new.is_at(here.head.remote) and not here.head.is_closed:
                # It was open there once. If it has been lost since, this says so.
                sync.sync(self._runs, new, run_id)
            found.to_open.append(Due(closed, at_new))
        elif at_new and (at_new.holds(closed) or self._has_arrived(at_new, closed)):
            found.arrived.append(at_new.state)
            if not at_new.journal.contains(closed.journal.tip.parents[0]):
                found.warnings.append(self._lacks_events(closed))
        else:
            raise self._other_run(closed)

    def _place_evidence(self, found: Survey, at_old: Copy, at_new: Copy | None) -> None:
        """The old host does not decide for it, but `verify` may need it."""
        head = at_old.head
        if at_new is None:
            found.to_copy.append(Due(at_old, None))
        if head.remote:
            found.warnings.append(f"run {head.id} is shared through {head.remote}; it stays so")

    def _is_leaving(self, copy: Copy) -> bool:
        """One that was on its way to the old host turns back only on a person's word."""
        return copy.head.remote in self._old and (self._gone or not copy.head.is_closed)

    def _has_arrived(self, at_new: Copy, source: Copy) -> bool:
        head = at_new.head
        is_open = self._new.is_at(head.remote) and not head.is_closed
        return is_open and head.origin == source.head.origin

    def _at(self, run_id: str, tip: Oid | None) -> Copy | None:
        if tip and (run_id, tip) not in self._read:
            journal = Journal(self._runs.repo.objects, run_id, tip)
            replayed = journal.replay(FOLD)
            self._read[run_id, tip] = Copy(journal, State(plan=replayed.plan, head=replayed.head))
        return self._read[run_id, tip] if tip else None

    def _own(self) -> dict[str, Oid]:
        """This clone may have events that never reached the old host, or that it has lost."""
        runs = self._runs
        return {
            head.id: flush_journal(runs.repo, runs.ledger, head.id).oid
            for head in list(runs.heads())
            if head.remote in self._old and not sync.is_copied(runs.repo, head.id)
        }

    def _lacks_events(self, copy: Copy) -> str:
        return (
            f"run {copy.head.id} was moved to {self._new.name} from an older copy; "
            "effects that it did on the old host after that can run again"
        )

    def _other_run(self, copy: Copy) -> RunExists:
        name = self._new.name
        return RunExists(
            f"{name} has a different run with the id {copy.head.id}",
            Hint("yours stays on the old host; to see theirs", f"git foundry list --remote {name}"),
        )
