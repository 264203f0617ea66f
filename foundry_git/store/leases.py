"""Whether the holder of a run's lease is alive. File locks answer that; pids never do.

A controller locks `lease_file` for as long as it lives, so its death frees the run at once. Where
that lock cannot be seen, as on another machine, the lease has to expire.

A controller's commands run under a *supervisor*: a process of its own that keeps reading the
lease's file, and ends them once a successor has marked it. That stops the commands of a controller
that is suspended. Each command locks `commands_file`, so that its end can be proven too.

A copy of a lock file is free while the holder of the original lives. So a lease's file says which
files its holder locked, and a free lock is proof only on those very files.
"""

import os
import threading
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from foundry_git.base import codec, files, limits, locks
from foundry_git.base.errors import Fenced, Hint, LeaseHeld, Usage
from foundry_git.base.files import FileIdentity, identify
from foundry_git.git.repo import Repo
from foundry_git.store import locations
from foundry_git.store.ledger import now
from foundry_git.store.state import AnyState, CoreHead, Lease

LOCAL_TTL_S = 60.0
_SHORTEST_TTL_S = 0.05
CLEANUP_WAIT_S = 10.0  # for a supervisor that is still ending its processes
# A lease's file starts with one of these. They are equally long, so a fence keeps the JSON intact.
_HELD, _FENCED = b"held  \n", b"fenced\n"


class _Locked(NamedTuple):
    """The files that a holder and its commands lock."""

    lease: FileIdentity
    commands: FileIdentity | None  # None: the run has no commands


def check_ttl(ttl_s: float | None) -> None:
    if ttl_s is not None and not _SHORTEST_TTL_S <= ttl_s <= limits.DURATION_S:
        hint = f"choose between {_SHORTEST_TTL_S:g} s and a year"
        raise Usage(f"a lease cannot last {ttl_s:g} s", hint)


def lease_file(repo: Repo, nonce: str) -> Path:
    return repo.locks_dir / f"{nonce}.lease"


def commands_file(repo: Repo, run_id: str) -> Path:
    return repo.locks_dir / f"{run_id}.steps"


def holder_name(repo: Repo) -> str:
    return f"{repo.identity.name} on {os.uname().nodename} (pid {os.getpid()})"


class LeaseLock:
    """The lock on a lease's file. Its maker and each `with` block hold it, until all let go."""

    def __init__(self, repo: Repo, state: AnyState, nonce: str) -> None:
        self._holders, self._guard, self._pid = 1, threading.Lock(), os.getpid()
        # It gets its name only once it is written, so that no copy can catch it empty.
        unnamed = lease_file(repo, f"{nonce}.new")
        self._file = open(locks.wait_for_lock(unnamed, "starting"), "wb")  # noqa: SIM115
        try:
            commands = None
            if state.runs_commands:
                with commands_file(repo, state.head.id).open("ab") as file:
                    commands = identify(file.fileno())
                files.inherit_mode(commands_file(repo, state.head.id))
            self._file.write(_HELD + codec.encode(_Locked(identify(self._file.fileno()), commands)))
            self._file.flush()
            unnamed.rename(lease_file(repo, nonce))
            # After a power cut, this file's being there and free is what proves the holder dead.
            files.sync(repo.locks_dir)
        except BaseException:
            unnamed.unlink(missing_ok=True)
            self._file.close()
            raise

    def set_deadline(self, expires_at: datetime) -> None:
        """Tell the supervisors when the lease expires. They read it as the file's time."""
        with self._guard:
            if not self._file.closed:
                os.utime(self._file.fileno(), (expires_at.timestamp(),) * 2)

    def __enter__(self) -> None:
        with self._guard:
            self._holders += 1

    def let_go(self, *_: object) -> None:
        if self._pid == os.getpid():  # in a forked process, a thread that is gone may have `_guard`
            with self._guard:
                self._holders -= 1
                if not self._holders:
                    self._file.close()

    __exit__ = let_go


def is_dead(repo: Repo, nonce: str) -> bool:
    """Say whether the holder is proven dead: it locked this very file, and the lock is free."""
    path = lease_file(repo, nonce)
    if locks.is_held(path) is not False:
        return False
    try:
        locked = _locked_by(repo, nonce)
        return locked is None or _is_original(path, locked.lease)
    except FileNotFoundError:
        return False


def is_live(repo: Repo, lease: Lease | None) -> bool:
    return lease is not None and lease.expires_at > now() and not is_dead(repo, lease.nonce)


def check_free(repo: Repo, head: CoreHead) -> None:
    if head.lease and is_live(repo, head.lease):
        raise held(head, head.lease)


def held(head: CoreHead, lease: Lease) -> LeaseHeld:
    resume = f"git foundry resume {head.id}"
    hints = [
        Hint("to wait for it", f"{resume} --wait 10m"),
        Hint("if that controller is gone for good", f"{resume} --takeover"),
    ]
    if not head.is_resumable:  # `resume` refuses a run that its own program drives
        free = f"git foundry lease release {head.id} --token {lease.token}"
        hints = [Hint("let that program end, then try again"), Hint("if it is gone for good", free)]
    return LeaseHeld(
        f"run {head.id} is held by {lease.holder} with token {lease.token}, "
        f"until {lease.expires_at:%Y-%m-%d %H:%M:%S} UTC unless renewed",
        *hints,
    )


def fence(repo: Repo, nonce: str) -> None:
    """Tell the supervisors of an overtaken lease to end their commands."""
    with suppress(FileNotFoundError), lease_file(repo, nonce).open("r+b") as file:
        file.write(_FENCED)


def commands_ended(repo: Repo, run_id: str) -> bool:
    """Say whether every process of the run's commands has ended here, after a short wait."""
    path = commands_file(repo, run_id)
    return any(not locks.is_held(path, by_sharers=True) for _ in locks.retry_for(CLEANUP_WAIT_S))


def commands_are_dead(repo: Repo, run_id: str, nonce: str) -> bool:
    """Say whether every command that was started under that lease is proven to have ended."""
    try:
        locked = _locked_by(repo, nonce)
        if (
            locked
            and locked.commands
            and not _is_original(commands_file(repo, run_id), locked.commands)
        ):
            return False
    except FileNotFoundError:
        return False
    return commands_ended(repo, run_id)


def forget(repo: Repo, head: CoreHead, nonce: str) -> None:
    """Remove a lease's file, unless an effect in doubt still needs it as proof."""
    if not any(r.nonce == nonce and r.exit_reason is None for r in head.reserved.values()):
        lease_file(repo, nonce).unlink(missing_ok=True)


def _locked_by(repo: Repo, nonce: str) -> _Locked | None:
    """Read which files the holder locked. None if that is not there, as after a power cut."""
    try:
        data = lease_file(repo, nonce).read_bytes()
        return msgspec.json.decode(data[len(_HELD) :], type=_Locked)
    except msgspec.DecodeError:
        return None


def _is_original(path: Path, locked: FileIdentity) -> bool:
    with path.open("rb") as file:
        return identify(file.fileno()).is_same_file(locked)


def overtaken(run_id: str, who: str) -> Fenced:
    return Fenced(
        f"{who} has taken over run {run_id}; what had not been pushed from here is kept under "
        f"{locations.ORPHANS}",
        Hint(command=f"git foundry status {run_id}"),
    )
