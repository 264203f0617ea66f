"""Refs. Every move is a compare-and-set, and there is one function that does it."""

import subprocess
import time
from pathlib import Path

from foundry_git.base import failpoints, files, locks
from foundry_git.base.errors import FSCK_HINT, Hint, RefConflict, StoreBusy, StoreIo, Usage
from foundry_git.base.ids import Oid, is_ref_name, short
from foundry_git.git.back_end import BackEnd, Failed, Formats, MoveFailed, Symbolic
from foundry_git.git.command import Git, failure
from foundry_git.git.objects import Objects, Unreadable
from foundry_git.git.ref_storage import REF_LOCKS, RefFiles, Reftable, StaleLocks

FOUNDRY_REFS = "refs/foundry/"


class RefMoved(RefConflict):
    def __init__(self, name: str, expected: Oid | None, actual: Oid | None) -> None:
        super().__init__(
            f"{name} is at {short(actual)}, not at {short(expected)}; it was not moved",
            Hint(command=f"git log -3 {name}"),
        )
        self.actual = actual


def check_ref_name(name: str) -> None:
    if not (name.startswith("refs/") and is_ref_name(name)):
        raise Usage(f"{name!r} is not a full ref name", "write it like refs/heads/main")


class Refs:
    def __init__(self, objects: Objects, git: Git, locks_dir: Path) -> None:
        self._objects, self._git = objects, git
        self._back_end, self._formats = objects.back_end, objects.formats
        self._storage = _storage(self._back_end, self._formats, locks_dir)
        self.stale_locks = StaleLocks(objects.common_dir, locks_dir)

    def read(self, name: str) -> Oid | None:
        if not is_ref_name(name):
            raise Unreadable(f"ref {name} cannot be read: that is not a valid name", FSCK_HINT)
        self._formats.check_unchanged()
        try:
            target = self._back_end.read_ref(name)
        except Failed as cause:
            raise Unreadable(f"ref {name} cannot be read: {cause}", FSCK_HINT) from None
        if isinstance(target, Symbolic):
            raise Usage(f"{name} is a symbolic ref", f"name {target.target} instead")
        return target

    def names(self, prefix: str) -> list[str]:
        """List every ref under `prefix`, even broken ones that `git for-each-ref` passes over."""
        return self._storage.names(prefix)

    def locked(self, prefix: str) -> list[str]:
        """List the refs under `prefix` that have a lock file.

        That is `prefix` itself if one lock covers all.
        """
        return self._storage.locked(prefix)

    def age_s(self, name: str) -> float:
        """Return a time for which the ref has surely not moved."""
        return time.time() - self._storage.changed_at(name)

    def move(
        self, name: str, *, expected: Oid | None, new: Oid, why: str = "", retrying: bool = False
    ) -> None:
        """Point `name` at `new` only if it is at `expected`; None means it must not exist.

        The move is on the disk on return. `retrying` says that an earlier attempt at this same move
        may have been killed, and so may have left the ref's lock file behind.
        """
        check_ref_name(name)
        self._formats.check_unchanged()
        self._check_exists(name, new)
        ours, storage = name.startswith(FOUNDRY_REFS), self._storage
        if not ours:
            self.read(name)  # `git` would replace a symbolic ref
            if expected is None:
                self._check_free(name)
        message = None if ours else f"foundry: {why}"
        files.flush_drive(self._objects.common_dir)  # the objects, before what names them
        self.stale_locks.clear()
        with storage.guard(name):
            failpoints.reach("ref.before")
            complaint = self._try_move(name, expected, new, message)
            if complaint and (ours or retrying) and storage.clear_lock(name, None if ours else new):
                complaint = self._try_move(name, expected, new, message)
            failpoints.reach("ref.moved")
        self._formats.check_unchanged()
        if complaint and storage.lock_file(name).exists():
            raise StoreBusy(
                f"{name} is locked by another Git process; it was not moved",
                f"try again; if no Git process is running, remove {storage.lock_file(name)}",
            )
        if complaint:
            raise StoreIo(f"cannot move {name}: {complaint}", files.DISK_HINT)
        files.flush_drive(self._formats.refs_dir)

    def attempt(self, *args: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        """Run a `git` that deletes or packs refs. A kill leaves none of its locks for good."""
        loose = ["refs/**/*.lock"] if args[0] == "pack-refs" else []  # it removes those files
        with self.stale_locks.watching(*REF_LOCKS, *loose):
            return self._git.attempt(*args, stdin=stdin)

    def run(self, *args: str, stdin: bytes = b"") -> None:
        """Do as `attempt` does, but raise if it fails."""
        if (done := self.attempt(*args, stdin=stdin)).returncode:
            raise failure(args[0], done.stderr)

    def drop(self, *names: str) -> None:
        """Delete scratch refs of Foundry's, where that is safe and quick.

        One that stays does no harm while it waits for `prune`.
        """
        if names:
            self._storage.drop(names)

    def set_aside_if_broken(self, name: str) -> None:
        """Take away a ref file that cannot be read, and keep it."""
        if self._is_broken(name):
            with self._storage.guard(name):
                if self._is_broken(name):  # another process may have mended it meanwhile
                    self._storage.set_aside(name, self._objects.damaged_dir)

    def clear_stale_locks(self, prefix: str) -> None:
        """Remove the lock files that killed processes left on Foundry's refs under `prefix`."""
        assert prefix.startswith(FOUNDRY_REFS)
        self.stale_locks.clear()
        for name in self.locked(prefix):
            with self._storage.guard(name):
                self._storage.clear_lock(name, None)

    def _try_move(
        self, name: str, expected: Oid | None, new: Oid, message: str | None
    ) -> str | None:
        """Move the ref, or return what the back end last said against it."""
        for _ in locks.retry_for(self._storage.patience_s):
            try:
                with self._storage.writing():
                    self._back_end.move_ref(name, expected=expected, new=new, message=message)
                return None
            except MoveFailed as cause:
                complaint, was_ours = str(cause), cause.was_ours
            # A held lock, a lost race and a failed sync raise alike, so ask the ref.
            actual = self.read(name)
            if was_ours and actual == new:
                self._formats.sync_ref(name)
                return None
            if actual != expected:
                raise RefMoved(name, expected, actual)
            self._check_exists(name, new)
        return complaint

    def _check_exists(self, name: str, new: Oid) -> None:
        if not self._objects.exists(new):
            raise Unreadable(f"Git object {new} is missing; {name} was not moved", FSCK_HINT)

    def _is_broken(self, name: str) -> bool:
        try:
            if self._storage.may_be_broken(name):
                self.read(name)
        except Unreadable:
            return True
        return False

    def _check_free(self, name: str) -> None:
        """Refuse `a/b` beside a ref `a`.

        libgit2 would create it if `a` is packed, and Git cannot read that.
        """
        above = [str(parent) for parent in Path(name).parents[:-2]]
        listed = self._git.text("for-each-ref", "--format=%(refname)", f"{name}/", *above)
        for other in listed.split("\n"):
            if other in above or other.startswith(f"{name}/"):
                raise RefConflict(f"{name} cannot exist beside {other}", "choose another name")


def _storage(back_end: BackEnd, formats: Formats, locks_dir: Path) -> "RefFiles | Reftable":
    if formats.refs == "files":
        return RefFiles(formats.refs_dir, locks_dir)
    from foundry_git.git.process_back_end import ProcessBackEnd

    assert isinstance(back_end, ProcessBackEnd)
    return Reftable(formats.refs_dir, locks_dir, back_end)
