"""Telling whether this store knows of every effect that a run with no arbiter has started.

A copy or a restored backup does not, so its guarded effects need a probe's or a person's word.
To tell, each such run has a small file beside the ledger, its *witness*. The file names its own
inode, so a copy of it is seen to be one. It also names the event at which the run last started an
effect, so a ledger that lacks that event is seen too. A rename of the store changes neither.

The file is never synced. After a power cut it can only be behind the ledger, or empty.
"""

import os
import threading
import weakref
from contextlib import suppress

import msgspec

from foundry_git.base import files
from foundry_git.base.files import FileIdentity, identify
from foundry_git.git.repo import Repo
from foundry_git.store.ledger import TRUSTED_PLAN, AnyLedger
from foundry_git.store.state import CoreHead

_POSITION_BYTES = 96


class Witness:
    def __init__(self, repo: Repo, ledger: AnyLedger, run_id: str) -> None:
        self._home, self._ledger = repo.home, ledger
        self._path = ledger.witness_path(run_id)
        self._is_copy: bool | None = None  # None: it has not been looked at
        self._noted: CoreHead | None = None  # what this object last wrote
        self._descriptor = -1  # of the file that this object last made
        self._turn = threading.Lock()

    def is_copy(self, head: CoreHead) -> bool:
        """Return whether effects of the run may have started that this store has no record of."""
        if head.is_copy or head.arbiter:
            return head.is_copy
        if self._is_copy is None:
            self._is_copy = not self._agrees(head)
        return self._is_copy

    def begin(self, head: CoreHead) -> None:
        """Make a new run's file, unless one is left from a run that the ledger has lost."""
        if not self._path.exists():
            self._replace(head)

    def vouch(self, head: CoreHead) -> None:
        """Record a person's word that this store knows of every effect of the run."""
        self._replace(head)
        self._is_copy = False

    def is_original(self) -> bool:
        """Return whether the file is the one that was written here, whatever the ledger holds."""
        found = self._read()
        return found is not None and found[0]

    def advance(self, synced: CoreHead) -> None:
        """Note that the run has come as far as `synced`. Call this before an effect starts."""
        if self._is_copy is not False or synced.arbiter:
            return
        with self._turn:
            if self._noted is None:
                self._replace(synced)
            elif synced.seq > self._noted.seq:
                os.pwrite(self._descriptor, _position(synced), 0)
            else:
                return
            self._noted = synced

    def close(self, head: CoreHead) -> None:
        """Remove the file once no effect can follow here, in the run or in a fork of it."""
        with self._turn, suppress(OSError):  # the run's own events are recorded by now
            if (
                head.arbiter
                or head.outcome == "succeeded"
                or (head.outcome and not head.is_resumable)
            ):
                self._path.unlink(missing_ok=True)
            elif self._noted:
                self._replace(self._noted)

    def _agrees(self, head: CoreHead) -> bool:
        if (found := self._read()) is None:
            return self._was_sealed_here(head)
        is_original, seq, digest = found
        return is_original and self._ledger.digest_at(head.id, seq) == digest

    def _read(self) -> tuple[bool, int, str] | None:
        """Return whether it is the original, and the event that it names. None if it is lost."""
        try:
            with self._path.open("rb") as file:
                data, actual = file.read(), identify(file.fileno())
            seq, digest = data[:_POSITION_BYTES].decode().split()
            written = msgspec.json.decode(data[_POSITION_BYTES:], type=FileIdentity)
            return actual.is_same_file(written), int(seq), digest
        except (FileNotFoundError, ValueError, msgspec.DecodeError):
            return None

    def _was_sealed_here(self, head: CoreHead) -> bool:
        """Judge a run that has no file, by its age. A copy of Foundry Home is younger than it."""
        descriptor = os.open(self._home, os.O_RDONLY)
        try:
            born_s = identify(descriptor).born_ns / 1e9
        finally:
            os.close(descriptor)
        is_ours = self._ledger.flag(head.id, TRUSTED_PLAN)
        return bool(is_ours) and born_s <= head.created_at.timestamp()

    def _replace(self, head: CoreHead) -> None:
        """Write the file on a new inode, so that a backup which is restored over it is seen."""
        files.make_folder(self._path.parent)
        draft = self._path.with_name(f".{os.urandom(8).hex()}")
        try:
            self._descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            weakref.finalize(self, os.close, self._descriptor)
            with open(self._descriptor, "wb", closefd=False) as file:
                file.write(_position(head) + msgspec.json.encode(identify(self._descriptor)))
            files.inherit_mode(draft)
            draft.replace(self._path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise


def _position(head: CoreHead) -> bytes:
    return f"{head.seq} {head.digest}".encode().ljust(_POSITION_BYTES)
