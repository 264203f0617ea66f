"""The private workspaces of a repository. Each has a fixed path, and serves run after run.

A slot is a folder, and files beside it of the same name. Its lock file names the last run there.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from foundry_git.model.ids import digest_of, is_name, short
from foundry_git.store import leases
from foundry_git.store.runs import Runs
from foundry_git.system import locks

POOL_NAME = ".pool"  # no run has this id
TEARDOWN_SUFFIX = ".teardown"
OWNER_SUFFIX = ".owner"
#: Of each role. More are made when more are needed at once, and removed afterwards.
MOST_POOLED = 8


def unique_name(name: str, place: Path) -> str:
    """Docker Compose and others name what they make after the folder in which they run."""
    return f"{name}-{short(digest_of(os.fsencode(place)))[:8]}"


class Slot(NamedTuple):
    folder: Path

    @property
    def path(self) -> Path:
        """The workspace."""
        return self.folder / unique_name(self.folder.name, self.folder)

    @property
    def lock_file(self) -> Path:
        return self.folder.with_suffix(".lock")

    @property
    def owner_file(self) -> Path:
        """It tells whose slot this is, after the repository has moved."""
        return self.folder.with_suffix(OWNER_SUFFIX)

    @property
    def number(self) -> int:
        return int(self.folder.name.rpartition("-")[2])

    def last_run(self) -> str | None:
        with suppress(OSError):
            name = self.lock_file.read_text(errors="replace")
            return name if is_name(name) else None
        return None


class Pool:
    def __init__(self, runs: Runs, root: Path) -> None:
        self._runs, self.root = runs, root

    def slots(self, role: str = "*") -> list[Slot]:
        found = (Slot(lock.with_suffix("")) for lock in self.root.glob(f"{role}-*.lock"))
        ours = (slot for slot in found if slot.folder.name.rpartition("-")[2].isdecimal())
        return sorted(ours, key=lambda slot: (slot.number, slot.folder))

    def take(self, role: str, run_id: str, worth: Callable[[Slot], int]) -> tuple[Slot, int]:
        """The free slot that is worth most to the run, and its lock. A new one is worth 0."""
        known = {slot: worth(slot) for slot in self.slots(role)}

        def rank(slot: Slot) -> tuple[bool, int, bool, bool]:
            is_own = slot.last_run() == run_id
            return is_own and _owes_teardown(slot), known.get(slot, 0), is_own, slot in known

        def choices() -> Iterator[Slot]:
            every = (Slot(self.root / f"{role}-{number}") for number in count(1))
            first = dict.fromkeys([*known, *islice(every, MOST_POOLED)])
            yield from sorted(first, key=rank, reverse=True)
            yield from (slot for slot in every if slot not in known)

        locked = ((slot, self.try_lock(slot, run_id)) for slot in choices())
        return next((slot, lock) for slot, lock in locked if lock is not None)

    def try_lock(self, slot: Slot, run_id: str | None) -> int | None:
        """None if a controller has it, or if one was killed there and its run still needs it."""
        if (lock := locks.try_lock(slot.lock_file)) is None:
            return None
        last = slot.last_run()
        if last not in (None, run_id) and self._is_needed_by(slot, str(last)):
            os.close(lock)
            return None
        return lock

    def _is_needed_by(self, slot: Slot, run_id: str) -> bool:
        if locks.is_held(leases.steps_file(self._runs.repo, run_id), by_sharers=True):
            return True  # those commands may be here
        state = self._runs.find(run_id) if _owes_teardown(slot) else None
        return bool(state and not state.head.outcome)


def _owes_teardown(slot: Slot) -> bool:
    return slot.folder.with_suffix(TEARDOWN_SUFFIX).exists()
