"""The workspaces of a repository. A private one has a fixed path, and serves run after run.

A slot is a folder, and files beside it of the same name. Its lock file names the last run there.
"""

import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from foundry_git.base import locks
from foundry_git.base.ids import digest_of, is_name, short
from foundry_git.git.repo import Repo
from foundry_git.runs.runs import Runs
from foundry_git.store import leases

#: Programs fail under a folder whose name starts with a dot, and a socket's path must be short.
TEMPORARY = Path("/var/tmp")


def cache_dir() -> Path:
    """Return the folder that holds the workspaces of all the user's repositories."""
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))  # on macOS too
    if not chosen.is_absolute():
        if own := _own_temporary_folder():
            return own
        from platformdirs import user_cache_path

        chosen = user_cache_path()
    return (chosen / "git-foundry").resolve()


def workspaces_dir(repo: Repo) -> Path:
    name = (repo.main_checkout or repo.common_dir).name
    # Spaces, colons and quotes in a path break shebangs, PATH and many a script.
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
    return cache_dir() / f"{name[:12]}-{key_of(repo.common_dir)}"


def key_of(name: Path | str) -> str:
    return short(digest_of(os.fsencode(name)))[:8]


def _own_temporary_folder() -> Path | None:
    """Make it if need be. None if another user could change it, or no program can run there."""
    with suppress(OSError):
        above = TEMPORARY.resolve()
        found = above.stat()
        is_guarded = found.st_mode & stat.S_ISVTX or not found.st_mode & 0o022
        if not is_guarded or found.st_uid not in (0, os.geteuid()):
            return None
        if os.statvfs(above).f_flag & (os.ST_RDONLY | getattr(os, "ST_NOEXEC", 0)):
            return None
        with suppress(FileExistsError):
            (above / f"foundry-{os.geteuid()}").mkdir(mode=0o700)
        found = (folder := above / f"foundry-{os.geteuid()}").lstat()
        is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
        if is_ours and not found.st_mode & 0o022:
            if found.st_mode & 0o077:
                folder.chmod(0o700)
            return folder
    return None


#: Of each role. More are made when more are needed at once, and removed afterwards.
MOST_POOLED = 8
_LINKED = "run_"


def linked_prefix(run_id: str) -> str:
    """Return how the roles of a run's linked worktrees start. They serve no other run."""
    return _LINKED + key_of(run_id)


class Slot(NamedTuple):
    #: Named for its role and its number.
    folder: Path

    @property
    def path(self) -> Path:
        """The workspace. Docker Compose and others name what they make after that folder."""
        return self.folder / f"{self.folder.name.split('-')[-2]}-{key_of(self.folder)}"

    @property
    def number(self) -> int:
        return int(self.folder.name.rpartition("-")[2])

    @property
    def is_linked(self) -> bool:
        return self.folder.name.startswith(_LINKED)

    def beside(self, suffix: str) -> Path:
        return self.folder.with_suffix(suffix)

    @property
    def lock_file(self) -> Path:
        return self.beside(".lock")

    @property
    def owner_file(self) -> Path:
        """It tells whose slot this is, after the repository has moved."""
        return self.beside(".owner")

    @property
    def reusable_mark(self) -> Path:
        """Without it the workspace is made anew. Being its oldest file, a purge takes it first."""
        return self.beside(".made")

    @property
    def attempt_mark(self) -> Path:
        """It is there from the start of an attempt at work until that is recorded or saved."""
        return self.beside(".attempt")

    @property
    def left_mark(self) -> Path:
        """It is dated when the last command left, and is empty while one may be at work."""
        return self.beside(".left")

    @property
    def teardown_mark(self) -> Path:
        """It is there from a step's first command until the profile's teardown has run."""
        return self.beside(".teardown")

    def remove_marks(self) -> None:
        for path in (self.reusable_mark, self.left_mark, self.owner_file, self.lock_file):
            path.unlink(missing_ok=True)

    def last_run(self) -> str | None:
        with suppress(OSError):
            name = self.lock_file.read_text(errors="replace")
            return name if is_name(name) else None
        return None

    def give_to(self, run_id: str) -> None:
        if self.last_run() == run_id:
            self.lock_file.touch()  # a purge, and `prune --older-than`, go by its age
        else:
            self.lock_file.write_text(run_id)


def slots_in(root: Path, role: str = "*") -> list[Slot]:
    """List them by their lock files, or by their folders where a purge has taken those."""
    found = {Slot(path.with_suffix("")) for path in root.glob(f"{role}-[1-9]*")}
    ours = (slot for slot in found if slot.folder.name.rpartition("-")[2].isdecimal())
    ours = (slot for slot in ours if slot.lock_file.is_file() or os.path.isdir(slot.path))
    return sorted(ours, key=lambda slot: (slot.number, slot.folder))


class Pool:
    def __init__(self, runs: Runs, root: Path) -> None:
        self._runs, self.root = runs, root

    def slots(self, role: str = "*") -> list[Slot]:
        return slots_in(self.root, role)

    def take(self, role: str, run_id: str, worth: Callable[[Slot], int]) -> tuple[Slot, int]:
        """Lock and return the free slot that is worth most to the run. A new one is worth 0."""
        known = {slot: worth(slot) for slot in self.slots(role)}

        def rank(slot: Slot) -> tuple[bool, int, bool, bool]:
            is_own = slot.last_run() == run_id
            return is_own and slot.teardown_mark.exists(), known.get(slot, 0), is_own, slot in known

        def choices() -> Iterator[Slot]:
            every = (Slot(self.root / f"{role}-{number}") for number in count(1))
            first = dict.fromkeys([*known, *islice(every, MOST_POOLED)])
            yield from sorted(first, key=rank, reverse=True)
            yield from (slot for slot in every if slot not in known)

        locked = ((slot, self.try_lock(slot, run_id)) for slot in choices())
        return next((slot, lock) for slot, lock in locked if lock is not None)

    def try_lock(self, slot: Slot, run_id: str | None) -> int | None:
        """Lock a slot.

        Return None if a controller has it, or if one was killed there and its run still needs it.
        """
        if (lock := locks.try_lock(slot.lock_file)) is None:
            return None
        last = slot.last_run()
        if last not in (None, run_id) and self._is_needed_by(slot, str(last)):
            os.close(lock)
            return None
        return lock

    def _is_needed_by(self, slot: Slot, run_id: str) -> bool:
        if locks.is_held(leases.commands_file(self._runs.repo, run_id), by_sharers=True):
            return True  # those commands may be here
        state = self._runs.find(run_id) if slot.teardown_mark.exists() else None
        return bool(state and not state.head.outcome)
