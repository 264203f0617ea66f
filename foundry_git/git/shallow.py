"""Keeping a shallow clone's history when a fetch with a depth passes through it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from foundry_git.git.repo import Repo
from foundry_git.system import files


@contextmanager
def history_kept(repo: Repo) -> Iterator[None]:
    """Undo the cuts that a fetch makes in history which the clone had already.

    A depth counts from the fetched tip, and a journal's extra parents lead into the user's
    branches: Git would cut a clone of depth 50 down to a dozen commits.
    """
    # A damaged ref fails this, and the fetch may be its repair. Less history is never wrong.
    listed = repo.git.attempt("rev-list", "--all").stdout.decode().split()
    whole = set(listed) - repo.shallow_commits()
    try:
        yield
    finally:
        if not whole.isdisjoint(repo.shallow_commits()):
            with repo.refs.stale_locks.watching("shallow.lock"):
                _uncut(repo, whole)


def _uncut(repo: Repo, commits: set[str]) -> None:
    path, lock = repo.common_dir / "shallow", repo.common_dir / "shallow.lock"
    try:
        descriptor = os.open(lock, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        return  # the user's own fetch is setting the depth; less history is never wrong
    try:
        with open(descriptor, "w") as file:
            left = sorted(repo.shallow_commits() - commits)
            file.writelines(f"{oid}\n" for oid in left)
        files.sync(lock)
        if left:
            lock.replace(path)
            return
        path.unlink(missing_ok=True)  # even an empty file makes a clone shallow
    except BaseException:
        lock.unlink(missing_ok=True)
        raise
    lock.unlink()
