"""A command's log: secrets masked, whole in Foundry Home, and as much in Git as the step asks."""

from collections.abc import Callable
from pathlib import Path

from blake3 import blake3

from foundry_git.base import files, limits
from foundry_git.base.ids import Digest, Oid
from foundry_git.plan.keys import LogMode
from foundry_git.secrets.masking import Masker
from foundry_git.sharing.session import Session


class Log:
    def __init__(self, path: Path, masker: Masker, show: Callable[[bytes], None]) -> None:
        files.make_folder(path.parent)
        self.path, self._show, self._masker = path, show, masker
        # Appending keeps what an earlier probe, which used up no attempt, had to say.
        self._file = path.open("ab", buffering=0)
        files.inherit_mode(path)
        self._hasher, self.size_bytes = blake3(), 0
        for chunk in files.chunks_of(path) if self._file.tell() else ():
            self._count(chunk)

    def write(self, chunk: bytes) -> None:
        limits.check_size(
            "the step's log",
            self.size_bytes + len(chunk),
            limits.LOG_BYTES,
            "make the command print less",
        )
        self._put(self._masker.feed(chunk))

    def end_command(self) -> None:
        self._put(self._masker.finish())

    def close(self) -> None:
        self._file.close()

    @property
    def digest(self) -> Digest:
        return Digest(f"blake3:{self._hasher.hexdigest()}")

    def store(self, session: Session, mode: LogMode) -> Oid | None:
        objects = session.repo.objects
        if mode == "none" or self.size_bytes == 0:
            return None
        if mode == "full":
            return session.pin(lambda: objects.write_file(self.path))
        tail = files.tail_of(self.path, limits.LOG_TAIL_BYTES)
        return session.pin(lambda: objects.write_blob(tail))

    def _put(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]
        if data:
            self._count(data)
            self._show(data)

    def _count(self, data: bytes) -> None:
        self._hasher.update(data)
        self.size_bytes += len(data)
