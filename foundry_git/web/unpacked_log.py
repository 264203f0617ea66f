"""A large log that only Git has. A blob can be read only from its start, so it is unpacked once."""

import os
import tempfile
import weakref

from foundry_git.git.repo import Repo
from foundry_git.model import limits
from foundry_git.model.ids import Oid
from foundry_git.system import permissions

#: A blob of up to this size is read again for each part.
SMALL_BYTES = limits.MIB


class UnpackedLog:
    """Its file has no name, and so goes when the server does, however that ends."""

    def __init__(self, repo: Repo, blob: Oid) -> None:
        # Foundry Home is on a disk, while the usual temporary folder may be in memory.
        folder = repo.home if repo.home.is_dir() and permissions.can_write(repo.home) else None
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by the next line)
        weakref.finalize(self, self._file.close)
        self._file.writelines(repo.objects.stream(blob))
        self._file.flush()
        self._size_bytes = self._file.tell()

    def read(self, start: int, size_bytes: int) -> tuple[bytes, int]:
        """As `log_parts.Read`."""
        total = self._size_bytes
        start = slice(start, None).indices(total)[0]
        return os.pread(self._file.fileno(), min(size_bytes, total - start), start), total
