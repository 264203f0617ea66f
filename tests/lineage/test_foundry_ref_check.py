import pytest

from foundry_git.git.objects import FILE, Entry
from foundry_git.git.repo import Repo

RUN, ARTIFACT = "refs/foundry/runs/fix", "refs/foundry/artifacts/build"


@pytest.fixture
def world(world):
    return world.guard()


def with_file(world, commit, name, change):
    """The commit again, with one file's bytes changed."""
    objects = Repo(world.path).objects
    stored = objects.commit(world.oid(commit))
    entries = objects.entries(stored.tree)
    entries[name] = Entry(FILE, objects.write_blob(change(objects.read(entries[name].oid))))
    return world.craft(objects.write_tree(entries), *stored.parents, message=stored.message)


@pytest.mark.slow
def test_a_journal_may_only_grow(world):
    world.accepted(f"{RUN}~2:{RUN}")
    world.accepted(RUN)
    world.refused(f"+{RUN}~1:{RUN}", saying="not a fast-forward")
    world.refused(f":{RUN}", saying="may not be deleted")


@pytest.mark.slow
def test_a_journal_cannot_be_replaced_by_one_that_has_it_as_a_further_parent(world):
    world.accepted(RUN)
    other = world.craft(RUN, f"{RUN}~1", RUN, message=world.message(RUN))
    world.refused(f"{other}:{RUN}", saying="not a fast-forward")


@pytest.mark.slow
def test_a_damaged_or_misnamed_journal_is_refused(world):
    edited = with_file(
        world, RUN, "events.jsonl", lambda data: data.replace(b"succeeded", b"failed")
    )
    world.refused(f"{edited}:{RUN}", saying="is invalid")
    world.refused(f"main:{RUN}", saying="is not part of a journal")
    world.refused(f"{RUN}:refs/foundry/runs/other", saying="belongs to run fix")


@pytest.mark.parametrize("ref", ["/pins/x", "/remotes/origin/runs/fix", "/runs/fix/x", ""])
def test_only_runs_and_revisions_belong_on_a_server(world, ref):
    world.refused(f"{RUN}:refs/foundry{ref}", saying="only runs, their archive, artifacts")


@pytest.mark.slow
def test_revisions_must_be_sound_and_may_only_grow(world):
    first = world.json("artifact", "history", "build")[0]["digest"]
    world.json("artifact", "publish", "build", "app.txt", "--expect", first)
    world.accepted(f"{ARTIFACT}~1:{ARTIFACT}")
    edited = with_file(world, ARTIFACT, "content", bytes.upper)
    world.refused(f"{edited}:{ARTIFACT}", saying="does not match its digest")
    world.refused(f"{ARTIFACT}:refs/foundry/overlays/build", saying="does not match its record")
    world.accepted(ARTIFACT)
    world.refused(f"+{ARTIFACT}~1:{ARTIFACT}", saying="not a fast-forward")
    world.refused(f":{ARTIFACT}", saying="may not be deleted")
