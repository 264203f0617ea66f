"""Whether a change leaves a test's `paths` alone. It is worked out each time, never believed."""

from foundry_git.git.repo import Repo
from foundry_git.model.ids import Oid
from foundry_git.model.kinds.test import Test
from foundry_git.model.state import State


def may_skip(repo: Repo, state: State, step: Test) -> bool:
    head = state.head
    if not step.paths or repo.objects.commit(head.base).tree == head.tree:
        return False
    # Asked apart, so that an exclusion in one list does not reach the other.
    for pathspecs in filter(None, (step.paths, state.plan.setup_files or ())):
        if _differ(repo, head.base, head.candidate, *pathspecs):
            return False
    return not unmatched_paths(repo, state, step)


def unmatched_paths(repo: Repo, state: State, step: Test) -> list[str]:
    """The pathspecs that match no file. A typo in one must not switch the test off for good."""
    nothing = Oid(repo.git.text("hash-object", "-t", "tree", "--stdin"))
    candidate, setup_files = state.head.candidate, state.plan.setup_files or ()
    unmatched = [one for one in step.paths if not _differ(repo, nothing, candidate, one)]
    # `setupFiles` may name files that the project has yet to gain, so one match is enough.
    if setup_files and not _differ(repo, nothing, candidate, *setup_files):
        unmatched += setup_files
    return unmatched


def _differ(repo: Repo, old: Oid, new: Oid, *pathspecs: str) -> bool:
    return bool(repo.changed_paths(old, new, *pathspecs))
