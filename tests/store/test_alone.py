"""The store by itself, with the smallest fold: no plan, remote or archive is involved."""

import json
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

import foundry_git.store
from foundry_git.base.ids import digest_of
from foundry_git.git.repo import Repo
from foundry_git.store import effects
from foundry_git.store.events import Custom, RunFinished
from foundry_git.store.fold import Fold
from foundry_git.store.runs import RunStore, Sealing
from foundry_git.store.state import CoreHead, CoreState
from foundry_git.store.writer import Writer
from tests.store.support import lose_ledger, refused

REQUEST, NOTE = digest_of(b"null"), Custom("x.note", msgspec.Raw(b"1"))


class PlainFold(Fold):
    layout, head_type = 1, CoreHead

    def first_state(self, sealed, fields):
        return CoreState(head=CoreHead(**fields, base=json.loads(bytes(sealed.plan))))

    def state_of(self, head, sealed):
        return CoreState(head=head)


@pytest.fixture
def ours(project):
    base = project.git("rev-parse", "HEAD")
    files = {"plan.json": json.dumps(base).encode(), "story.md": b"A job\n"}
    with closing(RunStore(Repo(project.path), PlainFold())) as runs:
        runs.seal(Sealing("job", "A job", base, files, None, [], {}))
        yield runs


@pytest.fixture
def theirs(ours):
    """The same store, as another process sees it."""
    with closing(RunStore(ours.repo, PlainFold())) as runs:
        yield runs


def acquire(runs, **options):
    options = {"takeover": False, "locked": False} | options
    return Writer(runs, runs.verified("job"), None).acquire(**options)


def do(writer, key):
    if effects.begin(writer, key, REQUEST) is None:
        effects.complete(writer, effects.completion(key, f"{key} is done", by="controller"))


def stored_seq(runs):
    return runs.ledger.database.value("SELECT head ->> 'seq' FROM runs")


def test_a_run_is_sealed_driven_and_recovered(ours):
    with acquire(ours) as writer:
        do(writer, "charge")
        writer.release(RunFinished("succeeded"))
    lose_ledger(ours)
    assert ours.verified("job").head.outcome == "succeeded"
    assert effects.recorded(ours.ledger, "job", "charge", REQUEST) == "charge is done"


def test_most_writes_store_no_projection_and_every_reader_folds_the_tail(ours, theirs):
    writer = acquire(ours, locked=True, batching=True)
    stored = {stored_seq(ours)}
    for number in range(60):
        do(writer, f"key-{number}")
        stored.add(stored_seq(ours))
    assert sorted(stored) == [3, 103] and writer.head.seq == 123

    assert [*theirs.heads()] == theirs.open_heads() == [writer.head]
    assert theirs.verified("job").head == writer.head
    assert len(theirs.ledger.completions("job")) == 60
    writer.release()
    assert stored_seq(ours) == writer.head.seq


def test_an_effect_in_another_writers_tail_is_not_done_again(ours, theirs):
    writer = acquire(ours)
    do(Writer(theirs, theirs.get("job"), None).borrow(writer.token), "charge")
    assert effects.begin(writer, "charge", REQUEST) == "charge is done"
    assert writer.append(NOTE).head.seq == 6


def test_a_writer_is_fenced_whatever_it_remembers(ours, theirs):
    writer = acquire(ours)
    writer.append(NOTE)
    acquire(theirs, takeover=True).append(NOTE)
    with refused("FENCED"):
        writer.append(NOTE)
    assert ours.get("job").head.seq == 6


def test_a_damaged_tail_stops_its_run_and_no_list(ours, theirs):
    acquire(ours).append(NOTE)
    ours.ledger.database.rows("UPDATE events SET line = 'junk' WHERE seq = 4")
    with refused("INTEGRITY"):
        theirs.get("job")
    assert [head.id for head in theirs.heads()] == ["job"]


def test_it_loads_nothing_but_base_and_git():
    code = (
        "import sys, foundry_git.store.effects, foundry_git.store.revisions;"
        "print(*{name.split('.')[1] for name in sys.modules if name.startswith('foundry_git.')})"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert set(loaded.split()) == {"base", "git", "store"}


def test_it_names_no_feature_except_in_what_is_stored():
    """A string may hold such a word only because a released format has it."""
    for path in Path(foundry_git.store.__file__).parent.glob("*.py"):
        code = re.sub(r"""f?"[^"\n]+"(?!")|'steps'|backup\.step""", "", path.read_text())
        assert re.findall("(?i)step|queue|remote|archiv", code) == [], path.name
