"""What Foundry asks of a repository's objects and refs. libgit2 can do it, and so can `git`.

`Objects` and `Refs` add the checks and the recovery, which are the same for both.
"""

from typing import NamedTuple, Protocol

from foundry_git.base.ids import Oid


class Failed(Exception):
    """Trouble with the disk or with the data, in the back end's own words."""


class MoveFailed(Failed):
    def __init__(self, complaint: str, *, was_ours: bool) -> None:
        super().__init__(complaint)
        #: The ref was locked and found as expected, so it may have moved all the same.
        self.was_ours = was_ours


class Symbolic(NamedTuple):
    target: str


class BackEnd(Protocol):
    name: str

    def write(self, kind: str, data: bytes) -> None:
        """Write an object. It is on the disk on return."""

    def has(self, oid: Oid) -> bool:
        """Tell whether the object is there now, whatever was seen before. Nothing is fetched."""

    def header(self, oid: Oid) -> tuple[str, int] | None:
        """Return an object's kind and size; None if it is missing."""

    def read(self, oid: Oid) -> bytes | None:
        """Return an object's bytes, checked against its id; None if it is missing."""

    def read_ref(self, name: str) -> Oid | Symbolic | None: ...

    def move_ref(self, name: str, *, expected: Oid | None, new: Oid, message: str | None) -> None:
        """Try a compare-and-set once. Raise `MoveFailed` for a lost race too."""

    def close(self) -> None:
        """Free what it holds. It can be used again."""
