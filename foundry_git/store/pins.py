"""Refs that keep an object from `git gc` until the journal holds it."""

from collections.abc import Callable
from contextlib import suppress

from foundry_git.base.errors import FSCK_HINT
from foundry_git.base.ids import Oid
from foundry_git.git.objects import Unreadable
from foundry_git.git.refs import RefMoved
from foundry_git.git.repo import Repo
from foundry_git.store import locations


def pin(repo: Repo, run_id: str, write: Callable[[], Oid]) -> Oid:
    """Write an object and pin it, so that the ledger may name it. The next flush unpins it.

    `write` is called again if `git gc --prune=now` came between the two.
    """
    for _ in range(3):
        with suppress(Unreadable):
            oid = write()
            if _is_whole(repo, oid):
                repo.refs.set_aside_if_broken(locations.pin_ref(run_id, oid))
                with suppress(RefMoved):  # pinned already
                    repo.refs.move(locations.pin_ref(run_id, oid), expected=None, new=oid)
                if _is_whole(repo, oid):
                    return oid
                repo.refs.drop(locations.pin_ref(run_id, oid))
    raise Unreadable("new Git objects keep going missing or are damaged", FSCK_HINT)


def _is_whole(repo: Repo, oid: Oid) -> bool:
    objects = repo.objects
    if not objects.exists(oid):
        return False
    kind, _ = objects.header(oid)
    if kind == "commit":  # its writer has checked what is below the tree, which `gc` takes with it
        return objects.exists(objects.commit(oid).tree)
    return kind == "blob" or all(objects.exists(entry.oid) for _, entry in objects.walk(oid))
