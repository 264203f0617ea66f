"""What the Python API does around its own code, and never around the caller's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from foundry_git.git import files


@contextmanager
def own_errors() -> Iterator[None]:
    """Trouble with the disk reaches the caller as a `FoundryError`, like everything else."""
    try:
        yield
    except OSError as cause:
        raise files.disk_error(cause) from cause


class Turns:
    """One thread at a time for each key, so that no thread acts on another's stale finding."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holders: dict[str, int] = {}

    @contextmanager
    def take(self, key: str) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._holders.get(key, me) == me)
            outermost, self._holders[key] = key not in self._holders, me
        try:
            yield
        finally:
            if outermost:
                with self._changed:
                    del self._holders[key]
                    self._changed.notify_all()
