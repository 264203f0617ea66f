"""Keeping a journal that is about to lose its ref."""

from contextlib import suppress

from foundry_git.git.refs import RefMoved
from foundry_git.git.repo import Repo
from foundry_git.model.ids import Oid
from foundry_git.store import locations


def keep_as_orphan(repo: Repo, run_id: str, tip: Oid) -> None:
    with suppress(RefMoved):  # the ref is named for the tip, so it was kept before
        repo.refs.move(locations.orphan_ref(run_id, tip), expected=None, new=tip)
