"""Refs that are kept in a reftable, where one lock covers them all, the user's branches too.

A stale lock therefore stops every Git command that writes, and removing a live one could lose the
user's update. So Foundry notes the time of each of its writes, and clears only what one that was
killed has left.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from foundry_git.base import locks
from foundry_git.base.errors import StoreIo
from foundry_git.base.ids import Oid
from foundry_git.git.back_end import Failed, MoveFailed
from foundry_git.git.process_back_end import ProcessBackEnd
from foundry_git.git.stale_locks import remove_if_stale


class Reftable:
    patience_s = 5.0

    def __init__(self, folder: Path, locks_dir: Path, back_end: ProcessBackEnd) -> None:
        self._dir, self._back_end = folder / "reftable", back_end
        self._guard, self._note = locks_dir / "ref-table", locks_dir / "reftable.writing"

    def names(self, prefix: str) -> list[str]:
        return self._back_end.list_refs(prefix)

    def changed_at(self, name: str) -> float:
        return (self._dir / "tables.list").stat().st_mtime

    def drop(self, names: Sequence[str]) -> None:
        with suppress(MoveFailed), self.guard(names[0]), self.writing():
            self._back_end.delete_refs(names)

    def may_be_broken(self, name: str) -> bool:
        return False

    def set_aside(self, name: str, folder: Path) -> None:
        raise AssertionError("a reftable has no file for one ref")

    @contextmanager
    def guard(self, name: str) -> Iterator[None]:
        """Keep every other Foundry process from moving a ref."""
        with locks.exclusive(self._guard, "moving a ref"):
            self._clear_up()
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Leave a note while a write lasts. It stays if this process or its `git` is killed."""
        self._note.touch()
        try:
            yield
        except Failed:
            self._note.unlink()
            raise
        except StoreIo:  # `git` was killed; the user's commands should not wait for our next one
            self._clear_up()
            raise
        self._note.unlink()

    def lock_file(self, name: str) -> Path:
        return self._dir / "tables.list.lock"

    def locked(self, prefix: str) -> list[str]:
        return [prefix] if self.lock_file(prefix).exists() else []

    def clear_lock(self, name: str, only_for: Oid | None) -> bool:
        return False  # `guard` has cleared all that is ours

    def _clear_up(self) -> None:
        try:
            note = self._note.stat()
        except FileNotFoundError:
            return
        # Git also locks the tables that it merges after a write.
        remove_if_stale(list(self._dir.glob("*.lock")), note.st_mtime_ns, note)
        self._note.unlink()
