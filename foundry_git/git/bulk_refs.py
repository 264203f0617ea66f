"""Moving or deleting thousands of Foundry's refs at once, each by compare-and-set."""

from collections.abc import Mapping
from os.path import commonpath
from typing import NamedTuple

from foundry_git.git.command import failure
from foundry_git.git.refs import FOUNDRY_REFS
from foundry_git.git.repo import Repo
from foundry_git.model.ids import Oid
from foundry_git.system import failpoints

_TRIES = 5


class Move(NamedTuple):
    """A compare-and-set of one ref."""

    expected: Oid | None
    new: Oid | None  # None deletes it


def move_refs(repo: Repo, moves: Mapping[str, Move]) -> dict[str, Oid | None]:
    """Where each ref is afterwards: at its new value, or at another writer's."""
    assert all(ref.startswith(FOUNDRY_REFS) for ref in moves)
    found: dict[str, Oid | None] = {}
    nothing, complaint = repo.formats.no_oid, b""
    for _ in range(_TRIES):
        if not moves:
            return found
        orders = (
            f"update {ref} {new or nothing} {old or nothing}\n" for ref, (old, new) in moves.items()
        )
        failpoints.reach("ref.before")
        # If this process dies before Git has read "commit", Git changes nothing.
        text = f"start\n{''.join(orders)}commit\n"
        done = repo.refs.attempt("update-ref", "--no-deref", "--stdin", stdin=text.encode())
        failpoints.reach("ref.moved")
        if done.returncode == 0:
            return found | {ref: move.new for ref, move in moves.items()}
        complaint, folder = done.stderr, commonpath([ref.rpartition("/")[0] for ref in moves]) + "/"
        repo.refs.clear_stale_locks(folder)
        there = repo.list_refs(folder)
        found |= {ref: there.get(ref) for ref in moves}
        moves = {ref: move for ref, move in moves.items() if found[ref] == move.expected}
    raise failure("update-ref", complaint)


def delete_refs(repo: Repo, refs: Mapping[str, Oid]) -> None:
    """One that has moved meanwhile stays."""
    move_refs(repo, {ref: Move(tip, None) for ref, tip in refs.items()})
