import json
from datetime import UTC, datetime

import pytest

from foundry_git.base.ids import digest_of
from foundry_git.git.objects import FILE, Entry
from tests.store.support import race, refused, stored_files

REF = "refs/foundry/artifacts/report"


@pytest.fixture
def file(project):
    project.write({"report.csv": "a,b\n"})
    return project.path / "report.csv"


def forge(runs, *, content=None, parents=None, **changes):
    """Replace the latest revision with one whose commit agrees with its changed record."""
    objects, tip = runs.repo.objects, runs.repo.refs.read(REF)
    commit = objects.commit(tip)
    entries = objects.entries(commit.tree)
    record = json.dumps(json.loads(objects.read(entries["revision.json"].oid)) | changes).encode()
    entries["revision.json"] = Entry(FILE, objects.write_blob(record))
    if content is not None:
        entries["content"] = Entry(FILE, objects.write_blob(content))
    forged = objects.write_commit(
        objects.write_tree(entries),
        commit.parents if parents is None else parents,
        f"report\n\nFoundry-Revision: {digest_of(record)}\n",
        author=runs.repo.identity,
        when=datetime.now(UTC),
    )
    runs.repo.refs.move(REF, expected=tip, new=forged)


def test_a_revision_covers_its_content_and_its_predecessor(store, file):
    first = store.publish_artifact("report", file, expected=None)
    second = store.publish_artifact("report", file, expected=first.digest)
    assert second.content_digest == first.content_digest == digest_of(b"a,b\n")
    assert second.digest != second.predecessor == first.digest
    for stale in (None, first.digest):
        with refused("ARTIFACT_CONFLICT", second.digest):
            store.publish_artifact("report", file, expected=stale)
    assert store.artifact_history("report") == [second, first]


@pytest.mark.slow
def test_each_race_to_publish_the_same_bytes_has_one_winner(store, spawn, file, project):
    code = """
        store = Store.open()
        while True:
            try:
                say(store.publish_artifact("report", "report.csv", expected=hear()).digest)
            except FoundryError as error:
                say(error.code)
    """
    children, winners = [spawn(code) for _ in range(4)], [None]
    for _ in range(25):
        *losers, winner = sorted(race(children, winners[-1]))
        assert losers == ["ARTIFACT_CONFLICT"] * 3
        winners.append(winner)
    assert [revision.digest for revision in store.artifact_history("report")] == winners[:0:-1]
    project.git("fsck", "--strict")


@pytest.mark.parametrize(
    "changes",
    [
        {"content": b"x,y\n"},
        {"sizeBytes": 1},
        {"name": "other"},
        {"kind": "overlay"},
        {"format": 0},
        {"parents": []},
        {"predecessor": digest_of(b"")},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_changed_revision_is_found_and_no_file_is_written(store, runs, file, tmp_path, changes):
    first = store.publish_artifact("report", file, expected=None)
    store.publish_artifact("report", file, expected=first.digest)
    forge(runs, **changes)
    with refused("INTEGRITY"):
        store.artifact_history("report")
        store.get_artifact("report", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["project"]


def test_a_newer_revision_is_refused_and_nothing_is_written(store, runs, file, project):
    first = store.publish_artifact("report", file, expected=None)
    forge(runs, format=2, colour="blue")
    runs.close()
    before = stored_files(project)
    with refused("SCHEMA_TOO_NEW"):
        store.publish_artifact("report", file, expected=first.digest)
    assert stored_files(project) == before
