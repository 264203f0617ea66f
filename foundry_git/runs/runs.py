"""Finding a run, whether it is live, archived or forgotten, and refusing calls from its steps.

The archive is imported only by the methods that need it, so reading a status stays quick.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from foundry_git.base.errors import FoundryError, InsideStep, RunRemoved
from foundry_git.base.ids import check_name
from foundry_git.git.repo import Repo
from foundry_git.plan.fold import FOLD
from foundry_git.plan.head import Head
from foundry_git.plan.plan import EFFECT, INSIDE_VARIABLE, is_once
from foundry_git.plan.state import ArchivedState, State
from foundry_git.runs.local_data import LISTED
from foundry_git.store import locations
from foundry_git.store.events import Fact
from foundry_git.store.runs import RunStore

if TYPE_CHECKING:
    from foundry_git.archive.shards import Archived


def facts_in(lines: Iterable[bytes], run_id: str) -> Iterator[Fact]:
    """Yield the data of each stored event, without folding them."""
    return (FOLD.parse(line, f"an event of run {run_id}").fact for line in lines)


class Runs(RunStore[Head, State]):
    def __init__(self, repo: Repo) -> None:
        super().__init__(repo, FOLD)

    def locate(self, run_id: str) -> "Whereabouts":
        """Find a run wherever it is. `find` and `get` see only the runs that the ledger holds."""
        return Whereabouts(self, check_name("run id", run_id))

    def get(self, run_id: str | None) -> State:
        """Return that run; with None, the latest, passing over those that a list has brought."""
        if run_id is None and (listed := self.only_listed()):
            own = next((head for head in self.heads() if head.id not in listed), None)
            latest = own or max(self.heads(), key=lambda head: head.created_at, default=None)
            run_id = latest.id if latest else None
        return super().get(run_id)

    def only_listed(self, *, but_from: Collection[str] = ()) -> set[str]:
        """Name the runs that a list has brought from a remote, and that nobody here has used.

        Leave out those from a remote with one of the identities `but_from`.
        """
        flags = self.ledger.flag_by_run(LISTED) if self.ledger_path.exists() else {}
        return {run_id for run_id, flag in flags.items() if flag not in but_from}

    def has_begun(self, head: Head) -> bool:
        """Tell whether the run has done anything. A key of `once` that is free again has not."""
        if head.started and is_once(self.ledger.state_of(head).plan):
            return bool(head.outcome or head.reserved or self.ledger.completion(head.id, EFFECT))
        return head.started

    def lines(self, state: State) -> Iterator[bytes]:
        """Return the run's stored events, from the ledger or the archive."""
        found = self.locate(state.head.id).archived if isinstance(state, ArchivedState) else None
        return found.lines() if found else self.ledger.lines(state.head.id)

    def forks(self) -> list[Head]:
        """List the runs that are forks, the earliest first."""
        heads = self.ledger.heads_with("$.start.fork_of") if self.ledger_path.exists() else []
        return [head for head in heads if head.start.fork_of]

    def not_found(self, run_id: str) -> FoundryError:
        found = self.locate(run_id)
        if found.archived:
            return found.archived.error
        if found.has_left:
            return RunRemoved(run_id, forgotten=False)
        return super().not_found(run_id)

    def check_still_here(self, run_id: str) -> None:
        """Drop a run that the archive supersedes, and raise. A restored ledger may hold one."""
        from foundry_git.archive.shards import in_own_archive, supersedes

        if found := in_own_archive(self.repo, run_id):
            head = self.ledger.find_head(run_id)
            has_journal = self.repo.refs.read(locations.RUNS + run_id)
            if head is None or supersedes(found.row, head.origin, head.seq - (not has_journal)):
                self.ledger.remove({run_id: head.digest if head else None})
                raise found.error


class Whereabouts:
    """What this clone knows of one id. Each place is read when it is first asked about.

    A run can be in two places, since it reaches the archive before its journal goes. One that has
    moved to another host stays in the ledger, and its `head.remote` names that host.
    """

    def __init__(self, runs: Runs, run_id: str) -> None:
        self._runs, self._id = runs, run_id

    def state(self) -> State:
        """Return the live run, or else its archived evidence. Raise if there is neither."""
        if live := self._runs.find(self._id):
            return live
        if self.archived:
            return self.archived.state()  # which raises for a forgotten run
        raise self._runs.not_found(self._id)

    @cached_property
    def archived(self) -> "Archived | None":
        """Its entry or tombstone, in this repository's archive or in a fetched one."""
        from foundry_git.archive.shards import find_archived

        return find_archived(self._runs.repo, self._id)

    @cached_property
    def has_left(self) -> bool:
        """Whether this clone has seen it go to an archive. A fetched archive does not count."""
        from foundry_git.archive.shards import in_own_archive

        runs = self._runs
        is_flagged = runs.ledger_path.exists() and runs.ledger.is_removed(self._id)
        return is_flagged or in_own_archive(runs.repo, self._id) is not None


def refuse_inside_step(repo: Repo, action: str) -> None:
    """Call this first in an operation that stands for a person's word.

    `action` completes "a step cannot ...", as "approve a run" does. This stops accidents, such as
    an agent that follows a hint. A step that clears its environment gets past it.
    """
    for common_dir in filter(None, os.environ.get(INSIDE_VARIABLE, "").split("\n")):
        with suppress(OSError):  # that repository is gone, so it is not this one
            if repo.common_dir.samefile(common_dir):
                raise InsideStep(
                    f"this command was started by a work or test step of this repository, and a "
                    f"step cannot {action}; nothing was done",
                    "finish the step, and leave this to a person outside the run",
                )
