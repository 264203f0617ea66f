"""With `--remote`: colleagues' runs, read in the background so that no page waits for them."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from foundry_git.base.errors import FoundryError
from foundry_git.base.files import disk_errors
from foundry_git.plan.state import State
from foundry_git.review.inbox import Shared, fetch_shared
from foundry_git.review.status import read_run
from foundry_git.runs.runs import Runs
from foundry_git.web.notice import Notice

PAUSE_S = 30.0


class SharedRuns:
    def __init__(
        self, open_runs: Callable[[], AbstractContextManager[Runs]], remote: str | None
    ) -> None:
        """The first reading is made at once, so that a wrong remote is an error of the command."""
        self._open_runs, self._remote = open_runs, remote
        self.latest: Shared | None = None
        self.notice = Notice()
        self.readings = 0
        self._closed = threading.Event()
        if remote is not None:
            self._read()
            threading.Thread(target=self._keep_reading, daemon=True).start()

    def ahead(self, runs: Runs, run_id: str) -> State | None:
        """The remote's copy of the run, if it has events that this clone lacks."""
        for theirs in self.latest.states if self.latest else ():
            if theirs.head.id == run_id:
                ours = runs.find(run_id)
                return theirs if ours is None or ours.head.seq < theirs.head.seq else None
        return None

    def fetch(self, runs: Runs, run_id: str) -> None:
        """As `review --remote` does. This changes the store, so it is for a POST."""
        if self.ahead(runs, run_id):
            read_run(runs, run_id, self._remote)

    def close(self) -> None:
        self._closed.set()

    def _read(self) -> None:
        notice = Notice()
        with disk_errors(), self._open_runs() as runs:
            self.latest, self.notice = fetch_shared(runs, self._remote, notice), notice

    def _keep_reading(self) -> None:
        while not self._closed.wait(PAUSE_S):
            try:
                self._read()
            except FoundryError as error:
                self.notice = Notice(error=error)
            self.readings += 1
