"""Finding a run, whether it is live, archived or forgotten.

The archive is imported only by the methods that need it, so reading a status stays quick.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from foundry_git.base.errors import FoundryError, RunRemoved
from foundry_git.base.ids import check_name
from foundry_git.git.repo import Repo
from foundry_git.plan.fold import FOLD
from foundry_git.plan.head import Head
from foundry_git.plan.state import ArchivedState, State
from foundry_git.store import locations
from foundry_git.store.runs import RunStore

if TYPE_CHECKING:
    from foundry_git.archive.shards import Archived


class Runs(RunStore[Head, State]):
    def __init__(self, repo: Repo) -> None:
        super().__init__(repo, FOLD)

    def archived(self, run_id: str) -> "Archived | None":
        """In this repository's archive, or in what it has fetched of a remote's."""
        from foundry_git.archive.shards import find_archived

        return find_archived(self.repo, check_name("run id", run_id))

    def has_left(self, run_id: str) -> bool:
        """Whether this clone has seen that id go to an archive."""
        from foundry_git.archive.shards import in_own_archive

        is_flagged = self.ledger_path.exists() and self.ledger.is_removed(run_id)
        return is_flagged or in_own_archive(self.repo, run_id) is not None

    def get_or_archived(self, run_id: str | None) -> State:
        """As `get`, for a reader to whom the evidence is enough."""
        try:
            return self.get(run_id)
        except RunRemoved:
            if found := run_id and self.archived(run_id):
                return found.state()
            raise

    def lines(self, state: State) -> Iterator[bytes]:
        """The run's stored events, wherever it is."""
        found = self.archived(state.head.id) if isinstance(state, ArchivedState) else None
        return found.lines() if found else self.ledger.lines(state.head.id)

    def forks(self) -> list[Head]:
        """The runs that are forks, the earliest first."""
        heads = self.ledger.heads_with('"parent":') if self.ledger_path.exists() else []
        return [head for head in heads if head.parent]

    def not_found(self, run_id: str) -> FoundryError:
        if found := self.archived(run_id):
            return found.error
        if self.has_left(run_id):
            return RunRemoved(run_id, forgotten=False)
        return super().not_found(run_id)

    def check_still_here(self, run_id: str) -> None:
        """A ledger from a backup may hold a run that has since finished, and been archived."""
        from foundry_git.archive.shards import in_own_archive, supersedes

        if found := in_own_archive(self.repo, run_id):
            head, has_journal = (
                self.ledger.find_head(run_id),
                self.repo.refs.read(locations.RUNS + run_id),
            )
            if head is None or supersedes(found.row, head.origin, head.seq - (not has_journal)):
                self.ledger.remove({run_id: head.digest if head else None})
                raise found.error
