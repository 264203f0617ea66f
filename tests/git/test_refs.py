import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from foundry_git.base.errors import RefConflict, StoreBusy
from foundry_git.git.objects import Unreadable
from foundry_git.git.refs import RefMoved
from foundry_git.git.repo import Repo

OURS, THEIRS = "refs/foundry/runs/a", "refs/heads/main"


def leave_lock(project, ref, content=""):
    path = project.path / ".git" / f"{ref}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    os.utime(path, (0, 0))
    return path


@pytest.mark.slow
def test_a_raced_ref_has_one_winner(project):
    repos = [Repo(project.path) for _ in range(4)]
    blobs = [repos[0].objects.write_blob(b"%d" % number) for number in range(4)]
    start = Barrier(4)

    def wins(repo, ref, blob):
        start.wait()
        try:
            repo.refs.move(ref, expected=None, new=blob)
        except RefMoved:
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        for ref in (f"{OURS}{number}" for number in range(20)):
            won = list(pool.map(wins, repos, [ref] * 4, blobs))
            assert won.count(True) == 1
            assert repos[0].refs.read(ref) == blobs[won.index(True)]


def test_a_ref_never_names_an_object_that_gc_has_taken(project):
    repo = Repo(project.path)
    blob = repo.objects.write_blob(b"soon gone")
    repo.objects.read(blob)
    project.git("gc", "-q", "--prune=now")
    with pytest.raises(Unreadable, match="was not moved"):
        repo.refs.move(OURS, expected=None, new=blob)
    assert repo.refs.read(OURS) is None


def test_a_ref_is_not_created_below_a_packed_one(project):
    project.git("pack-refs", "--all")
    with pytest.raises(RefConflict, match="cannot exist beside"):
        Repo(project.path).refs.move(
            f"{THEIRS}/x", expected=None, new=project.git("rev-parse", "@")
        )


def test_a_stale_lock_on_one_of_foundrys_refs_is_cleared(project):
    lock, head = leave_lock(project, OURS), project.git("rev-parse", "@")
    Repo(project.path).refs.move(OURS, expected=None, new=head)
    assert (project.git("rev-parse", OURS), lock.exists()) == (head, False)


@pytest.mark.slow
def test_a_lock_on_a_branch_is_cleared_only_if_it_is_from_our_own_earlier_try(project):
    old = project.git("rev-parse", "@")
    new = project.git("commit-tree", "-m", "Next", "-p", old, "@^{tree}")
    refs = Repo(project.path).refs
    for content, retrying in ((new, False), (old, True)):
        lock = leave_lock(project, THEIRS, content)
        with pytest.raises(StoreBusy, match="locked by another"):
            refs.move(THEIRS, expected=old, new=new, retrying=retrying)
        assert lock.exists()
    leave_lock(project, THEIRS, new)
    refs.move(THEIRS, expected=old, new=new, retrying=True)
    assert project.git("rev-parse", THEIRS) == new


def test_names_lists_packed_loose_and_broken_refs(project):
    project.git("update-ref", f"{OURS}1", "@")
    project.git("pack-refs", "--all")
    project.git("update-ref", f"{OURS}2", "@")
    project.write({f".git/{OURS}3": "", f".git/{OURS}4.lock": ""})
    assert Repo(project.path).refs.names("refs/foundry/") == [f"{OURS}{n}" for n in (1, 2, 3)]


def test_clearing_stale_locks_stays_under_its_prefix(project):
    ours, theirs = leave_lock(project, "refs/foundry/orphans/a/b"), leave_lock(project, THEIRS)
    Repo(project.path).refs.clear_stale_locks("refs/foundry/")
    assert (ours.exists(), theirs.exists()) == (False, True)
