"""Where a repository's workspaces are, and who has each. A private one serves run after run."""

import json
import os
import re
import socket
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, count
from pathlib import Path
from typing import Literal

from foundry_git.base import locks
from foundry_git.base.files import FileIdentity, identify
from foundry_git.base.ids import digest_of, is_name, short
from foundry_git.git.repo import Repo
from foundry_git.runs.runs import Runs
from foundry_git.store import leases

#: Programs fail under a folder whose name starts with a dot, and a socket's path must be short.
TEMPORARY = Path("/var/tmp")
#: Of each role. More are made when more are needed at once, and removed afterwards.
MOST_POOLED = 8
_LINKED = "run_"
_PORTS = 10
_FIRST_PORT, _PORT_BLOCKS = 20_000, 1_100  # below the ports that a kernel hands out by itself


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


def linked_prefix(run_id: str) -> str:
    """Return how the roles of a run's linked worktrees start. They serve no other run."""
    return _LINKED + key_of(run_id)


class Slot:
    """The place of one workspace: a folder named for its role and number, and marks beside it."""

    def __init__(self, folder: Path) -> None:
        *_, kind, number = folder.name.split("-")
        self.folder, self.number = folder, int(number)
        self.is_linked = folder.name.startswith(_LINKED)
        #: The workspace. Docker Compose and others name what they make after that folder.
        self.path = folder / f"{kind}-{key_of(folder)}"
        #: It names the last run there.
        self.lock_file = folder.with_suffix(".lock")
        #: It tells whose slot this is, after the repository has moved.
        self.owner_file = folder.with_suffix(".owner")
        #: Without it the workspace is made anew. Being its oldest file, a purge takes it first.
        self.reusable_mark = folder.with_suffix(".made")
        #: It is there from the start of an attempt at work until that is recorded or saved.
        self.attempt_mark = folder.with_suffix(".attempt")
        #: It is dated when the last command left, and is empty while one may be at work.
        self.left_mark = folder.with_suffix(".left")
        #: It is there from a step's first command until the profile's teardown has run.
        self.teardown_mark = folder.with_suffix(".teardown")

    def remove_marks(self) -> None:
        for path in (self.reusable_mark, self.left_mark, self.owner_file, self.lock_file):
            path.unlink(missing_ok=True)

    def last_run(self) -> str | None:
        with suppress(OSError):
            name = self.lock_file.read_text(errors="replace")
            return name if is_name(name) else None
        return None

    def give_to(self, repo: Repo, run_id: str) -> None:
        """Note the run, and the Git folder in a way that a rename keeps and a copy does not."""
        with suppress(OSError):  # without it, the workspace is not found after a move
            self.owner_file.write_text(json.dumps([str(repo.common_dir), _identity(repo)]))
        if self.last_run() == run_id:
            self.lock_file.touch()  # a purge, and `prune --older-than`, go by its age
        else:
            self.lock_file.write_text(run_id)

    def whose(self, repo: Repo) -> Literal["ours", "orphan", "another's"]:
        """Tell who made a slot that `repo` has records of. A copy of its maker has those too."""
        with suppress(OSError, ValueError, TypeError):
            path, identity = json.loads(self.owner_file.read_bytes())
            if FileIdentity(*identity).is_same_file(_identity(repo)):
                return "ours"
            if not os.path.exists(path):
                return "orphan"
        return "another's"


def _identity(repo: Repo) -> FileIdentity:
    descriptor = os.open(repo.common_dir, os.O_RDONLY)
    try:
        return identify(descriptor)
    finally:
        os.close(descriptor)


def slots_in(root: Path, role: str = "*") -> list[Slot]:
    """List them by their lock files, or by their folders where a purge has taken those."""
    folders = {path.with_suffix("") for path in root.glob(f"{role}-[1-9]*")}
    named = (Slot(folder) for folder in folders if re.search(r"-\d+\Z", folder.name))
    ours = (slot for slot in named if slot.lock_file.is_file() or os.path.isdir(slot.path))
    return sorted(ours, key=lambda slot: (slot.number, slot.folder))


class Pool:
    def __init__(self, runs: Runs) -> None:
        self._runs, self.root = runs, workspaces_dir(runs.repo)

    def slots(self, role: str = "*") -> list[Slot]:
        return slots_in(self.root, role)

    def slots_of_other_paths(self, role: str = "*") -> list[Slot]:
        """List those of the user's other repositories, and so of this one before it was moved."""
        others = (folder for folder in sorted(self.root.parent.glob("*/")) if folder != self.root)
        return [slot for folder in others for slot in slots_in(folder, role)]

    def take(self, role: str, run_id: str, worth: Callable[[Slot], int]) -> tuple[Slot, int]:
        """Lock and return the free slot that is worth most to the run. A new one is worth 0."""
        known = {slot.number: worth(slot) for slot in self.slots(role)}

        def rank(slot: Slot) -> tuple[bool, int, bool, bool]:
            is_own = slot.last_run() == run_id
            is_due = is_own and slot.teardown_mark.exists()
            return is_due, known.get(slot.number, 0), is_own, slot.number in known

        def numbered(numbers: Iterable[int]) -> Iterator[Slot]:
            return (Slot(self.root / f"{role}-{number}") for number in numbers)

        best = sorted(
            numbered(sorted({*known, *range(1, MOST_POOLED + 1)})), key=rank, reverse=True
        )
        choices = chain(best, numbered(count(MOST_POOLED + 1)))
        locked = ((slot, self.try_lock(slot, run_id)) for slot in choices)
        return next((slot, lock) for slot, lock in locked if lock is not None)

    def try_lock(self, slot: Slot, run_id: str) -> int | None:
        """Lock a slot. None if a controller has it, or was killed there and its run needs it."""
        if (lock := locks.try_lock(slot.lock_file)) is None:
            return None
        if (last := slot.last_run()) and last != run_id and self._is_needed_by(slot, last):
            os.close(lock)
            return None
        return lock

    def _is_needed_by(self, slot: Slot, run_id: str) -> bool:
        if locks.is_held(leases.commands_file(self._runs.repo, run_id), by_sharers=True):
            return True  # those commands may be here
        state = self._runs.find(run_id) if slot.teardown_mark.exists() else None
        return bool(state and not state.head.outcome)


def reserve_ports(wish: int, until: ExitStack) -> int | None:
    """Return the first of a free block of TCP ports; None if no socket can be bound here.

    A socket that never listens holds the port after the block, `until` that is closed. The same
    `wish` gives the same block if it is free.
    """
    for number in range(wish, wish + _PORT_BLOCKS):
        first = _FIRST_PORT + number % _PORT_BLOCKS * (_PORTS + 1)
        with suppress(OSError), ExitStack() as held:
            held.enter_context(socket.socket()).bind(("", first + _PORTS))
            for port in range(first, first + _PORTS):
                with socket.socket() as trial:
                    trial.bind(("", port))
            until.push(held.pop_all())
            return first
    return None
