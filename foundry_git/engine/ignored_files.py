"""The names of the new files that work left out of the candidate, because Git ignores them."""

from functools import cache

from foundry_git.git.objects import TREE
from foundry_git.git.repo import Repo
from foundry_git.plan.head import Head

MOST_NAMED = 100


def left_out_as_ignored(repo: Repo, head: Head) -> list[str]:
    """Return those that the candidate still lacks. Later work, or a person, may have added some."""
    entries = cache(repo.objects.entries)

    def is_held(path: str) -> bool:
        tree = head.tree
        for name in path.removesuffix("/").split("/"):
            if not (entry := entries(tree).get(name) if tree else None):
                return False
            tree = entry.oid if entry.mode == TREE else None
        return True

    return [path for path in head.work.ignored if not is_held(path)]
