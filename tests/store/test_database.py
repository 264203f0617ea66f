import subprocess
import sys
from contextlib import closing

import apsw
import pytest

from foundry_git.base import locks
from foundry_git.programs.plumbing import custom_event
from foundry_git.store.database import Database
from foundry_git.store.events import EffectExited, EffectReserved, RunStopped
from foundry_git.store.state import Problem
from tests.store.support import RUN, acquire, ledger_lines, lose_ledger, race, refused, stored_files

NOTE = custom_event("x.note", 1)


def test_the_ledger_is_a_synced_wal_with_a_version(runs):
    names = ("journal_mode", "synchronous", "user_version")
    assert [runs.ledger.database.value(f"PRAGMA {name}") for name in names] == ["wal", 2, 2]


@pytest.mark.slow
def test_processes_that_create_the_ledger_together_all_succeed(spawn, tmp_path):
    code = """
        from pathlib import Path
        from foundry_git.store.database import Database
        while True:
            database = Database(Path(hear()))
            with database.transaction():
                count = database.value("SELECT count(*) FROM marks")
                database.rows("INSERT INTO marks VALUES ('', ?, '')", str(count))
            database.close()
            say(count)
    """
    children = [spawn(code) for _ in range(4)]
    for number in range(40):
        assert sorted(race(children, str(tmp_path / f"{number}/ledger"))) == [0, 1, 2, 3]


def test_an_append_is_all_or_nothing(runs):
    session = acquire(runs)
    before = ledger_lines(runs)
    with refused("NOT_FOUND"):
        session.append(NOTE, EffectExited("never reserved", "exit 1"))
    assert ledger_lines(runs) == before
    assert runs.ledger.verify(RUN).head == session.head


@pytest.mark.parametrize(("point", "kept"), [("ledger.before", 0), ("ledger.committed", 1)])
def test_the_commit_is_the_line_between_lost_and_kept(runs, project, point, kept):
    acquire(runs)
    before = len(ledger_lines(runs))
    env = {"GIT_FOUNDRY_FAILPOINT": f"{point}:1:kill"}
    project.foundry("record", RUN, "x.note", "--token", 1, env=env, status=-9)
    assert runs.verified(RUN).head.seq == before + kept


def test_no_git_or_process_work_happens_inside_a_transaction(store, runs, monkeypatch):
    connection, inside = runs.ledger.database._opened, []

    def watch(owner, name):
        real = getattr(owner, name)

        def watched(*args, **keys):
            inside.append(connection.in_transaction)
            return real(*args, **keys)

        monkeypatch.setattr(owner, name, watched)

    watch(subprocess.Popen, "__init__")
    for name in ("read", "write_blob", "write_commit"):
        watch(runs.repo.objects, name)
    watch(runs.repo.refs, "move")
    with store.control(store.create_run("Another").id, batch=False) as controller:
        controller.effect("charge", lambda: 1)
        controller.publish("report", runs.repo.checkout / "app.txt", expected=None)
        controller.finish()
    assert set(inside) == {False}


@pytest.mark.parametrize(
    ("fact", "code"),
    [
        (EffectReserved("a\nb", "blake3:" + "0" * 64), "INTEGRITY"),
        (RunStopped("blocked", Problem("X", "\ud800", "")), "USAGE"),
        (RunStopped("blocked", Problem("X", "\0" * 2_000_000, "")), "LIMIT_EXCEEDED"),
    ],
)
def test_an_event_that_could_not_be_read_back_is_not_written(runs, fact, code):
    session = acquire(runs)
    with refused(code):
        session.append(fact)
    assert runs.verified(RUN).head.seq == 3


@pytest.mark.slow
def test_a_newer_schema_is_refused_and_nothing_is_written(runs, project):
    session = acquire(runs)
    with closing(Database(runs.ledger_path)) as newer:
        newer.rows("PRAGMA user_version = 3")
    with refused("SCHEMA_TOO_NEW"):  # upgraded under a controller that was running already
        session.append(NOTE)
    runs.close()
    before = stored_files(project)
    for command in (["status"], ["create", "Another"], ["lease", "acquire", RUN, "--takeover"]):
        assert project.error(*command, status=5)["code"] == "SCHEMA_TOO_NEW"
    assert stored_files(project) == before


def as_schema_1(runs):
    """Close the ledger, leaving it as a release that kept `endings` by triggers did."""
    runs.ledger.database.rows(
        "DELETE FROM endings; PRAGMA user_version = 1;"
        "CREATE TRIGGER run_changed AFTER UPDATE ON runs BEGIN DELETE FROM endings; END"
    )
    runs.close()


def test_a_ledger_of_schema_1_is_migrated_whole_or_not_at_all(runs, store, project):
    store.once("ended", lambda: 1)
    ended = runs.last_ended(9)
    as_schema_1(runs)
    project.foundry("list", env={"GIT_FOUNDRY_FAILPOINT": "ledger.before:1:kill"}, status=-9)
    assert store.fsck().problems == []
    acquire(runs).release()
    assert runs.ledger.database.value("PRAGMA user_version") == 2
    assert [head.id for head in runs.open_heads()] == [RUN]
    assert runs.last_ended(9) == ended != []


def test_a_reader_who_may_not_write_migrates_only_a_copy(runs, project, monkeypatch):
    as_schema_1(runs)
    before = stored_files(project)
    monkeypatch.setattr("foundry_git.base.files.can_write", lambda _: False)
    assert [head.id for head in runs.open_heads()] == [RUN]
    assert stored_files(project) == before


def test_an_old_sqlite_is_refused_before_a_file_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(apsw, "sqlite_lib_version", lambda: "3.51.2")
    with refused("SQLITE_FLOOR", "3.51.2 is older than 3.51.3"):
        Database(tmp_path / "home/ledger")
    assert not (tmp_path / "home").exists()
    monkeypatch.setattr(apsw, "sqlite_lib_version", lambda: "3.100.0")
    Database(tmp_path / "home/ledger").close()


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE events SET line = replace(line, 'x.note', 'x.nose')",
        "DELETE FROM events WHERE seq = 3",
        "DELETE FROM events WHERE seq = (SELECT max(seq) FROM events)",
        "UPDATE runs SET head = replace(head, '\"token\":1', '\"token\":7')",
        "UPDATE runs SET head = 'nonsense'",
        "DELETE FROM effects",
        "DROP TABLE effects",
    ],
)
def test_a_changed_ledger_is_found_before_a_lease_is_given(store, runs, change):
    with store.control(RUN) as controller:
        controller.record("x.note")
        controller.effect("charge", lambda: 1)
    runs.ledger.database.rows(change)
    with refused("INTEGRITY"):
        acquire(runs)


def test_a_file_that_is_no_database_is_refused_and_kept(runs, project):
    lose_ledger(runs)
    runs.ledger_path.write_bytes(b"not a database" * 100)
    assert "rebuild --from-refs" in project.error("status", status=5)["hint"]
    assert runs.ledger_path.read_bytes() == b"not a database" * 100


def test_a_ledger_that_is_deleted_while_in_use_acknowledges_nothing_more(runs, project):
    session = acquire(runs)
    for path in runs.repo.home.glob("ledger.sqlite3*"):
        path.unlink()
    assert project.json("lease", "acquire", RUN, "--takeover")["token"] == 2
    with refused("INTEGRITY", "removed or replaced"):
        session.append(NOTE)
    runs.close()
    assert runs.verified(RUN).head.token == 2


def test_a_writer_that_never_lets_go_is_store_busy(runs, monkeypatch):
    monkeypatch.setattr(locks, "BUSY_TIMEOUT_S", 0.05)
    other = Database(runs.ledger_path)
    with runs.ledger.database.transaction(), refused("STORE_BUSY"), other.transaction():
        pass
    other.close()


def test_a_backup_does_not_drop_this_processs_locks(runs, tmp_path):
    write = "import apsw, sys; apsw.Connection(sys.argv[1]).execute('BEGIN IMMEDIATE')"
    reader = Database(runs.ledger_path, read_only=True)
    with runs.ledger.database.transaction():
        reader.back_up(tmp_path / "copy")
        reader.close()
        done = subprocess.run([sys.executable, "-c", write, runs.ledger_path], capture_output=True)
    assert b"BusyError" in done.stderr
    assert apsw.Connection(str(tmp_path / "copy")).execute("SELECT id FROM runs").get == RUN


def test_a_file_system_without_wal_names_the_setting(tmp_path, monkeypatch):
    connect = apsw.Connection  # this VFS has no shared memory, like a network file system
    monkeypatch.setattr(apsw, "Connection", lambda *a, **k: connect(*a, **k, vfs="unix-dotfile"))
    with refused("STORE_IO") as caught:
        Database(tmp_path / "ledger")
    assert "foundry.home" in caught.value.hint


def test_foundry_home_moves_the_ledger(project, tmp_path):
    project.git("config", "foundry.home", tmp_path / "elsewhere")
    project.foundry("create", "A job")
    assert (tmp_path / "elsewhere/ledger.sqlite3").exists()
    assert not (project.path / ".git/foundry").exists()


def test_reading_only_leaves_no_file_and_cannot_write(runs):
    runs.close()
    before = set(runs.repo.home.iterdir())
    database = Database(runs.ledger_path, read_only=True)
    with refused("STORE_IO"):
        database.rows("DELETE FROM events")
    database.close()
    assert set(runs.repo.home.iterdir()) == before
