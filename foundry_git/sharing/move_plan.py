"""What a move to another host has still to do, read from the two hosts and from this clone."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from foundry_git.archive.host import Host
from foundry_git.base.errors import FoundryError, Hint, Integrity, RunExists, SchemaTooNew
from foundry_git.base.ids import Oid
from foundry_git.git.bulk import Move
from foundry_git.git.remote import Remote
from foundry_git.plan.fold import FOLD
from foundry_git.runs.runs import Runs
from foundry_git.sharing import sync
from foundry_git.sharing.remotes import RunCopy
from foundry_git.store.journal import Journal
from foundry_git.store.reconcile import flush_journal


class Due(NamedTuple):
    """A write to a run's ref that is still to be made."""

    source: RunCopy
    replaces: RunCopy | None

    def to(self, new: Oid) -> Move:
        return Move(self.replaces.oid if self.replaces else None, new)


class MovePlan(NamedTuple):
    to_copy: list[Due]  # to the new host, where they can be read but not yet continued
    to_close: list[Due]
    to_open: list[Due]
    arrived: list[RunCopy]
    faults: list[FoundryError]
    warnings: list[str]


class MovePlanner:
    def __init__(
        self, runs: Runs, old: tuple[str, ...], new: Remote, *, gone: bool, seen: Mapping[str, Oid]
    ) -> None:
        """Take the old host's identities, and the journals once `seen` on it."""
        self._runs, self._old, self._new, self._gone, self._seen = runs, old, new, gone, seen
        self._read: dict[tuple[str, Oid], RunCopy] = {}

    def plan(self, on_old: Mapping[str, Oid], archived: Collection[str]) -> MovePlan:
        """Work out what is left to do. Copies of the `archived` runs are ignored."""
        plan = MovePlan([], [], [], [], [], [])
        on_new, own = Host(self._runs.repo, self._new).fetch_journals(), self._own()
        for run_id in sorted({*on_old, *on_new, *own, *self._seen}.difference(archived)):
            try:
                at_old, at_new, *ours = (
                    self._at(run_id, tips.get(run_id)) for tips in (on_old, on_new, self._seen, own)
                )
                if at_old and at_old.head.is_closed and not self._is_leaving(at_old):
                    self._place_closed(plan, at_old, at_new)
                elif leaving := [c for c in (at_old, at_new, *ours) if c and self._is_leaving(c)]:
                    self._place_leaving(plan, leaving, at_old, at_new)
                elif at_old and not self._new.is_at(at_old.head.remote):
                    self._place_evidence(plan, at_old, at_new)
            except (Integrity, RunExists, SchemaTooNew) as fault:
                if run_id in on_old or run_id in own:
                    fault.message = f"{run_id} was not moved: {fault.message}"
                    plan.faults.append(fault)
        return plan

    def _place_leaving(
        self, plan: MovePlan, copies: list[RunCopy], at_old: RunCopy | None, at_new: RunCopy | None
    ) -> None:
        source = copies[0]
        for copy in copies:
            source = copy if copy.holds(source) else source
        if at_new and self._has_arrived(at_new, source):  # earlier, on a person's word
            plan.arrived.append(at_new)
            if at_old and self._is_leaving(at_old):
                plan.to_close.append(Due(at_old, at_old))
            elif not at_new.holds(source):
                plan.warnings.append(self._lacks_events(source))
        elif source.holds(at_new) and source.holds(at_old):
            plan.to_close.append(Due(source, at_old))
            # Not `source`: what the old host has yet to accept may still lose a race there.
            if at_old and not (at_new and at_new.holds(at_old)):
                plan.to_copy.append(Due(at_old, at_new))
        else:
            raise self._other_run(source)

    def _place_closed(self, plan: MovePlan, closed: RunCopy, at_new: RunCopy | None) -> None:
        new, run_id = self._new, closed.head.id
        if not new.is_at(closed.head.remote):
            plan.warnings.append(f"run {run_id} has moved to {closed.head.remote} already")
        elif closed.holds(at_new):
            here = self._runs.find(run_id)
            if here and new.is_at(here.head.remote) and not here.head.is_closed:
                # It was open there once. If it has been lost since, this says so.
                sync.sync(self._runs, new, run_id)
            plan.to_open.append(Due(closed, at_new))
        elif at_new and (at_new.holds(closed) or self._has_arrived(at_new, closed)):
            plan.arrived.append(at_new)
            if not at_new.journal.contains(closed.journal.tip.parents[0]):
                plan.warnings.append(self._lacks_events(closed))
        else:
            raise self._other_run(closed)

    def _place_evidence(self, plan: MovePlan, at_old: RunCopy, at_new: RunCopy | None) -> None:
        """Copy a run that the old host does not decide for, since `verify` may need it."""
        head = at_old.head
        if at_new is None:
            plan.to_copy.append(Due(at_old, None))
        if head.remote:
            plan.warnings.append(f"run {head.id} is shared through {head.remote}; it stays so")

    def _is_leaving(self, copy: RunCopy) -> bool:
        """Tell whether the old host decides for it. One still on its way there needs --gone."""
        return copy.head.remote in self._old and (self._gone or not copy.head.is_closed)

    def _has_arrived(self, at_new: RunCopy, source: RunCopy) -> bool:
        head = at_new.head
        is_open = self._new.is_at(head.remote) and not head.is_closed
        return is_open and head.origin == source.head.origin

    def _at(self, run_id: str, tip: Oid | None) -> RunCopy | None:
        if tip and (run_id, tip) not in self._read:
            journal = Journal(self._runs.repo.objects, run_id, tip)
            self._read[run_id, tip] = RunCopy(journal.replay(FOLD).head, journal)
        return self._read[run_id, tip] if tip else None

    def _own(self) -> dict[str, Oid]:
        """Return this clone's journals, which may have events that the old host lacks."""
        runs = self._runs
        return {
            head.id: flush_journal(runs.repo, runs.ledger, head.id).oid
            for head in list(runs.heads())
            if head.remote in self._old and not sync.is_copied(runs.repo, head.id)
        }

    def _lacks_events(self, copy: RunCopy) -> str:
        return (
            f"run {copy.head.id} was moved to {self._new.name} from an older copy; "
            "effects that it did on the old host after that can run again"
        )

    def _other_run(self, copy: RunCopy) -> RunExists:
        name = self._new.name
        return RunExists(
            f"{name} has a different run with the id {copy.head.id}",
            Hint("yours stays on the old host; to see theirs", f"git foundry list --remote {name}"),
        )
